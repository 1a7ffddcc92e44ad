//! The worker as a state machine: it sees each call through to its end, whatever the network does.

mod announcements;
mod ballots;
mod collectives;
mod declaration;
mod inquiries;
mod journal;
mod lanes;
mod machine;
mod series;
mod watch;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::error::Failure;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::{Error, Result};
use gradmill_net::Outage;
use gradmill_net::member::{self, Notice};
use gradmill_proto::control::Placement;
use gradmill_proto::data::{KeyId, Recipient, Reply, Request, RowVerb, Update};
use gradmill_proto::journal::{JournalReply, RequestKind, Want};
use gradmill_proto::step::{self, Intent, KeySet, SeriesId, Subject, Tally};
use gradmill_proto::version::{self, Note};

pub use self::collectives::CollectivePart;
pub use self::machine::Client;

/// Numbers the calls of one worker, in their order.
pub type CallId = u64;

/// Something that the user asked for. Its keys and sizes have been checked.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Call {
    Init(Vec<NewKey>),
    /// Pushes, pulls, or both. With no pull in it nobody waits for it, so its errors are kept for
    /// the next call that waits on those keys.
    Exchange(Vec<Item>),
    /// As `Exchange`, for rows.
    Rows(Vec<RowItem>),
    /// `turn` is the number of steps that this worker has ended in the series.
    Step {
        series: SeriesId,
        turn: u64,
        call: StepCall,
    },
    /// The next call of a group. The places of its arrivals are those of its parts.
    Collective {
        group: u64,
        parts: Vec<CollectivePart>,
    },
    /// Waits for the earlier calls on these keys.
    Flush(Vec<KeyId>),
    /// As `Flush`, but leaves their errors for a later call.
    Drain(Vec<KeyId>),
    /// At this [`Mark::position`](gradmill_proto::control::Mark).
    Barrier(u64),
    /// With its payload.
    Journal(RequestKind, Bytes),
    Version(VersionCall),
    /// A reader's `Exchange` or `Rows`, in the version of this hold.
    Held(u64, Box<Call>),
    /// For a worker of the job's start: says that it has reached `resume_round` with these keys, or `steps`.
    EndSetup(Option<Vec<KeyId>>),
    /// For a newcomer that has learnt where a loop of `steps` is.
    Arrive(Place),
    /// For a newcomer: finds its next round of each key, and makes the job wait for it there. The
    /// `named` keys, each with the step that its script has come to, go on from a common step.
    Resume {
        named: Vec<(KeyId, u64)>,
        others: Vec<KeyId>,
    },
    /// For a reader that knows this many keys: learns of some more, if there are any.
    Discover(usize),
    Command {
        shards: Vec<u32>,
        recipient: Recipient,
        body: Bytes,
    },
    /// The first half of `Close`, after which it can still pull. It waits until all workers have come so far.
    Linger,
    Close {
        wait_for_others: bool,
    },
    /// Ends this worker, and the job too unless that can go on without the node at fault.
    Abort(Failure),
}

/// A call in the protocol of `version.proto`. The first three are a reader's.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum VersionCall {
    /// Has all shards keep one version.
    Hold,
    Release(u64),
    /// Finds the step that such a version would have.
    Peek,
    /// Makes one request of each of these shards.
    Tell {
        shards: Range<u32>,
        draft: u64,
        kind: version::RequestKind,
    },
    /// Sends the committer all of this worker's notes.
    Notes {
        draft: u64,
        notes: Vec<Note>,
    },
    /// Waits until the shards have written the draft, and has it committed.
    Commit {
        draft: u64,
        name: String,
    },
}

/// What such a call gives.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct VersionOutput {
    pub hold: u64,
    pub step: u64,
    /// From the start of a draft.
    pub plan: Bytes,
}

/// Where a newcomer takes part from.
#[derive(Debug, Clone, Default)]
pub struct Place {
    /// As in [`Mark::position`](gradmill_proto::control::Mark).
    pub position: u64,
    /// By key, the pushes or steps that count as made.
    pub turns: BTreeMap<KeyId, u64>,
    /// The clocks of the series whose next step the job may have committed already.
    pub repeated: Vec<KeyId>,
    /// Whether all iterations have this position, so that its barriers count on from its predecessor's.
    pub is_unnumbered: bool,
}

