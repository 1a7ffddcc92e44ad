//! Accounts for the host memory that a server's weights and optimizer state take, and enforces its
//! limit.
//!
//! Each bucket has an [`Account`], which refuses to grow beyond its shard's [`Allowance`]. Memory
//! that keeps an earlier version is a [`Charge`] instead, which is never refused but may have to be
//! given up.

mod pages;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::BytesMut;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

pub(crate) use self::pages::PAGE_BYTES;
use self::pages::{PageSupply, zeros};

/// A server's memory limit and what is booked against it. All threads of the server usage one.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    state: Mutex<State>,
    /// The total bytes of all charges.
    charged: AtomicUsize,
}

#[derive(Debug, Default)]
struct State {
    /// By shard number.
    shards: BTreeMap<u32, ShardUsage>,
    /// The bytes that all shards have booked.
    used: usize,
    /// The bytes that are booked by the shards for which this server is the primary.
    served: usize,
    pages: PageSupply,
}

#[derive(Debug, Default, Clone, Copy)]
struct ShardUsage {
    bytes: usize,
    allowance: Allowance,
}

/// How far a shard may grow.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) enum Allowance {
    /// The shard may grow until the server is full.
    #[default]
    Whole,
    /// The shard may grow until the server's primary shards together take half of the limit. The
    /// other half is left for backups.
    Half,
    /// The shard may grow as far as its primary does, since a backup cannot refuse a change. The
    /// scheduler spreads backups evenly, and starts none that would not fit.
    Backup,
}

/// The memory that one bucket has booked in a budget. Dropping the account releases it.
#[derive(Debug)]
pub(crate) struct Account {
    budget: Arc<Budget>,
    shard: u32,
    /// The bytes that are booked. This changes only under the budget's lock.
    bytes: AtomicUsize,
}

/// Memory that keeps an earlier version, for a reader or a save. A charge takes no room from
/// training: accounts may grow regardless, and the charge's owner gives the memory up if the budget
/// is overdrawn.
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

    /// Whether the charges exceed the room that the accounts leave. Even a full server allows a
    /// sixteenth of its limit for charges, so that it can still be read.
    pub(crate) fn is_overdrawn(&self) -> bool {
        let charged = self.charged.load(Ordering::Relaxed);
        charged > self.limit / 16 && charged > self.limit.saturating_sub(self.state.lock().used)
    }

    pub(crate) fn open_account(self: &Arc<Self>, shard: u32) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), shard, bytes: AtomicUsize::new(0) })
    }

    pub(crate) fn allow(&self, shard: u32, allowance: Allowance) {
        self.state.lock().change(shard, |usage| usage.allowance = allowance);
    }
}

impl State {
    /// Changes one shard's entry, and keeps `used` and `served` in step with it.
    fn change(&mut self, shard: u32, change: impl FnOnce(&mut ShardUsage)) {
        let usage = self.shards.entry(shard).or_default();
        let served =
            |usage: &ShardUsage| if usage.allowance == Allowance::Backup { 0 } else { usage.bytes };
        let before = *usage;
        change(usage);
        self.used = self.used - before.bytes + usage.bytes;
        self.served = self.served - served(&before) + served(usage);
    }
}

impl Account {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Sets the account's total to `bytes`, for memory that the caller allocates itself. Fails if
    /// the growth does not fit.
    pub(crate) fn resize(&self, bytes: usize) -> Result<()> {
        if bytes != self.bytes() {
            let mut state = self.budget.state.lock();
            self.check(&state, bytes.saturating_sub(self.bytes()))?;
            self.book(&mut state, bytes);
        }
        Ok(())
    }

    /// Moves up to `bytes` from another account of the same budget to this one, with no check of
    /// the limit.
    pub(crate) fn take_over(&self, other: &Self, bytes: usize) {
        let mut state = self.budget.state.lock();
        let bytes = bytes.min(other.bytes());
        other.book(&mut state, other.bytes() - bytes);
        self.book(&mut state, self.bytes() + bytes);
    }

    /// Allocates and books a page of `bytes` zeros.
    pub(crate) fn take(&self, bytes: usize) -> Result<BytesMut> {
        let mut state = self.budget.state.lock();
        self.check(&state, bytes)?;
        let page = if bytes == PAGE_BYTES { state.pages.take()? } else { zeros(bytes)? };
        self.book(&mut state, self.bytes() + bytes);
        Ok(page)
    }

    /// Releases a page from [`take`](Self::take). A standard page is kept for reuse.
    pub(crate) fn give_back(&self, page: BytesMut) {
        let mut state = self.budget.state.lock();
        self.book(&mut state, self.bytes() - page.len());
        if page.len() == PAGE_BYTES {
            state.pages.spare.push(page);
        }
    }

    /// Fails if the shard's allowance has no room for `more` bytes.
    fn check(&self, state: &State, more: usize) -> Result<()> {
        let limit = self.budget.limit;
        let room = match state.shards.get(&self.shard).copied().unwrap_or_default().allowance {
            Allowance::Whole => limit.saturating_sub(state.used),
            Allowance::Half => (limit / 2).saturating_sub(state.served),
            Allowance::Backup => usize::MAX,
        };
        if more <= room { Ok(()) } else { Err(Error::MemoryLimit { bytes: limit }) }
    }

    /// Sets the account's total to `bytes`, with no check of the limit.
    fn book(&self, state: &mut State, bytes: usize) {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        state.change(self.shard, |usage| usage.bytes = usage.bytes - before + bytes);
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
        // When the charge shrinks, the difference wraps around, and adding it subtracts.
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
