//! The members of the job: which process holds each rank, on which connection, and whether it is
//! still there. The roster only keeps records. The `machine` module decides what follows from them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};
use gradmill_net::config::var;
use gradmill_proto::control::{Activity, ClosingState, Hello, Wait};
use gradmill_proto::job::{Holder, Presence};
use gradmill_proto::status::MemberState;

/// Identifies one connection to the scheduler. A node that reconnects gets a new link.
pub type Link = u64;

/// The process that holds a rank, or held it last.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) hello: Hello,
    /// The member's connection, or `None` while it is disconnected.
    pub(crate) link: Option<Link>,
    pub(crate) heard_at: Instant,
    disconnected_at: Option<Instant>,
    /// How far a worker has got with closing, or a server with draining.
    pub(crate) closing_state: ClosingState,
    /// When a worker first said that it is closing.
    pub(crate) closing_since: Option<Instant>,
    /// Whether the scheduler expects nothing more of the process, because it has said goodbye or
    /// has been declared lost.
    pub(crate) is_gone: bool,
    /// Whether the process joined after the job had started.
    pub(crate) is_newcomer: bool,
    /// Whether this is a new worker that barriers do not wait for yet.
    pub(crate) is_joining: bool,
    /// What the member's latest heartbeat reported.
    pub(crate) activity: Activity,
    /// For a draining server, the epoch in which it was first found to hold no shard.
    pub(crate) emptied_in: Option<u64>,
}

impl Member {
    pub(crate) fn new(now: Instant, hello: Hello) -> Self {
        Self {
            hello: Hello { recovery_report: None, ..hello },
            link: None,
            heard_at: now,
            disconnected_at: None,
            closing_state: ClosingState::Present,
            closing_since: None,
            is_gone: false,
            is_newcomer: false,
            is_joining: false,
            activity: Activity::default(),
            emptied_in: None,
        }
    }

    pub(crate) fn newcomer(now: Instant, hello: Hello, is_joining: bool) -> Self {
        Self { is_newcomer: true, is_joining, ..Self::new(now, hello) }
    }

    /// Creates a member that an earlier scheduler knew, and that has yet to connect to this one.
    pub(crate) fn recalled(now: Instant, role: Role, holder: &Holder) -> Self {
        let hello =
            Hello { address: holder.address.clone(), ..Hello::new(role, holder.incarnation) };
        Self {
            disconnected_at: Some(now),
            closing_state: match holder.presence {
                Presence::Left => ClosingState::Left,
                _ if holder.is_draining => ClosingState::Leaving,
                _ => ClosingState::Present,
            },
            is_gone: holder.presence == Presence::Lost,
            is_newcomer: holder.is_newcomer,
            ..Self::new(now, hello)
        }
    }

    /// Returns whether the member is gone without having left cleanly.
    pub(crate) fn is_lost(&self) -> bool {
        self.is_gone && self.closing_state != ClosingState::Left
    }

    /// Describes the member as the nodes are told of it.
    pub(crate) fn holder(&self) -> Holder {
        let presence = match self.closing_state {
            ClosingState::Left => Presence::Left,
            _ if self.is_gone => Presence::Lost,
            _ => Presence::Present,
        };
        let incarnation = self.hello.incarnation;
        let address = self.hello.address.clone();
        let is_draining =
            (self.hello.role, self.closing_state) == (Role::Server, ClosingState::Leaving);
        Holder { incarnation, address, presence, is_newcomer: self.is_newcomer, is_draining }
    }

    /// Returns why the member counts as lost, if it has been disconnected or silent for too
    /// long.
    pub(crate) fn overdue(&self, now: Instant, timeout: Duration) -> Option<String> {
        let grace = Heartbeats::RECONNECT_GRACE;
        if self.is_disconnected_for(now, grace) {
            Some(format!("its connection closed, and it made no new one in {grace:?}"))
        } else if now - self.heard_at >= timeout {
            Some(format!("it sent no heartbeat for {timeout:?}"))
        } else {
            None
        }
    }

    pub(crate) fn is_disconnected_for(&self, now: Instant, time: Duration) -> bool {
        self.disconnected_at.is_some_and(|since| now - since >= time)
    }