/// A call on the open step of a series.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum StepCall {
    /// The client numbers them.
    Contribute(Vec<step::Contribution>),
    /// Says that this worker has no more gradients, so that the sums can be read.
    Seal,
    /// Pulls the weights that the step will leave, each before the commit if its update is as assumed.
    Preview(Vec<(Item, Update)>),
    Read {
        subject: Subject,
        keys: Vec<Range<KeyId>>,
        is_current: bool,
    },
    /// Sees the step to its end and, if that has changed anything, pulls.
    End {
        intent: Intent,
        pulls: Vec<Item>,
    },
    /// Says that the step has so many parts, of which this worker has `finished` these. If it `waits`, the call
    /// is over once every shard has them.
    Parts {
        total: u32,
        finished: Vec<u32>,
        waits: bool,
    },
    /// Takes back this worker's contributions. The step stays open.
    Retract,
    /// For a newcomer: sees through what its predecessor has left undecided.
    Find,
}

/// What a call on a step gives.
#[derive(Debug, Clone, Default)]
pub struct StepOutput {
    /// Of an end. `None` if the step was over without this worker.
    pub decision: Option<Arc<Tally>>,
    /// Of an end: whether all that its previews have brought is right.
    pub previews_hold: bool,
    /// Of an end: whether it took one attempt. Otherwise its outputs may have been written twice.
    pub is_undisturbed: bool,
    /// Of a `Find`: how many steps the series has had.
    pub steps: u64,
    /// Of a `Find`: the mark of the series' latest proposal.
    pub mark: u64,
    /// Of `Parts`: the attempt in which the shards have them, or `None` if the step is over.
    pub attempt: Option<u64>,
    /// Of a read.
    pub pieces: Vec<step::Piece>,
    /// Of a read of the open step: those of its keys that have a gradient.
    pub touched: Option<KeySet>,
}

/// A key as this worker declares it.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct NewKey {
    pub spec: Arc<KeySpec>,
    pub value: Bytes,
    /// The tensors of state of its optimizer, if it has one yet.
    pub state_slots: u32,
}

/// The part in an exchange of one key, or of a run: small keys with consecutive ids in one shard, which
/// go as one request. A run's gradient has those of its keys one after the other, and no codec.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Item {
    pub key: KeyId,
    pub keys: u32,
    pub priority: i32,
    pub push: Option<Contribution>,
    pub pull: bool,
    pub pull_codec: Option<Codec>,
}

/// One key's part in a call on rows.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct RowItem {
    pub key: KeyId,
    pub priority: i32,
    pub work: RowWork,
}

/// What to do with a key's rows. An error arose in making the pieces, and the call reports it.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum RowWork {
    /// One that pulls, scans or deletes.
    Plain(RowVerb, Vec<Piece>),
    Set(Result<Vec<Piece>>),
    /// The pieces stand for the contribution's gradient. Without them it abstains.
    Push(Contribution, Option<Result<Vec<Piece>>>),
}

/// The payload of one request. A call's pieces are in the order of their buckets, and a push has at most
/// one for each.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Piece {
    pub bucket: usize,
    /// The distinct rows of a call count as one tensor, and these are the piece's bytes of it.
    pub bytes: Range<usize>,
    pub payload: Bytes,
}

/// What a worker puts into a key's round.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Contribution {
    /// `None` abstains. So does an error, from making the gradient, which the call then reports.
    pub gradient: Result<Option<Bytes>>,
    pub codec: Option<Codec>,
    pub weight: f64,
    pub step: u64,
    pub position: Option<u64>,
    pub update: Update,
    pub group: Option<GroupRound>,
}

/// One round of a `clip_norm` group.
#[derive(Debug, Clone, Copy)]
pub struct GroupRound {
    /// The same for all of its pushes, and for no other.
    pub id: u64,
    /// The number of buckets of all its keys.
    pub buckets: usize,
}

/// What a finished call gives.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct Output {
    /// Of an init.
    pub keys: Vec<Placed>,
    /// Of a discovery.
    pub found: Vec<(Placed, Arc<KeySpec>)>,
    /// Of a command, by shard.
    pub replies: BTreeMap<u32, Result<Bytes>>,
    pub journal: JournalReply,
    pub resumed: Vec<Resumed>,
    pub delivery: Delivery,
    pub step: StepOutput,
    pub version: Option<Box<VersionOutput>>,
}

