//! Converts the arguments and the result of the call that begins an iteration of a loop of steps.

use gradmill::{InheritedState, Iteration};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::calls::remember;

/// The step's number, whether this worker is a newcomer that has just taken its place, and the
/// state that it has inherited.
pub(crate) type PyIteration<'py> = (Option<u64>, bool, Option<Bound<'py, PyBytes>>);

/// Wraps the Python function `save`, so that it can act as a `gradmill::SaveState`.
pub(crate) fn state_saver(save: Py<PyAny>) -> impl FnMut(bool) -> gradmill::Result<Vec<u8>> + Send {
    move |is_whole: bool| {
        Python::attach(|py| {
            let state = save
                .call1(py, (is_whole,))
                .and_then(|state| Ok(state.extract::<PyBackedBytes>(py)?.to_vec()));
            state.map_err(|error| {
                let message = format!("the state of the loop cannot be saved: {error}");
                remember(error);
                gradmill::Error::Invalid(message)
            })
        })
    }
}

pub(crate) fn to_py_iteration(py: Python<'_>, iteration: Iteration) -> PyIteration<'_> {
    let Iteration { number, inherited_state } = iteration;
    let state = match &inherited_state {
        Some(InheritedState::State(state)) => Some(PyBytes::new(py, state)),
        _ => None,
    };
    (number, inherited_state.is_some(), state)
}