    /// Returns the member's state for status reports.
    pub(crate) fn state(&self) -> MemberState {
        match self.closing_state {
            // A drained server still shows as leaving until it has exited.
            ClosingState::Left if self.hello.role == Role::Server && !self.is_gone => {
                MemberState::Leaving
            }
            ClosingState::Left => MemberState::Left,
            _ if self.is_gone => MemberState::Lost,
            _ if self.link.is_none() => MemberState::Disconnected,
            ClosingState::Leaving => MemberState::Leaving,
            ClosingState::Present => MemberState::Alive,
        }
    }
}

/// How many nodes of one role a job starts with, and how many it may grow to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Size {
    pub(crate) first: u32,
    pub(crate) max: u32,
}

#[derive(Debug)]
pub(crate) struct Roster {
    pub(crate) workers: Size,
    pub(crate) servers: Size,
    pub(crate) on_worker_loss: OnWorkerLoss,
    pub(crate) members: BTreeMap<NodeId, Member>,
    /// The member on each open connection, which is the inverse of [`Member::link`].
    links: BTreeMap<Link, NodeId>,
}

impl Roster {
    pub(crate) fn new(workers: Size, servers: Size, on_worker_loss: OnWorkerLoss) -> Self {
        Self { workers, servers, on_worker_loss, members: BTreeMap::new(), links: BTreeMap::new() }
    }

    pub(crate) fn size_of(&self, role: Role) -> Size {
        match role {
            Role::Worker => self.workers,
            Role::Server => self.servers,
            Role::Scheduler => Size { first: 0, max: 0 },
        }
    }

    /// Returns whether the job may grow beyond the size that it starts with.
    pub(crate) fn is_elastic(&self) -> bool {
        self.workers.max > self.workers.first || self.servers.max > self.servers.first
    }

    /// Returns the ranks that the job starts with, whether or not they are taken, and all that have
    /// been taken since. Servers come first.
    pub(crate) fn ranks(&self) -> Vec<NodeId> {
        BTreeSet::from_iter(self.missing().chain(self.members.keys().copied()))
            .into_iter()
            .collect()
    }

    pub(crate) fn servers(&self) -> Vec<NodeId> {
        self.of_role(Role::Server).map(|(rank, _)| NodeId::server(rank)).collect()
    }

    /// Returns the ranks that the job needs in order to start, and that nobody has taken yet.
    pub(crate) fn missing(&self) -> impl Iterator<Item = NodeId> {
        let servers = (0..self.servers.first).map(NodeId::server);
        let first = servers.chain((0..self.workers.first).map(NodeId::worker));
        first.filter(|node| !self.members.contains_key(node))
    }

    /// Returns the holder of every rank that `role` may have, including the vacant ones.
    pub(crate) fn holders(&self, role: Role) -> Vec<Holder> {
        let vacant = || Holder { presence: Presence::Vacant, ..Holder::default() };
        let holder =
            |rank| self.members.get(&NodeId { role, rank }).map_or_else(vacant, Member::holder);
        (0..self.size_of(role).max).map(holder).collect()
    }

    pub(crate) fn has_drained(&self, node: NodeId) -> bool {
        node.role == Role::Server
            && self
                .members
                .get(&node)
                .is_some_and(|server| server.closing_state == ClosingState::Left)
    }

    pub(crate) fn of_role(&self, role: Role) -> impl Iterator<Item = (u32, &Member)> {
        let members = self.members.iter().filter(move |(node, _)| node.role == role);
        members.map(|(node, member)| (node.rank, member))
    }

    /// Returns the workers that must still leave before the job can finish. A lost worker is among
    /// them unless the job continues without lost workers.
    pub(crate) fn unfinished_workers(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.of_role(Role::Worker).filter(|(_, worker)| {
            worker.closing_state != ClosingState::Left
                && !(worker.is_gone && self.on_worker_loss == OnWorkerLoss::Continue)
        })
    }

    /// Returns the ranks of the workers that barriers wait for.
    pub(crate) fn present_workers(&self) -> Vec<u32> {
        let present = self.unfinished_workers().filter(|(_, worker)| {
            worker.closing_state == ClosingState::Present && !worker.is_joining
        });
        present.map(|(rank, _)| rank).collect()
    }

    /// Returns the worker that creates new keys. That is the lowest rank that is not closing, and a
    /// worker that is still joining only if there is no other.
    pub(crate) fn key_owner(&self) -> Option<u32> {
        let present = self
            .unfinished_workers()
            .filter(|(_, worker)| worker.closing_state == ClosingState::Present);
        present.min_by_key(|(_, worker)| worker.is_joining).map(|(rank, _)| rank)
    }

