//! What the stores of one shard have in common.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gradmill_common::device::{Context, Device};
use gradmill_common::storage::Storage;

use crate::budget::{Account, Allowance, Budget};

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
    shard: u32,
    has_backup: AtomicBool,
}

impl Resources {
    pub(crate) fn new(
        shard: u32,
        device: &'static dyn Device,
        host: Pools,
        budget: Arc<Budget>,
    ) -> Self {
        Self { device, host, budget, shard, has_backup: AtomicBool::new(false) }
    }

    pub(crate) fn open_account(&self) -> Arc<Account> {
        self.budget.open_account(self.shard)
    }

    pub(crate) fn allow(&self, allowance: Allowance) {
        self.budget.allow(self.shard, allowance);
    }

    /// Whether a backup wants to know of each change. It is set before the first bucket is copied to one.
    pub(crate) fn has_backup(&self) -> bool {
        self.has_backup.load(Ordering::Relaxed)
    }

    pub(crate) fn set_has_backup(&self, has_backup: bool) {
        self.has_backup.store(has_backup, Ordering::Relaxed);
    }

    /// Where the weights of dense keys are kept, and the sums that become weights.
    pub(crate) fn weights(&self) -> &Storage {
        if self.device.context().is_host() { &self.host.values } else { self.device.storage() }
    }

    /// Where their optimizers' state is kept.
    pub(crate) fn state(&self) -> &Storage {
        if self.device.context().is_host() { &self.host.private } else { self.device.storage() }
    }
}
