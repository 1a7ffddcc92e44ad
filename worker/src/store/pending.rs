//! The handle of a call in flight.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use gradmill_common::engine::Fault;
use gradmill_common::runtime::block_on;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::table::Table;
use crate::client::{Delivery, Output};

/// The result, and the copy of its error that lies on the call's outputs.
type Resolution = (Result<Output>, Option<Fault>);

pub(super) type Resolver = oneshot::Sender<Resolution>;

/// A call in flight: [`wait`](Self::wait) for it, or `.await` it on any runtime.
///
/// Dropping it does not cancel the call. An error is then raised by reading its outputs.
#[derive(Debug)]
pub struct Pending {
    resolution: oneshot::Receiver<Resolution>,
    /// Rounds of `clip_norm` groups that the call is in, and that were not whole when it was made.
    partial: Option<(Arc<Mutex<Table>>, Vec<u64>)>,
}

impl Pending {
    pub(super) fn new() -> (Resolver, Self) {
        let (resolver, resolution) = oneshot::channel();
        (resolver, Self { resolution, partial: None })
    }

    pub(super) fn unless_partial(self, table: &Arc<Mutex<Table>>, rounds: Vec<u64>) -> Self {
        Self { partial: (!rounds.is_empty()).then(|| (table.clone(), rounds)), ..self }
    }

    /// Blocks until the call is done.
    pub fn wait(self) -> Result<Delivery> {
        block_on(self)
    }

    pub(super) fn output(mut self) -> Result<Output> {
        block_on(std::future::poll_fn(|context| self.poll_output(context)))
    }

    fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<Result<Output>> {
        if let Some((table, rounds)) = self.partial.take() {
            rounds.into_iter().try_for_each(|id| table.lock().check_round_is_whole(id))?;
        }
        let resolution = ready!(Pin::new(&mut self.resolution).poll(context));
        let (result, fault) = resolution.unwrap_or((Err(Error::Closed), None));
        let _raised_here_instead = fault.and_then(|fault| fault.raise());
        Poll::Ready(result)
    }
}

impl Future for Pending {
    type Output = Result<Delivery>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_output(context).map_ok(|output| output.delivery)
    }
}
