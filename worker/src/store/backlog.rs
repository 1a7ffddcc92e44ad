//! Bounds what a worker has in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The bytes of the calls in flight. A push that nobody waits for could otherwise run ahead of the
/// servers until memory is gone.
#[derive(Debug, Default)]
pub(super) struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    const BUDGET_BYTES: usize = 256 << 20;

    /// What the bookkeeping for one key's call costs, roughly.
    const OVERHEAD_BYTES: usize = 1 << 10;

    pub(super) fn is_empty(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) > Self::BUDGET_BYTES
    }

    pub(super) fn claim(&self, keys: usize, bytes: usize) -> Claim {
        let bytes = bytes + keys * Self::OVERHEAD_BYTES;
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Claim { backlog: self.0.clone(), bytes }
    }
}

/// One call's share of the [`Backlog`].
pub(super) struct Claim {
    backlog: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.backlog.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
