//! The dependency engine: it runs operations in parallel, in the order that their data requires.
//!
//! An operation declares the variables that it reads and writes. On each variable, operations run
//! in the order in which they were pushed: a read waits for earlier writes, and a write waits for
//! all earlier operations.
//!
//! If an operation fails or panics, the error stays on the variables that it writes. Later
//! operations that use those variables are skipped and pass the error on, until a wait raises it.
//! Each error is raised only once.
//!
//! On a GPU an operation is complete once its work is queued on a stream. Events on the memory of
//! its variables keep the same order there.

mod bulk;
mod op;
mod operator;
mod pool;
mod profile;
#[cfg(test)]
mod random_programs;
mod task;
#[cfg(test)]
mod tests;
mod var;

use std::sync::{Arc, LazyLock};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

pub use self::op::{Op, Property};
pub use self::operator::Operator;
use self::pool::Pools;
pub use self::profile::Profile;
use self::profile::Profiler;
#[doc(hidden)]
pub use self::task::catch_panic;
use self::task::{Body, Task};
pub use self::task::{Completion, Ticket};
pub use self::var::Var;
#[doc(hidden)]
pub use self::var::{Fault, WaitGuard};
use crate::blocking::block_on;
use crate::{Error, Result, gpu};

/// Work on fewer bytes than this costs less than handing it to another thread.
#[doc(hidden)]
pub const SMALL_BYTES: usize = 64 << 10;

/// A handle to an engine. Clones share it, and its threads end after the last one is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

/// The state that all handles to an engine share.
struct Shared {
    /// `None` in the naive engine.
    pools: Option<Pools>,
    status: Mutex<Status>,
    /// Notified when the last pending operation completes.
    idle: Condvar,
    profiler: Profiler,
}

/// The engine's counts of operations, its outstanding errors, and whether it is running.
#[derive(Default)]
struct Status {
    /// The number of operations pushed so far, which is also the latest sequence number.
    pushed: u64,
    /// The number of operations that have been pushed and are not complete.
    pending: usize,
    /// Errors that `wait_all` may have to raise.
    faults: Vec<Fault>,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Running,
    Stopped,
    ShutDown,
}

