//! The messages between a node and the scheduler. See `scheduler.proto`.

pub(crate) mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gradmill_common::error::Failure;
use gradmill_common::key::{KeyId, KeySpec, MAX_SLICES};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::{NodeId, Role, name_all};
use serde::Serialize;

pub use self::wire::encode_to_scheduler;
use super::job::{JobView, LogId};
use crate::figures::Figures;
use crate::wire::seconds;

/// The most keys in one message. This keeps a message within its size limit, however long the keys'
/// names are.
pub const KEYS_PER_MESSAGE: usize = 512;

/// What a node sends in its session.
#[derive(Debug, Clone, PartialEq)]
pub enum ToScheduler {
    /// Opens the session.
    Hello(Hello),
    /// Shows that the node is alive, and reports what it is doing.
    Heartbeat(Activity),
    /// A request, which the scheduler answers.
    Request {
        /// Chosen by the node, and the same on a resend.
        id: u64,
        /// What the node asks for.
        request: SchedulerRequest,
    },
    /// The node has seen the job end.
    Bye,
    /// For a recovering scheduler, a batch of the key records that the node has kept.
    Recall(Vec<KeyRecord>),
    /// What the node has measured. This follows each heartbeat.
    Figures(Box<Figures>),
}

/// What the scheduler sends in a session.
#[derive(Debug, Clone, PartialEq)]
pub enum ToNode {
    /// Sent in answer to a hello, and whenever the view changes.
    View(View),
    /// The answer to a heartbeat.
    HeartbeatReply(HeartbeatReply),
    /// The answer to a request.
    Answer {
        /// The id of the request.
        id: u64,
        /// The answer itself.
        answer: Answer,
    },
    /// The node is not admitted, for this reason.
    Refusal(String),
    /// Another node claims this node's rank, and gets it unless this node sends a heartbeat at
    /// once.
    Probe,
    /// Key records for the node to keep in case the scheduler restarts.
    Keep(Vec<KeyRecord>),
}

/// The first message of a session: who the node is, and what it expects of the job. Each setting of
/// the job that the node gives must equal the scheduler's.
#[derive(Debug, Clone, PartialEq)]
pub struct Hello {
    /// The node's role.
    pub role: Role,
    /// Whether the node only reads, and is not a member of the job.
    pub is_reader: bool,
    /// The node's `GRADMILL_JOB`.
    pub job_name: Option<String>,
    /// The rank to take. If `None`, the node gets a free rank.
    pub rank: Option<u32>,
    /// If `rank` is `None`, the rank to take if it is free.
    pub preferred_rank: Option<u32>,
    /// Identifies the process. The scheduler derives it from the credential on the wire.
    pub incarnation: u64,
    /// What the node remembers, if it is reconnecting after the job has started.
    pub recovery_report: Option<Box<RecoveryReport>>,
    /// The number of workers that the node expects the job to start with.
    pub num_workers: Option<u32>,
    /// The number of servers that the node expects the job to start with.
    pub num_servers: Option<u32>,
    /// The limit on workers that the node expects.
    pub max_workers: Option<u32>,
    /// The limit on servers that the node expects.
    pub max_servers: Option<u32>,
    /// A server's memory limit, in bytes.
    pub memory_limit: u64,
    /// Where workers reach a server, as `host:port`.
    pub address: String,
    /// A server's `GRADMILL_THREADS`.
    pub threads: Option<u32>,
    /// How many cores a server may use.
    pub cores: u32,
    /// The host name and process id, for display.
    pub process: String,
    /// The number of copies of each shard that the node expects.
    pub replicas: Option<u32>,
    /// The policy for lost workers that the node expects.
    pub on_worker_loss: Option<OnWorkerLoss>,
}

impl Hello {
    /// Returns a hello that expects nothing of the job, and has defaults for everything else.
    pub fn new(role: Role, incarnation: u64) -> Self {
        Self {
            role,
            is_reader: false,
            job_name: None,
            rank: None,
            preferred_rank: None,
            incarnation,
            recovery_report: None,
            num_workers: None,
            num_servers: None,
            max_workers: None,
            max_servers: None,
            memory_limit: u64::MAX,
            address: String::new(),
            threads: None,
            cores: 1,
            process: String::new(),
            replicas: None,
            on_worker_loss: None,
        }
    }
}

/// What a node remembers of its job. A restarted scheduler rebuilds the job from these.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RecoveryReport {
    /// The newest [`JobView`] that the node has seen.
    pub job: JobView,
    /// On a worker, the first barrier that it has not reached.
    pub reached: Option<BarrierId>,
    /// How far a worker has come with closing.
    pub closing_state: ClosingState,
    /// On a server, the workers that have told it that they are closing.
    pub departed: BTreeSet<u32>,
    /// How many key records the node would recall.
    pub keys: usize,
}

