//! What the network layer needs to know about a parcel, which is a request or a reply: its
//! priority, its size, and which stream it takes.
//!
//! A payload that is too large for one message is cut into fragments. They travel ahead of the
//! parcel on the same stream, and the receiver joins them again.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::Context;
use gradmill_common::key::{MAX_NAME_BYTES, SLICE_BYTES};
use gradmill_proto::collective::{SegmentReply, SegmentRequest};
use gradmill_proto::data::{BucketId, Fragment, Operation, Push, Reply, Request};
use gradmill_proto::journal::ReplyKind;
use gradmill_proto::log::{EntryKind, StepEntry};
use gradmill_proto::step::{SeriesId, StepReply, StepRequest};
use gradmill_proto::version::{RequestKind, VersionRequest};
use prost::Message;

/// Small parcels are packed into a message up to this size. It is large enough to spread the cost
/// of a message, and small enough that the peer can start on the first message while the rest are
/// being packed.
pub(crate) const BATCH_BYTES: usize = 256 << 10;

/// The size of a fragment. A larger payload is cut up. A fragment of this size still fits a slot of
/// shared memory when it follows a full batch.
const FRAGMENT_BYTES: usize = SLICE_BYTES + SLICE_BYTES / 8;

/// The smallest payload that may take another stream than the first. A smaller parcel gains less
/// from a second stream than it loses by crossing to that stream's thread.
const SPREAD_BYTES: usize = 16 << 10;

/// A request or a reply.
pub trait Parcel: Sized + Send + 'static {
    /// Returns the parcel's priority. A higher priority is sent first.
    fn priority(&self) -> i32;
    /// Returns the size of the parcel's potentially large fields, or an estimate of it, which
    /// decides how many parcels are packed into a message.
    fn payload_bytes(&self) -> usize;
    /// Returns how many of those bytes use up credit, and are counted by a receipt.
    fn credit_bytes(&self) -> u64;
    /// Returns the parcel's bucket and ticket, which match it with its fragments. A parcel that has
    /// none is never fragmented, and always takes the first stream.
    fn subject(&self) -> Option<(BucketId, u64)>;
    /// Returns the payload, if the parcel is of a kind whose payload may need to be fragmented.
    fn payload_mut(&mut self) -> Option<&mut Bytes>;
    /// Wraps `fragment` in a parcel.
    fn from_fragment(fragment: Fragment) -> Self;
    /// Undoes [`from_fragment`](Self::from_fragment), and gives any other parcel back.
    fn into_fragment(self) -> Result<Fragment, Self>;

    /// Returns which of `streams` parallel streams the parcel takes. Any choice is correct, because
    /// no two parcels need to keep their order.
    fn stream(&self, streams: usize) -> usize {
        let Some((BucketId { key, index }, _)) = self.subject() else { return 0 };
        if streams <= 1 || self.payload_bytes() < SPREAD_BYTES {
            return 0;
        }
        // The bucket is hashed because a shard has every Nth slice of a key, so the plain index
        // could pick the same stream every time.
        let bucket_bits = u64::from(key) << 32 | u64::from(index);
        gradmill_common::table::mix(bucket_bits) as usize % streams
    }

    /// Splits the first fragment off a payload that is too large for one message. Returns `None` if
    /// the parcel can be sent as it is.
    fn split_off_fragment(&mut self) -> Option<Self> {
        let (bucket, ticket) = self.subject()?;
        let payload = self.payload_mut().filter(|payload| payload.len() > FRAGMENT_BYTES)?;
        Some(Self::from_fragment(Fragment {
            bucket,
            ticket,
            bytes: payload.split_to(FRAGMENT_BYTES),
        }))
    }
}

/// The fragments that have arrived on one stream ahead of their parcels, by bucket and ticket.
#[derive(Debug, Default)]
pub struct Fragments(BTreeMap<(BucketId, u64), Vec<Bytes>>);

