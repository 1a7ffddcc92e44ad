//! Who is in a running job, and who serves each shard.

pub(crate) mod wire;

use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};

/// The members of a job and its map of shards, as one node is told them. Each change raises the epoch.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub id: u64,
    pub name: Option<String>,
    pub rank: u32,
    pub epoch: u64,
    pub shards: Vec<Replicas>,
    pub workers: Vec<Holder>,
    pub servers: Vec<Holder>,
    pub heartbeats: Heartbeats,
    pub is_replicated: bool,
    pub on_worker_loss: OnWorkerLoss,
}

/// The process that has a rank.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Holder {
    pub incarnation: u64,
    pub address: String,
    pub presence: Presence,
    pub is_newcomer: bool,
}

/// Whether the holder of a rank is still in the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Present,
    Left,
    Lost,
}

/// The servers of one shard.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Replicas {
    pub primary: u32,
    pub backup: Option<u32>,
    pub is_protected: bool,
    pub term: u64,
}

impl Job {
    pub fn is_for_reader(&self) -> bool {
        self.rank == NodeId::READER.rank
    }

    pub fn num_workers(&self) -> u32 {
        self.workers.len() as u32
    }

    pub fn num_servers(&self) -> u32 {
        self.servers.len() as u32
    }

    /// Whether the receiver, a worker, has taken the place of another.
    pub fn is_for_newcomer(&self) -> bool {
        self.workers.get(self.rank as usize).is_some_and(|own| own.is_newcomer)
    }

    /// Servers first.
    pub fn holders(&self) -> impl Iterator<Item = (NodeId, &Holder)> {
        let roles = [(Role::Server, &self.servers), (Role::Worker, &self.workers)];
        roles.into_iter().flat_map(|(role, holders)| {
            (0..).zip(holders).map(move |(rank, holder)| (NodeId { role, rank }, holder))
        })
    }

    pub fn num_shards(&self) -> u32 {
        self.shards.len() as u32
    }

    pub fn shards_per_server(&self) -> u32 {
        self.num_shards() / self.num_servers()
    }

    /// The server that is the primary of `shard` while no server is missing.
    pub fn home_of(&self, shard: u32) -> u32 {
        shard % self.num_servers()
    }

    /// The shards of which the receiver, a server, has a copy: its own, and then those of the server
    /// before it.
    pub fn own_shards(&self) -> impl Iterator<Item = u32> + use<> {
        let (servers, shards) = (self.num_servers(), self.num_shards());
        let before = (self.rank + servers - 1) % servers;
        let homes = [self.rank].into_iter().chain(self.is_replicated.then_some(before));
        homes.flat_map(move |home| (home..shards).step_by(servers as usize))
    }

    /// Whether every rank that it names exists, and its epoch has room to rise.
    pub fn is_consistent(&self) -> bool {
        let mut replicas = self
            .shards
            .iter()
            .flat_map(|replicas| replicas.backup.into_iter().chain([replicas.primary]));
        !self.workers.is_empty()
            && self.epoch < u64::MAX / 2
            && self.servers.len() > usize::from(self.is_replicated)
            && !self.shards.is_empty()
            && self.shards.len().is_multiple_of(self.servers.len())
            && replicas.all(|rank| rank < self.num_servers())
    }
}
