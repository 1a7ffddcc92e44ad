//! Opens read-only stores: readers, checkpoints and snapshots. `_readers.py` documents these
//! functions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gradmill::{KVStore, Reader};
use pyo3::prelude::*;

use crate::arguments::{Object, config, read};
use crate::calls::{InvalidError, blocking};
use crate::exit;
use crate::store::Store;

#[pyfunction]
pub(crate) fn connect(
    py: Python<'_>,
    scheduler: Option<&str>,
    settings: HashMap<String, String>,
) -> PyResult<Store> {
    open(py, || {
        let mut config = config(settings);
        if let Some(scheduler) = scheduler {
            config = Reader::with_scheduler(config, scheduler)?;
        }
        KVStore::read_only(&config)
    })
}

#[pyfunction]
pub(crate) fn open_checkpoint(
    py: Python<'_>,
    name: Object<'_>,
    settings: HashMap<String, String>,
) -> PyResult<Store> {
    let name = read::<String>("name", &name)?;
    open(py, || KVStore::open_checkpoint(&name, &config(settings)))
}

#[pyfunction]
pub(crate) fn snapshot(
    py: Python<'_>,
    reader: &Store,
    after: Object<'_>,
    timeout: Object<'_>,
) -> PyResult<Store> {
    let timeout = read::<Option<f64>>("timeout", &timeout)?.map(Duration::try_from_secs_f64);
    let timeout =
        timeout.transpose().map_err(|error| InvalidError::new_err(format!("timeout: {error}")))?;
    // Every version is past a negative step, so a negative `after` is the same as none.
    let after = read::<Option<i64>>("after", &after)?.and_then(|after| after.try_into().ok());
    Ok(Store::wrap(Arc::new(reader.call(py, |kv| kv.snapshot(after, timeout))?)))
}

#[pyfunction]
pub(crate) fn step_of(py: Python<'_>, snapshot: &Store) -> PyResult<u64> {
    snapshot.call(py, |kv| kv.latest_step())
}

#[pyfunction]
pub(crate) fn has_lost_job(py: Python<'_>, reader: &Store) -> bool {
    reader.call(py, |kv| Ok(kv.has_lost_job())).unwrap_or(false)
}

#[pyfunction]
pub(crate) fn connect_to_next_job(py: Python<'_>, reader: &Store) -> PyResult<Store> {
    Ok(Store::wrap(Arc::new(reader.call(py, KVStore::connect_to_next_job)?)))
}

fn open(
    py: Python<'_>,
    open: impl FnOnce() -> gradmill::Result<KVStore> + Send,
) -> PyResult<Store> {
    exit::claim_process()?;
    Ok(Store::wrap(Arc::new(blocking(py, open)?)))
}
