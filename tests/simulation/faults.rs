//! Injects faults into a job that is meant to survive them. Each fault comes only after the job has
//! recovered from the previous one, and every process that dies is restarted.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gradmill::{NodeId, Role};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::status::{MemberState, Phase};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::network::MAX_DELAY;
use crate::world::{Event, Scenario, World};

/// How long no fault is injected after a partition heals. Reports of unreachable peers that the
/// partition has caused may still be in flight during this time.
const QUIET_AFTER_PARTITION: Duration = Duration::from_secs(4);

/// The faults that are in effect, and the processes that faults have hit.
#[derive(Debug, Default)]
pub struct Faults {
    /// The frozen node, if any. Unlike a dead node, it keeps its connections open.
    pub frozen: Option<NodeId>,
    /// The node that is partitioned, and the nodes that it can still reach.
    partition: Option<(NodeId, BTreeSet<NodeId>)>,
    /// The incarnations that were killed or partitioned. These processes may exit with an error.
    pub victims: BTreeSet<u64>,
    /// No new fault is injected before this time.
    quiet_until: Duration,
}

impl Faults {
    /// Returns whether a partition lies between the two nodes.
    pub fn separates(&self, one: NodeId, other: NodeId) -> bool {
        self.partition.as_ref().is_some_and(|(victim, reached)| {
            [(one, other), (other, one)]
                .iter()
                .any(|(end, far)| end == victim && !reached.contains(far))
        })
    }
}

impl World {
    /// Called on each tick. If the job is healthy, this may schedule a fault within the next tick.
    pub fn schedule_fault(&mut self) {
        if matches!(self.outcome.scenario, Scenario::Chaos { .. })
            && self.is_repaired()
            && self.rng.random_bool(0.25)
        {
            let time = self.time + crate::world::TICK.mul_f64(self.rng.random());
            self.faults.quiet_until = time;
            self.at(time, Event::RandomFault);
        }
    }

    /// Called on each tick. Now and then starts or drains a server, even while a fault is in
    /// effect.
    pub fn resize_at_random(&mut self) {
        if !self.is_resized || !self.is_training() || !self.rng.random_bool(0.15) {
            return;
        }
        let servers = self.configs.keys().filter(|node| node.role == Role::Server);
        let server = *Vec::from_iter(servers.copied()).choose(&mut self.rng).unwrap();
        // A drain must not leave the last copy of a shard on the victim of a fault.
        let may_drain = self.staying_servers() > 2 || self.is_repaired();
        if !self.running.contains_key(&server) {
            self.at(self.time + 2 * MAX_DELAY, Event::Start(server));
        } else if may_drain {
            drop(self.scheduler.drain(server.rank));
        }
    }

    /// Counts the servers that are alive and not draining.
    fn staying_servers(&self) -> usize {
        let members = self.scheduler.status(self.now()).members.into_iter();
        members
            .filter(|each| (each.node.role, each.state) == (Role::Server, MemberState::Alive))
            .count()
    }

    fn is_training(&self) -> bool {
        self.trainers().any(|(_, script)| !script.is_closing())
    }

    /// Kills or partitions a random node whose loss the job must survive.
    pub fn inject_fault(&mut self) {
        let Scenario::Chaos { is_replicated } = self.outcome.scenario else { return };
        let may_be_lost = |node: &NodeId| match node.role {
            Role::Scheduler => true,
            Role::Server => is_replicated && self.staying_servers() > 1,
            Role::Worker if *node == NodeId::READER => false,
            Role::Worker if self.plan.policy == OnWorkerLoss::Continue => {
                let is_set_up = self.scheduler.status(self.now()).expects_replacements;
                let has_two_initial_workers =
                    self.configs[node].num_workers > Some(1) && !self.plan.has_victims();
                has_two_initial_workers || (is_set_up && self.trainers().count() > 1)
            }
            Role::Worker => self.plan.policy == OnWorkerLoss::Wait,
        };
        let victims = Vec::from_iter(self.running.keys().copied().filter(may_be_lost));
        let Some(&victim) = victims.choose(&mut self.rng).filter(|_| self.is_repaired()) else {
            return;
        };
        if self.rng.random_bool(0.6) {
            // A host that goes down may take a worker along with its server.
            let workers = Vec::from_iter(victims.iter().filter(|node| node.role == Role::Worker));
            if self.plan.has_parts
                && victim.role == Role::Server
                && let Some(&&worker) = workers.choose(&mut self.rng)
                && self.rng.random()
            {
                self.kill(worker);
            }
            return self.kill(victim);
        }
        self.note_victim(victim, false);
        // A worker that only the scheduler hears stalls the job until the partition heals.
        let is_partial = victim.role != Role::Scheduler && self.rng.random_bool(0.6);
        let reached =
            self.configs.keys().copied().filter(|_| is_partial && self.rng.random()).collect();
        self.faults.partition = Some((victim, reached));
        let length = Duration::from_millis(self.rng.random_range(200..9000));
        self.at(self.time + length, Event::Heal);
    }

    fn kill(&mut self, victim: NodeId) {
        self.note_victim(victim, true);
        self.stop(victim);
    }

    fn note_victim(&mut self, victim: NodeId, is_killed: bool) {
        self.faults.victims.insert(self.running[&victim]);
        self.plan
            .victim_ranks
            .fetch_or(u32::from(victim.role == Role::Worker) << victim.rank, Ordering::Relaxed);
        self.outcome.faults.push((victim, is_killed, self.time));
    }

    /// Ends the partition, and cuts the connections that have lost messages to it.
    pub fn heal(&mut self) {
        self.faults.partition = None;
        self.faults.quiet_until = self.time + QUIET_AFTER_PARTITION;
        for link in std::mem::take(&mut self.lossy_links) {
            self.cut(link);
        }
    }

    /// Returns whether the job is training and has fully recovered from all faults.
    fn is_repaired(&self) -> bool {
        let status = self.scheduler.status(self.now());
        let is_there = |node: NodeId| {
            self.servers.contains_key(&node.rank) && node.role == Role::Server
                || self.workers.contains_key(&node.rank) && node.role == Role::Worker
        };
        self.is_training()
            && self.faults.partition.is_none()
            && self.time >= self.faults.quiet_until
            && self.running.contains_key(&NodeId::SCHEDULER)
            && (status.phase, status.replicas_missing) == (Phase::Running, 0)
            && status.members.iter().all(|member| match member.state {
                MemberState::Left => true,
                state => state != MemberState::Lost && is_there(member.node),
            })
    }
}
