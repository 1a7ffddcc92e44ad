//! The worker's state machine, [`Client`], and the types of its inputs and outputs.
//!
//! The store describes what the user wants as a [`Call`]. The client turns that into requests for
//! shards and the scheduler, and resends requests after a broken connection until they are
//! answered. It does no I/O: it takes [`Event`]s and returns [`Action`]s.

mod announcements;
mod ballots;
mod collectives;
mod declaration;
mod journal;
mod lanes;
mod machine;
mod series;
mod version_requests;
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

pub use self::collectives::CollectiveLeg;
pub use self::machine::Client;

/// Identifies a call. A worker numbers its calls in the order in which they are made.
pub type CallId = u64;

/// Something that the user asked for. The store has already checked its keys and sizes.
#[derive(Debug, Clone)]
pub enum Call {
    /// Creates keys.
    Init(Vec<NewKey>),
    /// Pushes, pulls, or both. Nobody waits for an exchange without a pull, so its errors are kept
    /// for the next call that waits on those keys.
    Exchange(Vec<Item>),
    /// Like `Exchange`, but for rows.
    Rows(Vec<RowItem>),
    /// A call on the open step of a series.
    Step {
        /// The series whose step it is.
        series: SeriesId,
        /// The number of steps that this worker has ended in the series.
        turn: u64,
        /// What to do with the step.
        call: StepCall,
    },
    /// The next call of a process group. In its arrivals, [`Arrival::keys`] is an index into
    /// `parts`.
    Collective {
        /// The id of the process group.
        group: u64,
        /// The parts of the call that this worker takes part in.
        legs: Vec<CollectiveLeg>,
    },
    /// Waits for the earlier calls on these keys.
    Flush(Vec<KeyId>),
    /// Like `Flush`, but leaves the errors of the earlier calls for a later call to report.
    Drain(Vec<KeyId>),
    /// A barrier at this [`BarrierId::position`](gradmill_proto::control::BarrierId).
    Barrier(u64),
    /// A request to the journal, with its payload.
    Journal(RequestKind, Bytes),
    /// A call that holds a version for a reader, or saves one.
    Version(VersionCall),
    /// A reader's `Exchange` or `Rows` that reads the version kept by the hold with this id.
    Held(u64, Box<Call>),
    /// Says that a worker which has been in the job from the start has finished its setup. It has
    /// reached either `resume_round` with these keys, or `steps` (`None`).
    EndSetup(Option<Vec<KeyId>>),
    /// Makes a newcomer take part from this point on, once it has learnt where a loop of `steps`
    /// is.
    Arrive(JoinPoint),
    /// Finds a newcomer's next round of each key, and makes the job wait for it there.
    Resume {
        /// The keys that all go on from one common step. Each is given with the step that the
        /// newcomer's own script has come to.
        named: Vec<(KeyId, u64)>,
        /// The remaining keys.
        others: Vec<KeyId>,
    },
    /// Asks the scheduler for more keys, on behalf of a reader that already knows this many.
    Discover(usize),
    /// Sends a command to each of `shards`, and collects their replies.
    Command {
        /// The shards that get the command.
        shards: Vec<u32>,
        /// What carries the command out.
        recipient: Recipient,
        /// The command's payload.
        body: Bytes,
    },
    /// The first half of `Close`: the job goes on without this worker, which can still pull. The
    /// call waits until all workers have come this far.
    Linger,
    /// Leaves the job, once this worker's pushes are committed.
    Close {
        /// Whether the call also waits until the other workers have left.
        wait_for_others: bool,
    },
    /// Ends this worker, and the job too unless that can go on without the node at fault.
    Abort(Failure),
}