    /// Describes the wait of the workers that have left but stay connected until the others finish,
    /// if there are any.
    pub(crate) fn wait_at_close(&self, now: Instant) -> Option<Wait> {
        let awaited =
            Vec::from_iter(self.unfinished_workers().map(|(rank, _)| NodeId::worker(rank)));
        if awaited.is_empty() {
            return None;
        }
        let left = self
            .of_role(Role::Worker)
            .filter(|(_, worker)| worker.closing_state == ClosingState::Left);
        let waiting = Vec::from_iter(left.filter(|(_, worker)| worker.link.is_some()));
        Some(Wait {
            duration: now - waiting.iter().filter_map(|(_, worker)| worker.closing_since).min()?,
            waiting: waiting.into_iter().map(|(rank, _)| NodeId::worker(rank)).collect(),
            awaited,
            what: "close".into(),
        })
    }

    pub(crate) fn member_on_link(&mut self, link: Link) -> Option<(NodeId, &mut Member)> {
        let node = *self.links.get(&link)?;
        Some((node, self.members.get_mut(&node)?))
    }

    /// Returns the rank that the sender of `hello` already holds, going by its incarnation.
    pub(crate) fn find(&self, hello: &Hello) -> Option<NodeId> {
        let same = |member: &Member| member.hello.incarnation == hello.incarnation;
        self.members.iter().find(|(_, member)| same(member)).map(|(node, _)| *node)
    }

    /// Gives a new process a rank, or returns the reason for refusing it.
    ///
    /// Until the job has `started`, no node knows its rank. So a member that did not ask for its
    /// rank can still be moved to a free one, to make way for a process that asks for that rank or
    /// prefers it.
    pub(crate) fn admit(
        &mut self,
        now: Instant,
        hello: Hello,
        started: bool,
    ) -> Result<NodeId, String> {
        let role = hello.role;
        if role == Role::Scheduler {
            return Err("the job has a scheduler".into());
        }
        let Size { first, max: count } = self.size_of(role);
        let wanted = hello.rank.map(|rank| NodeId { role, rank });
        if let Some(node) = wanted {
            if node.rank >= count {
                return Err(format!(
                    "it asks to be {node}, but {role} ranks go from 0 to {}",
                    count - 1
                ));
            }
            if let Some(holder) = self.members.get(&node)
                && (started || holder.hello.rank.is_some())
            {
                return Err(match holder.closing_state {
                    ClosingState::Left => {
                        format!("it asks to be {node}, which has done its part and left")
                    }
                    _ => {
                        format!("it asks to be {node}, which is taken by {}", holder.hello.process)
                    }
                });
            }
        }
        let Some(free) = self.missing().find(|node| node.role == role) else {
            let limit = if role == Role::Server { var::MAX_SERVERS } else { var::MAX_WORKERS };
            return Err(format!("the job already has all of its {count} {role}s ({})", limit.name));
        };

        let is_open = |node: &NodeId| match self.members.get(node).map(|holder| &holder.hello) {
            Some(holder) => !started && holder.rank.or(holder.preferred_rank) != Some(node.rank),
            None => node.rank < first,
        };
        let preferred = hello.preferred_rank.map(|rank| NodeId { role, rank }).filter(is_open);
        let node = wanted.or(preferred).unwrap_or(free);
        if let Some(displaced) = self.members.insert(node, Member::new(now, hello)) {
            if let Some(link) = displaced.link {
                self.links.insert(link, free);
            }
            self.members.insert(free, displaced);
        }
        Ok(node)
    }

    /// Moves a member to `link`, and returns its previous link for the caller to close.
    pub(crate) fn connect(&mut self, now: Instant, node: NodeId, link: Link) -> Option<Link> {
        let member = self.members.get_mut(&node)?;
        member.heard_at = now;
        member.disconnected_at = None;
        self.links.insert(link, node);
        let previous = member.link.replace(link)?;
        self.links.remove(&previous);
        Some(previous)
    }

    /// Records that `link` has closed, and returns the member that was on it.
    pub(crate) fn disconnect(&mut self, now: Instant, link: Link) -> Option<NodeId> {
        let (node, member) = self.member_on_link(link)?;
        member.link = None;
        member.disconnected_at = Some(now);
        self.links.remove(&link);
        Some(node)
    }
}
