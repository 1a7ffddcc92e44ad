//! Who is in a running job, and who serves each shard.

pub(crate) mod wire;

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};

/// The members of a job and its shard map, as the scheduler tells them to one node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct JobView {
    /// A random id, which survives a restart of the scheduler.
    pub id: u64,
    /// The scheduler's `GRADMILL_JOB`.
    pub name: Option<String>,
    /// The receiver's own rank.
    pub rank: u32,
    /// Rises with every change.
    pub epoch: u64,
    /// The servers of each shard.
    pub shards: Vec<Replicas>,
    /// One holder for each worker rank that the job may have.
    pub workers: Vec<Holder>,
    /// One holder for each server rank that the job may have.
    pub servers: Vec<Holder>,
    /// The number of workers that the job has started with.
    pub first_workers: u32,
    /// The number of servers that the job has started with.
    pub first_servers: u32,
    /// The scheduler's heartbeat settings, which override the node's own.
    pub heartbeats: Heartbeats,
    /// Whether each shard is meant to have a backup.
    pub is_replicated: bool,
    /// What the job does when it loses a worker.
    pub on_worker_loss: OnWorkerLoss,
}

/// The process that has a rank, or had it last.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Holder {
    /// Tells this process apart from others that have held the rank.
    pub incarnation: u64,
    /// For a server, where workers reach it.
    pub address: String,
    /// Whether the process is still in the job.
    pub presence: Presence,
    /// Whether the process joined after the job had started.
    pub is_newcomer: bool,
    /// Whether the process is a server whose shards are being moved away.
    pub is_draining: bool,
}

/// Whether the holder of a rank is still in the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    /// The process is in the job.
    #[default]
    Present,
    /// The process has left cleanly.
    Left,
    /// The job has given the process up.
    Lost,
    /// No process has had the rank yet.
    Vacant,
}

/// The servers of one shard.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Replicas {
    /// The rank of the server that serves the shard.
    pub primary: u32,
    /// The epoch in which the primary last changed.
    pub term: u64,
    /// The servers that keep a copy, or are being given one.
    pub backups: Vec<Backup>,
    /// If set, the primary is to hand the shard over to one of its backups.
    pub handover: Option<Handover>,
}

/// A server that follows the log of a shard's primary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backup {
    /// The server's rank.
    pub server: u32,
    /// The epoch in which this copy was begun.
    pub since: u64,
    /// Whether the backup has everything that was ever committed, and so can be promoted.
    pub is_whole: bool,
}

/// An order to make a backup the primary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Handover {
    /// The rank of that backup.
    pub server: u32,
    /// The epoch in which the handover was ordered.
    pub epoch: u64,
}

/// Identifies the log from a shard's primary to one backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogId {
    /// The backup's rank.
    pub backup: u32,
    /// The later of the shard's term and the epoch in which the backup's copy was begun.
    pub term: u64,
}

impl Replicas {
    /// Returns the backup that `server` keeps of this shard, if any.
    pub fn backup_on(&self, server: u32) -> Option<&Backup> {
        self.backups.iter().find(|backup| backup.server == server)
    }

    /// Returns the id of the primary's log to `backup`.
    pub fn log_to(&self, backup: &Backup) -> LogId {
        LogId { backup: backup.server, term: self.term.max(backup.since) }
    }

    /// Whether the shard would survive the loss of its primary.
    pub fn is_protected(&self) -> bool {
        self.backups.iter().any(|backup| backup.is_whole)
    }

    /// Returns the ranks of all servers that have a copy, the primary first.
    pub fn servers(&self) -> impl Iterator<Item = u32> {
        [self.primary].into_iter().chain(self.backups.iter().map(|backup| backup.server))
    }
}

impl JobView {
    /// Whether the receiver is a reader rather than a member.
    pub fn is_for_reader(&self) -> bool {
        self.rank == NodeId::READER.rank
    }

    /// Returns the largest number of workers that the job may have.
    pub fn max_workers(&self) -> u32 {
        self.workers.len() as u32
    }

    /// Returns the largest number of servers that the job may have.
    pub fn max_servers(&self) -> u32 {
        self.servers.len() as u32
    }

    /// Whether the job may grow past the size that it has started with.
    pub fn is_elastic(&self) -> bool {
        self.max_workers() > self.first_workers || self.max_servers() > self.first_servers
    }

    /// Returns the number of servers that the job has now. A job of a fixed size expects a lost
    /// server back, and so still counts it.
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

    /// Returns every rank with its holder, servers first.
    pub fn holders(&self) -> impl Iterator<Item = (NodeId, &Holder)> {
        let roles = [(Role::Server, &self.servers), (Role::Worker, &self.workers)];
        roles.into_iter().flat_map(|(role, holders)| {
            (0..).zip(holders).map(move |(rank, holder)| (NodeId { role, rank }, holder))
        })
    }

    /// Returns the number of shards, which never changes.
    pub fn num_shards(&self) -> u32 {
        self.shards.len() as u32
    }

    /// Returns the number of shards on each server when the job has as many servers as it may. No
    /// server has more threads than this.
    pub fn shards_per_server(&self) -> u32 {
        self.num_shards() / self.max_servers()
    }

    /// Returns the lowest shard of each server that serves any, in the order of the servers.
    pub fn one_shard_of_each_server(&self) -> Vec<u32> {
        // Going from the highest shard down, each server's lowest shard is inserted last.
        let mut by_server = BTreeMap::new();
        for (replicas, shard) in self.shards.iter().zip(0..self.num_shards()).rev() {
            by_server.insert(replicas.primary, shard);
        }
        by_server.into_values().collect()
    }

    /// Whether every rank that the job names exists, its shards divide evenly among its servers,
    /// and its epoch has room to rise.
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

/// Returns which of a server's `threads` runs `shard`, in a job that has started with
/// `first_servers` servers.
pub fn thread_of(shard: u32, first_servers: u32, threads: u32) -> u32 {
    shard / first_servers % threads
}