/// A call in the protocol of `version.proto`. The first three are a reader's.
#[derive(Debug, Clone)]
pub enum VersionCall {
    /// Makes all shards keep one version, and returns the id of that hold.
    Hold,
    /// Releases the hold with this id.
    Release(u64),
    /// Finds the step that a version would have if it were held now.
    Peek,
    /// Sends the same request about a draft to each of `shards`.
    Tell {
        /// The shards that get the request.
        shards: Range<u32>,
        /// The id of the draft.
        draft: u64,
        /// The request.
        kind: version::RequestKind,
    },
    /// Sends the committer all of this worker's notes.
    Notes {
        /// The id of the draft.
        draft: u64,
        /// What this worker adds to the checkpoint.
        notes: Vec<Note>,
    },
    /// Waits until the shards have written the draft, and then asks the committer to commit it.
    Commit {
        /// The id of the draft.
        draft: u64,
        /// The name that the checkpoint gets.
        name: String,
    },
}

/// The result of a [`VersionCall`].
#[derive(Debug, Clone, Default)]
pub struct VersionOutput {
    /// The id of the hold, for `Hold`.
    pub hold: u64,
    /// The step of the version, for `Hold` and `Peek`.
    pub step: u64,
    /// The plan that the committer returns when it begins a draft.
    pub plan: Bytes,
}

/// The point in the job from which a newcomer takes part.
#[derive(Debug, Clone, Default)]
pub struct JoinPoint {
    /// The position in the script, as in
    /// [`BarrierId::position`](gradmill_proto::control::BarrierId).
    pub position: u64,
    /// For each key, how many pushes or steps the newcomer counts as having made.
    pub turns: BTreeMap<KeyId, u64>,
    /// The clocks of the series whose next step the job may have committed already.
    pub repeated: Vec<KeyId>,
    /// Whether all iterations of the loop share this position. The newcomer then numbers its
    /// barriers on from where its predecessor stopped.
    pub is_unnumbered: bool,
}

/// A call on the open step of a series.
#[derive(Debug, Clone)]
pub enum StepCall {
    /// Adds contributions to the step. The client fills in their sequence numbers.
    Contribute(Vec<step::Contribution>),
    /// Says that this worker has no more gradients, so that the sums can be read.
    Seal,
    /// Pulls the weights that the step will produce, assuming the given updates. A bucket may
    /// answer before the commit.
    Preview(Vec<(Item, Update)>),
    /// Reads sums, norms or optimizer state.
    Read {
        /// What to read.
        subject: Subject,
        /// The keys to read, as ranges of ids.
        keys: Vec<Range<KeyId>>,
        /// Whether to read the open step, rather than what the last attempt has left.
        is_current: bool,
    },
    /// Runs the step to its end and, if the step has changed anything, pulls the new weights.
    End {
        /// How this worker wants the step to end.
        intent: Intent,
        /// The keys whose new weights it wants.
        pulls: Vec<Item>,
    },
    /// Says which of the step's parts this worker has run.
    Parts {
        /// The number of parts that the step has.
        total: u32,
        /// The parts that this worker has run.
        finished: Vec<u32>,
        /// Whether the call is over only once every shard has their contributions.
        waits: bool,
    },
    /// Takes back this worker's contributions. The step stays open.
    Retract,
    /// Makes a newcomer finish any attempt that its predecessor has left undecided, and finds out
    /// how far the series has come.
    Find,
}

/// The result of a [`StepCall`]. Each kind of call fills in only its own fields.
#[derive(Debug, Clone, Default)]
pub struct StepOutput {
    /// For `End`: the decision, or `None` if the step was over without this worker.
    pub decision: Option<Arc<Tally>>,
    /// For `End`: whether all previewed weights have turned out to be right.
    pub previews_hold: bool,
    /// For `End`: whether the step took only one attempt. Otherwise its outputs may have been
    /// written twice.
    pub is_undisturbed: bool,
    /// For `Find`: how many steps the series has had.
    pub steps: u64,
    /// For `Find`: the mark of the series' latest proposal.
    pub mark: u64,
    /// For `Parts`: the attempt in which the shards have the parts, or `None` if the step is over.
    pub attempt: Option<u64>,
    /// For `Read`: the pieces that the shards have sent.
    pub pieces: Vec<step::Piece>,
    /// For a `Read` of the open step: the keys that have a gradient.
    pub touched: Option<KeySet>,
}

