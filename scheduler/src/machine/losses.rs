//! Detects the loss of a node, and decides whether the job goes on without it or fails.

use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{ClosingState, ToNode, View};

use super::{Action, Scheduler, Stage};

impl Scheduler {
    /// Declares the nodes lost that have been silent or disconnected for too long. Fails the job if
    /// a lost worker's replacement has not come within the timeout.
    pub(super) fn check_liveness(&mut self, now: Instant) {
        if self.may_be_cut_off(now) {
            return;
        }
        let expected = self.roster.members.iter().filter(|(_, member)| !member.is_gone);
        let overdue = expected.filter_map(|(&node, member)| {
            Some((node, member.overdue(now, self.heartbeats.timeout)?))
        });
        for (node, cause) in Vec::from_iter(overdue) {
            self.lose(now, node, cause);
        }
        let unreplaced = self
            .roster
            .unfinished_workers()
            .find(|(_, worker)| worker.is_gone && now - worker.heard_at >= self.timeout);
        if let Some(node) = unreplaced.map(|(rank, _)| NodeId::worker(rank)) {
            let cause = format!("no replacement came in {:.0?} (GRADMILL_TIMEOUT)", self.timeout);
            self.end(now, Err(Failure::Lost { node, cause }));
        }
    }

    /// Returns whether the scheduler should declare nobody lost, as it may be cut off itself.
    ///
    /// If no member at all is heard, the fault is probably the scheduler's, and rounds are going on
    /// without it. A fault-tolerant job then waits for up to the job's timeout, and its nodes get
    /// one more heartbeat timeout to reconnect after the first is heard again.
    fn may_be_cut_off(&mut self, now: Instant) -> bool {
        let expected = self.roster.members.values().filter(|member| !member.is_gone);
        let silence = expected.map(|member| now - member.heard_at).min().unwrap_or_default();
        let is_resilient = self.is_replaceable(Role::Server) || self.is_replaceable(Role::Worker);
        if is_resilient
            && matches!(self.stage, Stage::Running)
            && silence > 2 * self.heartbeats.interval
        {
            self.all_silent_at = if silence < self.timeout { Some(now) } else { None };
        }
        self.all_silent_at.is_some_and(|at| now - at < self.heartbeats.timeout)
    }

    /// Declares `node` lost. If the job can go on without it, the node is [expelled](Self::expel).
    /// Otherwise a running job fails, unless the node has already left.
    pub(super) fn lose(&mut self, now: Instant, node: NodeId, cause: String) {
        let Some(member) = self.roster.members.get(&node) else { return };
        if !member.is_gone
            && member.closing_state != ClosingState::Left
            && matches!(self.stage, Stage::Running)
        {
            if self.can_spare(node) {
                self.expel(now, node, cause);
                return self.settle(now, None);
            }
            // A restarted scheduler has no description of a process that has not reported.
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

    /// Handles a node's report of a failure. That ends the job, unless the node has only aborted
    /// its own work and the job can go on without it.
    pub(super) fn hear_failure(&mut self, now: Instant, sender: NodeId, failure: Failure) {
        match failure {
            // The sender blames another node, so the message must say whose claim this is.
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

    /// Handles a node's report that it cannot reach a peer. The peer is named by its incarnation,
    /// so that a late report is not held against its replacement.
    pub(super) fn suspect(&mut self, now: Instant, incarnation: u64, cause: String) {
        let mut members = self.roster.members.iter();
        let Some((&node, accused)) =
            members.find(|(_, member)| member.hello.incarnation == incarnation)
        else {
            return;
        };
        let grace = Heartbeats::grace_for_worker(self.roster.is_elastic());
        let is_plausible = node.role == Role::Server || accused.is_disconnected_for(now, grace);
        // The reporter may be the one that is cut off, so its report alone never ends the job.
        if is_plausible && self.can_spare(node) {
            self.lose(now, node, cause);
        }
    }

    /// Returns whether the job can go on if `node` is lost now.
    pub(super) fn can_spare(&self, node: NodeId) -> bool {
        let mut workers = self.roster.of_role(Role::Worker);
        match (node.role, self.roster.on_worker_loss) {
            (Role::Server, _) => self.shards.can_spare(node.rank),
            (_, OnWorkerLoss::Continue) => {
                // A newcomer skips the script's setup, so it can carry the job alone only if
                // another worker has finished the setup.
                let is_set_up = self.barrier.has_left_setup();
                workers.any(|(rank, other)| {
                    rank != node.rank && !other.is_lost() && (is_set_up || !other.is_joining)
                })
            }
            (_, policy) => policy == OnWorkerLoss::Wait,
        }
    }

    /// Goes on without `node`, in a new epoch that fences it off from the other nodes.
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
        // Even if the node was closing, its replacement starts as present, so barriers must wait
        // for this rank again.
        if let Some(member) = self.roster.members.get_mut(&node) {
            member.closing_state = ClosingState::Present;
        }
        self.send(node, ToNode::View(View::Expelled(cause)));
        self.dismiss(now, node);
        if node.role == Role::Server {
            self.rebalance();
        }
    }

    /// Marks `node` as gone, and closes its connection.
    fn dismiss(&mut self, now: Instant, node: NodeId) {
        let Some(member) = self.roster.members.get_mut(&node) else { return };
        member.is_gone = true;
        self.dashboard.forget(node);
        if let Some(link) = member.link {
            self.disconnect(now, link);
            self.actions.push(Action::Close(link));
        }
    }
}
