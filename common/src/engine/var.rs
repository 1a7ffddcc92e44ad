//! Variables. Each tracks the operations that hold it or are queued for it, and the error that it
//! carries.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Result};

/// How an operation uses a variable, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    /// Exclusive like `Write`, but leaves no error and no new version on the variable.
    OrderOnly,
    Write,
}

/// A task, as the variables that it queues for see it.
pub(super) trait Waiter: Send + Sync + 'static {
    /// Tells the task that it has got an access for which it had queued. No variable may be locked,
    /// because the task may start.
    fn wake(self: Arc<Self>);
}

/// A token that stands for some data when an operation declares what it uses. Clones are the same
/// variable.
#[derive(Clone, Default)]
pub struct Var(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The tasks that are waiting for access, in the order of pushing.
    queue: VecDeque<(Arc<dyn Waiter>, Access)>,
    /// The number of tasks that have been granted access and are not complete.
    holders: usize,
    /// Whether the current holder has exclusive access.
    exclusive: bool,
    version: u64,
    fault: Option<Fault>,
    deleted: bool,
    guard: Option<WaitGuard>,
}

impl State {
    fn try_grant(&mut self, access: Access) -> bool {
        let exclusive = access != Access::Read;
        let granted = self.holders == 0 || !(exclusive || self.exclusive);
        if granted {
            self.holders += 1;
            self.exclusive = exclusive;
        }
        granted
    }
}

impl Var {
    /// A variable at version 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of writes that have completed, failed and skipped ones included.
    pub fn version(&self) -> u64 {
        self.0.lock().version
    }

    /// Raises the error that is on the variable now, without waiting.
    pub fn check(&self) -> Result<()> {
        self.fault().and_then(|fault| fault.raise()).map_or(Ok(()), Err)
    }

    /// Returns the error that is on the variable now. Unlike [`check`](Self::check), this does not
    /// clear the error.
    #[doc(hidden)]
    pub fn error(&self) -> Option<Error> {
        self.fault()?.error.lock().clone()
    }

    /// Makes every wait for this variable check `guard` first, for as long as the variable is busy.
    /// An operation that has to queue for the variable passes the guard on to the variables that it
    /// writes.
    #[doc(hidden)]
    pub fn guard_waits(&self, guard: WaitGuard) {
        let mut state = self.0.lock();
        state.guard = (state.holders > 0).then_some(guard);
    }

    pub(super) fn guard(&self) -> Option<WaitGuard> {
        self.0.lock().guard.clone()
    }

    /// Returns an id that all clones share, and that no other live variable has.
    #[doc(hidden)]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        self.0.lock().fault.clone().filter(Fault::is_outstanding)
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.0.lock().deleted
    }

    pub(super) fn mark_deleted(&self) {
        self.0.lock().deleted = true;
    }

    /// Grants `task` its access and returns true, or else queues the task and returns false.
    pub(super) fn request(&self, task: &Arc<impl Waiter>, access: Access) -> bool {
        let mut state = self.0.lock();
        let granted = state.queue.is_empty() && state.try_grant(access);
        if !granted {
            state.queue.push_back((task.clone(), access));
        }
        granted
    }

    /// Counts a completed write, and replaces the variable's error with `fault`.
    pub(super) fn record_write(&self, fault: Option<&Fault>) {
        let mut state = self.0.lock();
        state.version += 1;
        state.fault = fault.cloned();
    }

    /// Ends one access. Queued tasks that get their access as a result are added to `granted`.
    pub(super) fn release(&self, granted: &mut Vec<Arc<dyn Waiter>>) {
        let mut state = self.0.lock();
        state.holders -= 1;
        while let Some(&(_, access)) = state.queue.front()
            && state.try_grant(access)
        {
            granted.extend(state.queue.pop_front().map(|(task, _)| task));
        }
        if state.holders == 0 {
            state.guard = None;
        }
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Var({:#x}, version {})", self.id(), self.version())
    }
}

/// A check that refuses a wait which would deadlock, because only the waiting thread could end it.
#[doc(hidden)]
#[derive(Clone)]
pub struct WaitGuard(pub Arc<dyn Fn() -> Result<()> + Send + Sync>);

impl WaitGuard {
    pub fn check(&self) -> Result<()> {
        self.0()
    }
}

impl fmt::Debug for WaitGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WaitGuard")
    }
}

/// An error that propagates from variable to variable. All those variables share one `Fault`, so
/// the error is raised only once.
#[derive(Debug, Clone)]
pub struct Fault {
    sequence: u64,
    error: Arc<Mutex<Option<Error>>>,
}

impl Fault {
    pub(super) fn new(sequence: u64, error: Error) -> Self {
        Self { sequence, error: Arc::new(Mutex::new(Some(error))) }
    }

    /// Takes the error off every variable that carries it. Returns `None` if it has been raised
    /// before.
    pub fn raise(&self) -> Option<Error> {
        self.error.lock().take()
    }

    /// The place of the failed operation in the order of pushing.
    pub(super) fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Whether the error has not been raised yet.
    pub(super) fn is_outstanding(&self) -> bool {
        self.error.lock().is_some()
    }

    /// Whether another handle exists, through which the error could still be raised.
    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.error) > 1
    }
}
