//! The verbs on tables that neither read nor write arrays of the caller.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::arguments::{self, List, Object};
use crate::calls::exception;
use crate::store::Store;

/// The ids, the rows and the next cursor.
type Batch<'py> = (Bound<'py, PyByteArray>, Bound<'py, PyByteArray>, Option<u64>);

#[pyfunction]
pub(crate) fn delete_rows(
    py: Python<'_>,
    store: &Store,
    keys: List<'_>,
    ids: List<'_>,
) -> PyResult<()> {
    let keys = arguments::keys(&keys)?;
    let ids = arguments::ids(&keys, &ids)?;
    store.call(py, |kv| kv.delete_rows(keys, &ids[..]))
}

#[pyfunction]
pub(crate) fn count_rows(py: Python<'_>, store: &Store, key: Object<'_>) -> PyResult<u64> {
    let keys = arguments::keys(&[key])?;
    store.call(py, |kv| kv.count_rows(&keys[0]))
}

#[pyfunction]
pub(crate) fn count_rounds(py: Python<'_>, store: &Store, key: &str) -> PyResult<u64> {
    store.call(py, |kv| kv.count_rounds(&key.into()))
}

#[pyfunction]
pub(crate) fn set_rate_factor(
    py: Python<'_>,
    store: &Store,
    key: &str,
    factor: f64,
) -> PyResult<()> {
    store.call(py, |kv| kv.set_rate_factor(&key.into(), factor))
}

#[pyfunction]
pub(crate) fn scan_rows<'py>(
    py: Python<'py>,
    store: &Store,
    key: Object<'_>,
    cursor: u64,
) -> PyResult<Batch<'py>> {
    let keys = arguments::keys(&[key])?;
    let batch = store.call(py, |kv| kv.scan_rows_from(&keys[0], cursor))?;
    let snapshot = batch.rows.snapshot().map_err(exception)?;
    let rows = snapshot.lend(gradmill::Context::Cpu).map_err(exception)?;
    Ok((
        PyByteArray::new(py, bytemuck::cast_slice(&batch.ids)),
        PyByteArray::new(py, &rows),
        batch.next,
    ))
}
