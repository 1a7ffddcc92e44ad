//! Reads the options of transfers, keys and tables from their Python arguments.

use gradmill::{DType, InitOptions, KVStore, Mode, TableOptions, Transfer};
use gradmill_common::table::{Expiry, Retention};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};

use crate::arguments::{Object, parse, read, type_name};
use crate::calls::{InvalidError, exception};
use crate::optimizer::Optimizer;

/// The options of one push or pull.
pub(crate) struct TransferOptions {
    priority: Priority,
    weight: f64,
    is_collective: bool,
}

/// One priority for all keys of a call, or one for each.
enum Priority {
    All(i32),
    Each(Vec<i32>),
}

impl TransferOptions {
    pub(crate) fn read((priority, weight): (Object<'_>, Object<'_>)) -> PyResult<Self> {
        let is_list = !priority.is_exact_instance_of::<PyInt>()
            && !priority.is_instance_of::<PyString>()
            && priority.len().is_ok();
        let priority = if is_list {
            Priority::Each(read("priority", &priority)?)
        } else {
            Priority::All(read("priority", &priority)?)
        };
        Ok(Self { priority, weight: read("weight", &weight)?, is_collective: false })
    }

    /// Returns the options for a transfer that is a collective. See `Transfer::collective`.
    pub(crate) fn collective(weight: f64) -> Self {
        Self { priority: Priority::All(0), weight, is_collective: true }
    }

    /// Returns a transfer on `kv` with these options.
    pub(crate) fn on<'a>(&'a self, kv: &'a KVStore) -> Transfer<'a> {
        let transfer = match &self.priority {
            Priority::All(priority) => kv.transfer().priority(*priority),
            Priority::Each(priorities) => kv.transfer().priorities(priorities),
        };
        (if self.is_collective { transfer.collective() } else { transfer }).weight(self.weight)
    }
}

/// The options of new keys: mode, grace time, reduction and optimizer. The last is a list, which is
/// empty to use the store's optimizer, and holds `None` for no optimizer at all.
#[derive(FromPyObject)]
pub(crate) struct KeyOptions<'py>(
    Option<Object<'py>>,
    Option<Object<'py>>,
    Object<'py>,
    Vec<Option<Py<Optimizer>>>,
);

impl KeyOptions<'_> {
    pub(crate) fn read(self) -> PyResult<InitOptions> {
        let Self(mode, grace, reduce, optimizer) = self;
        let mut options = InitOptions::new().reduce(parse("reduce", &reduce)?);
        let mut mode = mode.map(|mode| parse::<Mode>("mode", &mode)).transpose()?;
        if let Some(grace) = grace {
            mode = Some(
                mode.unwrap_or_default().with_grace(read("grace", &grace)?).map_err(exception)?,
            );
        }
        if let Some(mode) = mode {
            options = options.mode(mode);
        }
        if let Some(own) = optimizer.first() {
            options = options.optimizer(own.as_ref().map(|own| own.get().0.clone()));
        }
        Ok(options)
    }
}

/// The fields of a `TableOptions` from `_rows.py`.
#[derive(FromPyObject)]
pub(crate) struct RowOptions<'py> {
    dim: Object<'py>,
    dtype: String,
    init: Object<'py>,
    scale: Object<'py>,
    seed: Object<'py>,
    storage: Option<String>,
    admit_after: Object<'py>,
    max_candidates: Object<'py>,
    expire_rounds: Object<'py>,
    expire_seconds: Option<f64>,
    max_rows: Object<'py>,
}

impl RowOptions<'_> {
    pub(crate) fn read(self) -> PyResult<TableOptions> {
        let float = |name: &str| {
            let floats = [DType::F32, DType::F64, DType::F16, DType::Bf16];
            floats.into_iter().find(|&dtype| type_name(dtype) == name).ok_or_else(|| {
                InvalidError::new_err(format!("a table holds floating-point numbers, not {name}"))
            })
        };
        let by_time =
            self.expire_seconds.map(Expiry::from_seconds).transpose().map_err(exception)?;
        let by_rounds =
            read::<Option<u64>>("expire_after", &self.expire_rounds)?.map(Expiry::Rounds);
        let retention = Retention {
            admit_after: read("admit_after", &self.admit_after)?,
            max_candidates: read("max_candidates", &self.max_candidates)?,
            expire_after: by_time.or(by_rounds),
            max_rows: read("max_rows", &self.max_rows)?,
        };
        let options = TableOptions::new(read("dim", &self.dim)?)
            .dtype(float(&self.dtype)?)
            .init(parse("init", &self.init)?, read("scale", &self.scale)?)
            .seed(read("seed", &self.seed)?)
            .retention(retention);
        Ok(match self.storage {
            Some(storage) => options.storage(float(&storage)?),
            None => options,
        })
    }
}