impl Engine {
    /// The engine that arrays and stores use. It has a thread for each core.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Engine> =
            LazyLock::new(|| Engine::threaded(crate::blocking::cores()));
        &GLOBAL
    }

    /// An engine with up to `threads` threads for ordinary work. The threads start on demand.
    pub fn threaded(threads: usize) -> Self {
        Self::with_pools(Some(Pools::new(threads)))
    }

    /// An engine that runs each operation to completion inside the push. It tracks no dependencies,
    /// so only one thread may use it. It serves as a reference, and for debugging.
    pub fn naive() -> Self {
        Self::with_pools(None)
    }

    fn with_pools(pools: Option<Pools>) -> Self {
        Self(Arc::new(Shared {
            pools,
            status: Mutex::default(),
            idle: Condvar::new(),
            profiler: Profiler::default(),
        }))
    }

    /// Queues an operation that is complete when `body` returns.
    pub fn push(&self, op: Op, body: impl FnOnce() -> Result<()> + Send + 'static) {
        if bulk::accepts(self, &op) {
            bulk::add(op, Box::new(body));
        } else {
            bulk::flush();
            self.submit_sync(op, body);
        }
    }

    /// Queues an operation that is complete when its [`Completion`] is finished, on any thread.
    pub fn push_async(&self, op: Op, body: impl FnOnce(Ticket) + Send + 'static) {
        bulk::flush();
        Task::submit(self, op, Box::new(body));
    }

    /// Queues one run of a reusable operator.
    pub fn push_operator(&self, operator: &Operator, priority: i32) {
        let body = operator.body.clone();
        self.push_async(operator.op.clone().priority(priority), move |ticket| body(ticket));
    }

    /// Runs `on_deleted` after every earlier use of `var`, even a failed one. Later operations that
    /// use a clone of `var` fail.
    pub fn delete(&self, var: Var, on_deleted: impl FnOnce() + Send + 'static) {
        self.push(Op::new("delete").writes([&var]).property(Property::DeleteVar), move || {
            var.mark_deleted();
            on_deleted();
            Ok(())
        });
    }

    /// Waits until `op` may run, so that the caller can do the operation's work itself and then
    /// finish the returned completion. If one of the variables carries an error, raises that error
    /// instead.
    #[doc(hidden)]
    pub fn acquire(&self, op: Op) -> Result<Completion> {
        bulk::flush();
        for guard in op.uses.iter().filter_map(|(var, _)| var.guard()) {
            guard.check()?;
        }
        let name = op.name;
        let (sender, receiver) = oneshot::channel();
        let body: Body = Box::new(|ticket| drop(sender.send(ticket.start())));
        Task::submit(self, op.by_caller(), body);
        let completion = block_on(receiver).map_err(|_| stopped_error(name))?;
        match completion.raise_inherited() {
            None => Ok(completion),
            Some(error) => {
                completion.finish(Ok(()));
                Err(error)
            }
        }
    }

    /// Waits for the writes of `var` that were pushed so far, and raises its error.
    pub fn wait_for(&self, var: &Var) -> Result<()> {
        self.acquire(Op::new("wait").reads([var]))?.finish(Ok(()));
        Ok(())
    }

    /// Waits until nothing is pending, in the engine or on a GPU. Raises the oldest outstanding
    /// error and clears the rest. An operation or an updater must not call this, because it would
    /// wait for itself.
    pub fn wait_all(&self) -> Result<()> {
        bulk::flush();
        let mut status = self.0.status.lock();
        self.0.idle.wait_while(&mut status, |status| status.pending > 0);
        status.faults.sort_by_key(Fault::sequence);
        let errors: Vec<_> = status.faults.drain(..).filter_map(|fault| fault.raise()).collect();
        drop(status);
        let gpu_result = gpu::wait_for_all();
        match errors.into_iter().next() {
            Some(oldest) => Err(oldest),
            None => gpu_result,
        }
    }

    /// Collects up to `size` consecutive plain [`push`](Self::push)es of this thread into one
    /// operation, and returns the previous size. 0, the default, turns that off.
    ///
    /// The batch is queued when it is full, or when this thread pushes anything else, waits or
    /// ends. One failure abandons the rest of its batch and marks all of the batch's outputs.
    pub fn set_bulk_size(&self, size: usize) -> usize {
        bulk::set_size(self, size)
    }

    /// Waits until nothing is pending, and ends the threads, as is needed before a fork. Until
    /// [`start`](Self::start), operations fail.
    pub fn stop(&self) {
        bulk::flush();
        let mut status = self.0.status.lock();
        self.0.idle.wait_while(&mut status, |status| status.pending > 0);
        if status.state == State::Running {
            status.state = State::Stopped;
        }
        drop(status);
        if let Some(pools) = &self.0.pools {
            pools.join();
        }
    }

    /// Undoes [`stop`](Self::stop).
    pub fn start(&self) {
        let mut status = self.0.status.lock();
        if status.state == State::Stopped {
            status.state = State::Running;
        }
    }

    /// Shuts the engine down permanently. Every operation that has not started fails without
    /// running, except for deletions.
    pub fn shutdown(&self) {
        self.0.status.lock().state = State::ShutDown;
    }

    /// Starts to record every operation. After a pause, this adds to what was recorded before.
    pub fn start_profiling(&self) {
        self.0.profiler.set_recording(true);
    }

    /// Stops recording, and keeps what was recorded.
    pub fn pause_profiling(&self) {
        self.0.profiler.set_recording(false);
    }

    /// Takes what has been recorded so far.
    pub fn take_profile(&self) -> Profile {
        self.0.profiler.take()
    }

    /// Submits an operation that is complete when `body` returns, bypassing the bulk.
    fn submit_sync(&self, op: Op, body: impl FnOnce() -> Result<()> + Send + 'static) {
        let name = op.name;
        let body = move |ticket: Ticket| {
            let completion = ticket.start();
            completion.finish(catch_panic(name, body).flatten());
        };
        Task::submit(self, op, Box::new(body));
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.pools.is_some() { "Engine(threaded)" } else { "Engine(naive)" })
    }
}

fn stopped_error(name: &'static str) -> Error {
    Error::Operation { name, problem: "did not run, as the engine is stopped".into() }
}
