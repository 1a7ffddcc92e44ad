//! What waits to go out on one data stream: priority, packing and flow control.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_stream::Stream;

use crate::protocol::data::{Push, Reply, Request, SliceId, SliceOp};
use crate::protocol::log::EntryKind;

/// Small parcels are packed up to this size: enough to spread the cost of a message, and little
/// enough that the peer starts on the first while the rest are packed.
const BATCH_BYTES: usize = 256 << 10;

/// What a parcel takes besides its payload, roughly.
const PARCEL_BYTES: usize = 128;

/// The tensor bytes that a worker may have on their way to one server without a receipt.
const CREDIT_BYTES: u64 = 32 << 20;

/// A receipt rides on the next reply, and gets a message of its own once this much has come.
const RECEIPT_BYTES: u64 = CREDIT_BYTES / 8;

/// The most streams between a worker and a server.
pub const MAX_STREAMS: usize = 16;

/// A smaller parcel gains less from another stream than it loses on the way to that one's thread.
const SPREAD_BYTES: usize = 16 << 10;

/// A request or a reply.
pub trait Parcel: Send + 'static {
    /// Larger goes first.
    fn priority(&self) -> i32;
    /// The size of whatever in it can be large.
    fn payload_bytes(&self) -> usize;
    /// The part of that which needs credit, and which a receipt counts.
    fn credit_bytes(&self) -> u64;
    /// The slice that it is about, if any.
    fn slice(&self) -> Option<SliceId>;

    /// Which of so many streams it takes. No two parcels need to keep their order.
    fn stream(&self, streams: usize) -> usize {
        let large = self.slice().filter(|_| streams > 1 && self.payload_bytes() >= SPREAD_BYTES);
        large.map_or(0, |SliceId { key, index }| (key as usize + index as usize) % streams)
    }
}

impl Parcel for Request {
    fn slice(&self) -> Option<SliceId> {
        if let Self::Slice { slice, .. } = self { Some(*slice) } else { None }
    }

    fn priority(&self) -> i32 {
        if let Self::Slice { priority, .. } = self { *priority } else { i32::MAX }
    }

    fn payload_bytes(&self) -> usize {
        match self {
            Self::Slice { op: SliceOp::Init { value, .. }, .. } => {
                value.len() + crate::key::MAX_NAME_BYTES
            }
            Self::Command { body, .. } => body.len(),
            // Its name and its seats.
            Self::Log { entry, .. } if matches!(entry.kind, EntryKind::Create { .. }) => {
                BATCH_BYTES + entry.payload.values.len()
            }
            _ => self.credit_bytes() as usize,
        }
    }

    fn credit_bytes(&self) -> u64 {
        match self {
            Self::Slice { op: SliceOp::Init { value: tensor, .. }, .. }
            | Self::Slice { op: SliceOp::Rows { payload: tensor, .. }, .. }
            | Self::Slice { op: SliceOp::Push(Push { gradient: Some(tensor), .. }), .. } => {
                tensor.len() as u64
            }
            Self::Log { entry, .. } => {
                (entry.payload.places.len() + entry.payload.values.len()) as u64
            }
            _ => 0,
        }
    }
}

impl Parcel for Reply {
    fn slice(&self) -> Option<SliceId> {
        if let Self::Slice { slice, .. } = self { Some(*slice) } else { None }
    }

    fn priority(&self) -> i32 {
        if let Self::Slice { priority, .. } = self { *priority } else { i32::MAX }
    }

    fn payload_bytes(&self) -> usize {
        match self {
            Self::Slice { value, .. } => value.as_ref().map_or(0, Bytes::len),
            Self::Command { result: Ok(body), .. } => body.len(),
            _ => 0,
        }
    }

    /// A worker has asked for every reply, and has a place ready for it.
    fn credit_bytes(&self) -> u64 {
        0
    }
}

/// The content of one message.
#[derive(Debug, PartialEq)]
pub struct Batch<P> {
    /// The most urgent parcels.
    pub parcels: Vec<P>,
    /// The receipt for the other direction.
    pub received_bytes: u64,
    /// Whether this opens the stream. The first batch comes at once, even if it is empty.
    pub is_first: bool,
}

/// The sending end of a stream. Dropping it ends the stream, after what is queued and has credit.
#[derive(Debug)]
pub struct Outbox<P>(Arc<Mutex<Queue<P>>>);

#[derive(Debug)]
struct Queue<P> {
    waiting: BTreeMap<Reverse<i32>, VecDeque<P>>,
    sent: u64,
    acknowledged: u64,
    received: u64,
    reported: u64,
    opened: bool,
    closed: bool,
    waker: Option<Waker>,
}

impl<P: Parcel> Outbox<P> {
    /// An outbox and its messages. Each is put together only when the connection asks for it, so
    /// an urgent parcel passes all that has not yet left.
    pub fn new() -> (Self, impl Stream<Item = Batch<P>> + Unpin + Send) {
        let (waiting, sent, acknowledged, received, reported, opened, closed, waker) =
            Default::default();
        let queue =
            Queue { waiting, sent, acknowledged, received, reported, opened, closed, waker };
        let queue = Arc::new(Mutex::new(queue));
        (Self(queue.clone()), Batches(queue))
    }

