//! The state of a job, as `gradmill status` shows it.

pub(crate) mod wire;

use std::time::Duration;

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use serde::Serialize;

use super::control::Wait;
use super::figures::RowCounts;
use crate::wire::seconds;

/// What `gradmill status` shows.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct JobStatus {
    /// How far the job has come.
    pub phase: Phase,
    /// Why the job failed, if it did.
    pub failure: Option<String>,
    /// The ranks that the job starts with, and those that have joined since. Servers come first.
    pub members: Vec<MemberStatus>,
    /// Who is waiting for whom.
    pub waits: Vec<Wait>,
    /// The number of keys.
    pub keys: u64,
    /// The number of shards that should have a whole backup, but have none.
    pub replicas_missing: u32,
    /// Whether the workers' script can take a lost worker's place.
    pub expects_replacements: bool,
    /// The totals of all tables, as of the servers' last heartbeats.
    pub rows: RowCounts,
    /// The shards that are on their way to another server.
    pub moves: Vec<Move>,
    /// How long ago any node last made progress.
    #[serde(rename = "idle_seconds", serialize_with = "seconds")]
    pub idle: Duration,
}

/// A shard that is being copied or handed over from one server to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Move {
    /// The shard's number.
    pub shard: u32,
    /// The rank of the server that has the shard.
    pub from: u32,
    /// The rank of the server that gets it.
    pub to: u32,
}

/// How a job has ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    /// Why the job failed, or `None` if it ended cleanly.
    pub failure: Option<Failure>,
    /// The ranks that had no process in the job when it ended, and had not left it either.
    pub absent: Vec<NodeId>,
}

/// How far a job has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Some nodes have yet to join.
    Forming,
    /// All nodes have joined.
    Running,
    /// The scheduler has restarted, and is rebuilding the job.
    Recovering,
    /// Every worker has left cleanly.
    Finished,
    /// The job has failed.
    Failed,
}

/// One node, as the scheduler sees it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct MemberStatus {
    /// The node's role and rank.
    #[serde(flatten)]
    pub node: NodeId,
    /// Whether the node is in the job.
    pub state: MemberState,
    /// For a server, where workers reach it.
    pub address: String,
    /// The host name and process id.
    pub process: String,
    /// How long ago the scheduler last heard from the node.
    #[serde(rename = "silent_seconds", serialize_with = "seconds")]
    pub silent: Duration,
    /// The bytes of the slices that a server serves, and of its tables' rows and state.
    pub bytes: u64,
    /// The number of shards that a server serves.
    pub shards: u32,
    /// The number of parts of steps that a worker has run.
    pub parts: u64,
}

/// Whether a node is in the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    /// The node has not joined.
    Missing,
    /// The node has an open session.
    Alive,
    /// The node's session has broken, but the node is not given up yet.
    Disconnected,
    /// The node is closing.
    Leaving,
    /// The node has left cleanly.
    Left,
    /// The job has given the node up.
    Lost,
}
