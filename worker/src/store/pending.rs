//! [`Pending`], the handle of a call in flight. If the handle is dropped, the call's error and its
//! dropped keys are not lost: they are kept in [`Unclaimed`] for a later call to report.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use gradmill_common::engine::{Fault, WaitGuard};
use gradmill_common::key::Key;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Worker;
use crate::client::{Delivery, Output};
use crate::threads::Threads;

/// The first error and the dropped keys of calls whose results nobody took. A later call reports
/// them.
#[derive(Debug, Clone, Default)]
pub(super) struct Unclaimed(Arc<Mutex<UnclaimedResults>>);

#[derive(Debug, Default)]
struct UnclaimedResults {
    first_error: Option<Error>,
    /// The keys whose pushes came too late for their quorum.
    dropped: BTreeSet<Key>,
}

impl Unclaimed {
    pub(super) fn keep(&self, delivery: Delivery) {
        self.0.lock().dropped.extend(delivery.dropped);
    }

    fn keep_error(&self, error: Error) {
        self.0.lock().first_error.get_or_insert(error);
    }

    /// Returns the kept error, if there is one, and forgets it.
    pub(super) fn raise(&self) -> Result<()> {
        self.0.lock().first_error.take().map_or(Ok(()), Err)
    }

    /// Moves the dropped keys that have not been reported yet into `delivery`.
    fn add_to(&self, mut delivery: Delivery) -> Delivery {
        let mut dropped = std::mem::take(&mut self.0.lock().dropped);
        dropped.extend(delivery.dropped);
        delivery.dropped = dropped.into_iter().collect();
        delivery
    }
}

/// A result on its way to a [`Pending`]. If it is dropped before the `Pending` has taken it, the
/// result goes to `unclaimed`.
#[derive(Debug)]
struct Resolution {
    result: Option<Result<Output>>,
    /// The copy of the call's error that the engine has stored on the call's outputs.
    fault: Option<Fault>,
    unclaimed: Option<Unclaimed>,
}

impl Drop for Resolution {
    fn drop(&mut self) {
        match (self.result.take(), &self.unclaimed) {
            (Some(Ok(output)), Some(unclaimed)) => unclaimed.keep(output.delivery),
            (Some(Err(error)), Some(unclaimed)) => unclaimed.keep_error(error),
            _ => {}
        }
    }
}

/// The sending half of a [`Pending`].
#[derive(Debug)]
pub(super) struct Resolver {
    sender: oneshot::Sender<Resolution>,
    unclaimed: Option<Unclaimed>,
}

impl Resolver {
    /// Discards the result if nobody waits for it. This suits calls whose outcome is reported in
    /// another way, such as a plain push, for which the next call on its keys does that.
    pub(super) fn unattended(self) -> Self {
        Self { unclaimed: None, ..self }
    }

    pub(super) fn resolve(self, result: Result<Output>, fault: Option<Fault>) {
        let _nobody_waits =
            self.sender.send(Resolution { result: Some(result), fault, unclaimed: self.unclaimed });
    }
}

/// A call in flight. Block on it with [`wait`](Self::wait), or `.await` it on any runtime.
///
/// Dropping a `Pending` does not cancel the call. If the call then fails, the error is logged, and
/// returned by the next `flush` or by `close`.
#[derive(Debug)]
pub struct Pending {
    resolution: oneshot::Receiver<Resolution>,
    unclaimed: Unclaimed,
    threads: Threads,
    /// Checked at the first poll, to refuse a wait that could never end.
    guard: Option<WaitGuard>,
}

impl Pending {
    pub(super) fn new(worker: &Worker, guard: Option<WaitGuard>) -> (Resolver, Self) {
        let (sender, resolution) = oneshot::channel();
        let unclaimed = worker.unclaimed.clone();
        let threads = worker.driver.threads.clone();
        let resolver = Resolver { sender, unclaimed: Some(unclaimed.clone()) };
        (resolver, Self { resolution, unclaimed, threads, guard })
    }

    /// Returns a handle that is already complete, for a call that has nothing to wait for.
    pub(super) fn done(worker: &Worker) -> Self {
        let (resolver, pending) = Self::new(worker, None);
        resolver.resolve(Ok(Output::default()), None);
        pending
    }

    /// Blocks until the call is done.
    pub fn wait(mut self) -> Result<Delivery> {
        self.wait_unless_interrupted()?
    }

    /// Blocks until the call is done, and returns its result as the inner `Result`. The outer error
    /// means that the wait was interrupted: the call is still under way, and may be waited for
    /// again.
    #[doc(hidden)]
    pub fn wait_unless_interrupted(&mut self) -> Result<Result<Delivery>> {
        self.threads.clone().wait(self)
    }

    /// Like `wait`, but returns the call's whole output.
    pub(super) fn output(mut self) -> Result<Output> {
        self.output_unless_interrupted()?
    }

    pub(super) fn output_unless_interrupted(&mut self) -> Result<Result<Output>> {
        self.threads.clone().wait(std::future::poll_fn(|context| self.poll_output(context)))
    }

    fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<Result<Output>> {
        if let Some(guard) = self.guard.take() {
            guard.check()?;
        }
        let Ok(mut resolution) = ready!(Pin::new(&mut self.resolution).poll(context)) else {
            return Poll::Ready(Err(Error::Closed));
        };
        // The caller gets the error from here, so the outputs must not report it a second time.
        let _ = resolution.fault.take().and_then(|fault| fault.raise());
        Poll::Ready(resolution.result.take().unwrap_or(Err(Error::Closed)))
    }
}

impl Future for Pending {
    type Output = Result<Delivery>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_output(context).map_ok(|output| self.unclaimed.add_to(output.delivery))
    }
}
