//! Counts the bytes that a worker has in flight, so that plain pushes can be held back when there
//! are too many.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The total size of the calls in flight. Without a limit on it, pushes that nobody waits for could
/// run ahead of the servers until memory runs out.
#[derive(Debug, Default)]
pub(super) struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    const BUDGET_BYTES: usize = 256 << 20;

    /// The approximate memory cost of tracking one key in a call.
    const OVERHEAD_BYTES: usize = 1 << 10;

    pub(super) fn is_empty(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) > Self::BUDGET_BYTES
    }

    /// Counts a call on `keys` keys with `bytes` of data, until the returned claim is dropped.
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
