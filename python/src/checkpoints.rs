//! `save` and `load`. `_store.py` documents them.

use bytes::Bytes;
use gradmill::{Error, Save, Selection};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arguments::{self, List, Object, read};
use crate::calls::blocking;
use crate::exit;
use crate::store::Store;

/// The user's `extra`, the decoded attachment, and a warning.
type Loaded = (Vec<u8>, Option<Py<PyAny>>, Option<String>);

/// A save that has been started.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Saving(gradmill::Saving);

#[pymethods]
impl Saving {
    /// Starts a save. `attachment` is the bytes, and whether each rank keeps its own.
    #[new]
    fn new(
        py: Python<'_>,
        store: &Store,
        name: Object<'_>,
        extra: Object<'_>,
        attachment: (PyBackedBytes, bool),
        is_delta: bool,
        is_async: bool,
    ) -> PyResult<Self> {
        let name = read::<String>("name", &name)?;
        let extra = Bytes::from_owner(read::<PyBackedBytes>("extra", &extra)?);
        let (attachment, is_attachment_own) = attachment;
        let attachment = Bytes::from_owner(attachment);
        let save = Save { extra, attachment, is_attachment_own, is_delta, is_async };
        store.call(py, |kv| kv.save_with(&name, save)).map(Self)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        exit::claim_process()?;
        blocking(py, || self.0.wait())
    }
}

/// Loads a checkpoint. `decode` is called with its attachment, and fails the load if it raises.
#[pyfunction]
pub(crate) fn load(
    py: Python<'_>,
    store: &Store,
    name: Object<'_>,
    keys: Option<List<'_>>,
    is_strict: bool,
    optional: Vec<String>,
    decode: Option<Py<PyAny>>,
) -> PyResult<Loaded> {
    let name = read::<String>("name", &name)?;
    let keys = arguments::optional_keys(keys)?;
    let decoded = Mutex::new(None);
    let on_attachment = |attachment: &[u8]| {
        let Some(decode) = &decode else { return Ok(()) };
        let attempt = Python::try_attach(|py| {
            let refused = |error: PyErr| Error::Checkpoint(error.value(py).to_string());
            *decoded.lock() = Some(decode.call1(py, (attachment,)).map_err(refused)?);
            Ok(())
        });
        attempt.unwrap_or(Err(Error::Interrupted))
    };
    let optional = optional.into_iter().map(Into::into).collect();
    let selection = Selection { keys, is_strict, optional };
    let loaded = store.call(py, |kv| kv.load_with(&name, selection, Some(&on_attachment)))?;
    Ok((loaded.extra, decoded.into_inner(), loaded.warning))
}
