//! What the loss of a node does to the job.

use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{Standing, ToNode, View};

use super::{Action, Scheduler, Stage};

impl Scheduler {
    /// Loses the nodes that have been away for too long.
    pub(super) fn check_liveness(&mut self, now: Instant) {
        if self.may_be_cut_off(now) {
            return;
        }
        let expected = self.roster.members.iter().filter(|(_, member)| !member.gone);
        let overdue = expected.filter_map(|(&node, member)| {
            Some((node, member.overdue(now, self.heartbeats.timeout)?))
        });
        for (node, cause) in Vec::from_iter(overdue) {
            self.lose(now, node, cause);
        }
        let vacant = self
            .roster
            .unfinished_workers()
            .find(|(_, worker)| worker.gone && now - worker.heard_at >= self.timeout);
        if let Some(node) = vacant.map(|(rank, _)| NodeId::worker(rank)) {
            let cause = format!("no replacement came in {:.0?} (GRADMILL_TIMEOUT)", self.timeout);
            self.end(now, Err(Failure::Lost { node, cause }));
        }
    }

    /// If nobody at all is heard, the fault is likely ours, and the rounds are going on. A job that is
    /// meant to survive faults then gets time to come back.
    fn may_be_cut_off(&mut self, now: Instant) -> bool {
        let expected = self.roster.members.values().filter(|member| !member.gone);
        let silence = expected.map(|member| now - member.heard_at).min().unwrap_or_default();
        let is_resilient = self.is_replaceable(Role::Server) || self.is_replaceable(Role::Worker);
        if is_resilient
            && matches!(self.stage, Stage::Running)
            && silence > 2 * self.heartbeats.interval
        {
            self.deaf_at = Some(now).filter(|_| silence < self.timeout);
        }
        self.deaf_at.is_some_and(|at| now - at < self.heartbeats.timeout)
    }

    /// Expects nothing more of `node`. That fails the job, unless the node has done its part or can be
    /// spared.
    pub(super) fn lose(&mut self, now: Instant, node: NodeId, cause: String) {
        let Some(member) = self.roster.members.get(&node) else { return };
        if !member.gone && member.standing != Standing::Left && matches!(self.stage, Stage::Running)
        {
            if self.can_spare(node) {
                self.expel(now, node, cause);
                return self.settle(now, None);
            }
            // A restarted scheduler knows nothing of a process that has not reported.
            let mut cause = match &member.hello.process[..] {
                "" => cause,
                process => format!("{cause} ({process})"),
            };
            if self.is_replaceable(node.role) {
                cause += match node.role {
                    Role::Server => ", and it had the only whole copy of some shards",
                    _ => ", and no other worker can go on",
                };
            }
            self.end(now, Err(Failure::Lost { node, cause }));
        }
        self.dismiss(now, node);
    }

    /// Takes a node's report that the job cannot go on.
    pub(super) fn hear_failure(&mut self, now: Instant, sender: NodeId, failure: Failure) {
        match failure {
            // It does not get to speak in another's name.
            Failure::Aborted { node, reason } if node != sender => {
                let reason = format!("{sender} reports that {reason}");
                self.end(now, Err(Failure::Aborted { node, reason }))
            }
            Failure::Aborted { node, reason }
                if matches!(self.stage, Stage::Running) && self.can_spare(node) =>
            {
                self.lose(now, node, format!("it gave up: {reason}"))
            }
            failure => self.end(now, Err(failure)),
        }
    }

    /// By process, so that late news of a node is not held against its successor.
    pub(super) fn suspect(&mut self, now: Instant, incarnation: u64, cause: String) {
        let mut members = self.roster.members.iter();
        let Some((&node, accused)) =
            members.find(|(_, each)| each.hello.incarnation == incarnation)
        else {
            return;
        };
        let grace = Heartbeats::grace_for_worker(self.roster.is_elastic());
        let is_plausible = node.role == Role::Server || accused.is_disconnected_for(now, grace);
        // The fault may be the witness's, so its word alone never ends the job.
        if is_plausible && self.can_spare(node) {
            self.lose(now, node, cause);
        }
    }

    pub(super) fn can_spare(&self, node: NodeId) -> bool {
        let mut workers = self.roster.of_role(Role::Worker);
        match (node.role, self.roster.on_worker_loss) {
            (Role::Server, _) => self.shards.can_spare(node.rank),
            (_, OnWorkerLoss::Continue) => {
                // A newcomer skips the script's setup, so it cannot finish one that nobody else has.
                let is_set_up = self.barrier.has_left_setup();
                workers.any(|(rank, other)| {
                    rank != node.rank && !other.is_lost() && (is_set_up || !other.is_joining)
                })
            }
            (_, policy) => policy == OnWorkerLoss::Wait,
        }
    }

    /// Goes on without a node, and fences it.
    pub(super) fn expel(&mut self, now: Instant, node: NodeId, cause: String) {
        let term = self.next_epoch();
        let sequel = match (node.role, self.roster.on_worker_loss) {
            (Role::Server, _) => "the other servers take its shards",
            (_, OnWorkerLoss::Wait) => "the job waits for a replacement",
            _ => "the job goes on without it",
        };
        tracing::warn!("{node} was lost: {cause}; {sequel}");
        if node.role == Role::Server {
            self.shards.lose(node.rank, term);
        } else {
            self.barrier.forget(node.rank);
            self.registry.forget(node.rank);
        }
        // Its replacement will be at the barriers that it has left.
        if let Some(member) = self.roster.members.get_mut(&node) {
            member.standing = Standing::Present;
        }
        self.send(node, ToNode::View(View::Expelled(cause)));
        self.dismiss(now, node);
        if node.role == Role::Server {
            self.rebalance();
        }
    }

    fn dismiss(&mut self, now: Instant, node: NodeId) {
        let Some(member) = self.roster.members.get_mut(&node) else { return };
        member.gone = true;
        self.dashboard.forget(node);
        if let Some(link) = member.link {
            self.disconnect(now, link);
            self.actions.push(Action::Close(link));
        }
    }
}