/// A key as this worker declares it.
#[derive(Debug, Clone)]
pub struct NewKey {
    /// The key's name, layout and mode.
    pub spec: Arc<KeySpec>,
    /// The initial value.
    pub value: Bytes,
    /// How many tensors of state the key's optimizer needs, if the key has an optimizer yet.
    pub state_slots: u32,
}

/// What an exchange does with one key, or with a run: small keys with consecutive ids in one shard,
/// which travel as one request. A run's gradient is its keys' gradients one after the other, and
/// has no codec.
#[derive(Debug, Clone)]
pub struct Item {
    /// The key, or the first key of the run.
    pub key: KeyId,
    /// The number of keys, which is more than 1 for a run.
    pub keys: u32,
    /// Requests of a higher priority are sent first.
    pub priority: i32,
    /// What to push, if anything.
    pub push: Option<Contribution>,
    /// Whether to pull the value.
    pub pull: bool,
    /// The codec that the pulled value is compressed with.
    pub pull_codec: Option<Codec>,
}

/// One key's part in a call on rows.
#[derive(Debug, Clone)]
pub struct RowItem {
    /// The key whose rows are meant.
    pub key: KeyId,
    /// Requests of a higher priority are sent first.
    pub priority: i32,
    /// What to do with the rows.
    pub work: RowWork,
}

/// What to do with a key's rows. An `Err` holds an error from making the pieces, which the call
/// then reports.
#[derive(Debug, Clone)]
pub enum RowWork {
    /// Pulls, scans or deletes rows.
    Plain(RowVerb, Vec<Piece>),
    /// Overwrites rows.
    Set(Result<Vec<Piece>>),
    /// Pushes rows. The pieces take the place of the contribution's gradient, and `None` abstains.
    Push(Contribution, Option<Result<Vec<Piece>>>),
}

/// The payload of one request on rows. A call's pieces are in the order of their buckets, and a
/// push has at most one piece for each bucket.
#[derive(Debug, Clone)]
pub struct Piece {
    /// The index of the key's bucket that gets the request.
    pub bucket: usize,
    /// The piece's range of bytes in the tensor that the call's distinct rows form together.
    pub bytes: Range<usize>,
    /// Which rows the request is for, with their values if it writes them.
    pub payload: Bytes,
}

/// What a worker puts into a key's round.
#[derive(Debug, Clone)]
pub struct Contribution {
    /// The gradient, or `None` to abstain. An error from making the gradient abstains too, and the
    /// call then reports it.
    pub gradient: Result<Option<Bytes>>,
    /// The codec that `gradient` is compressed with.
    pub codec: Option<Codec>,
    /// The gradient's weight in the round's sum.
    pub weight: f64,
    /// The round that the key's schedule sees next.
    pub step: u64,
    /// The worker's position in the script, if the push belongs to a collective.
    pub position: Option<u64>,
    /// What the round does with its sum.
    pub update: Update,
    /// The round of the key's `clip_norm` group, if it is in one.
    pub group: Option<GroupRound>,
}

/// One round of a `clip_norm` group.
#[derive(Debug, Clone, Copy)]
pub struct GroupRound {
    /// An id that all pushes of this round share, and no other push has.
    pub id: u64,
    /// The total number of buckets of the group's keys.
    pub buckets: usize,
}

/// The result of a finished call. Each kind of call fills in only its own fields.
#[derive(Debug, Clone, Default)]
pub struct Output {
    /// For `Init`: the placement of each key.
    pub keys: Vec<Placed>,
    /// For `Discover`: the keys that were found.
    pub found: Vec<(Placed, Arc<KeySpec>)>,
    /// For `Command`: each shard's reply.
    pub replies: BTreeMap<u32, Result<Bytes>>,
    /// For `Journal`: the reply.
    pub journal: JournalReply,
    /// For `Resume`: the point from which the newcomer goes on with each key.
    pub resumed: Vec<Resumed>,
    /// What became of the pushes that the call waited for.
    pub delivery: Delivery,
    /// For `Step`: the result.
    pub step: StepOutput,
    /// For `Version`: the result.
    pub version: Option<Box<VersionOutput>>,
}

