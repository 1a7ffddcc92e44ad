//! The life of one operation: queued, ready, started, complete.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::profile::Span;
use super::var::{Access, Fault, Var};
use super::{Engine, Op, Property, State, halted};
use crate::blocking::block_on;
use crate::{Error, Result};

pub(super) type Body = Box<dyn FnOnce(Ticket) + Send>;

pub(super) struct Task {
    engine: Engine,
    pub(super) op: Op,
    pub(super) sequence: u64,
    /// Accesses not yet granted, and one more until all have been requested.
    missing: AtomicUsize,
    body: Mutex<Option<Body>>,
}

impl Task {
    pub(super) fn submit(engine: &Engine, mut op: Op, body: Body) {
        op.deduplicate();
        // Requesting all variables under one lock gives them the same order of operations, so
        // threads that push at once cannot make a cycle.
        let mut ledger = engine.0.ledger.lock();
        ledger.pushed += 1;
        ledger.pending += 1;
        let task = Arc::new(Self {
            engine: engine.clone(),
            sequence: ledger.pushed,
            missing: AtomicUsize::new(op.uses.len() + 1),
            body: Mutex::new(Some(body)),
            op,
        });
        if engine.0.pools.is_none() {
            drop(ledger);
            return task.run_to_completion();
        }
        let granted =
            task.op.uses.iter().filter(|(var, access)| var.request(&task, *access)).count();
        let halted = ledger.state != State::Running;
        drop(ledger);

        if granted < task.op.uses.len()
            && let Some(guard) = task.op.uses.iter().find_map(|(var, _)| var.guard())
        {
            let written = task.op.uses.iter().filter(|(_, access)| *access == Access::Write);
            written.for_each(|(var, _)| var.guard_waits(guard.clone()));
        }
        if task.grant(granted + 1) {
            let eager = matches!(task.op.property, Property::Async | Property::DeleteVar);
            if eager || task.op.small || halted { task.run(None) } else { task.dispatch() }
        }
    }

    /// Counts granted accesses, and returns whether they were the last.
    fn grant(&self, accesses: usize) -> bool {
        self.missing.fetch_sub(accesses, Ordering::AcqRel) == accesses
    }

    fn dispatch(self: Arc<Self>) {
        match &self.engine.clone().0.pools {
            // A waiter must be woken even if every thread of the pool is busy.
            Some(pools) if !self.op.by_caller => pools.queue(self),
            _ => self.run(None),
        }
    }

    fn run_to_completion(self: Arc<Self>) {
        if self.op.by_caller {
            return self.run(None);
        }
        let (notify, completed) = oneshot::channel();
        self.run(Some(notify));
        let _closed = block_on(completed);
    }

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
            (self.engine.0.ledger.lock().state != State::Running).then(|| halted(name))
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

    /// Gives up its variables, and dispatches what becomes ready.
    fn release(&self) {
        if self.engine.0.pools.is_none() {
            return;
        }
        let mut granted = Vec::new();
        for (var, _) in &self.op.uses {
            var.release(&mut granted);
        }
        granted.into_iter().filter(|task| task.grant(1)).for_each(Task::dispatch);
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
    inherited: Option<Fault>,
    span: Option<Span>,
    finished: bool,
    /// Closes when this is dropped, which is what the naive engine waits for.
    _notify: Option<oneshot::Sender<()>>,
}

impl Completion {
    /// Completes the operation. An error goes onto its written variables.
    pub fn finish(mut self, result: Result<()>) {
        self.complete(result);
    }

    /// As `finish`, for a caller that wants to report the error by another way.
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

        let mut ledger = engine.ledger.lock();
        if let Some(fault) = &own {
            // `wait_all` needs the oldest error, and those that it must clear from variables.
            ledger.faults.retain(Fault::is_outstanding);
            let oldest = ledger.faults.iter().map(Fault::sequence).min();
            ledger.faults.retain(|fault| fault.is_shared() || Some(fault.sequence()) == oldest);
            ledger.faults.push(fault.clone());
        }
        ledger.pending -= 1;
        if ledger.pending == 0 {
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
