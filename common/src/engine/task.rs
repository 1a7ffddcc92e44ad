//! The life of one operation: queued, ready, started, complete.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::profile::Span;
use super::var::{Access, Fault, Var, Waiter};
use super::{Engine, Op, Property, State, stopped_error};
use crate::blocking::block_on;
use crate::{Error, Result};

pub(super) type Body = Box<dyn FnOnce(Ticket) + Send>;

/// An operation that has been pushed, with its body.
pub(super) struct Task {
    engine: Engine,
    pub(super) op: Op,
    /// The operation's place in the order of pushing.
    pub(super) sequence: u64,
    /// The number of accesses that have not been granted, plus one until all have been requested.
    ungranted: AtomicUsize,
    body: Mutex<Option<Body>>,
}

impl Task {
    /// Requests the operation's variables, and starts the operation if all of them are free.
    pub(super) fn submit(engine: &Engine, mut op: Op, body: Body) {
        op.deduplicate();
        // All variables are requested under one lock, so that they all see operations in the same
        // order. Threads that push at the same time then cannot create a cycle.
        let mut status = engine.0.status.lock();
        status.pushed += 1;
        status.pending += 1;
        let task = Arc::new(Self {
            engine: engine.clone(),
            sequence: status.pushed,
            ungranted: AtomicUsize::new(op.uses.len() + 1),
            body: Mutex::new(Some(body)),
            op,
        });
        if engine.0.pools.is_none() {
            drop(status);
            return task.run_to_completion();
        }
        let granted =
            task.op.uses.iter().filter(|(var, access)| var.request(&task, *access)).count();
        let is_stopped = status.state != State::Running;
        drop(status);

        // An operation that has to wait passes any wait guard on to its outputs.
        if granted < task.op.uses.len()
            && let Some(guard) = task.op.uses.iter().find_map(|(var, _)| var.guard())
        {
            let written = task.op.uses.iter().filter(|(_, access)| *access == Access::Write);
            for (var, _) in written {
                var.guard_waits(guard.clone());
            }
        }
        if task.grant(granted + 1) {
            let eager = matches!(task.op.property, Property::Async | Property::DeleteVar);
            if eager || task.op.small || is_stopped { task.run(None) } else { task.dispatch() }
        }
    }

    /// Counts granted accesses, and returns whether they were the last.
    fn grant(&self, accesses: usize) -> bool {
        self.ungranted.fetch_sub(accesses, Ordering::AcqRel) == accesses
    }

    /// Hands a ready task to its thread pool.
    fn dispatch(self: Arc<Self>) {
        match &self.engine.clone().0.pools {
            // A `by_caller` task only wakes a waiting thread, so it bypasses the pool, whose
            // threads may all be busy.
            Some(pools) if !self.op.by_caller => pools.queue(self),
            _ => self.run(None),
        }
    }

    /// Runs a task of the naive engine, and waits until it is complete.
    fn run_to_completion(self: Arc<Self>) {
        if self.op.by_caller {
            return self.run(None);
        }
        let (notify, completed) = oneshot::channel();
        self.run(Some(notify));
        let _closed = block_on(completed);
    }

    /// Runs the body, unless the operation must fail or be skipped. `notify` is dropped when the
    /// operation is complete.
    pub(super) fn run(self: Arc<Self>, notify: Option<oneshot::Sender<()>>) {
        let Some(body) = self.body.lock().take() else { return };
        let Op { name, property, essential, .. } = self.op;
        let vars = || self.op.uses.iter().map(|(var, _)| var);
        let inherited = vars().filter_map(Var::fault).min_by_key(Fault::sequence);
        let refusal = if property == Property::DeleteVar || essential {
            None
        } else if vars().any(Var::is_deleted) {
            Some(Error::Operation { name, problem: "uses a deleted variable".into() })
        } else {
            (self.engine.0.status.lock().state != State::Running).then(|| stopped_error(name))
        };
        let skip = inherited.is_some()
            && !essential
            && !matches!(property, Property::NoSkip | Property::DeleteVar);

        let completion =
            Completion { task: self, inherited, span: None, finished: false, _notify: notify };
        match refusal {
            Some(error) => completion.finish(Err(error)),
            None if skip => completion.finish(Ok(())),
            // Unwinding drops the completion, which fails the operation.
            None => drop(catch_panic(name, || body(Ticket(completion)))),
        }
    }