    /// Queues a parcel behind those of the same priority.
    pub fn push(&self, parcel: P) {
        self.change(|queue| {
            queue.waiting.entry(Reverse(parcel.priority())).or_default().push_back(parcel)
        });
    }

    /// Takes the peer's receipt, which returns credit.
    pub fn acknowledge(&self, received_bytes: u64) {
        self.change(|queue| queue.acknowledged = received_bytes);
    }

    /// Notes what came from the peer, for the next receipt.
    pub fn note_received(&self, parcels: &[impl Parcel]) {
        self.change(|queue| {
            queue.received += parcels.iter().map(Parcel::credit_bytes).sum::<u64>()
        });
    }

    fn change(&self, change: impl FnOnce(&mut Queue<P>)) {
        let mut queue = self.0.lock();
        change(&mut queue);
        if queue.is_ready()
            && let Some(waker) = queue.waker.take()
        {
            waker.wake();
        }
    }
}

impl<P> Drop for Outbox<P> {
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        queue.closed = true;
        queue.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl<P: Parcel> Queue<P> {
    fn has_credit(&self) -> bool {
        self.sent.saturating_sub(self.acknowledged) < CREDIT_BYTES
    }

    fn is_ready(&self) -> bool {
        let owes_receipt = self.received - self.reported >= RECEIPT_BYTES;
        !self.opened || owes_receipt || (self.has_credit() && !self.waiting.is_empty())
    }

    fn next_batch(&mut self) -> Batch<P> {
        let (mut parcels, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && self.has_credit()
            && let Some(mut urgent) = self.waiting.first_entry()
        {
            if let Some(parcel) = urgent.get_mut().pop_front() {
                bytes += PARCEL_BYTES + parcel.payload_bytes();
                self.sent += parcel.credit_bytes();
                parcels.push(parcel);
            }
            if urgent.get().is_empty() {
                urgent.remove();
            }
        }
        self.reported = self.received;
        let is_first = !std::mem::replace(&mut self.opened, true);
        Batch { parcels, received_bytes: self.received, is_first }
    }
}

struct Batches<P>(Arc<Mutex<Queue<P>>>);

impl<P: Parcel> Stream for Batches<P> {
    type Item = Batch<P>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Batch<P>>> {
        let mut queue = self.0.lock();
        if queue.is_ready() {
            Poll::Ready(Some(queue.next_batch()))
        } else if queue.closed {
            Poll::Ready(None)
        } else {
            queue.waker = Some(context.waker().clone());
            Poll::Pending
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::SLICE_BYTES;
    use crate::protocol::data::{Form, Update};

    fn push(priority: i32, bytes: usize) -> Request {
        let gradient = Some(vec![0; bytes].into());
        let push = Push {
            round: 0,
            step: 0,
            position: None,
            gradient,
            form: Form::Dense,
            weight: 1.0,
            update: Update::Default,
            pull: false,
            pull_codec: None,
        };
        Request::Slice {
            slice: SliceId { key: 0, index: 0 },
            ticket: 0,
            priority,
            op: SliceOp::Push(push),
        }
    }

    fn ready<S: Stream + Unpin>(stream: &mut S) -> Vec<S::Item> {
        let next =
            || match Pin::new(&mut *stream).poll_next(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(item) => item,
                Poll::Pending => None,
            };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn urgent_parcels_go_first_and_small_ones_share_a_message() {
        let (outbox, mut batches) = Outbox::new();
        [push(0, SLICE_BYTES), push(0, 1), push(0, 2), push(5, 3)]
            .into_iter()
            .for_each(|p| outbox.push(p));
        let sizes =
            |batch: Batch<Request>| batch.parcels.iter().map(Parcel::payload_bytes).collect();
        let sizes: Vec<Vec<_>> = ready(&mut batches).into_iter().map(sizes).collect();
        assert_eq!(sizes, [vec![3, SLICE_BYTES], vec![1, 2]]);
    }

    #[test]
    fn a_receipt_returns_credit_without_any_reply() {
        let (worker, mut requests) = Outbox::new();
        let (server, mut replies) = Outbox::<Reply>::new();
        (0..40).for_each(|_| worker.push(push(0, SLICE_BYTES)));
        let sent = ready(&mut requests);
        assert_eq!((sent.len(), ready(&mut replies).len()), (32, 1));

        sent[..5].iter().for_each(|batch| server.note_received(&batch.parcels));
        let receipt = Batch { parcels: vec![], received_bytes: 5 << 20, is_first: false };
        assert_eq!(ready(&mut replies), [receipt]);
        worker.acknowledge(5 << 20);
        assert_eq!(ready(&mut requests).len(), 5);
    }
}