impl Fragments {
    /// Stores the fragments among `parcels`, and returns the other parcels with their payloads made
    /// whole.
    pub fn assemble<P: Parcel>(&mut self, parcels: Vec<P>) -> Result<Vec<P>> {
        let mut whole = Vec::with_capacity(parcels.len());
        for parcel in parcels {
            match parcel.into_fragment() {
                Ok(Fragment { bucket, ticket, bytes }) => {
                    self.0.entry((bucket, ticket)).or_default().push(bytes)
                }
                Err(mut parcel) => {
                    let earlier = parcel.subject().and_then(|subject| self.0.remove(&subject));
                    if let (Some(mut pieces), Some(payload)) = (earlier, parcel.payload_mut()) {
                        pieces.push(std::mem::take(payload));
                        *payload = join(&pieces)?;
                    }
                    whole.push(parcel);
                }
            }
        }
        Ok(whole)
    }
}

/// Concatenates `pieces` in a block from the host's memory pool.
fn join(pieces: &[Bytes]) -> Result<Bytes> {
    let mut block = Context::Cpu.storage()?.alloc(pieces.iter().map(Bytes::len).sum())?;
    let joined = block.bytes_mut()?;
    let mut start = 0;
    for piece in pieces {
        joined[start..][..piece.len()].copy_from_slice(piece);
        start += piece.len();
    }
    Arc::new(block).lend()
}

/// Makes up a ticket that matches a step's message with its fragments. The bits are inverted so
/// that it differs from the tickets of lanes, which count upwards.
fn step_ticket(series: &SeriesId, number: u64) -> u64 {
    let series_bits = u64::from(series.clock) << u32::BITS;
    !(number ^ series_bits)
}

/// A made-up bucket that matches the journal's parcels with their fragments. It cannot clash with a
/// real bucket, because no key has that many.
const JOURNAL: BucketId = BucketId { key: 0, index: u32::MAX };

/// An upper bound on the encoded size of one worker's entry in a gather.
const GATHER_ENTRY_BYTES: usize = 64;

/// Returns the size of the checkpoint note that `request` carries, or 0 if it carries none.
fn note_bytes(request: &VersionRequest) -> usize {
    if let Some(RequestKind::Note(note)) = &request.kind { note.bytes.len() } else { 0 }
}

impl Parcel for Request {
    fn priority(&self) -> i32 {
        match self {
            Self::Bucket { priority, .. } => *priority,
            Self::Step { request: StepRequest::Contribute(contribution), .. } => {
                contribution.priority
            }
            Self::Segment(_) => 0,
            // Training goes on while a checkpoint is written, and takes precedence over it.
            Self::Version(request) if note_bytes(request) > 0 => i32::MIN,
            _ => i32::MAX,
        }
    }

    fn payload_bytes(&self) -> usize {
        match self {
            Self::Bucket { op: Operation::Init { value, .. }, .. } => value.len() + MAX_NAME_BYTES,
            Self::Command { body, .. } => body.len(),
            Self::Version(request) => request.encoded_len(),
            Self::Segment(SegmentRequest { terms, payload, .. }) => {
                payload.len() + size_of_val(&terms.members[..]) + terms.call.len()
            }
            // The extra bytes allow for the key's name and its counts for each worker.
            Self::Log { entry, .. } if matches!(entry.kind, EntryKind::Create { .. }) => {
                BATCH_BYTES + entry.payload.values.len()
            }
            Self::Log { entry, .. } if matches!(entry.kind, EntryKind::Journal(_)) => {
                BATCH_BYTES + entry.payload.values.len()
            }
            // A proposal may be large, so it counts as half a batch, which keeps their number in
            // one message low.
            Self::Step {
                request: StepRequest::Seal { intent: Some(_), .. } | StepRequest::Decide(_),
                ..
            } => BATCH_BYTES / 2,
            Self::Log { entry, .. }
                if matches!(entry.kind, EntryKind::Step(_, StepEntry::Progress(_))) =>
            {
                BATCH_BYTES
            }
            _ => self.credit_bytes() as usize,
        }
    }

