//! The letters that donors send to replacements. Both `_handover.py` files use these.

use gradmill::Stage;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::calls::InvalidError;
use crate::store::Store;

const STAGES: [(&str, Stage); 3] =
    [("before", Stage::Before), ("committed", Stage::Committed), ("ended", Stage::Ended)];

/// Asks the other workers for their state at this stage of step `number`, and returns the first
/// letter that one of them sends.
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

/// Returns the stage and step of each letter that a replacement has asked this worker for.
#[pyfunction]
pub(crate) fn wanted_letters(py: Python<'_>, store: &Store) -> PyResult<Vec<(&'static str, u64)>> {
    let named =
        |(stage, number)| Some((STAGES.iter().find(|(_, known)| *known == stage)?.0, number));
    store.call(py, |kv| Ok(kv.wanted_letters().into_iter().filter_map(named).collect()))
}

/// Sends one of the wanted letters. An empty letter says that this worker cannot help.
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
