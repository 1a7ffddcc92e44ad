//! Applies the scheduler's updates of the job to a shard: whether the shard serves, follows a
//! primary or hands over, and which workers it admits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::Outage;
use gradmill_proto::control::SchedulerRequest;
use gradmill_proto::data::{Attendance, Peer, Sender};
use gradmill_proto::job::{Holder, JobView, Presence};

use super::{Shard, Worker};
use crate::bucket::Bucket;
use crate::budget::Allowance;
use crate::events::Action;
use crate::replication::Inbox;

/// How long a handover waits for a gap between two steps before it interrupts one.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// What a server is doing for one shard.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The shard applies the primary's log or, if it has just been promoted, finishes doing so. If
    /// the server has no copy, the shard is empty and gets no log.
    Following,
    /// The shard is the primary, and takes requests.
    Serving,
    /// The primary has stopped serving, for the handover that was ordered in this epoch. Its last
    /// results are on their way to the backups.
    Yielding(u64),
    /// All copies are equal, and the scheduler has been told that this handover can complete.
    Yielded(u64),
    /// The shard's contents are obsolete, and are dropped once its stores have finished their work.
    Clearing,
    /// The shard's contents can no longer be trusted, and the server is about to exit.
    Broken,
}

impl Phase {
    /// Whether the shard acts as the primary, and so keeps the logs to its backups.
    pub(super) fn is_primary(self) -> bool {
        matches!(self, Self::Serving | Self::Yielding(_) | Self::Yielded(_))
    }
}

