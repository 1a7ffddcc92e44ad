//! Who is in a running job, and who serves each shard.

pub(crate) mod wire;

use std::collections::{BTreeMap, BTreeSet};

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
    /// One for each rank that the job may have.
    pub workers: Vec<Holder>,
    pub servers: Vec<Holder>,
    pub first_workers: u32,
    pub first_servers: u32,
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
    pub is_draining: bool,
}

/// Whether the holder of a rank is still in the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Present,
    Left,
    Lost,
    Vacant,
}

/// The servers of one shard.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Replicas {
    pub primary: u32,
    pub term: u64,
    pub backups: Vec<Backup>,
    pub handover: Option<Handover>,
}

/// A server that follows the log of a shard's primary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backup {
    pub server: u32,
    pub since: u64,
    pub is_whole: bool,
}

/// An order to make a backup the primary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Handover {
    pub server: u32,
    pub epoch: u64,
}

/// Names the log to one backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogId {
    pub backup: u32,
    pub term: u64,
}

impl Replicas {
    pub fn backup_on(&self, server: u32) -> Option<&Backup> {
        self.backups.iter().find(|backup| backup.server == server)
    }

    pub fn log_to(&self, backup: &Backup) -> LogId {
        LogId { backup: backup.server, term: self.term.max(backup.since) }
    }

    /// Whether the shard would survive the loss of its primary.
    pub fn is_protected(&self) -> bool {
        self.backups.iter().any(|backup| backup.is_whole)
    }

    /// All that have a copy, the primary first.
    pub fn servers(&self) -> impl Iterator<Item = u32> {
        [self.primary].into_iter().chain(self.backups.iter().map(|backup| backup.server))
    }
}

impl Job {
    pub fn is_for_reader(&self) -> bool {
        self.rank == NodeId::READER.rank
    }

    pub fn max_workers(&self) -> u32 {
        self.workers.len() as u32
    }

    pub fn max_servers(&self) -> u32 {
        self.servers.len() as u32
    }

    /// Whether it may grow past the size that it has started with.
    pub fn is_elastic(&self) -> bool {
        self.max_workers() > self.first_workers || self.max_servers() > self.first_servers
    }

    /// The servers that it has now. In a job of a fixed size, a lost one is expected back, and counts.
    pub fn num_servers(&self) -> u32 {
        let counts = |server: &&Holder| match server.presence {
            Presence::Present => true,
            Presence::Lost => !self.is_elastic(),
            Presence::Left | Presence::Vacant => false,
        };
        self.servers.iter().filter(counts).count() as u32
    }

    /// Whether the receiver, a worker, has joined after the start.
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

    /// With the most servers that it may have. None has more threads than this.
    pub fn shards_per_server(&self) -> u32 {
        self.num_shards() / self.max_servers()
    }

    /// The lowest shard of each server that serves any, in the order of the servers.
    pub fn one_shard_of_each_server(&self) -> Vec<u32> {
        let by_server = self.shards.iter().zip(0..self.num_shards()).rev();
        let by_server = by_server.map(|(replicas, shard)| (replicas.primary, shard));
        by_server.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Whether every rank that it names exists, and its epoch has room to rise.
    pub fn is_consistent(&self) -> bool {
        let is_sound = |replicas: &Replicas| {
            let servers = BTreeSet::from_iter(replicas.servers());
            servers.len() == 1 + replicas.backups.len()
                && servers.iter().all(|&rank| rank < self.max_servers())
                && replicas.handover.is_none_or(|to| replicas.backup_on(to.server).is_some())
        };
        (1..=self.max_workers()).contains(&self.first_workers)
            && (1..=self.max_servers()).contains(&self.first_servers)
            && self.epoch < u64::MAX / 2
            && !self.shards.is_empty()
            && self.shards.len().is_multiple_of(self.servers.len())
            && self.shards.iter().all(is_sound)
    }
}

/// Which of a server's so many `threads` has a shard, in a job that has started with so many servers.
pub fn thread_of(shard: u32, first_servers: u32, threads: u32) -> u32 {
    shard / first_servers % threads
}
