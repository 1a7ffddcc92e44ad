//! The messages between a worker and a server. See `server.proto`.

mod scan;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::error::Failure;
use gradmill_common::key::KeySpec;
pub use gradmill_common::key::{KeyId, MAX_COMMAND_BYTES};

pub use self::scan::{Scan, Scanned};
pub use self::wire::{
    Opening, decode_opening, decode_replies, decode_requests, encode_replies, encode_requests,
};
use super::collective::{SegmentId, SegmentReply, SegmentRequest};
use super::job::JobView;
use super::journal::{JournalReply, JournalRequest};
use super::log::Entry;
use super::magnitude::Magnitude;
use super::step::{SeriesId, StepReply, StepRequest};
use super::version::{VersionReply, VersionRequest};
pub use crate::bucket::{BucketId, Commit, Form, Outcome, Update};
pub use crate::cluster::row_request::Verb as RowVerb;

/// The most streams between a worker and a shard.
pub const MAX_STREAMS: usize = 16;

/// The content of one message.
#[derive(Debug, PartialEq)]
pub struct Batch<P> {
    /// The requests or replies that were most urgent when the message was made.
    pub parcels: Vec<P>,
    /// The receipt for the other direction.
    pub received_bytes: u64,
    /// Whether this batch opens the stream. The first batch is sent at once, even if it is empty.
    pub is_first: bool,
}

/// Who is at the other end of a shard's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// The worker of this rank.
    Worker(u32),
    /// A reader, by the number that the server has given to its stream.
    Reader(u64),
    /// The shard's primary, as its backup sees it.
    Primary,
}

/// Who opens a stream, and to which shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sender {
    /// The job's id.
    pub job: u64,
    /// The term of a primary's log. It is 0 for other peers.
    pub term: u64,
    /// The shard that the stream is for.
    pub shard: u32,
    /// Who the sender is to that shard.
    pub peer: Peer,
    /// Identifies the sender's process. The server derives it from the credential on the wire.
    pub incarnation: u64,
}

impl Sender {
    /// Returns the identity of the worker or reader that `job` was sent to.
    pub fn worker(job: &JobView, shard: u32) -> Self {
        let incarnation = job.workers.get(job.rank as usize).map_or(0, |own| own.incarnation);
        let peer = if job.is_for_reader() { Peer::Reader(0) } else { Peer::Worker(job.rank) };
        Self { job: job.id, term: 0, shard, peer, incarnation }
    }
}

/// A request to a shard.
#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    /// An operation on one bucket.
    Bucket {
        /// The bucket.
        bucket: BucketId,
        /// The number of keys. It is 1, unless this pushes or pulls a run of small keys.
        keys: u32,
        /// Rises with each of the worker's requests. The reply repeats it.
        ticket: u64,
        /// A larger priority is sent first, both for the request and for its reply.
        priority: i32,
        /// What to do.
        op: Operation,
    },
    /// Ends a prepared round. The reply to the push acknowledges it.
    Decision {
        /// The bucket that has prepared the round.
        bucket: BucketId,
        /// The round's number.
        round: u64,
        /// What becomes of the round.
        decision: Decision,
    },
    /// A request about one attempt at a step.
    Step {
        /// The step's series.
        series: SeriesId,
        /// The attempt's number.
        attempt: u64,
        /// The request itself.
        request: StepRequest,
    },
    /// Answered with [`Reply::AllLeaving`] once all workers are leaving or have left.
    Linger,
    /// A request for one segment of a collective.
    Segment(SegmentRequest),
    /// A request to the journal.
    Journal(Box<JournalRequest>),
    /// A request about a hold or a draft.
    Version(Box<VersionRequest>),
    /// The worker has the answers to a group's collectives up to some call.
    Finished {
        /// Identifies the process group.
        group: u64,
        /// The sequence number of the first call that is not finished.
        below: u64,
    },
    /// Says which rounds wait for the worker.
    Attend {
        /// Rises with each change. [`Reply::Attended`] repeats it.
        version: u64,
        /// The rounds that wait.
        attendance: Attendance,
    },
    /// A command for the server.
    Command {
        /// Numbers the worker's commands, so that a resend does not run again.
        sequence: u64,
        /// What carries out the command.
        recipient: Recipient,
        /// The command's argument.
        body: Bytes,
    },
    /// From a primary to its backup: one entry of the log.
    Log {
        /// The log's term.
        term: u64,
        /// Numbers the entries of that term.
        sequence: u64,
        /// The change for the backup to repeat.
        entry: Box<Entry>,
    },
    /// An early piece of a later request's payload.
    Fragment(Fragment),
}

