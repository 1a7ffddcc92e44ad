//! The names of a job's nodes.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

/// What a process does in a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Keeps ranks, barriers and liveness.
    Scheduler,
    /// Holds weights and runs the optimizer.
    Server,
    /// Pushes gradients and pulls weights.
    Worker,
}

impl Role {
    /// As in `DMLC_ROLE`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Scheduler => "scheduler",
            Self::Server => "server",
            Self::Worker => "worker",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Scheduler, Self::Server, Self::Worker]
            .into_iter()
            .find(|role| text.eq_ignore_ascii_case(role.name()))
            .ok_or("scheduler, server or worker")
    }
}

/// One node of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct NodeId {
    /// What it does.
    pub role: Role,
    /// Its index among the nodes of that role, from 0.
    pub rank: u32,
}

impl NodeId {
    /// The job's scheduler.
    pub const SCHEDULER: Self = Self { role: Role::Scheduler, rank: 0 };

    /// Any of the readers, which have no rank.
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
    /// Just this one.
    One(NodeId),
}

impl Nodes {
    /// Whether `node` is among them.
    pub fn contains(self, node: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Role(role) => role == node.role,
            Self::One(one) => one == node,
        }
    }
}

impl std::str::FromStr for Nodes {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let nodes = match (text, text.split_once(':')) {
            ("all", _) => Some(Self::All),
            ("scheduler", _) => Some(Role::Scheduler.into()),
            ("servers", _) => Some(Role::Server.into()),
            ("workers", _) => Some(Role::Worker.into()),
            (_, Some(("server", rank))) => {
                rank.parse().ok().map(|rank| NodeId::server(rank).into())
            }
            (_, Some(("worker", rank))) => {
                rank.parse().ok().map(|rank| NodeId::worker(rank).into())
            }
            _ => None,
        };
        nodes.ok_or_else(|| {
            crate::Error::Invalid(format!(
                "unknown nodes {text:?}; use all, scheduler, servers, workers, server:N or worker:N"
            ))
        })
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

/// Lists nodes for a message, and only counts the rest if there are many.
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
