//! The options of `init_table`.

use gradmill_common::dtype::DType;
use gradmill_common::table::{Expiry, Retention, RowInit, TableSpec};

use super::InitOptions;

/// The options of a new embedding table. All workers must give the same options.
#[derive(Debug, Clone)]
#[must_use]
pub struct TableOptions {
    pub(super) dim: usize,
    pub(super) dtype: DType,
    pub(super) spec: TableSpec,
    pub(super) key: InitOptions,
}

impl TableOptions {
    /// Returns the options for a table whose rows have `dim` f32 values and start as zeros.
    pub fn new(dim: usize) -> Self {
        let spec = TableSpec { scale: 1.0, ..TableSpec::default() };
        Self { dim, dtype: DType::F32, spec, key: InitOptions::new() }
    }

    /// Sets the element type of the rows, which may be any floating-point type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Sets the initializer and its scale, which give a row its value until it is first written.
    pub fn init(self, init: RowInit, scale: f64) -> Self {
        Self { spec: TableSpec { init, scale, ..self.spec }, ..self }
    }

    /// Sets the seed that, together with the key and the row's id, determines a row's initial
    /// value. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { spec: TableSpec { seed, ..self.spec }, ..self }
    }

    /// Makes the servers store the weights as f16 or bf16. Each update is rounded to that type
    /// stochastically.
    pub fn storage(self, storage: DType) -> Self {
        Self { spec: TableSpec { storage: Some(storage), ..self.spec }, ..self }
    }

    /// Creates the row of an id only once `rounds` rounds have pushed that id. The row is trained
    /// from the last of those rounds on. `rounds` is at most 64.
    pub fn admit_after(mut self, rounds: u32) -> Self {
        self.spec.retention.admit_after = Some(rounds);
        self
    }

    /// Sets how many ids without a row are remembered for [`admit_after`](Self::admit_after), at 4
    /// bytes each. The default is the larger of `max_rows` and 2^20, or 2^22 if `max_rows` is not
    /// set.
    pub fn max_candidates(mut self, ids: u64) -> Self {
        self.spec.retention.max_candidates = Some(ids);
        self
    }

    /// Removes a row that has not been pushed for `age`, which is a number of rounds or a duration.
    pub fn expire_after(mut self, age: impl Into<Expiry>) -> Self {
        self.spec.retention.expire_after = Some(age.into());
        self
    }

    /// Limits the number of rows, by evicting the rows that have gone longest without a push. Each
    /// of the table's 64 partitions gets an equal share of the limit.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.spec.retention.max_rows = Some(rows);
        self
    }

    /// Sets `admit_after`, `max_candidates`, `expire_after` and `max_rows` at once.
    #[doc(hidden)]
    pub fn retention(self, retention: Retention) -> Self {
        Self { spec: TableSpec { retention, ..self.spec }, ..self }
    }

    /// Sets the table's mode, reduction and optimizer, as for any other key.
    pub fn with(self, key: InitOptions) -> Self {
        Self { key, ..self }
    }
}