/// An early piece of a payload that does not fit into one message. Only the network layer sees
/// fragments.
#[derive(Debug, Clone, PartialEq)]
pub struct Fragment {
    /// The bucket of the request or reply that this belongs to.
    pub bucket: BucketId,
    /// The ticket of that request or reply.
    pub ticket: u64,
    /// The bytes that go in front of its payload.
    pub bytes: Bytes,
}

/// A bucket's vote on a round that it has prepared. A bucket that cannot apply the round does not
/// vote. It ends the round at once, and the coordinator learns of that from the outcome.
#[derive(Debug, Clone, PartialEq)]
pub struct Vote {
    /// If the round clips the norm, the squared norm of the slice, or of each partition.
    pub squared_norms: Vec<f64>,
    /// A bound on the magnitude of the bucket's new weights.
    pub bound: f64,
}

/// What becomes of a prepared round, on all its buckets.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// Every bucket applies the round.
    Commit(Commit),
    /// No bucket applies the round, and the pushes get this outcome.
    Skip(Outcome),
}

/// Which rounds wait for a worker.
#[derive(Debug, Clone, PartialEq)]
pub enum Attendance {
    /// No round waits for the worker.
    Absent,
    /// Rounds wait for the worker from some point on.
    From {
        /// By key, the first round that waits. For a key that is not listed, it is 0.
        rounds: BTreeMap<KeyId, u64>,
        /// The first position at which collectives wait.
        position: u64,
    },
    /// The worker is closing. For each key that has uncommitted pushes, this is the total number of
    /// pushes that the worker makes. No other key waits for it.
    Until(BTreeMap<KeyId, u64>),
}

impl Attendance {
    /// Every round waits for the worker.
    pub const FULL: Self = Self::From { rounds: BTreeMap::new(), position: 0 };

    /// Whether this round of `key` waits for the worker. If the round belongs to a collective,
    /// `position` is the collective's position.
    pub fn covers(&self, key: KeyId, round: u64, position: Option<u64>) -> bool {
        match self {
            Self::Absent => false,
            Self::From { rounds, position: first } => {
                rounds.get(&key).is_none_or(|&first| round >= first)
                    && position.is_none_or(|position| position >= *first)
            }
            Self::Until(unfinished) => unfinished.get(&key).is_some_and(|&pushes| round < pushes),
        }
    }

    /// Whether the same rounds wait for the worker at all of `keys`.
    pub fn is_uniform(&self, mut keys: Range<KeyId>) -> bool {
        let (Self::From { rounds, .. } | Self::Until(rounds)) = self else { return true };
        let first = rounds.get(&keys.start);
        rounds.is_empty() || keys.all(|key| rounds.get(&key) == first)
    }
}

/// Where a worker stands at a bucket: the answer to [`Operation::Survey`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SurveyReply {
    /// The round of the worker's next push.
    pub round: u64,
    /// The [`Push::step`] of that round.
    pub step: u64,
    /// Whether a checkpoint was loaded into the bucket.
    pub is_loaded: bool,
}

impl SurveyReply {
    /// Encodes this as a reply's value.
    pub fn encode(self) -> Bytes {
        [&self.round.to_le_bytes()[..], &self.step.to_le_bytes(), &[self.is_loaded.into()]]
            .concat()
            .into()
    }

    /// Decodes a reply's value, and caps its counts so that they have room to rise. Returns `None`
    /// if the length is wrong.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[round, step], &[is_loaded]) = bytes.as_chunks() else { return None };
        let [round, step] = [round, step].map(|word| u64::from_le_bytes(word).min(u64::MAX / 2));
        Some(Self { round, step, is_loaded: is_loaded != 0 })
    }
}

/// What carries out a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recipient {
    /// The user's controller, which is given this number.
    Controller(i32),
    /// The server's code for loading checkpoints. The body is an `Order` of `gradmill_checkpoint`.
    Checkpoints,
}

/// What a request asks of a bucket.
#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    /// Creates the bucket, unless it exists.
    Init {
        /// The spec of its key.
        spec: Arc<KeySpec>,
        /// Its first value.
        value: Bytes,
        /// How many tensors to reserve for optimizer state.
        state_slots: u32,
    },
    /// Contributes to a round.
    Push(Push),
    /// Reads the committed value.
    Pull {
        /// How to compress the value, if at all.
        codec: Option<Codec>,
        /// Which value to read.
        when: When,
    },
    /// Asks where the worker stands. The reply's value is a [`SurveyReply`].
    Survey {
        /// The reply waits until the bucket has committed this many rounds.
        min_rounds: u64,
    },
    /// Undoes an init. It is rejected once the bucket has been pushed.
    Remove,
    /// Reads or changes rows.
    Rows {
        /// What to do with the rows.
        verb: RowVerb,
        /// The ids, records or cursor that `verb` needs.
        payload: Bytes,
        /// When setting rows, the largest magnitude in the whole call.
        magnitude: f64,
        /// For a read, which version of the rows it wants.
        when: When,
    },
}

