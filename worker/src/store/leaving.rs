//! The ways in which a worker leaves a job: closing, aborting, and being dropped. Dropping a worker
//! that has not been closed counts as an abort.

use std::sync::atomic::Ordering;

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result};

use super::{Pending, Worker};
use crate::CallName;
use crate::client::Call;

/// The maximum length of the reason for an abort, which goes to every node and into every log.
const MAX_REASON_BYTES: usize = 4096;

/// The progress of `close`, kept so that an interrupted or repeated call can pick it up.
#[derive(Debug)]
pub(super) enum Leaving {
    UnderWay(Pending),
    Over(Result<()>),
}

impl Worker {
    /// Sets whether `close` waits for the other workers. By default it does.
    pub fn set_barrier_before_exit(&self, wait: bool) {
        self.barrier_before_exit.store(wait, Ordering::Relaxed);
    }

    /// Does the first half of `close`: lets the job go on without this worker, and waits until all
    /// workers have got that far. The worker can still pull afterwards.
    ///
    /// Does nothing and returns false if `close` is set not to wait, or if a `clip_norm` group has
    /// been pushed only in part.
    #[doc(hidden)]
    pub fn linger(&self) -> Result<bool> {
        let _name = CallName::set("close");
        let catalog = self.catalog.lock();
        if !self.barrier_before_exit.load(Ordering::Relaxed)
            || catalog.check_no_open_group().is_err()
        {
            return Ok(false);
        }
        let pending = self.call(Call::Linger, catalog.entries().map(|entry| &entry.turn));
        drop(catalog);
        pending.output().map(|_| true)
    }

    /// Does the work of `close` through a shared reference, for a store that several threads use.
    /// Other calls fail afterwards, but this one may be repeated: it resumes an interrupted wait,
    /// and returns the same result.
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
            // A reader has no pushes to lose, so a failure of the job is not an error of its
            // `close`.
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
        let has_found_loop = self.check_has_found_loop();
        let catalog = self.catalog.lock();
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

    /// Returns whether `close` or `abort` has been called.
    #[doc(hidden)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Does the work of `abort` through a shared reference, for a store that several threads use.
    /// Returns the job's failure, which may come from a server before the scheduler announces it,
    /// or `None` if the job had already ended well.
    #[doc(hidden)]
    pub fn fail_job(&self, reason: String) -> Option<Error> {
        self.blame(NodeId::worker(self.rank()), reason)
    }

    /// Aborts this worker, and names `node` as the cause. If `node` is another node, the job fails
    /// whatever `GRADMILL_ON_WORKER_LOSS` says.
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
