//! Converts Python arguments to Rust values, so that an argument of the wrong type raises a
//! `gradmill.Error` that names it.

use std::collections::HashMap;

use gradmill::{Config, DType, Key};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::calls::{InvalidError, exception};
use crate::numpy;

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
