//! Runs a server with hooks that are Python functions. `_hooks.py` converts their arguments to
//! those that users see.

use std::collections::HashMap;

use gradmill::{Context, HookError, Hooks, NDArray, Role, StoreType, UpdateCall};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

use crate::arguments::{config, key_object};
use crate::arrays::copies;
use crate::calls::{blocking, exception};
use crate::exit::claim_process;

/// Returns the default mode of the keys of a store of this type, or `None` if it joins no job.
#[pyfunction]
pub(crate) fn job_mode(store_type: &str) -> PyResult<Option<String>> {
    let store_type: StoreType = store_type.parse().map_err(exception)?;
    Ok(store_type.job_mode.map(|mode| mode.to_string()))
}

/// Returns whether `DMLC_ROLE` makes this process a server or the scheduler.
#[pyfunction]
pub(crate) fn is_server_role(settings: HashMap<String, String>) -> PyResult<bool> {
    Ok(config(settings).role().map_err(exception)? != Role::Worker)
}

#[pyfunction]
pub(crate) fn run_server(
    py: Python<'_>,
    settings: HashMap<String, String>,
    update: Option<Py<PyAny>>,
    control: Option<Py<PyAny>>,
) -> PyResult<()> {
    claim_process()?;
    let mut hooks = Hooks::new();
    if let Some(update) = update {
        hooks = hooks.updater(updater(move |py| Ok(update.clone_ref(py))));
    }
    if let Some(control) = control {
        hooks = hooks.controller(move |call| {
            with_python(|py| {
                let arguments = (call.id, PyBytes::new(py, call.body), call.worker, call.server);
                control.call1(py, arguments)?.extract(py)
            })
        });
    }
    let config = config(settings);
    blocking(py, || gradmill::run_server(&config, hooks))
}

/// Wraps a Python function as an updater. The function gets copies of the arrays, which it may
/// keep.
///
/// `find` returns the function, or Python's `None` once nobody could see the update any more. The
/// weights are then left as they are.
pub(crate) fn updater(
    find: impl Fn(Python<'_>) -> PyResult<Py<PyAny>> + Send,
) -> impl FnMut(UpdateCall<'_>) -> Result<(), HookError> + Send {
    move |call| {
        let bytes = |array: &NDArray| array.snapshot()?.lend(Context::Cpu);
        let gradient = bytes(call.gradient)?;
        let weights = bytes(call.weights)?;
        let dtype = call.weights.dtype().to_string();
        let updated = with_python(|py| {
            let update = find(py)?;
            if update.is_none(py) {
                return Ok(Vec::new());
            }
            let [gradient, weights] =
                [&gradient, &weights].map(|bytes| PyByteArray::new(py, bytes));
            let key = key_object(py, call.key)?;
            let shape = call.weights.shape();
            let arguments = (key, gradient, weights, dtype, shape, call.round, call.offset);
            copies(&[], &[update.bind(py).call1(arguments)?])
        })?;
        Ok(updated.iter().try_for_each(|updated| call.weights.copy_from(updated))?)
    }
}

/// Runs a hook with the GIL. If it raises, the traceback is printed here, because the workers get
/// only the exception's text.
fn with_python<T>(hook: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, HookError> {
    let result = Python::try_attach(|py| {
        hook(py).map_err(|error| {
            error.display(py);
            error.to_string()
        })
    });
    Ok(result.ok_or("Python is shutting down")??)
}
