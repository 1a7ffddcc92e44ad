//! The host memory that a server's weights and optimizer state take, and its limit.

mod pages;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::BytesMut;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

pub(crate) use self::pages::PAGE_BYTES;
use self::pages::{Supply, zeros};

#[derive(Debug)]
pub(crate) struct Budget {
    /// The server's, and the part of it that is for this budget.
    limit: usize,
    part: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    used: usize,
    pages: Supply,
}

/// What one bucket has of a budget. Dropping it gives that back.
#[derive(Debug)]
pub(crate) struct Account {
    budget: Arc<Budget>,
    /// It changes only under the budget's lock.
    bytes: AtomicUsize,
}

impl Budget {
    /// One of so many equal `parts` of a server's limit.
    pub(crate) fn new(limit: usize, parts: usize) -> Arc<Self> {
        Arc::new(Self { limit, part: limit / parts, state: Mutex::default() })
    }

    pub(crate) fn open_account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), bytes: AtomicUsize::new(0) })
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
        match more <= self.budget.part - state.used {
            true => Ok(()),
            false => Err(Error::MemoryLimit { bytes: self.budget.limit }),
        }
    }

    fn book(&self, state: &mut State, bytes: usize) {
        state.used = state.used - self.bytes.swap(bytes, Ordering::Relaxed) + bytes;
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.book(&mut self.budget.state.lock(), 0);
    }
}