impl Shard {
    /// Checks whether `sender` may open a stream. [`Outage::NotServing`] means that it may be able
    /// to once both ends have the same epoch.
    pub(crate) fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let (is_known, is_current) = match sender.peer {
            Peer::Worker(rank) => {
                let holder = self.job.workers.get(rank as usize);
                let is_holder = holder.is_some_and(|holder| {
                    holder.incarnation == sender.incarnation
                        && matches!(holder.presence, Presence::Present | Presence::Left)
                });
                let may_become_one =
                    holder.is_some() && self.job.on_worker_loss != OnWorkerLoss::Fail;
                (is_holder || may_become_one, is_holder && self.phase == Phase::Serving)
            }
            Peer::Reader(_) => (true, self.phase == Phase::Serving),
            Peer::Primary => {
                let primary = &self.job.servers[self.replicas().primary as usize];
                (true, self.is_backup_in(sender.term) && primary.incarnation == sender.incarnation)
            }
        };
        if sender.job != self.job.id || !is_known {
            return Err(Outage::Broken("the sender is not a worker of this server's job".into()));
        }
        if !is_current {
            return Err(Outage::NotServing(format!(
                "{} has other news from the scheduler",
                self.node()
            )));
        }
        Ok(())
    }

    /// Applies a new description of the job from the scheduler.
    pub(crate) fn update_job(&mut self, now: Instant, job: &Arc<JobView>) {
        self.context.now = now;
        let followed = self.followed_log();
        let earlier = std::mem::replace(&mut self.job, job.clone());
        let replicas = &job.shards[self.number as usize];
        if followed != self.followed_log() {
            self.inbox = Inbox::default();
            self.act(Action::HangUp(Some(Peer::Primary)));
        }
        if replicas.handover != earlier.shards[self.number as usize].handover {
            self.handover_ordered_at = now;
        }
        let is_primary = replicas.primary == job.rank;
        let own_copy = replicas.backup_on(job.rank).map(|backup| backup.since);
        let is_obsolete = match (own_copy, self.phase) {
            _ if is_primary => false,
            (Some(since), Phase::Following | Phase::Yielded(_)) => since > self.copied_since,
            _ => true,
        };
        self.copied_since = self.copied_since.max(own_copy.unwrap_or(0));
        self.phase = match self.phase {
            Phase::Broken => Phase::Broken,
            _ if is_obsolete => Phase::Clearing,
            Phase::Yielded(epoch) if replicas.handover.is_some_and(|to| to.epoch == epoch) => {
                // Say so again, because a scheduler that has restarted may have forgotten.
                self.ask(SchedulerRequest::Yielded { shard: self.number, epoch });
                self.phase
            }
            Phase::Yielded(_) => Phase::Following,
            phase => phase,
        };
        if !is_primary {
            self.resources.allow(Allowance::Backup);
            self.set_backups(&[]);
        } else if self.phase.is_primary() {
            self.apply_shard_map();
        }
        for (rank, (before, holder)) in (0..).zip(earlier.workers.iter().zip(&job.workers)) {
            if before != holder {
                self.update_worker(rank, holder, before.incarnation != holder.incarnation);
            }
        }
        self.advance();
    }

    /// Applies a change of the process that holds `rank`, or of that process's presence.
    fn update_worker(&mut self, rank: u32, holder: &Holder, is_new_process: bool) {
        if is_new_process || holder.presence == Presence::Lost {
            self.act(Action::HangUp(Some(Peer::Worker(rank))));
            self.workers[rank as usize] = Worker::absent(self.context.now);
            self.postponed.retain(|(sender, _)| *sender != rank);
            for bucket in self.buckets.iter_mut() {
                bucket.vacate(rank, &mut self.context);
            }
            self.lingering.remove(&rank);
            self.collectives.vacate(rank);
            self.with_journal(|journal, scope| journal.vacate(rank, scope));
            self.vacate_steps(rank);
            self.saves.vacate(rank, &mut self.context.actions);
        }
        self.set_attendance(rank, self.presumed_attendance(holder));
    }

    /// The attendance to assume until the worker states its own. Every round waits for a worker
    /// that may still come, so that no round passes it by during a failover.
    fn presumed_attendance(&self, holder: &Holder) -> Attendance {
        match (holder.presence, self.job.on_worker_loss) {
            (Presence::Left | Presence::Vacant, _) | (Presence::Lost, OnWorkerLoss::Continue) => {
                Attendance::Absent
            }
            _ => Attendance::FULL,
        }
    }

    /// Records a worker's attendance, and splits the buckets whose keys it does not cover alike.
    pub(super) fn set_attendance(&mut self, rank: u32, attendance: Attendance) {
        let sets_apart =
            |bucket: &&Bucket| bucket.num_keys() > 1 && !attendance.is_uniform(bucket.keys());
        let mixed = Vec::from_iter(self.buckets.iter().filter(sets_apart).map(Bucket::id));
        self.context.attendance[rank as usize] = attendance;
        self.split(mixed);
        self.reconsider();
    }

    /// Checks everything that waits for workers again, after a change in their attendance.
    fn reconsider(&mut self) {
        if self.phase == Phase::Serving {
            for bucket in self.buckets.iter_mut() {
                bucket.reconsider(&mut self.context);
            }
            self.reconsider_steps();
            self.collectives.reconsider(&self.resources.host.values, &mut self.context);
            self.with_journal(|journal, scope| journal.advance(scope));
            self.release_lingering();
        }
    }

    /// Moves to the next [`Phase`] for as long as that is possible. It is called after each event.
    pub(super) fn advance_phase(&mut self) {
        let primary = self.replicas().primary;
        let handover = self.replicas().handover;
        let is_idle = self.context.running == 0;
        match self.phase {
            Phase::Following if primary != self.job.rank => return self.confirm(),
            Phase::Following if is_idle => self.serve(),
            Phase::Serving => {
                self.advance_copies();
                let Some(handover) = handover.filter(|_| self.may_yield()) else { return };
                self.phase = Phase::Yielding(handover.epoch);
                self.postponed.clear();
                self.lingering.clear();
                self.collectives.abandon();
                self.journal.abandon();
                self.act(Action::HangUp(None));
            }
            Phase::Yielding(epoch) if is_idle && self.logs.are_confirmed() => {
                if !self.abandon_steps() {
                    return;
                }
                for bucket in self.buckets.iter_mut() {
                    bucket.abandon(&mut self.context);
                }
                if !self.split_all() {
                    return;
                }
                self.phase = Phase::Following;
                if handover.is_some_and(|handover| handover.epoch == epoch) {
                    self.phase = Phase::Yielded(epoch);
                    self.ask(SchedulerRequest::Yielded { shard: self.number, epoch });
                }
            }
            Phase::Clearing if is_idle && self.running_commands == 0 => self.clear(),
            _ => return,
        }
        self.advance_phase();
    }

    /// Whether the primary can stop serving now, for a handover.
    fn may_yield(&self) -> bool {
        let is_overdue = self.context.now - self.handover_ordered_at >= HANDOVER_TIMEOUT;
        self.running_commands == 0
            && !self.saves.is_busy()
            && !self.logs.are_copying()
            && !self.has_all_parts_of_a_step()
            && (is_overdue || self.is_between_steps())
    }

    /// Starts to serve as the primary.
    fn serve(&mut self) {
        self.phase = Phase::Serving;
        self.workers.fill(Worker::absent(self.context.now));
        self.context.attendance =
            self.job.workers.iter().map(|holder| self.presumed_attendance(holder)).collect();
        self.apply_shard_map();
        self.find_partly_applied_steps();
        self.restore_parts();
        self.retry_begun_steps();
        self.reconsider();
    }

    /// On a primary: brings the logs and the memory allowance in line with the shard map.
    fn apply_shard_map(&mut self) {
        let job = self.job.clone();
        let replicas = &job.shards[self.number as usize];
        let is_halved = job.is_replicated && !replicas.backups.is_empty();
        self.resources.allow(if is_halved { Allowance::Half } else { Allowance::Whole });
        self.set_backups(&replicas.backups);
    }

    /// Drops the shard's contents, and keeps only its counters and queued actions.
    fn clear(&mut self) {
        self.act(Action::HangUp(None));
        let now = self.context.now;
        let deterministic = self.context.deterministic;
        let empty = Self::empty(self.number, deterministic, &self.job, self.resources.clone(), now);
        let old = std::mem::replace(self, empty);
        self.progress = old.progress;
        self.num_scheduler_requests = old.num_scheduler_requests;
        self.copied_since = old.copied_since;
        self.context.actions = old.context.actions;
        self.context.meter = old.context.meter;
    }
}
