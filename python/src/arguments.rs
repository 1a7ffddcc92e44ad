//! Converts Python arguments to Rust values, so that an argument of the wrong type raises a
//! `gradmill.Error` that names it.

use std::collections::HashMap;

use gradmill::{Config, DType, InitOptions, KVStore, Key, Mode, TableOptions, Transfer};
use gradmill_common::table::{Expiry, Retention};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};

use crate::calls::{InvalidError, exception};
use crate::numpy;
use crate::optimizer::Optimizer;

pub(crate) type Object<'py> = Bound<'py, PyAny>;
pub(crate) type List<'py> = Vec<Object<'py>>;

/// Extracts the argument called `name`.
pub(crate) fn read<'py, T>(name: &str, value: &Object<'py>) -> PyResult<T>
where
    T: FromPyObjectOwned<'py>,
{
    value.extract::<T>().map_err(|error| {
        let error: PyErr = error.into();
        InvalidError::new_err(format!("{name}: {}", error.value(value.py())))
    })
}

/// Parses the string argument called `name`.
pub(crate) fn parse<T: std::str::FromStr<Err = gradmill::Error>>(
    name: &str,
    value: &Object<'_>,
) -> PyResult<T> {
    read::<String>(name, value)?.parse().map_err(exception)
}

/// Converts strings and integers to keys. A `bool` is refused, although Python counts it as an
/// integer.
pub(crate) fn keys(keys: &[Object<'_>]) -> PyResult<Vec<Key>> {
    let key = |key: &Object<'_>| {
        if key.is_instance_of::<PyString>() {
            return read::<String>("key", key).map(Key::from);
        }
        match key.extract::<i64>() {
            Ok(number) if !key.is_instance_of::<PyBool>() => Ok(number.into()),
            _ => Err(InvalidError::new_err(format!(
                "a key is a string or a 64-bit integer, not {}",
                key.repr()?.to_string().chars().take(80).collect::<String>()
            ))),
        }
    };
    keys.iter().map(key).collect()
}

pub(crate) fn optional_keys(list: Option<List<'_>>) -> PyResult<Option<Vec<Key>>> {
    list.as_deref().map(keys).transpose()
}

/// Converts a key to a Python string or integer.
pub(crate) fn key_object<'py>(py: Python<'py>, key: &Key) -> PyResult<Object<'py>> {
    Ok(match key {
        Key::Number(number) => number.into_pyobject(py)?.into_any(),
        Key::Name(name) => PyString::new(py, name).into_any(),
        other => PyString::new(py, &other.to_string()).into_any(),
    })
}

/// Returns the name that NumPy and PyTorch use for `dtype`.
pub(crate) fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F64 => "float64",
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        _ => "float32",
    }
}

/// Returns the configuration from the environment, overridden by `settings`.
pub(crate) fn config(settings: HashMap<String, String>) -> Config {
    settings.into_iter().fold(Config::from_env(), |config, (name, value)| config.with(name, value))
}

/// Reads one list of row ids for each key. `_rows.py` has made each list a contiguous NumPy array
/// of int64 or uint64.
pub(crate) fn ids(keys: &[Key], lists: &[Object<'_>]) -> PyResult<Vec<Vec<u64>>> {
    let read = |(key, list)| {
        numpy::ids(list)?
            .ok_or_else(|| InvalidError::new_err(format!("key {key}: ids must be integers")))
    };
    keys.iter().zip(lists).map(read).collect()
}

/// The options of one push or pull.
pub(crate) struct TransferOptions {
    priority: Priority,
    weight: f64,
    is_exact: bool,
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
        Ok(Self { priority, weight: read("weight", &weight)?, is_exact: false })
    }

    /// Returns the options for a transfer that is a collective. See `Transfer::exact`.
    pub(crate) fn exact(weight: f64) -> Self {
        Self { priority: Priority::All(0), weight, is_exact: true }
    }

    /// Returns a transfer on `kv` with these options.
    pub(crate) fn on<'a>(&'a self, kv: &'a KVStore) -> Transfer<'a> {
        let transfer = match &self.priority {
            Priority::All(priority) => kv.transfer().priority(*priority),
            Priority::Each(priorities) => kv.transfer().priorities(priorities),
        };
        (if self.is_exact { transfer.exact() } else { transfer }).weight(self.weight)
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