    fn credit_bytes(&self) -> u64 {
        match self {
            Self::Bucket { op: Operation::Init { value: bytes, .. }, .. }
            | Self::Bucket { op: Operation::Rows { payload: bytes, .. }, .. }
            | Self::Bucket { op: Operation::Push(Push { gradient: Some(bytes), .. }), .. }
            | Self::Segment(SegmentRequest { payload: bytes, .. })
            | Self::Fragment(Fragment { bytes, .. }) => bytes.len() as u64,
            Self::Step { request: StepRequest::Contribute(contribution), .. } => {
                contribution.payload.len() as u64
            }
            Self::Journal(request) => request.payload.len() as u64,
            Self::Version(request) => note_bytes(request) as u64,
            Self::Log { entry, .. } => {
                (entry.payload.places.len() + entry.payload.values.len()) as u64
            }
            _ => 0,
        }
    }

    fn subject(&self) -> Option<(BucketId, u64)> {
        match self {
            Self::Bucket { bucket, ticket, .. } => Some((*bucket, *ticket)),
            Self::Step { series, request: StepRequest::Contribute(contribution), .. } => {
                Some((contribution.bucket, step_ticket(series, contribution.sequence)))
            }
            Self::Journal(request) => Some((JOURNAL, request.ticket)),
            Self::Log { sequence, entry, .. } if matches!(entry.kind, EntryKind::Journal(_)) => {
                Some((JOURNAL, *sequence))
            }
            _ => None,
        }
    }

    fn payload_mut(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Bucket { op: Operation::Rows { payload, .. }, .. } => Some(payload),
            Self::Bucket { op: Operation::Push(push), .. } => push.gradient.as_mut(),
            Self::Journal(request) => Some(&mut request.payload),
            Self::Log { entry, .. } => Some(&mut entry.payload.values),
            Self::Step { request: StepRequest::Contribute(contribution), .. } => {
                Some(&mut contribution.payload)
            }
            _ => None,
        }
    }

    fn from_fragment(fragment: Fragment) -> Self {
        Self::Fragment(fragment)
    }

    fn into_fragment(self) -> Result<Fragment, Self> {
        if let Self::Fragment(fragment) = self { Ok(fragment) } else { Err(self) }
    }
}

impl Parcel for Reply {
    fn priority(&self) -> i32 {
        match self {
            Self::Bucket { priority, .. } => *priority,
            Self::Segment(..) => 0,
            _ => i32::MAX,
        }
    }

    fn payload_bytes(&self) -> usize {
        match self {
            Self::Bucket { value: Some(bytes), .. }
            | Self::Command { result: Ok(bytes), .. }
            | Self::Segment(_, SegmentReply::Result(bytes))
            | Self::Fragment(Fragment { bytes, .. }) => bytes.len(),
            Self::Step { reply: StepReply::Piece(piece), .. } => {
                piece.payload.as_ref().map_or(0, Bytes::len)
            }
            Self::Version(reply) => reply.encoded_len(),
            Self::Journal(reply) => match &reply.kind {
                Some(ReplyKind::Gathered(all)) => {
                    reply.payload.len() + all.entries.len() * GATHER_ENTRY_BYTES
                }
                _ => reply.payload.len(),
            },
            _ => 0,
        }
    }

    /// Replies need no credit, because the worker has asked for each one and has memory ready for
    /// it.
    fn credit_bytes(&self) -> u64 {
        0
    }

    fn subject(&self) -> Option<(BucketId, u64)> {
        match self {
            Self::Bucket { bucket, ticket, .. } => Some((*bucket, *ticket)),
            Self::Step { series, reply: StepReply::Piece(piece), .. } => {
                Some((piece.bucket, step_ticket(series, piece.ticket)))
            }
            Self::Journal(reply) => Some((JOURNAL, reply.ticket)),
            _ => None,
        }
    }

    fn payload_mut(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Bucket { value, .. } => value.as_mut(),
            Self::Journal(reply) => Some(&mut reply.payload),
            Self::Step { reply: StepReply::Piece(piece), .. } => piece.payload.as_mut(),
            _ => None,
        }
    }

    fn from_fragment(fragment: Fragment) -> Self {
        Self::Fragment(fragment)
    }

    fn into_fragment(self) -> Result<Fragment, Self> {
        if let Self::Fragment(fragment) = self { Ok(fragment) } else { Err(self) }
    }
}
