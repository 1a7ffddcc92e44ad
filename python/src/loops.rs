//! The iterations of loops of steps, and the letters to replacements. `_steps.py` and
//! `_handover.py` use these.

use gradmill::{Inheritance, Iteration, Loop, Stage};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::calls::{InvalidError, remember};
use crate::store::Store;

const STAGES: [(&str, Stage); 3] =
    [("before", Stage::Before), ("committed", Stage::Committed), ("ended", Stage::Ended)];

/// The step's number, whether this worker is a newcomer that has just taken its place, and the
/// state that it has inherited.
pub(crate) type PyIteration<'py> = (Option<u64>, bool, Option<Bound<'py, PyBytes>>);

/// Begins an iteration by calling `begin`. `save` is a Python function that acts as a
/// `gradmill::SaveState`.
pub(crate) fn begin_iteration<'py>(
    py: Python<'py>,
    store: &Store,
    (total, parts, is_new): (u64, Option<u32>, bool),
    save: Py<PyAny>,
    begin: impl FnOnce(&gradmill::KVStore, Loop, gradmill::SaveState<'_>) -> gradmill::Result<Iteration>
    + Send,
) -> PyResult<PyIteration<'py>> {
    let mut save = |is_whole: bool| {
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
    };
    let Iteration { number, inheritance } =
        store.call(py, |kv| begin(kv, Loop { total, parts, is_new }, &mut save))?;
    let state = match &inheritance {
        Some(Inheritance::State(state)) => Some(PyBytes::new(py, state)),
        _ => None,
    };
    Ok((number, inheritance.is_some(), state))
}

#[pyfunction]
pub(crate) fn ask_donors<'py>(
    py: Python<'py>,
    store: &Store,
    stage: &str,
    number: u64,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let stage = stage_named(stage)?;
    let letter = store.call(py, |kv| kv.ask_donors(stage, number))?;
    Ok(letter.map(|letter| PyBytes::new(py, &letter)))
}

#[pyfunction]
pub(crate) fn wanted_letters(py: Python<'_>, store: &Store) -> PyResult<Vec<(&'static str, u64)>> {
    let named =
        |(stage, number)| Some((STAGES.iter().find(|(_, known)| *known == stage)?.0, number));
    store.call(py, |kv| Ok(kv.wanted_letters().into_iter().filter_map(named).collect()))
}

#[pyfunction]
pub(crate) fn post_letter(
    py: Python<'_>,
    store: &Store,
    stage: &str,
    number: u64,
    letter: PyBackedBytes,
) -> PyResult<()> {
    let stage = stage_named(stage)?;
    store.call(py, |kv| {
        kv.post_letter(stage, number, letter.to_vec().into());
        Ok(())
    })
}

fn stage_named(name: &str) -> PyResult<Stage> {
    let found = STAGES.iter().find(|(known, _)| *known == name);
    found.map(|(_, stage)| *stage).ok_or_else(|| InvalidError::new_err("there is no such stage"))
}
