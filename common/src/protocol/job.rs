//! Who is in a running job, and who serves each share of its slices.

use crate::config::{Heartbeats, OnWorkerLoss};
use crate::node::{NodeId, Role};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub id: u64,
    pub name: Option<String>,
    pub rank: u32,
    pub epoch: u64,
    pub shares: Vec<Hosts>,
    pub workers: Vec<Holder>,
    pub servers: Vec<Holder>,
    pub heartbeats: Heartbeats,
    pub is_replicated: bool,
    pub on_worker_loss: OnWorkerLoss,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Holder {
    pub incarnation: u64,
    pub address: String,
    pub presence: Presence,
    pub is_newcomer: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Present,
    Left,
    Lost,
}

/// The servers of one share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hosts {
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

    /// The shares of which the receiver, a server, has a copy: its own, and that of the one before.
    pub fn own_shares(&self) -> impl Iterator<Item = u32> + use<> {
        let before = (self.rank + self.num_servers() - 1) % self.num_servers();
        [self.rank].into_iter().chain(self.is_replicated.then_some(before))
    }

    /// Whether every rank that it names exists, and its epoch has room to rise.
    pub fn is_consistent(&self) -> bool {
        let mut hosts =
            self.shares.iter().flat_map(|hosts| hosts.backup.into_iter().chain([hosts.primary]));
        !self.workers.is_empty()
            && self.epoch < u64::MAX / 2
            && self.servers.len() > usize::from(self.is_replicated)
            && self.shares.len() == self.servers.len()
            && hosts.all(|rank| rank < self.num_servers())
    }
}
