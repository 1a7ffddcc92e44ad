//! What the network layer knows of requests and replies: their sizes, streams and fragments.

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

use crate::outbox::BATCH_BYTES;

/// A larger payload is cut. With a full batch before it, this still fits a slot of shared memory.
const FRAGMENT_BYTES: usize = SLICE_BYTES + SLICE_BYTES / 8;

/// A smaller parcel gains less from another stream than it loses on the way to that one's thread.
const SPREAD_BYTES: usize = 16 << 10;

/// A request or a reply.
pub trait Parcel: Sized + Send + 'static {
    /// Larger goes first.
    fn priority(&self) -> i32;
    /// The size of whatever in it can be large.
    fn payload_bytes(&self) -> usize;
    /// The part of that which needs credit, and which a receipt counts.
    fn credit_bytes(&self) -> u64;
    /// The bucket that it is about, if any, and its ticket.
    fn subject(&self) -> Option<(BucketId, u64)>;
    /// The payload, if it is of a kind that has no limit.
    fn payload_mut(&mut self) -> Option<&mut Bytes>;
    /// The parcel that carries `fragment`.
    fn from_fragment(fragment: Fragment) -> Self;
    /// Undoes [`from_fragment`](Self::from_fragment), and gives any other parcel back.
    fn into_fragment(self) -> Result<Fragment, Self>;

    /// Which of so many streams it takes. No two parcels need to keep their order.
    fn stream(&self, streams: usize) -> usize {
        let large = self.subject().filter(|_| streams > 1 && self.payload_bytes() >= SPREAD_BYTES);
        // A shard has every Nth slice of a key, so the plain index would always pick one stream.
        let spread = |BucketId { key, index }| {
            gradmill_common::table::mix(u64::from(key) << 32 | u64::from(index))
        };
        large.map_or(0, |(bucket, _)| spread(bucket) as usize % streams)
    }

    /// Takes the start off a payload that does not fit a message.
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

/// The fragments that have come on one stream, ahead of their parcels.
#[derive(Debug, Default)]
pub struct Fragments(BTreeMap<(BucketId, u64), Vec<Bytes>>);

impl Fragments {
    /// Keeps the fragments of a message, and returns its other parcels with their whole payloads.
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

fn join(pieces: &[Bytes]) -> Result<Bytes> {
    let mut block = Context::Cpu.storage()?.alloc(pieces.iter().map(Bytes::len).sum())?;
    let (joined, mut start) = (block.bytes_mut()?, 0);
    for piece in pieces {
        joined[start..][..piece.len()].copy_from_slice(piece);
        start += piece.len();
    }
    Arc::new(block).lend()
}

/// A ticket for the fragments of a step's message. It differs from those of lanes, which count upwards.
fn step_ticket(series: &SeriesId, number: u64) -> u64 {
    !(number ^ u64::from(series.clock) << u32::BITS)
}

/// What the fragments of the journal's parcels are about. No key has so many buckets.
const JOURNAL: BucketId = BucketId { key: 0, index: u32::MAX };

/// More than one worker's entry in a gather takes.
const GATHER_ENTRY_BYTES: usize = 64;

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
            // Training goes on while a checkpoint is written, and comes first.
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
            // Its name and its workers' counts.
            Self::Log { entry, .. } if matches!(entry.kind, EntryKind::Create { .. }) => {
                BATCH_BYTES + entry.payload.values.len()
            }
            Self::Log { entry, .. } if matches!(entry.kind, EntryKind::Journal(_)) => {
                BATCH_BYTES + entry.payload.values.len()
            }
            // A proposal may be large, so no message has many.
            Self::Step {
                request: StepRequest::Seal { intent: Some(_), .. } | StepRequest::Decide(_),
                ..
            } => BATCH_BYTES / 2,
            Self::Log { entry, .. }
                if matches!(entry.kind, EntryKind::Step(_, StepEntry::Standing(_))) =>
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

    /// A worker has asked for every reply, and has a place ready for it.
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
