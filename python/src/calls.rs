//! Runs blocking calls into the library: it releases the GIL, lets Ctrl-C interrupt the wait, and
//! turns errors into the package's exceptions.

use std::cell::Cell;

use gradmill::{CallName, Error};
use gradmill_common::blocking::interruptibly;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pyo3::import_exception!(gradmill._errors, CheckpointError);
pyo3::import_exception!(gradmill._errors, FinishedError);
pyo3::import_exception!(gradmill._errors, InvalidError);
pyo3::import_exception!(gradmill._errors, JobError);
pyo3::import_exception!(gradmill._errors, NoCheckpointError);
pyo3::import_exception!(gradmill._errors, NoGradientError);
pyo3::import_exception!(gradmill._errors, NotFiniteError);
pyo3::import_exception!(gradmill._errors, RoundError);
pyo3::import_exception!(gradmill._errors, SnapshotError);
pyo3::import_exception!(gradmill._errors, TableFullError);
pyo3::import_exception!(gradmill._errors, NoNewVersionError);
mod base {
    pyo3::import_exception!(gradmill._errors, Error);
}

thread_local! {
    /// The exception that Python code, such as a signal handler or a schedule, has raised during
    /// the current call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Keeps an exception from a Python callback, so that `blocking` can raise it or make it the cause
/// of the current call's error.
pub(crate) fn remember(error: PyErr) {
    RAISED.set(Some(error));
}

/// A context manager. Inside it, logs and errors describe this thread's waits by the name of the
/// user's call.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Calling {
    name: String,
    guard: Mutex<Option<CallName>>,
}

#[pymethods]
impl Calling {
    #[new]
    fn new(name: String) -> Self {
        Self { name, guard: Mutex::default() }
    }

    /// See `CallName::mark_helper_thread`.
    #[staticmethod]
    fn mark_helper_thread() {
        CallName::mark_helper_thread();
    }

    fn __enter__(&self) {
        *self.guard.lock() = Some(CallName::set(&self.name));
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        *self.guard.lock() = None;
    }
}

static WHILE_WAITING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Makes every thread that waits for a store call `chore` now and then. Only the first `chore` that
/// is given is kept.
#[pyfunction]
pub(crate) fn while_waiting(py: Python<'_>, chore: Py<PyAny>) {
    WHILE_WAITING.get_or_init(py, || chore);
}

fn do_chores(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    WHILE_WAITING.get(py).map_or(Ok(()), |chore| chore.call0(py).map(drop))
}

/// Runs a call that may block, without the GIL.
///
/// An exception that Python code has raised meanwhile is raised as it is if it is no `Exception`
/// (such as `KeyboardInterrupt`), or if the call has no error of its own. Otherwise it becomes the
/// cause of the call's error.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> gradmill::Result<T> + Send,
) -> PyResult<T> {
    let is_interrupted =
        || Python::try_attach(|py| do_chores(py).map_err(remember).is_err()) == Some(true);
    let result = py.detach(|| interruptibly(is_interrupted, call));
    match (result, RAISED.take()) {
        (_, Some(raised)) if !raised.is_instance_of::<pyo3::exceptions::PyException>(py) => {
            Err(raised)
        }
        (Err(Error::Interrupted) | Ok(_), Some(raised)) => Err(raised),
        (result, cause) => result.map_err(|error| {
            let error = exception(error);
            error.set_cause(py, cause);
            error
        }),
    }
}

/// Converts an error to the matching exception of `gradmill._errors`.
pub(crate) fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Config { .. }
        | Error::Invalid(_)
        | Error::UnknownKey { .. }
        | Error::NoSuchKey { .. }
        | Error::AlreadyInitialized { .. }
        | Error::Mismatch { .. }
        | Error::Conflict { .. }
        | Error::PartialGroup { .. }
        | Error::Closed => InvalidError::new_err(message),
        Error::NoGradient { .. } => NoGradientError::new_err(message),
        Error::NotFinite { .. } | Error::StepNotFinite { .. } => NotFiniteError::new_err(message),
        Error::Skipped { .. } | Error::StepSkipped { .. } | Error::Collective { .. } => {
            RoundError::new_err(message)
        }
        Error::TableFull { rows, .. } => TableFullError::new_err((message, rows)),
        Error::Checkpoint(_) | Error::HalfPushed { .. } => CheckpointError::new_err(message),
        Error::NoCheckpoint(_) => NoCheckpointError::new_err(message),
        Error::SnapshotGone { .. } => SnapshotError::new_err(message),
        Error::NoNewVersion { .. } => NoNewVersionError::new_err(message),
        Error::Finished => FinishedError::new_err(message),
        Error::Job(_) | Error::Expelled { .. } => JobError::new_err(message),
        _ => base::Error::new_err(message),
    }
}
