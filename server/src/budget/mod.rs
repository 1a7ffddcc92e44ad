//! The host memory that a server's weights and optimizer state take, and its limit.

mod pages;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::BytesMut;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

pub(crate) use self::pages::PAGE_BYTES;
use self::pages::{Supply, zeros};

#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    state: Mutex<State>,
    /// By all charges.
    charged: AtomicUsize,
}

#[derive(Debug, Default)]
struct State {
    /// By shard.
    shards: BTreeMap<u32, Share>,
    /// By all shards, and by those that the server serves.
    used: usize,
    served: usize,
    pages: Supply,
}

#[derive(Debug, Default, Clone, Copy)]
struct Share {
    bytes: usize,
    allowance: Allowance,
}

/// How far a shard may grow.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) enum Allowance {
    /// Until the server is full.
    #[default]
    Whole,
    /// Also only until the shards that it serves take half of that, as the other half is for backups.
    Half,
    /// As far as its primary does, since a backup cannot refuse a change. The scheduler spreads backups evenly,
    /// and starts none that would not fit.
    Backup,
}

/// What one bucket has of a budget. Dropping it gives that back.
#[derive(Debug)]
pub(crate) struct Account {
    budget: Arc<Budget>,
    shard: u32,
    /// It changes only under the budget's lock.
    bytes: AtomicUsize,
}

/// Memory that keeps an earlier version, for a reader or a save. It takes no room from training, and its
/// owner gives it up if the budget is overdrawn.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default(), charged: AtomicUsize::new(0) })
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.charged.fetch_add(bytes, Ordering::Relaxed);
        Charge { budget: self.clone(), bytes: AtomicUsize::new(bytes) }
    }

    /// Whether the charges are more than the room that the accounts leave. Even a full server has a sixteenth of
    /// its limit for them, so that it can still be read.
    pub(crate) fn is_overdrawn(&self) -> bool {
        let charged = self.charged.load(Ordering::Relaxed);
        charged > self.limit / 16 && charged > self.limit.saturating_sub(self.state.lock().used)
    }

    pub(crate) fn open_account(self: &Arc<Self>, shard: u32) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), shard, bytes: AtomicUsize::new(0) })
    }

    pub(crate) fn allow(&self, shard: u32, allowance: Allowance) {
        self.state.lock().change(shard, |share| share.allowance = allowance);
    }
}

impl State {
    fn change(&mut self, shard: u32, change: impl FnOnce(&mut Share)) {
        let share = self.shards.entry(shard).or_default();
        let served =
            |share: &Share| if share.allowance == Allowance::Backup { 0 } else { share.bytes };
        let before = *share;
        change(share);
        self.used = self.used - before.bytes + share.bytes;
        self.served = self.served - served(&before) + served(share);
    }
}

impl Account {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Books `bytes` in all, for memory that comes from elsewhere.
    pub(crate) fn resize(&self, bytes: usize) -> Result<()> {
        if bytes != self.bytes() {
            let mut state = self.budget.state.lock();
            self.check(&state, bytes.saturating_sub(self.bytes()))?;
            self.book(&mut state, bytes);
        }
        Ok(())
    }

    /// Takes over up to `bytes` of another account of the same budget.
    pub(crate) fn take_over(&self, other: &Self, bytes: usize) {
        let (mut state, bytes) = (self.budget.state.lock(), bytes.min(other.bytes()));
        other.book(&mut state, other.bytes() - bytes);
        self.book(&mut state, self.bytes() + bytes);
    }

    /// A page of zeros.
    pub(crate) fn take(&self, bytes: usize) -> Result<BytesMut> {
        let mut state = self.budget.state.lock();
        self.check(&state, bytes)?;
        let page = if bytes == PAGE_BYTES { state.pages.take()? } else { zeros(bytes)? };
        self.book(&mut state, self.bytes() + bytes);
        Ok(page)
    }

    pub(crate) fn give_back(&self, page: BytesMut) {
        let mut state = self.budget.state.lock();
        self.book(&mut state, self.bytes() - page.len());
        state.pages.spare.extend((page.len() == PAGE_BYTES).then_some(page));
    }

    fn check(&self, state: &State, more: usize) -> Result<()> {
        let limit = self.budget.limit;
        let room = match state.shards.get(&self.shard).copied().unwrap_or_default().allowance {
            Allowance::Whole => limit.saturating_sub(state.used),
            Allowance::Half => (limit / 2).saturating_sub(state.served),
            Allowance::Backup => usize::MAX,
        };
        match more <= room {
            true => Ok(()),
            false => Err(Error::MemoryLimit { bytes: limit }),
        }
    }

    fn book(&self, state: &mut State, bytes: usize) {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        state.change(self.shard, |share| share.bytes = share.bytes - before + bytes);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.book(&mut self.budget.state.lock(), 0);
    }
}

impl Charge {
    pub(crate) fn set(&self, bytes: usize) {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        self.budget.charged.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.budget.is_overdrawn()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
