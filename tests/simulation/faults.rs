//! What strikes a job that is meant to survive: one fault after another, each after the repair of the
//! one before. Whatever dies is started again.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gradmill::{NodeId, Role};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::status::{MemberState, Phase};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::network::MAX_DELAY;
use crate::world::{Happening, Mishap, World};

/// After a partition, the accusations that it has caused may still be on their way.
const AFTERMATH: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub struct Faults {
    /// It keeps its connections open.
    pub frozen: Option<NodeId>,
    /// A node, and those that it still reaches.
    partition: Option<(NodeId, BTreeSet<NodeId>)>,
    /// The processes whose errors are no surprise.
    pub victims: BTreeSet<u64>,
    quiet_until: Duration,
}

impl Faults {
    pub fn separates(&self, one: NodeId, other: NodeId) -> bool {
        self.partition.as_ref().is_some_and(|(victim, reached)| {
            [(one, other), (other, one)]
                .iter()
                .any(|(end, far)| end == victim && !reached.contains(far))
        })
    }
}

impl World {
    /// Called on each tick.
    pub fn plan_a_strike(&mut self) {
        if matches!(self.outcome.mishap, Mishap::Chaos { .. })
            && self.is_repaired()
            && self.rng.random_bool(0.25)
        {
            let time = self.time + crate::world::TICK.mul_f64(self.rng.random());
            self.faults.quiet_until = time;
            self.at(time, Happening::Chaos);
        }
    }

    /// Called on each tick. Servers come and drain whatever else is going on.
    pub fn resize_at_random(&mut self) {
        if !self.is_resized || !self.is_training() || !self.rng.random_bool(0.15) {
            return;
        }
        let servers = self.configs.keys().filter(|node| node.role == Role::Server);
        let server = *Vec::from_iter(servers.copied()).choose(&mut self.rng).unwrap();
        // The last copy of a shard must not be on a server that is being struck.
        let may_drain = self.staying_servers() > 2 || self.is_repaired();
        match self.lives.contains_key(&server) {
            true if !may_drain => {}
            true => drop(self.scheduler.drain(server.rank)),
            false => self.at(self.time + 2 * MAX_DELAY, Happening::Start(server)),
        }
    }

    fn staying_servers(&self) -> usize {
        let members = self.scheduler.status(self.now()).members.into_iter();
        members
            .filter(|each| (each.node.role, each.state) == (Role::Server, MemberState::Alive))
            .count()
    }

    fn is_training(&self) -> bool {
        self.trainers().any(|(_, program)| !program.is_closing())
    }

    pub fn strike_at_random(&mut self) {
        let Mishap::Chaos { is_replicated } = self.outcome.mishap else { return };
        let may_be_lost = |node: &NodeId| match node.role {
            Role::Scheduler => true,
            Role::Server => is_replicated && self.staying_servers() > 1,
            Role::Worker if *node == NodeId::READER => false,
            Role::Worker if self.plan.policy == OnWorkerLoss::Continue => {
                let is_set_up = self.scheduler.status(self.now()).expects_replacements;
                let has_two_founders =
                    self.configs[node].num_workers > Some(1) && !self.plan.is_any_struck();
                has_two_founders || (is_set_up && self.trainers().count() > 1)
            }
            Role::Worker => self.plan.policy == OnWorkerLoss::Wait,
        };
        let victims = Vec::from_iter(self.lives.keys().copied().filter(may_be_lost));
        let Some(&victim) = victims.choose(&mut self.rng).filter(|_| self.is_repaired()) else {
            return;
        };
        self.faults.victims.insert(self.lives[&victim]);
        self.plan
            .struck
            .fetch_or(u32::from(victim.role == Role::Worker) << victim.rank, Ordering::Relaxed);
        let is_killed = self.rng.random_bool(0.6);
        self.outcome.strikes.push((victim, is_killed, self.time));
        if is_killed {
            return self.stop(victim);
        }
        // A worker that only the scheduler hears stalls the job until the partition heals.
        let is_partial = victim.role != Role::Scheduler && self.rng.random_bool(0.6);
        let reached =
            self.configs.keys().copied().filter(|_| is_partial && self.rng.random()).collect();
        self.faults.partition = Some((victim, reached));
        let length = Duration::from_millis(self.rng.random_range(200..9000));
        self.at(self.time + length, Happening::Heal);
    }

    pub fn heal(&mut self) {
        (self.faults.partition, self.faults.quiet_until) = (None, self.time + AFTERMATH);
        std::mem::take(&mut self.swallowed).into_iter().for_each(|link| self.cut(link));
    }

    fn is_repaired(&self) -> bool {
        let status = self.scheduler.status(self.now());
        let is_there = |node: NodeId| {
            self.servers.contains_key(&node.rank) && node.role == Role::Server
                || self.workers.contains_key(&node.rank) && node.role == Role::Worker
        };
        self.is_training()
            && self.faults.partition.is_none()
            && self.time >= self.faults.quiet_until
            && self.lives.contains_key(&NodeId::SCHEDULER)
            && (status.phase, status.replicas_missing) == (Phase::Running, 0)
            && status.members.iter().all(|member| match member.state {
                MemberState::Left => true,
                state => state != MemberState::Lost && is_there(member.node),
            })
    }
}
