//! Reads arguments, so that one of the wrong type is a `gradmill.Error` that names it.

use std::collections::HashMap;

use gradmill::{Config, Key};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::calls::{InvalidError, exception};

pub(crate) type Object<'py> = Bound<'py, PyAny>;

pub(crate) fn read<'py, T>(name: &str, value: &Object<'py>) -> PyResult<T>
where
    T: FromPyObjectOwned<'py>,
{
    value.extract::<T>().map_err(|error| {
        let error: PyErr = error.into();
        InvalidError::new_err(format!("{name}: {}", error.value(value.py())))
    })
}

pub(crate) fn parse<T: std::str::FromStr<Err = gradmill::Error>>(
    name: &str,
    value: &Object<'_>,
) -> PyResult<T> {
    read::<String>(name, value)?.parse().map_err(exception)
}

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

pub(crate) fn key_object<'py>(py: Python<'py>, key: &Key) -> PyResult<Object<'py>> {
    Ok(match key {
        Key::Number(number) => number.into_pyobject(py)?.into_any(),
        Key::Name(name) => PyString::new(py, name).into_any(),
        other => PyString::new(py, &other.to_string()).into_any(),
    })
}

/// The environment, with `settings` on top.
pub(crate) fn config(settings: HashMap<String, String>) -> Config {
    settings.into_iter().fold(Config::from_env(), |config, (name, value)| config.with(name, value))
}