impl Operation {
    /// Whether this operation may be for a run of several keys.
    pub fn supports_runs(&self) -> bool {
        match self {
            Self::Pull { codec, .. } => codec.is_none(),
            Self::Push(Push { form, pull_codec, update, .. }) => {
                *form == Form::Dense && pull_codec.is_none() && update.norm_clipping().is_none()
            }
            _ => false,
        }
    }

    /// Returns which value this operation wants, if it only reads.
    pub fn when(&self) -> Option<&When> {
        match self {
            Self::Pull { when, .. } => Some(when),
            Self::Rows { verb, when, .. } if verb.reads() => Some(when),
            _ => None,
        }
    }

    /// Returns the same operation for only these `bytes` of a run of keys.
    pub fn narrow(&self, bytes: Range<usize>) -> Self {
        let mut part = self.clone();
        if let Self::Push(Push { gradient: Some(gradient), .. }) = &mut part {
            *gradient = gradient.slice(bytes);
        }
        part
    }
}

/// Which value a pull wants.
#[derive(Debug, Clone, PartialEq)]
pub enum When {
    /// The present value.
    Now,
    /// For a replacement worker: the value from before this round.
    BeforeRound(u64),
    /// For a replacement worker: the value from before these steps. The map has each step's index,
    /// by the clock of its series.
    BeforeSteps(BTreeMap<KeyId, u64>),
    /// The value once an attempt at a step is over.
    After {
        /// The step's series.
        series: SeriesId,
        /// The attempt's number.
        attempt: u64,
        /// If set, the bucket may answer early with a preview of what this update would give.
        assumed: Option<Update>,
    },
    /// The value in the version that this hold keeps.
    Held(u64),
}

impl RowVerb {
    /// Whether this verb changes nothing, and gets a value in its reply.
    pub fn reads(self) -> bool {
        matches!(self, Self::Pull | Self::PullStored | Self::Scan)
    }
}

/// One worker's contribution to a round.
#[derive(Debug, Clone, PartialEq)]
pub struct Push {
    /// How many pushes of this key the worker has made before this one.
    pub round: u64,
    /// The round number that the key's schedule sees next.
    pub step: u64,
    /// In a collective, the worker's position in its script.
    pub position: Option<u64>,
    /// The gradient, or `None` in an abstention.
    pub gradient: Option<Bytes>,
    /// How the gradient's bytes are laid out.
    pub form: Form,
    /// The largest magnitude in the whole key's gradient. It is `None` if the request has all of
    /// each key's gradient, because the server then finds the magnitude itself.
    pub magnitude: Option<Magnitude>,
    /// The factor of this gradient in the round's sum.
    pub weight: f64,
    /// What the round does with its sum.
    pub update: Update,
    /// Whether the reply should have the committed value.
    pub pull: bool,
    /// How to compress that value, if at all.
    pub pull_codec: Option<Codec>,
}

/// A shard's reply.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    /// The commit of a [`Request::Bucket`].
    Bucket {
        /// The bucket.
        bucket: BucketId,
        /// How many keys the reply covers, which may be only a part of the request's run.
        keys: u32,
        /// The request's ticket.
        ticket: u64,
        /// Orders the server's outbox. It does not travel.
        priority: i32,
        /// What has become of the request.
        outcome: Outcome,
        /// The value, if the request asked for one.
        value: Option<Bytes>,
    },
    /// Tells a round's coordinator that a bucket has prepared the round.
    Prepared {
        /// The bucket.
        bucket: BucketId,
        /// The ticket of the coordinator's push.
        ticket: u64,
        /// The bucket's vote.
        vote: Vote,
    },
    /// A reply about one attempt at a step.
    Step {
        /// The step's series.
        series: SeriesId,
        /// The attempt's number.
        attempt: u64,
        /// The reply itself.
        reply: StepReply,
    },
    /// The answer to [`Request::Linger`].
    AllLeaving,
    /// A reply about one segment of a collective.
    Segment(SegmentId, SegmentReply),
    /// A message from the journal.
    Journal(Box<JournalReply>),
    /// A reply about a hold or a draft.
    Version(Box<VersionReply>),
    /// An early piece of a later reply's value.
    Fragment(Fragment),
    /// The [`Request::Attend`] with this version has taken effect.
    Attended(u64),
    /// From a backup to its primary: how much of the log has arrived.
    Logged {
        /// The log's term.
        term: u64,
        /// The backup has every entry before this sequence number.
        next: u64,
    },
    /// The answer to a [`Request::Command`].
    Command {
        /// The command's number.
        sequence: u64,
        /// What the command has returned, or its error.
        result: Result<Bytes, String>,
    },
    /// The server is about to exit, for this reason.
    Failed(Failure),
}
