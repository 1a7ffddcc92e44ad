//! The names of a job's nodes.

use std::fmt;

use serde::Serialize;
use strum::{Display, EnumString};

/// What a process does in a job.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display, EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = ExpectedNames, parse_err_fn = expected_roles)]
pub enum Role {
    /// Assigns ranks, runs barriers and tracks which nodes are alive.
    Scheduler,
    /// Holds weights and runs the optimizer.
    Server,
    /// Pushes gradients and pulls weights.
    Worker,
}

impl Role {
    /// The role's name, as it is spelled in `DMLC_ROLE`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Scheduler => "scheduler",
            Self::Server => "server",
            Self::Worker => "worker",
        }
    }
}

/// The error for an unknown role, which lists the accepted names.
type ExpectedNames = &'static str;

fn expected_roles(_unknown: &str) -> ExpectedNames {
    "scheduler, server or worker"
}

/// One node of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct NodeId {
    /// The node's role.
    pub role: Role,
    /// The node's index among the nodes of its role, from 0.
    pub rank: u32,
}

impl NodeId {
    /// The job's scheduler.
    pub const SCHEDULER: Self = Self { role: Role::Scheduler, rank: 0 };

    /// The id that all readers share, because a reader has no rank.
    #[doc(hidden)]
    pub const READER: Self = Self::worker(u32::MAX);

    /// The server of this rank.
    pub const fn server(rank: u32) -> Self {
        Self { role: Role::Server, rank }
    }

    /// The worker of this rank.
    pub const fn worker(rank: u32) -> Self {
        Self { role: Role::Worker, rank }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Scheduler => f.write_str("the scheduler"),
            _ if *self == Self::READER => f.write_str("this reader"),
            role => write!(f, "{role} {}", self.rank),
        }
    }
}

/// A node or a group of nodes. Parses from `all`, `scheduler`, `servers`, `workers`, `server:N`
/// and `worker:N`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Nodes {
    /// Scheduler, servers and workers.
    All,
    /// All nodes of one role.
    Role(Role),
    /// A single node.
    One(NodeId),
}

impl Nodes {
    /// Whether `node` is one of these nodes.
    pub fn contains(self, node: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Role(role) => role == node.role,
            Self::One(one) => one == node,
        }
    }
}

impl From<Role> for Nodes {
    fn from(role: Role) -> Self {
        Self::Role(role)
    }
}

impl From<NodeId> for Nodes {
    fn from(node: NodeId) -> Self {
        Self::One(node)
    }
}

/// Lists nodes for a message. The first eight are named, and any others are only counted.
pub fn name_all(nodes: &[NodeId]) -> String {
    const NAMED: usize = 8;
    let mut names: Vec<_> = nodes.iter().take(NAMED).map(NodeId::to_string).collect();
    if nodes.len() > NAMED {
        names.push(format!("{} more", nodes.len() - NAMED));
    }
    match names.split_last() {
        None => "nobody".into(),
        Some((only, [])) => only.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_cut_short() {
        let workers: Vec<_> = (0..20).map(NodeId::worker).collect();
        assert_eq!(name_all(&workers[..1]), "worker 0");
        assert_eq!(name_all(&workers[..3]), "worker 0, worker 1 and worker 2");
        assert!(name_all(&workers).ends_with("worker 7 and 12 more"));
    }
}
