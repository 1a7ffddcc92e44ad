//! The queue of outgoing parcels (requests or replies) on one data stream.
//!
//! The outbox sends parcels in order of priority, packs small ones into one message, and does the
//! flow control: it holds parcels back while the peer has not acknowledged enough of the bytes that
//! were sent.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use gradmill_proto::data::Batch;
use parking_lot::Mutex;
use tokio_stream::Stream;

use crate::parcel::{BATCH_BYTES, Parcel};

/// The approximate encoded size of a parcel without its payload.
const PARCEL_BYTES: usize = 128;

/// The tensor bytes that a worker may have on their way to one server without a receipt.
const CREDIT_BYTES: u64 = 32 << 20;

/// A receipt normally travels with the next reply. It gets a message of its own once this many
/// bytes have arrived since the last receipt.
const RECEIPT_BYTES: u64 = CREDIT_BYTES / 8;

/// The sending end of a stream. Dropping it ends the stream, once the queued parcels that have
/// credit have been sent.
#[derive(Debug)]
pub struct Outbox<P>(Arc<Mutex<Queue<P>>>);

#[derive(Debug)]
struct Queue<P> {
    /// The queued parcels, highest priority first.
    waiting: BTreeMap<Reverse<i32>, VecDeque<P>>,
    /// The total [`Parcel::credit_bytes`] sent to the peer.
    sent: u64,
    /// How much of `sent` the peer's latest receipt covers.
    acknowledged: u64,
    /// The total [`Parcel::credit_bytes`] received from the peer.
    received: u64,
    /// How much of `received` this end's latest receipt covers.
    reported: u64,
    /// Whether the first message has been sent. It opens the stream, so it goes out even if it is
    /// empty.
    opened: bool,
    /// Whether the [`Outbox`] has been dropped.
    closed: bool,
    waker: Option<Waker>,
}

impl<P: Parcel> Outbox<P> {
    /// Returns an outbox and the stream of its messages. Each message is put together only when the
    /// connection asks for it, so an urgent parcel overtakes all that have not left yet.
    pub fn new() -> (Self, impl Stream<Item = Batch<P>> + Unpin + Send) {
        let queue = Queue {
            waiting: BTreeMap::new(),
            sent: 0,
            acknowledged: 0,
            received: 0,
            reported: 0,
            opened: false,
            closed: false,
            waker: None,
        };
        let queue = Arc::new(Mutex::new(queue));
        (Self(queue.clone()), Batches(queue))
    }

    /// Queues a parcel behind those of the same priority.
    pub fn push(&self, parcel: P) {
        self.update(|queue| {
            queue.waiting.entry(Reverse(parcel.priority())).or_default().push_back(parcel)
        });
    }

    /// Records the peer's receipt, which returns credit. `received_bytes` is the total so far.
    pub fn acknowledge(&self, received_bytes: u64) {
        self.update(|queue| queue.acknowledged = received_bytes);
    }

    /// Counts the [`Parcel::credit_bytes`] that have come from the peer, for the next receipt.
    pub fn note_received(&self, bytes: u64) {
        self.update(|queue| queue.received += bytes);
    }

    /// Applies `update` to the queue, and wakes the connection if there is then something to send.
    fn update(&self, update: impl FnOnce(&mut Queue<P>)) {
        let mut queue = self.0.lock();
        update(&mut queue);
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
        if let Some(waker) = queue.waker.take() {
            waker.wake();
        }
    }
}

impl<P: Parcel> Queue<P> {
    fn has_credit(&self) -> bool {
        self.sent.saturating_sub(self.acknowledged) < CREDIT_BYTES
    }

    /// Returns whether there is a message to send.
    fn is_ready(&self) -> bool {
        let owes_receipt = self.received - self.reported >= RECEIPT_BYTES;
        !self.opened || owes_receipt || (self.has_credit() && !self.waiting.is_empty())
    }

    /// Builds the next message from the most urgent parcels, and adds a receipt. A parcel that is
    /// too large gives up one fragment, and the rest of it stays at the front of its queue.
    fn next_batch(&mut self) -> Batch<P> {
        let mut parcels = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && self.has_credit()
            && let Some(mut most_urgent) = self.waiting.first_entry()
        {
            let fragment = most_urgent.get_mut().front_mut().and_then(P::split_off_fragment);
            if let Some(parcel) = fragment.or_else(|| most_urgent.get_mut().pop_front()) {
                bytes += PARCEL_BYTES + parcel.payload_bytes();
                self.sent += parcel.credit_bytes();
                parcels.push(parcel);
            }
            if most_urgent.get().is_empty() {
                most_urgent.remove();
            }
        }
        self.reported = self.received;
        let is_first = !std::mem::replace(&mut self.opened, true);
        Batch { parcels, received_bytes: self.received, is_first }
    }
}

/// The connection's end of an [`Outbox`].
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
    use gradmill_common::key::SLICE_BYTES;
    use gradmill_proto::data::*;

    use super::*;
    use crate::Fragments;

    fn push(priority: i32, bytes: usize) -> Request {
        let gradient = Some(vec![0; bytes].into());
        let push = Push {
            round: 0,
            step: 0,
            position: None,
            gradient,
            form: Form::Dense,
            magnitude: None,
            weight: 1.0,
            update: Update::Default,
            pull: false,
            pull_codec: None,
        };
        Request::Bucket {
            bucket: BucketId::of_key(0),
            keys: 1,
            ticket: 0,
            priority,
            op: Operation::Push(push),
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
        for parcel in [push(0, SLICE_BYTES), push(0, 1), push(0, 2), push(5, 3)] {
            outbox.push(parcel);
        }
        let sizes =
            |batch: Batch<Request>| batch.parcels.iter().map(Parcel::payload_bytes).collect();
        let sizes: Vec<Vec<_>> = ready(&mut batches).into_iter().map(sizes).collect();
        assert_eq!(sizes, [vec![3, SLICE_BYTES], vec![1, 2]]);
    }

    #[test]
    fn a_large_payload_travels_in_fragments_that_an_urgent_parcel_can_pass() {
        let (outbox, mut batches) = Outbox::new();
        let large = push(0, 3 * SLICE_BYTES);
        outbox.push(large.clone());
        let Poll::Ready(Some(first)) =
            Pin::new(&mut batches).poll_next(&mut Context::from_waker(Waker::noop()))
        else {
            panic!("the first batch comes at once");
        };
        let urgent = Request::Attend { version: 1, attendance: Attendance::Absent };
        outbox.push(urgent.clone());
        let sent = Vec::from_iter([first].into_iter().chain(ready(&mut batches)));
        assert_eq!(sent.len(), 3);
        let mut fragments = Fragments::default();
        let received =
            sent.into_iter().flat_map(|batch| fragments.assemble(batch.parcels).unwrap());
        assert!(received.eq([urgent, large]));
    }

    #[test]
    fn a_receipt_returns_credit_without_any_reply() {
        let (worker, mut requests) = Outbox::new();
        let (server, mut replies) = Outbox::<Reply>::new();
        for _ in 0..40 {
            worker.push(push(0, SLICE_BYTES));
        }
        let sent = ready(&mut requests);
        assert_eq!((sent.len(), ready(&mut replies).len()), (32, 1));

        for batch in &sent[..5] {
            server.note_received(batch.parcels[0].credit_bytes());
        }
        let receipt = Batch { parcels: vec![], received_bytes: 5 << 20, is_first: false };
        assert_eq!(ready(&mut replies), [receipt]);
        worker.acknowledge(5 << 20);
        assert_eq!(ready(&mut requests).len(), 5);
    }
}
