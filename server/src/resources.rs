//! What the stores of one shard share: the device, the pools of host memory and the server's memory
//! budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gradmill_common::device::{Context, Device};
use gradmill_common::storage::Storage;

use crate::budget::{Account, Allowance, Budget};

/// How much freed memory a pool keeps. Beyond this, freed blocks go back to the allocator, where
/// the next gradients can be received into them.
const POOL_BYTES: usize = 8 << 20;

/// One thread's pools of host memory.
#[derive(Debug, Clone)]
pub struct Pools {
    /// Memory for everything that replies lend. Workers on the same host may map it.
    pub(crate) values: Storage,
    /// Memory that workers never map, such as optimizer state and scratch copies.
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

    /// Opens an account in the server's budget for one of this shard's buckets.
    pub(crate) fn open_account(&self) -> Arc<Account> {
        self.budget.open_account(self.shard)
    }

    /// Sets how much of the server's budget this shard may use.
    pub(crate) fn allow(&self, allowance: Allowance) {
        self.budget.allow(self.shard, allowance);
    }

    /// Whether the stores must record each change for a backup. This is set before the first bucket
    /// is copied to the backup.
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

    /// Where the optimizer state of dense keys is kept.
    pub(crate) fn state(&self) -> &Storage {
        if self.device.context().is_host() { &self.host.private } else { self.device.storage() }
    }
}
