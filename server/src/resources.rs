//! What the stores of one shard have in common.

use std::sync::Arc;

use gradmill_common::device::Device;
use gradmill_common::storage::Storage;

use crate::budget::Budget;

#[derive(Clone)]
pub(crate) struct Resources {
    pub(crate) device: &'static dyn Device,
    /// The pool of host memory. Each thread has its own.
    pub(crate) host: Storage,
    pub(crate) budget: Arc<Budget>,
    /// Whether a backup will want to know of each change.
    pub(crate) is_replicated: bool,
}

impl Resources {
    /// Where dense keys are kept.
    pub(crate) fn storage(&self) -> &Storage {
        if self.device.context().is_host() { &self.host } else { self.device.storage() }
    }
}