/// What the scheduler has given a key.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placed {
    /// Its number.
    pub id: KeyId,
    /// The shard of its first bucket.
    pub shard: u32,
}

impl Placed {
    fn of(placement: &Placement) -> Self {
        Self { id: placement.id, shard: placement.shards.first().copied().unwrap_or(0) }
    }
}

/// Where a newcomer takes a key up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resumed {
    /// The key.
    pub key: KeyId,
    /// How many pushes of it count as made.
    pub turns: u64,
    /// The round that a schedule sees next.
    pub step: u64,
}

/// What became of the pushes that a call waited for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// The keys whose push, or a part of it, came after its quorum had closed the round.
    pub dropped: Vec<Key>,
}

/// What a [`Client`] is told. A `u32` is the number of a shard, which stands for its primary.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Call(CallId, Call),
    /// The server has answered on a new stream.
    Connected(u32),
    Disconnected(u32, Outage),
    Reply(u32, Reply),
    Notice(Notice),
    Callers(Callers),
    Tick,
}

/// What the threads that use the store are doing.
#[derive(Debug, Clone, Default)]
pub struct Callers {
    /// Whether they all wait for the store, and no call is on its way to it.
    pub are_blocked: bool,
    /// The user's call that one of them waits in, if that consists of several of the store's.
    pub call: Option<Arc<str>>,
}

/// What a [`Client`] wants done.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Action {
    /// Send this to the primary of this shard, if it is connected.
    Send(u32, Request),
    /// The shard is at this address now. Nothing more may come from where it was.
    Dial(u32, String),
    /// Copy or decode a value to the outputs of a call.
    Deliver(CallId, Arrival),
    Finish(CallId, Result<Output>),
    /// Tell the session with the scheduler.
    Member(member::Event),
    /// A newcomer wants a letter from this worker.
    Wanted(Want),
    /// The servers are no longer needed.
    HangUp,
}

/// The value of one bucket.
#[derive(Debug, Clone)]
pub struct Arrival {
    /// The places of its keys among those of the call's items.
    pub keys: Range<usize>,
    /// The bytes that it stands for: of its one key, or of all its keys one after the other.
    pub bytes: Range<usize>,
    #[allow(missing_docs)]
    pub value: Bytes,
    /// That of `value`.
    pub codec: Option<Codec>,
}

/// The error for a peer's message that breaks the protocol.
fn protocol_error(problem: impl std::fmt::Display) -> Error {
    Error::Protocol(problem.to_string())
}

/// The one error that stands for two of the same call. It is the first, unless the next tells more.
fn merge_errors(first: Option<Error>, next: Option<Error>) -> Option<Error> {
    Some(match (first, next) {
        (
            Some(Error::TableFull { key, rows }),
            Some(Error::TableFull { key: other, rows: more }),
        ) => Error::TableFull {
            rows: if key == other { rows.saturating_add(more) } else { rows },
            key,
        },
        // In a group every key skips, but only one error names the cause.
        (
            Some(first @ Error::NotFinite { worker: None, .. }),
            Some(Error::NotFinite { worker: None, .. }),
        ) => first,
        (Some(Error::NotFinite { worker: None, .. }), Some(next))
            if !matches!(next, Error::TableFull { .. }) =>
        {
            next
        }
        (Some(Error::TableFull { .. }), Some(next)) => next,
        (first, next) => return first.or(next),
    })
}

impl Call {
    /// Whether it gives something to a round or a step, and is no collective.
    fn is_push(&self) -> bool {
        let is_plain = |push: &Contribution| push.position.is_none();
        match self {
            Self::Exchange(items) => {
                items.iter().any(|item| item.push.as_ref().is_some_and(is_plain))
            }
            Self::Rows(items) => items.iter().any(|item| matches!(item.work, RowWork::Push(..))),
            Self::Step { series, call, .. } => {
                series.owner.is_none()
                    && matches!(call, StepCall::Contribute(_) | StepCall::End { .. })
            }
            _ => false,
        }
    }
}
