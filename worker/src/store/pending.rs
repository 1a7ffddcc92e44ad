//! The handle of a call in flight, and what becomes of a result that nobody takes.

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

/// News from calls whose results went to nobody, kept for a later call.
#[derive(Debug, Clone, Default)]
pub(super) struct Unclaimed(Arc<Mutex<News>>);

#[derive(Debug, Default)]
struct News {
    first_error: Option<Error>,
    dropped: BTreeSet<Key>,
}

impl Unclaimed {
    pub(super) fn keep(&self, delivery: Delivery) {
        self.0.lock().dropped.extend(delivery.dropped);
    }

    fn keep_error(&self, error: Error) {
        self.0.lock().first_error.get_or_insert(error);
    }

    pub(super) fn raise(&self) -> Result<()> {
        self.0.lock().first_error.take().map_or(Ok(()), Err)
    }

    /// Adds the drops that nobody has been told of.
    fn add_to(&self, mut delivery: Delivery) -> Delivery {
        let mut dropped = std::mem::take(&mut self.0.lock().dropped);
        dropped.extend(delivery.dropped);
        delivery.dropped = dropped.into_iter().collect();
        delivery
    }
}

/// A result on its way to a [`Pending`], which may have been dropped.
#[derive(Debug)]
struct Resolution {
    result: Option<Result<Output>>,
    /// The copy of its error that lies on the call's outputs.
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

#[derive(Debug)]
pub(super) struct Resolver {
    sender: oneshot::Sender<Resolution>,
    unclaimed: Option<Unclaimed>,
}

impl Resolver {
    /// For a plain push, whose news the next call on its keys brings anyway.
    pub(super) fn unattended(self) -> Self {
        Self { unclaimed: None, ..self }
    }

    pub(super) fn resolve(self, result: Result<Output>, fault: Option<Fault>) {
        let _nobody_waits =
            self.sender.send(Resolution { result: Some(result), fault, unclaimed: self.unclaimed });
    }
}

/// A call in flight: [`wait`](Self::wait) for it, or `.await` it on any runtime.
///
/// Dropping it does not cancel the call. An error is then logged, and returned by the next `flush`
/// or by `close`.
#[derive(Debug)]
pub struct Pending {
    resolution: oneshot::Receiver<Resolution>,
    unclaimed: Unclaimed,
    threads: Threads,
    guard: Option<WaitGuard>,
}

impl Pending {
    pub(super) fn new(worker: &Worker, guard: Option<WaitGuard>) -> (Resolver, Self) {
        let (sender, resolution) = oneshot::channel();
        let (unclaimed, threads) = (worker.unclaimed.clone(), worker.driver.threads.clone());
        let resolver = Resolver { sender, unclaimed: Some(unclaimed.clone()) };
        (resolver, Self { resolution, unclaimed, threads, guard })
    }

    /// For a call that has nothing to wait for.
    pub(super) fn done(worker: &Worker) -> Self {
        let (resolver, pending) = Self::new(worker, None);
        resolver.resolve(Ok(Output::default()), None);
        pending
    }

    /// Blocks until the call is done.
    pub fn wait(mut self) -> Result<Delivery> {
        self.wait_unless_interrupted()?
    }

    /// After the outer error, the call is still under way and may be waited for again.
    #[doc(hidden)]
    pub fn wait_unless_interrupted(&mut self) -> Result<Result<Delivery>> {
        self.threads.clone().wait(self)
    }

    pub(super) fn output(mut self) -> Result<Output> {
        self.output_unless_interrupted()?
    }

    pub(super) fn output_unless_interrupted(&mut self) -> Result<Result<Output>> {
        self.threads.clone().wait(std::future::poll_fn(|context| self.poll_output(context)))
    }

    fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<Result<Output>> {
        self.guard.take().map_or(Ok(()), |guard| guard.check())?;
        let resolution = ready!(Pin::new(&mut self.resolution).poll(context)).ok();
        let result = resolution.and_then(|mut resolution| {
            let _raised_here_instead = resolution.fault.take().and_then(|fault| fault.raise());
            resolution.result.take()
        });
        Poll::Ready(result.unwrap_or(Err(Error::Closed)))
    }
}

impl Future for Pending {
    type Output = Result<Delivery>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_output(context).map_ok(|output| self.unclaimed.add_to(output.delivery))
    }
}
