//! Tracks which threads use a store, and whether they are all waiting for it.
//!
//! The scheduler's deadlock detection relies on this: a worker can only be part of a deadlock if
//! none of its threads is free to make another call.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use gradmill_common::Result;
use parking_lot::Mutex;

use crate::client::Callers;

/// What the stores know about one thread of the process.
#[derive(Debug, Default)]
struct Thread {
    /// The name of the user's call that the thread is in, if that call consists of several calls to
    /// the store.
    call: Mutex<Option<Arc<str>>>,
    /// Whether the thread only ever calls the store while another thread waits for it to, as
    /// autograd's threads do.
    is_helper: AtomicBool,
}

thread_local! {
    // Thread-locals are already destroyed when an exit handler runs, so every access may fail.
    static THIS_THREAD: Arc<Thread> = Arc::default();
}

/// A guard that makes logs and errors describe this thread's waits by the name of the user's call,
/// until the guard is dropped.
#[doc(hidden)]
#[derive(Debug)]
#[must_use]
pub struct CallName(Option<Arc<Thread>>);

impl CallName {
    /// Names the current call. Inside another named call this has no effect, since the user has
    /// made only the outer one.
    pub fn set(name: &str) -> Self {
        let Ok(thread) = THIS_THREAD.try_with(Arc::clone) else { return Self(None) };
        if thread.call.lock().is_some() {
            return Self(None);
        }
        *thread.call.lock() = Some(name.into());
        Self(Some(thread))
    }

    /// Records that this thread never makes a call of its own accord, and so cannot end a deadlock.
    pub fn mark_helper_thread() {
        let _exiting =
            THIS_THREAD.try_with(|thread| thread.is_helper.store(true, Ordering::Relaxed));
    }

    /// Returns the name of the user's call that this thread is in, if one has been set.
    pub(crate) fn current() -> Option<Arc<str>> {
        THIS_THREAD.try_with(|thread| thread.call.lock().clone()).ok().flatten()
    }
}

impl Drop for CallName {
    fn drop(&mut self) {
        if let Some(thread) = &self.0 {
            *thread.call.lock() = None;
        }
    }
}

/// The threads that have used one store.
#[derive(Debug, Clone, Default)]
pub(crate) struct Threads(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    /// The number of live [`Busy`] guards. Each stands for something other than a known thread that
    /// may still make a call.
    busy: AtomicUsize,
}

#[derive(Debug, Default)]
struct State {
    /// The threads that have called the store. Some may have exited.
    known: Vec<Weak<Thread>>,
    /// The threads that are blocked in [`Threads::wait`].
    waiting: Vec<Weak<Thread>>,
}

/// A guard that keeps the store from counting as blocked, whatever its threads do.
#[doc(hidden)]
#[derive(Debug)]
pub struct Busy(Threads);

impl Threads {
    /// Registers the current thread as a user of the store.
    pub(crate) fn add_current(&self) {
        let this = this_thread();
        let known = &mut self.0.state.lock().known;
        if !known.iter().any(|thread| thread.ptr_eq(&this)) {
            known.retain(|thread| thread.strong_count() > 0);
            known.push(this);
        }
    }

    pub(crate) fn busy(&self) -> Busy {
        self.0.busy.fetch_add(1, Ordering::SeqCst);
        Busy(self.clone())
    }

    /// Blocks this thread until `future`, a call of the store, is ready. Meanwhile the thread
    /// counts as waiting.
    pub(crate) fn wait<F: Future>(&self, future: F) -> Result<F::Output> {
        self.add_current();
        let this = this_thread();
        self.0.state.lock().waiting.push(this.clone());
        let output = gradmill_common::blocking::wait(future);
        let waiting = &mut self.0.state.lock().waiting;
        if let Some(index) = waiting.iter().position(|thread| thread.ptr_eq(&this)) {
            waiting.remove(index);
        }
        output
    }

    /// Reports whether all of the store's threads are blocked, and in which call.
    pub(crate) fn observe(&self) -> Callers {
        let State { known, waiting } = &*self.0.state.lock();
        let is_free = |thread: &Weak<Thread>| {
            thread.upgrade().is_some_and(|thread| !thread.is_helper.load(Ordering::Relaxed))
                && !waiting.iter().any(|waiter| waiter.ptr_eq(thread))
        };
        Callers {
            are_blocked: !waiting.is_empty()
                && !known.iter().any(is_free)
                && self.0.busy.load(Ordering::SeqCst) == 0,
            call: waiting.iter().find_map(|thread| thread.upgrade()?.call.lock().clone()),
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.busy.fetch_sub(1, Ordering::SeqCst);
    }
}

fn this_thread() -> Weak<Thread> {
    THIS_THREAD.try_with(Arc::downgrade).unwrap_or_default()
}