/// How far a worker has come with closing. A worker only ever moves to a later variant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClosingState {
    /// The worker has not begun to close.
    #[default]
    Present,
    /// The worker is closing, so barriers and keys no longer wait for it.
    Leaving,
    /// The worker's last pushes are committed.
    Left,
}

/// A key as the scheduler has registered it. Servers keep a copy for the scheduler's successor.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyRecord {
    /// The number by which servers know the key.
    pub id: KeyId,
    /// What all workers must agree on about the key.
    pub spec: Arc<KeySpec>,
    /// The shard of each of the key's buckets.
    pub shards: Vec<u32>,
    /// The rank of the worker that stores the key's first value.
    pub owner: u32,
    /// How far the owner has come with that.
    pub state: KeyState,
}

/// How far the creation of a key has come. A key only ever moves to a later variant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyState {
    /// The owner is storing the value.
    Placed,
    /// The servers have the value. The number is the key's index in the order of publishing.
    Published(u64),
    /// The value could not be stored, and the key's name is free again.
    Withdrawn,
}

impl KeyRecord {
    /// Adds this record to `known`, unless `known` already has the key in a later state.
    pub fn merge_into(self, known: &mut BTreeMap<KeyId, Self>) {
        if known.get(&self.id).is_none_or(|earlier| earlier.state <= self.state) {
            known.insert(self.id, self);
        }
    }

    /// Splits `records` into batches that each fit into one message.
    pub fn in_batches(records: impl IntoIterator<Item = Self>) -> Vec<Vec<Self>> {
        let mut batches = Vec::<Vec<Self>>::new();
        let mut slices = 0;
        for record in records {
            slices += record.shards.len();
            match batches.last_mut() {
                Some(last) if last.len() < KEYS_PER_MESSAGE && slices <= MAX_SLICES => {
                    last.push(record)
                }
                _ => {
                    slices = record.shards.len();
                    batches.push(vec![record]);
                }
            }
        }
        batches
    }
}

/// Names a barrier by its place in the script that all workers run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BarrierId {
    /// Where the worker is in the script. It is 0 during the setup.
    pub position: u64,
    /// How many barriers the worker has already had at that position.
    pub count: u64,
}

impl BarrierId {
    /// The barrier that opens once every worker has called `resume_round`.
    pub const END_OF_SETUP: Self = Self { position: 0, count: u64::MAX };

    /// The position just before the first iteration of a script's first loop of steps. It is also
    /// the number of positions that each loop has.
    pub const FIRST_LOOP: u64 = 1 << 41;

    /// Returns the first barrier at `position`.
    pub const fn first_at(position: u64) -> Self {
        Self { position, count: 0 }
    }

    /// Returns the barrier that follows this one.
    pub fn next(self) -> Self {
        match self.count.checked_add(1) {
            Some(count) => Self { count, ..self },
            None => Self::first_at(self.position.saturating_add(1)),
        }
    }
}

impl fmt::Display for BarrierId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::END_OF_SETUP => f.write_str("resume_round"),
            Self { position: 0, count } => write!(f, "barrier {count}"),
            Self { position: Self::FIRST_LOOP.., count } => write!(f, "barrier {count} of a step"),
            Self { position, count } => write!(f, "barrier {count} before round {}", position - 1),
        }
    }
}

/// What a heartbeat reports.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Activity {
    /// Rises whenever the node completes work. Only a change matters.
    pub progress: u64,
    /// What the node has been waiting for.
    pub waits: Vec<Wait>,
    /// On a worker, the user's call that it is waiting in.
    pub call: Option<String>,
    /// On a worker whose threads are all waiting, the number of its unanswered requests to shards
    /// and to the scheduler.
    pub blocked_on: Option<u64>,
    /// On a server, by worker: the requests that can be answered only after another worker's push.
    pub parked: BTreeMap<u32, u64>,
    /// On a server, the size of each shard that it serves.
    pub shard_bytes: BTreeMap<u32, u64>,
    /// The epoch of the newest [`JobView`] that the node has seen.
    pub epoch: u64,
}

/// Some nodes that wait for others.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Wait {
    /// The nodes that wait.
    pub waiting: Vec<NodeId>,
    /// The nodes that they wait for.
    pub awaited: Vec<NodeId>,
    /// What they wait at, such as `round 3 of key "w"`.
    pub what: String,
    /// How long they have waited.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
}

impl Wait {
    /// The most waits that a message lists. It lists the longest ones.
    pub const MAX_LISTED: usize = 16;