    /// Releases the task's variables, and dispatches the tasks that become ready.
    fn release(&self) {
        if self.engine.0.pools.is_none() {
            return;
        }
        let mut granted = Vec::new();
        for (var, _) in &self.op.uses {
            var.release(&mut granted);
        }
        for task in granted {
            task.wake();
        }
    }
}

impl Waiter for Task {
    fn wake(self: Arc<Self>) {
        if self.grant(1) {
            self.dispatch();
        }
    }
}

/// The right to run an asynchronous operation, whose variables are ready.
#[derive(Debug)]
#[must_use = "dropping a ticket fails its operation"]
pub struct Ticket(Completion);

impl Ticket {
    /// Call this before touching the data. A profile shows the operation from here on.
    pub fn start(mut self) -> Completion {
        self.0.span = self.0.task.engine.0.profiler.begin(self.0.task.op.name);
        self.0
    }
}

/// Holds the variables of a running operation until it is finished.
#[must_use = "dropping a completion fails its operation"]
pub struct Completion {
    task: Arc<Task>,
    /// The oldest error that was on the operation's variables when it became ready to run.
    inherited: Option<Fault>,
    span: Option<Span>,
    finished: bool,
    /// The naive engine waits for this channel to close, which happens when the completion is
    /// dropped.
    _notify: Option<oneshot::Sender<()>>,
}

impl Completion {
    /// Completes the operation. An error goes onto its written variables.
    pub fn finish(mut self, result: Result<()>) {
        self.complete(result);
    }

    /// Like `finish`, but also returns the operation's own fault, for a caller that wants to report
    /// the error in another way.
    #[doc(hidden)]
    pub fn finish_with_fault(mut self, result: Result<()>) -> Option<Fault> {
        self.complete(result)
    }

    pub(super) fn raise_inherited(&self) -> Option<Error> {
        self.inherited.as_ref()?.raise()
    }

    fn complete(&mut self, result: Result<()>) -> Option<Fault> {
        self.finished = true;
        let Task { engine: Engine(engine), op, sequence, .. } = &*self.task;
        if let Some(span) = self.span.take() {
            engine.profiler.end(span);
        }
        let own = result.err().map(|error| Fault::new(*sequence, error));
        for (var, _) in op.uses.iter().filter(|(_, access)| *access == Access::Write) {
            var.record_write(own.as_ref().or(self.inherited.as_ref()));
        }
        self.task.release();

        let mut status = engine.status.lock();
        if let Some(fault) = &own {
            // `wait_all` needs only the oldest error, and the errors that it must clear from
            // variables. Dropping the others keeps the list short.
            status.faults.retain(Fault::is_outstanding);
            let oldest = status.faults.iter().map(Fault::sequence).min();
            status.faults.retain(|fault| fault.is_shared() || Some(fault.sequence()) == oldest);
            status.faults.push(fault.clone());
        }
        status.pending -= 1;
        if status.pending == 0 {
            engine.idle.notify_all();
        }
        own
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if !self.finished {
            let problem = if std::thread::panicking() { "panicked" } else { "was never finished" };
            self.complete(Err(Error::Operation {
                name: self.task.op.name,
                problem: problem.into(),
            }));
        }
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Completion").field(&self.task.op.name).finish()
    }
}

/// Runs a user's code, and turns its panic into an error.
pub fn catch_panic<T>(name: &'static str, body: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::Operation { name, problem: format!("panicked: {message}") }
    })
}