/// The id and shard that the scheduler has given a key.
#[derive(Debug, Clone, Copy, Default)]
pub struct Placed {
    /// The key's id.
    pub id: KeyId,
    /// The shard of the key's first bucket.
    pub shard: u32,
}

impl Placed {
    fn from_placement(placement: &Placement) -> Self {
        Self { id: placement.id, shard: placement.shards.first().copied().unwrap_or(0) }
    }
}

/// The point from which a newcomer goes on with a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resumed {
    /// The key.
    pub key: KeyId,
    /// How many pushes of the key the newcomer counts as having made.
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

/// An input to a [`Client`]. Each `u32` is the number of a shard, and stands for that shard's
/// primary.
#[derive(Debug, Clone)]
pub enum Event {
    /// The user has made a call.
    Call(CallId, Call),
    /// The server has answered on a new stream.
    Connected(u32),
    /// The stream to the server broke, or could not be opened.
    Disconnected(u32, Outage),
    /// The server has sent a reply.
    Reply(u32, Reply),
    /// The session with the scheduler has news.
    Notice(Notice),
    /// What the threads that use the store are doing now.
    Callers(Callers),
    /// Time has passed.
    Tick,
}

/// What the threads that use the store are doing.
#[derive(Debug, Clone, Default)]
pub struct Callers {
    /// Whether all of them wait for the store, and no call is on its way to the client.
    pub are_blocked: bool,
    /// The name of the user's call that one of them waits in, if that call consists of several
    /// calls to the store.
    pub call: Option<Arc<str>>,
}

/// An output of a [`Client`], which its driver must carry out.
#[derive(Debug, Clone)]
pub enum Action {
    /// Send the request to the shard's primary, if that is connected.
    Send(u32, Request),
    /// Connect to the shard at this address. No further event may come from its previous address.
    Dial(u32, String),
    /// Copy or decode a value to the outputs of a call.
    Deliver(CallId, Arrival),
    /// Give the caller the result of a call.
    Finish(CallId, Result<Output>),
    /// Pass this event to the session with the scheduler.
    Member(member::Event),
    /// A newcomer wants a letter from this worker.
    Wanted(Want),
    /// Close the connections to the servers, which are no longer needed.
    HangUp,
}

/// The value of one bucket, as it has arrived for a call.
#[derive(Debug, Clone)]
pub struct Arrival {
    /// The indices of the bucket's keys among all the keys of the call's items.
    pub keys: Range<usize>,
    /// The range of uncompressed bytes that the value covers: within its one key or, for a run, of
    /// all its keys one after the other.
    pub bytes: Range<usize>,
    /// The bytes as they have arrived, which may be compressed.
    pub value: Bytes,
    /// The codec that `value` is compressed with.
    pub codec: Option<Codec>,
}

/// The error for a peer's message that breaks the protocol.
fn protocol_error(problem: impl std::fmt::Display) -> Error {
    Error::Protocol(problem.to_string())
}

/// Picks the error to report when one call has had two. The first wins, unless the next tells more:
/// any other error beats `TableFull`, and an error with a cause beats a `NotFinite` that names no
/// worker. Two `TableFull` errors of one key are added up.
fn merge_errors(first: Option<Error>, next: Option<Error>) -> Option<Error> {
    Some(match (first, next) {
        (
            Some(Error::TableFull { key, rows }),
            Some(Error::TableFull { key: other, rows: more }),
        ) => Error::TableFull {
            rows: if key == other { rows.saturating_add(more) } else { rows },
            key,
        },
        // In a group every key skips the round, but only one key's error names the cause.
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
    /// Whether the call contributes to a round, or to a step that the workers share. A push that
    /// belongs to a collective does not count.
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
