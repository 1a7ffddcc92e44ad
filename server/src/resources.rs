//! What the stores of one shard have in common.

use std::sync::Arc;

use gradmill_common::device::{Context, Device};
use gradmill_common::storage::Storage;

use crate::budget::Budget;

/// Past this, freed blocks go back to the allocator, where the next gradients can be received into them.
const POOL_BYTES: usize = 8 << 20;

/// One thread's pools of host memory.
#[derive(Debug, Clone)]
pub struct Pools {
    /// For all that replies lend. Workers on the same host may map it.
    pub(crate) values: Storage,
    pub(crate) private: Storage,
}

impl Default for Pools {
    fn default() -> Self {
        let pool = || {
            let storage = Storage::new(Context::Cpu);
            storage.set_pool_limit(POOL_BYTES);
            storage
        };
        Self { values: pool(), private: pool() }
    }
}

pub(crate) struct Resources {
    pub(crate) device: &'static dyn Device,
    pub(crate) host: Pools,
    pub(crate) budget: Arc<Budget>,
    /// Whether a backup will want to know of each change.
    pub(crate) is_replicated: bool,
}

impl Resources {
    /// Where the weights of dense keys are kept, and the sums that become weights.
    pub(crate) fn weights(&self) -> &Storage {
        if self.device.context().is_host() { &self.host.values } else { self.device.storage() }
    }

    /// Where their optimizers' state is kept.
    pub(crate) fn state(&self) -> &Storage {
        if self.device.context().is_host() { &self.host.private } else { self.device.storage() }
    }
}
