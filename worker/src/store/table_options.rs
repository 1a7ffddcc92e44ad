//! What `init_table` takes.

use gradmill_common::dtype::DType;
use gradmill_common::table::{Expiry, Retention, RowInit, TableSpec};

use super::InitOptions;

/// What a table may have of its own. All workers must give the same.
#[derive(Debug, Clone)]
#[must_use]
pub struct TableOptions {
    pub(super) dim: usize,
    pub(super) dtype: DType,
    pub(super) spec: TableSpec,
    pub(super) key: InitOptions,
}

impl TableOptions {
    /// Rows of `dim` f32 values that start as zeros.
    pub fn new(dim: usize) -> Self {
        let spec = TableSpec { scale: 1.0, ..TableSpec::default() };
        Self { dim, dtype: DType::F32, spec, key: InitOptions::new() }
    }

    /// Any floating-point type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// What a row holds until it is written.
    pub fn init(self, init: RowInit, scale: f64) -> Self {
        Self { spec: TableSpec { init, scale, ..self.spec }, ..self }
    }

    /// With the key and the id, this decides a row's initial value. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { spec: TableSpec { seed, ..self.spec }, ..self }
    }

    /// Has the servers keep the weights as f16 or bf16, and round each update to that at random.
    pub fn storage(self, storage: DType) -> Self {
        Self { spec: TableSpec { storage: Some(storage), ..self.spec }, ..self }
    }

    /// An id gets its row in the last of so many rounds that push it, and learns from that one on. It is at
    /// most 64.
    pub fn admit_after(mut self, rounds: u32) -> Self {
        self.spec.retention.admit_after = Some(rounds);
        self
    }

    /// How many ids without a row are remembered for [`admit_after`](Self::admit_after), at 4 bytes each. The
    /// default is `max_rows` but at least 2^20, or without that 2^22.
    pub fn max_candidates(mut self, ids: u64) -> Self {
        self.spec.retention.max_candidates = Some(ids);
        self
    }

    /// A row goes after so many rounds, or so long, without a push.
    pub fn expire_after(mut self, age: impl Into<Expiry>) -> Self {
        self.spec.retention.expire_after = Some(age.into());
        self
    }

    /// Beyond so many rows, those go that have been longest without a push. Each of the 64 partitions has its
    /// share of them.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.spec.retention.max_rows = Some(rows);
        self
    }

    /// The four settings above at once.
    #[doc(hidden)]
    pub fn retention(self, retention: Retention) -> Self {
        Self { spec: TableSpec { retention, ..self.spec }, ..self }
    }

    /// A mode, reduction or optimizer, as for any key.
    pub fn with(self, key: InitOptions) -> Self {
        Self { key, ..self }
    }
}