    /// The `what` of a wait at one of gradmill's own keys. A node that knows the user's call
    /// replaces this with the name of that call.
    pub const COLLECTIVE: &str = "a collective";

    /// Describes all `waits` in one line.
    pub fn describe(waits: &[Self]) -> String {
        waits.iter().map(Self::to_string).collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.waiting.len() == 1 { "waits" } else { "wait" };
        let waiting = name_all(&self.waiting);
        let awaited = name_all(&self.awaited);
        write!(f, "{waiting} {verb} for {awaited} at {}", self.what)
    }
}

/// The scheduler's answer to a heartbeat.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HeartbeatReply {
    /// How long ago any node last made progress.
    pub idle: Duration,
    /// The waits of the whole job.
    pub waits: Vec<Wait>,
    /// The nodes that have missed a heartbeat, and how long each has been silent.
    pub silent: Vec<(NodeId, Duration)>,
}

/// The phase that the job is in, as a node is told it.
#[derive(Debug, Clone, PartialEq)]
pub enum View {
    /// Some nodes have yet to join.
    Forming {
        /// The nodes that have not joined.
        missing: Vec<NodeId>,
    },
    /// All nodes have joined, and ranks are final.
    Running(JobView),
    /// Every worker has left cleanly. A server is also told this once it has been drained.
    Finished,
    /// The job has failed.
    Failed(Failure),
    /// The scheduler has restarted, and is collecting the nodes' recovery reports.
    Recovering,
    /// The job goes on without the receiver, for this reason.
    Expelled(String),
}

/// A request to the scheduler. Asking twice has the effect of asking once.
#[derive(Debug, Clone, PartialEq)]
pub enum SchedulerRequest {
    /// Declares keys, and asks where they are placed.
    Register {
        /// Identifies the `init` call, which may take several requests.
        call: u64,
        /// The keys to declare.
        specs: Vec<Arc<KeySpec>>,
    },
    /// The servers now hold the values of these keys.
    Publish(Vec<KeyId>),
    /// Sent in place of `Publish` if keys could not be stored.
    Withdraw {
        /// The keys to withdraw.
        ids: Vec<KeyId>,
        /// Why they could not be stored.
        reason: String,
    },
    /// Answered once every worker that has not left has reached this barrier.
    Barrier(BarrierId),
    /// The worker is closing. From a server, this asks for that server to be drained.
    Leaving,
    /// The worker's last pushes are committed.
    Left,
    /// Ends the job, unless the sender is only giving up and the job can go on without it.
    Fail(Failure),
    /// A reader asks for more of the published keys.
    ListKeys {
        /// How many keys the reader already knows, in the order of publishing.
        from: u64,
    },
    /// The worker counts as having reached every barrier before this one.
    Pass(BarrierId),
    /// Reports a node that cannot be reached.
    Suspect {
        /// The incarnation of that node.
        incarnation: u64,
        /// What has gone wrong.
        cause: String,
    },
    /// From a primary: one of its backups now has the whole shard.
    Copied {
        /// The shard that was copied.
        shard: u32,
        /// The log to that backup.
        log: LogId,
    },
    /// From a primary: it has stopped serving for a handover, and its backups have its whole log.
    Yielded {
        /// The shard that is being handed over.
        shard: u32,
        /// The epoch of the handover.
        epoch: u64,
    },
}

/// The reply to a [`SchedulerRequest`].
#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    /// The request has taken effect.
    Done,
    /// For `Register`: the placement of each key, in order.
    Placed(Vec<Placement>),
    /// For `ListKeys`: the next keys, or none if there are no more.
    Listed(Vec<(Arc<KeySpec>, Placement)>),
    /// For `Register`: nothing was registered, because a key's owner has declared it differently.
    Conflict {
        /// The owner's rank.
        owner: u32,
        /// The owner's spec.
        expected: Arc<KeySpec>,
        /// The asking worker's spec.
        got: Arc<KeySpec>,
    },
    /// For `Register`: nothing was registered, because a key's owner has withdrawn it.
    Withdrawn {
        /// The key that was withdrawn.
        spec: Arc<KeySpec>,
        /// The owner's reason.
        reason: String,
    },
    /// The request is invalid, for this reason.
    Refused(String),
    /// For `Pass`: the first barrier that the rank has not reached.
    Reached(BarrierId),
}

/// Where a key is stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Placement {
    /// The number by which servers know the key.
    pub id: KeyId,
    /// The shard of each of the key's buckets.
    pub shards: Vec<u32>,
    /// Whether the receiver owns the key, and so must store its value and publish it.
    pub owned: bool,
}
