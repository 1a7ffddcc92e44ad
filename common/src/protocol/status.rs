//! The state of a job, as `gradmill status` shows it.

use std::time::Duration;

use serde::{Serialize, Serializer};

use super::control::Wait;
use crate::error::Failure;
use crate::node::NodeId;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct JobStatus {
    pub phase: Phase,
    /// Why the job failed, if it did.
    pub failure: Option<String>,
    pub members: Vec<MemberStatus>,
    pub waits: Vec<Wait>,
    pub keys: u64,
    pub replicas_missing: u32,
    #[serde(rename = "idle_seconds", serialize_with = "seconds")]
    pub idle: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    pub failure: Option<Failure>,
    pub absent: Vec<NodeId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Forming,
    Running,
    Recovering,
    Finished,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct MemberStatus {
    #[serde(flatten)]
    pub node: NodeId,
    pub state: MemberState,
    pub address: String,
    pub process: String,
    #[serde(rename = "silent_seconds", serialize_with = "seconds")]
    pub silent: Duration,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Missing,
    Alive,
    Disconnected,
    Leaving,
    Left,
    Lost,
}

pub(super) fn seconds<S: Serializer>(
    duration: &Duration,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(serializer)
}
