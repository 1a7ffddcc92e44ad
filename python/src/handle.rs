//! Python's handle on a call in flight, and the work that remains when a call ends.

use std::collections::BTreeSet;
use std::sync::Arc;

use gradmill::{Delivery, Error, Key, Pending};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::arrays::WriteBacks;
use crate::calls::{RoundError, blocking};
use crate::exit;

/// Collects the keys of pushes that missed their quorum, until the user asks for them.
pub(crate) type Dropped = Arc<Mutex<BTreeSet<Key>>>;

#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Handle {
    /// The call, or `None` while a thread is waiting for it and once it is over.
    state: Mutex<Option<Waiting>>,
    dropped: Dropped,
}

struct Waiting {
    pending: Pending,
    write_backs: WriteBacks,
}

impl Handle {
    pub(crate) fn new(pending: Pending, write_backs: WriteBacks, dropped: &Dropped) -> Self {
        Self { state: Mutex::new(Some(Waiting { pending, write_backs })), dropped: dropped.clone() }
    }
}

#[pymethods]
impl Handle {
    /// Waits for the call. If the wait is interrupted, or refused because a `clip_norm` group is
    /// pushed only in part, it may be repeated. Only one thread at a time may call this.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        exit::claim_process()?;
        let Some(mut waiting) = self.state.lock().take() else { return Ok(()) };
        let mut is_over = false;
        let delivery = blocking(py, || {
            let result = waiting.pending.wait_unless_interrupted()?;
            is_over = !matches!(result, Err(Error::PartialGroup { .. }));
            result
        });
        if !is_over {
            *self.state.lock() = Some(waiting);
            return delivery.map(drop);
        }
        deliver(py, delivery, &waiting.write_backs, &self.dropped)
    }
}

/// Runs the write-backs of a finished call, and records its dropped keys. The write-backs also run
/// after a skipped round, because the outputs then hold valid weights.
pub(crate) fn deliver(
    py: Python<'_>,
    delivery: PyResult<Delivery>,
    write_backs: &WriteBacks,
    dropped: &Dropped,
) -> PyResult<()> {
    if delivery.as_ref().err().is_none_or(|error| error.is_instance_of::<RoundError>(py)) {
        write_backs.run(py)?;
    }
    dropped.lock().extend(delivery?.dropped);
    Ok(())
}
