//! The ways out of a job: closing, aborting, and being dropped.

use std::sync::atomic::Ordering;

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result};

use super::{Pending, Worker};
use crate::CallName;
use crate::client::Call;

/// The reason for an abort goes to every node, and into every log.
const MAX_REASON_BYTES: usize = 4096;

#[derive(Debug)]
pub(super) enum Leaving {
    UnderWay(Pending),
    Over(Result<()>),
}

impl Worker {
    /// Whether `close` waits for the other workers, as it does by default.
    pub fn set_barrier_before_exit(&self, wait: bool) {
        self.barrier_before_exit.store(wait, Ordering::Relaxed);
    }

    /// The first half of `close`: the job goes on without this worker, which waits until all are that far.
    /// It can then still pull. Returns false, and does nothing, if `close` is not to wait.
    #[doc(hidden)]
    pub fn linger(&self) -> Result<bool> {
        let (_name, catalog) = (CallName::set("close"), self.catalog.lock());
        if !self.barrier_before_exit.load(Ordering::Relaxed)
            || catalog.check_no_open_group().is_err()
        {
            return Ok(false);
        }
        let pending = self.call(Call::Linger, catalog.entries().map(|entry| &entry.turn));
        drop(catalog);
        pending.output().map(|_| true)
    }

    /// What `close` does, for a store that several threads share. Later calls fail, but this one
    /// may be repeated: it then goes on waiting, and gives the same result.
    #[doc(hidden)]
    pub fn leave(&self) -> Result<()> {
        // A snapshot shares its reader's connections, and ends when it is dropped.
        if self.step.is_some() {
            return Ok(());
        }
        let mut leaving = self.leaving.lock();
        let saved = match self.finish_saving(false) {
            interrupted @ Err(Error::Interrupted) => return interrupted,
            saved => saved,
        };
        let leaving = leaving.get_or_insert_with(|| self.start_leaving());
        let result = match leaving {
            // A reader has no pushes to lose, so how the job has ended is no error of its own.
            Leaving::UnderWay(pending) if self.is_reader() => {
                pending.wait_unless_interrupted().map(drop)
            }
            Leaving::UnderWay(pending) => {
                pending.wait_unless_interrupted()?.and_then(|_| self.unclaimed.raise())
            }
            Leaving::Over(result) => result.clone(),
        };
        let result = result.and(saved);
        *leaving = Leaving::Over(result.clone());
        result
    }

    fn start_leaving(&self) -> Leaving {
        self.discard_step();
        let (has_found_loop, catalog) = (self.check_has_found_loop(), self.catalog.lock());
        if let Err(error) = has_found_loop.and(catalog.check_no_open_group()) {
            drop(catalog);
            self.fail_job(error.to_string());
            return Leaving::Over(Err(error));
        }
        self.closed.store(true, Ordering::Relaxed);
        let call =
            Call::Close { wait_for_others: self.barrier_before_exit.load(Ordering::Relaxed) };
        Leaving::UnderWay(self.call(call, catalog.entries().map(|entry| &entry.turn)))
    }

    /// Whether `close` or `abort` has been called.
    #[doc(hidden)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// What `abort` does, for a store that several threads share. Returns the job's failure, which
    /// a server may tell of before the scheduler does, unless the job had ended well.
    #[doc(hidden)]
    pub fn fail_job(&self, reason: String) -> Option<Error> {
        self.blame(NodeId::worker(self.rank()), reason)
    }

    /// If `node` is not this worker, the job fails whatever `GRADMILL_ON_WORKER_LOSS` says.
    pub(super) fn blame(&self, node: NodeId, mut reason: String) -> Option<Error> {
        self.closed.store(true, Ordering::Relaxed);
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        let ended = self.call(Call::Abort(Failure::Aborted { node, reason }), []).wait();
        ended.err().filter(|error| !matches!(error, Error::Closed))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !*self.closed.get_mut() && !self.is_reader() {
            let reason = if std::thread::panicking() {
                "it panicked"
            } else {
                "it dropped its store without calling close"
            };
            self.fail_job(reason.into());
        }
    }
}
