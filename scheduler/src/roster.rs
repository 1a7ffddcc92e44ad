//! Who is in the job, under which rank, and whether they are still there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::config::{Heartbeats, var};
use gradmill_common::node::{NodeId, Role};
use gradmill_common::protocol::control::{Activity, Hello, Wait};
use gradmill_common::protocol::status::MemberState;

/// Names one connection. A node that reconnects has a new one.
pub type Link = u64;

/// How far a worker has got with closing. It only ever rises.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Present,
    Leaving,
    Left,
}

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) hello: Hello,
    pub(crate) link: Option<Link>,
    pub(crate) heard_at: Instant,
    disconnected_at: Option<Instant>,
    pub(crate) standing: Standing,
    pub(crate) closing_since: Option<Instant>,
    /// Nothing more is expected of it.
    pub(crate) gone: bool,
    pub(crate) activity: Activity,
}

impl Member {
    /// Why it counts as gone by now, if it does.
    pub(crate) fn overdue(&self, now: Instant, timeout: Duration) -> Option<String> {
        let grace = Heartbeats::RECONNECT_GRACE;
        if self.disconnected_at.is_some_and(|since| now - since >= grace) {
            Some(format!("its connection closed, and it made no new one in {grace:?}"))
        } else {
            (now - self.heard_at >= timeout)
                .then(|| format!("it sent no heartbeat for {timeout:?}"))
        }
    }

    pub(crate) fn state(&self) -> MemberState {
        match self.standing {
            Standing::Left => MemberState::Left,
            _ if self.gone => MemberState::Lost,
            _ if self.link.is_none() => MemberState::Disconnected,
            Standing::Leaving => MemberState::Leaving,
            Standing::Present => MemberState::Alive,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Roster {
    num_workers: u32,
    num_servers: u32,
    pub(crate) members: BTreeMap<NodeId, Member>,
    links: BTreeMap<Link, NodeId>,
}

impl Roster {
    pub(crate) fn new(num_workers: u32, num_servers: u32) -> Self {
        Self { num_workers, num_servers, members: BTreeMap::new(), links: BTreeMap::new() }
    }

    /// Every rank of the job, servers first.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.num_servers).map(NodeId::server).chain((0..self.num_workers).map(NodeId::worker))
    }

    pub(crate) fn missing(&self) -> impl Iterator<Item = NodeId> {
        self.ranks().filter(|node| !self.members.contains_key(node))
    }

    pub(crate) fn of_role(&self, role: Role) -> impl Iterator<Item = (u32, &Member)> {
        let members = self.members.iter().filter(move |(node, _)| node.role == role);
        members.map(|(node, member)| (node.rank, member))
    }

    /// The ranks of the workers that barriers and keys wait for.
    pub(crate) fn present_workers(&self) -> Vec<u32> {
        let present =
            self.of_role(Role::Worker).filter(|(_, member)| member.standing == Standing::Present);
        present.map(|(rank, _)| rank).collect()
    }

    /// The workers that have left but stay connected, to see the others finish.
    pub(crate) fn wait_at_close(&self, now: Instant) -> Option<Wait> {
        let workers = self.members.iter().filter(|(node, _)| node.role == Role::Worker);
        let (left, awaited): (Vec<_>, Vec<_>) =
            workers.partition(|(_, worker)| worker.standing == Standing::Left);
        let waiting =
            left.iter().filter(|(_, worker)| worker.link.is_some() && !awaited.is_empty());
        Some(Wait {
            duration: now - waiting.clone().filter_map(|(_, worker)| worker.closing_since).min()?,
            waiting: waiting.map(|(node, _)| **node).collect(),
            awaited: awaited.iter().map(|(node, _)| **node).collect(),
            what: "close".into(),
        })
    }

    pub(crate) fn on_link(&mut self, link: Link) -> Option<(NodeId, &mut Member)> {
        let node = *self.links.get(&link)?;
        Some((node, self.members.get_mut(&node)?))
    }

    /// The member that this process already is.
    pub(crate) fn find(&self, hello: &Hello) -> Option<NodeId> {
        let same = |member: &Member| member.hello.incarnation == hello.incarnation;
        self.members.iter().find(|(_, member)| same(member)).map(|(node, _)| *node)
    }

    /// Gives a newcomer a rank, or says why not. Until the job has `started`, no node knows its
    /// rank, so one that asked for none makes way for one that asks for its own.
    pub(crate) fn admit(
        &mut self,
        now: Instant,
        hello: Hello,
        started: bool,
    ) -> Result<NodeId, String> {
        for (setting, theirs, ours) in [
            (var::NUM_WORKERS, hello.num_workers, self.num_workers),
            (var::NUM_SERVERS, hello.num_servers, self.num_servers),
        ] {
            if let Some(theirs) = theirs.filter(|&theirs| theirs != ours) {
                return Err(format!(
                    "its {} is {theirs}, but the scheduler's is {ours}",
                    setting.name
                ));
            }
        }
        let role = hello.role;
        let count = match role {
            Role::Worker => self.num_workers,
            Role::Server => self.num_servers,
            Role::Scheduler => return Err("the job has a scheduler".into()),
        };
        let wanted = hello.rank.map(|rank| NodeId { role, rank });
        if let Some(node) = wanted {
            if node.rank >= count {
                return Err(format!(
                    "it asks to be {node}, but {role} ranks go from 0 to {}",
                    count - 1
                ));
            }
            if let Some(holder) =
                self.members.get(&node).filter(|holder| started || holder.hello.rank.is_some())
            {
                return Err(format!(
                    "it asks to be {node}, which is taken by {}",
                    holder.hello.process
                ));
            }
        }
        let Some(free) = self.missing().find(|node| node.role == role) else {
            return Err(format!("the job already has all of its {count} {role}s"));
        };

        let node = wanted.unwrap_or(free);
        let (link, disconnected_at, closing_since, gone, activity) = Default::default();
        let member = Member {
            hello,
            link,
            heard_at: now,
            disconnected_at,
            standing: Standing::Present,
            closing_since,
            gone,
            activity,
        };
        if let Some(displaced) = self.members.insert(node, member) {
            self.links.extend(displaced.link.map(|link| (link, free)));
            self.members.insert(free, displaced);
        }
        Ok(node)
    }

    /// Moves a member to `link`, and returns the one that it had.
    pub(crate) fn connect(&mut self, now: Instant, node: NodeId, link: Link) -> Option<Link> {
        let member = self.members.get_mut(&node)?;
        (member.heard_at, member.disconnected_at) = (now, None);
        self.links.insert(link, node);
        let previous = member.link.replace(link)?;
        self.links.remove(&previous);
        Some(previous)
    }

    pub(crate) fn disconnect(&mut self, now: Instant, link: Link) -> Option<NodeId> {
        let (node, member) = self.on_link(link)?;
        (member.link, member.disconnected_at) = (None, Some(now));
        self.links.remove(&link);
        Some(node)
    }
}
