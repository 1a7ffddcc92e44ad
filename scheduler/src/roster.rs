//! Who is in the job, under which rank, and whether they are still there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};
use gradmill_net::config::var;
use gradmill_proto::control::{Activity, Hello, Standing, Wait};
use gradmill_proto::job::{Holder, Presence};
use gradmill_proto::status::MemberState;

/// Names one connection. A node that reconnects has a new one.
pub type Link = u64;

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
    pub(crate) is_newcomer: bool,
    /// A newcomer that the job does not wait for yet.
    pub(crate) is_joining: bool,
    pub(crate) activity: Activity,
    /// For a server that is draining: the epoch since which it has no shard.
    pub(crate) emptied_in: Option<u64>,
}

impl Member {
    pub(crate) fn new(now: Instant, hello: Hello) -> Self {
        Self {
            hello: Hello { memory: None, ..hello },
            link: None,
            heard_at: now,
            disconnected_at: None,
            standing: Standing::Present,
            closing_since: None,
            gone: false,
            is_newcomer: false,
            is_joining: false,
            activity: Activity::default(),
            emptied_in: None,
        }
    }

    pub(crate) fn newcomer(now: Instant, hello: Hello, is_joining: bool) -> Self {
        Self { is_newcomer: true, is_joining, ..Self::new(now, hello) }
    }

    /// One that an earlier scheduler knew, and that has yet to connect.
    pub(crate) fn recalled(now: Instant, role: Role, holder: &Holder) -> Self {
        let hello =
            Hello { address: holder.address.clone(), ..Hello::new(role, holder.incarnation) };
        Self {
            disconnected_at: Some(now),
            standing: match holder.presence {
                Presence::Left => Standing::Left,
                _ if holder.is_draining => Standing::Leaving,
                _ => Standing::Present,
            },
            gone: holder.presence == Presence::Lost,
            is_newcomer: holder.is_newcomer,
            ..Self::new(now, hello)
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.gone && self.standing != Standing::Left
    }

    pub(crate) fn holder(&self) -> Holder {
        let presence = match self.standing {
            Standing::Left => Presence::Left,
            _ if self.gone => Presence::Lost,
            _ => Presence::Present,
        };
        let (incarnation, address) = (self.hello.incarnation, self.hello.address.clone());
        let is_draining = (self.hello.role, self.standing) == (Role::Server, Standing::Leaving);
        Holder { incarnation, address, presence, is_newcomer: self.is_newcomer, is_draining }
    }

    /// Why it counts as gone by now, if it does.
    pub(crate) fn overdue(&self, now: Instant, timeout: Duration) -> Option<String> {
        let grace = Heartbeats::RECONNECT_GRACE;
        if self.is_disconnected_for(now, grace) {
            Some(format!("its connection closed, and it made no new one in {grace:?}"))
        } else {
            (now - self.heard_at >= timeout)
                .then(|| format!("it sent no heartbeat for {timeout:?}"))
        }
    }

    pub(crate) fn is_disconnected_for(&self, now: Instant, time: Duration) -> bool {
        self.disconnected_at.is_some_and(|since| now - since >= time)
    }

    pub(crate) fn state(&self) -> MemberState {
        match self.standing {
            // A server that has drained has yet to exit.
            Standing::Left if self.hello.role == Role::Server && !self.gone => MemberState::Leaving,
            Standing::Left => MemberState::Left,
            _ if self.gone => MemberState::Lost,
            _ if self.link.is_none() => MemberState::Disconnected,
            Standing::Leaving => MemberState::Leaving,
            Standing::Present => MemberState::Alive,
        }
    }
}

/// How many nodes of one role a job starts with, and may have.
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

    pub(crate) fn is_elastic(&self) -> bool {
        self.workers.max > self.workers.first || self.servers.max > self.servers.first
    }

    /// The ranks that the job starts with, and those that have been taken since. Servers are first.
    pub(crate) fn ranks(&self) -> Vec<NodeId> {
        BTreeSet::from_iter(self.missing().chain(self.members.keys().copied()))
            .into_iter()
            .collect()
    }

    pub(crate) fn servers(&self) -> Vec<NodeId> {
        self.of_role(Role::Server).map(|(rank, _)| NodeId::server(rank)).collect()
    }

    /// Those that the job cannot start without.
    pub(crate) fn missing(&self) -> impl Iterator<Item = NodeId> {
        let servers = (0..self.servers.first).map(NodeId::server);
        let first = servers.chain((0..self.workers.first).map(NodeId::worker));
        first.filter(|node| !self.members.contains_key(node))
    }

    pub(crate) fn holders(&self, role: Role) -> Vec<Holder> {
        let vacant = || Holder { presence: Presence::Vacant, ..Holder::default() };
        let holder =
            |rank| self.members.get(&NodeId { role, rank }).map_or_else(vacant, Member::holder);
        (0..self.size_of(role).max).map(holder).collect()
    }

    pub(crate) fn has_drained(&self, node: NodeId) -> bool {
        node.role == Role::Server
            && self.members.get(&node).is_some_and(|server| server.standing == Standing::Left)
    }

    pub(crate) fn of_role(&self, role: Role) -> impl Iterator<Item = (u32, &Member)> {
        let members = self.members.iter().filter(move |(node, _)| node.role == role);
        members.map(|(node, member)| (node.rank, member))
    }

    /// The workers that the job cannot end without. A lost one counts if it is to be replaced.
    pub(crate) fn unfinished_workers(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.of_role(Role::Worker).filter(|(_, worker)| {
            worker.standing != Standing::Left
                && !(worker.gone && self.on_worker_loss == OnWorkerLoss::Continue)
        })
    }

    /// The ranks of the workers that barriers wait for.
    pub(crate) fn present_workers(&self) -> Vec<u32> {
        let present = self
            .unfinished_workers()
            .filter(|(_, worker)| worker.standing == Standing::Present && !worker.is_joining);
        present.map(|(rank, _)| rank).collect()
    }

    /// The worker that creates new keys.
    pub(crate) fn key_owner(&self) -> Option<u32> {
        let present =
            self.unfinished_workers().filter(|(_, worker)| worker.standing == Standing::Present);
        present.min_by_key(|(_, worker)| worker.is_joining).map(|(rank, _)| rank)
    }

    /// The workers that have left but stay connected, to see the others finish.
    pub(crate) fn wait_at_close(&self, now: Instant) -> Option<Wait> {
        let awaited =
            Vec::from_iter(self.unfinished_workers().map(|(rank, _)| NodeId::worker(rank)));
        let left =
            self.of_role(Role::Worker).filter(|(_, worker)| worker.standing == Standing::Left);
        let waiting =
            Vec::from_iter(left.filter(|(_, worker)| worker.link.is_some() && !awaited.is_empty()));
        Some(Wait {
            duration: now - waiting.iter().filter_map(|(_, worker)| worker.closing_since).min()?,
            waiting: waiting.into_iter().map(|(rank, _)| NodeId::worker(rank)).collect(),
            awaited,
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
    /// rank, so one that asked for none makes way for one that asks for or prefers its own.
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
            if let Some(holder) =
                self.members.get(&node).filter(|holder| started || holder.hello.rank.is_some())
            {
                return Err(match holder.standing {
                    Standing::Left => {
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
