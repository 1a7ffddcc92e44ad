//! What the scheduler's news means for a shard: whom it serves, and whether it serves at all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::Outage;
use gradmill_proto::control::Ask;
use gradmill_proto::data::{Attendance, Peer, Sender};
use gradmill_proto::job::{Holder, Job, Presence};

use super::{Shard, Worker};
use crate::bucket::Bucket;
use crate::budget::Allowance;
use crate::events::Action;
use crate::replication::Inbox;

/// How long a handover waits for a moment between two steps.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Duty {
    /// It repeats the primary's log or, just promoted, finishes doing so. If the server has no copy of the
    /// shard, it is empty and gets no log.
    Following,
    Serving,
    /// For the handover of this epoch. The last results are on their way to the backups.
    Yielding(u64),
    /// All copies are equal, and the scheduler has been told.
    Yielded(u64),
    /// What it holds is void, and goes once its stores have finished their work.
    Clearing,
    /// It can no longer be trusted, and the server is about to exit.
    Spoilt,
}

impl Duty {
    /// Whether it is the primary, and keeps the logs.
    pub(super) fn leads(self) -> bool {
        matches!(self, Self::Serving | Self::Yielding(_) | Self::Yielded(_))
    }
}

impl Shard {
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
                (is_holder || may_become_one, is_holder && self.duty == Duty::Serving)
            }
            Peer::Reader(_) => (true, self.duty == Duty::Serving),
            Peer::Primary => {
                let primary = &self.job.servers[self.replicas().primary as usize];
                (true, self.is_backup_in(sender.term) && primary.incarnation == sender.incarnation)
            }
        };
        if sender.job != self.job.id || !is_known {
            return Err(Outage::Broken("the sender is not a worker of this server's job".into()));
        }
        is_current.then_some(()).ok_or_else(|| {
            Outage::NotServing(format!("{} has other news from the scheduler", self.node()))
        })
    }

    pub(crate) fn see(&mut self, now: Instant, job: &Arc<Job>) {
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
        let is_void = match (own_copy, self.duty) {
            _ if is_primary => false,
            (Some(since), Duty::Following | Duty::Yielded(_)) => since > self.copied_since,
            _ => true,
        };
        self.copied_since = self.copied_since.max(own_copy.unwrap_or(0));
        self.duty = match self.duty {
            Duty::Spoilt => Duty::Spoilt,
            _ if is_void => Duty::Clearing,
            Duty::Yielded(epoch) if replicas.handover.is_some_and(|to| to.epoch == epoch) => {
                // A scheduler that has restarted may have forgotten the news.
                self.ask(Ask::Yielded { shard: self.number, epoch });
                self.duty
            }
            Duty::Yielded(_) => Duty::Following,
            duty => duty,
        };
        match is_primary {
            true if self.duty.leads() => self.follow_the_map(),
            true => {}
            false => {
                self.resources.allow(Allowance::Backup);
                self.keep_logs(&[]);
            }
        }
        for (rank, (before, holder)) in (0..).zip(earlier.workers.iter().zip(&job.workers)) {
            if before != holder {
                self.see_worker(rank, holder, before.incarnation != holder.incarnation);
            }
        }
        self.catch_up();
    }

    fn see_worker(&mut self, rank: u32, holder: &Holder, is_another: bool) {
        if is_another || holder.presence == Presence::Lost {
            self.act(Action::HangUp(Some(Peer::Worker(rank))));
            self.workers[rank as usize] = Worker::absent(self.context.now);
            self.put_off.retain(|(sender, _)| *sender != rank);
            self.buckets.iter_mut().for_each(|bucket| bucket.vacate(rank, &mut self.context));
            self.lingering.remove(&rank);
            self.collectives.vacate(rank);
            self.with_journal(|journal, scope| journal.vacate(rank, scope));
            self.vacate_steps(rank);
            self.saves.vacate(rank, &mut self.context.actions);
        }
        self.set_attendance(rank, self.presumed_attendance(holder));
    }

    /// Until a worker says otherwise, every round waits for it. So none goes by it in a failover.
    fn presumed_attendance(&self, holder: &Holder) -> Attendance {
        match (holder.presence, self.job.on_worker_loss) {
            (Presence::Left | Presence::Vacant, _) | (Presence::Lost, OnWorkerLoss::Continue) => {
                Attendance::Absent
            }
            _ => Attendance::FULL,
        }
    }

    pub(super) fn set_attendance(&mut self, rank: u32, attendance: Attendance) {
        let sets_apart =
            |bucket: &&Bucket| bucket.num_keys() > 1 && !attendance.is_uniform(bucket.keys());
        let mixed = Vec::from_iter(self.buckets.iter().filter(sets_apart).map(Bucket::id));
        self.context.attendance[rank as usize] = attendance;
        self.split(mixed);
        self.reconsider();
    }

    fn reconsider(&mut self) {
        if self.duty == Duty::Serving {
            self.buckets.iter_mut().for_each(|bucket| bucket.reconsider(&mut self.context));
            self.reconsider_steps();
            self.collectives.reconsider(&self.resources.host.values, &mut self.context);
            self.with_journal(|journal, scope| journal.advance(scope));
            self.release_lingering();
        }
    }

    /// Called after each event.
    pub(super) fn advance_duty(&mut self) {
        let (primary, handover) = (self.replicas().primary, self.replicas().handover);
        let is_idle = self.context.running == 0;
        match self.duty {
            Duty::Following if primary != self.job.rank => return self.confirm(),
            Duty::Following if is_idle => self.serve(),
            Duty::Serving => {
                self.copy_on();
                let Some(handover) = handover.filter(|_| self.may_yield()) else { return };
                self.duty = Duty::Yielding(handover.epoch);
                self.put_off.clear();
                self.lingering.clear();
                self.collectives.abandon();
                self.journal.abandon();
                self.act(Action::HangUp(None));
            }
            Duty::Yielding(epoch) if is_idle && self.logs.are_confirmed() => {
                if !self.abandon_steps() {
                    return;
                }
                self.buckets.iter_mut().for_each(|bucket| bucket.abandon(&mut self.context));
                if !self.split_all() {
                    return;
                }
                self.duty = Duty::Following;
                if handover.is_some_and(|handover| handover.epoch == epoch) {
                    self.duty = Duty::Yielded(epoch);
                    self.ask(Ask::Yielded { shard: self.number, epoch });
                }
            }
            Duty::Clearing if is_idle && self.commands == 0 => self.clear(),
            _ => return,
        }
        self.advance_duty();
    }

    fn may_yield(&self) -> bool {
        let is_overdue = self.context.now - self.handover_ordered_at >= HANDOVER_PATIENCE;
        self.commands == 0
            && !self.saves.is_busy()
            && !self.logs.are_copying()
            && !self.has_all_parts_of_a_step()
            && (is_overdue || self.is_between_steps())
    }

    fn serve(&mut self) {
        self.duty = Duty::Serving;
        self.workers.fill(Worker::absent(self.context.now));
        self.context.attendance =
            self.job.workers.iter().map(|holder| self.presumed_attendance(holder)).collect();
        self.follow_the_map();
        self.find_partly_applied_steps();
        self.take_over_steps();
        self.reconsider();
    }

    /// For a primary.
    fn follow_the_map(&mut self) {
        let job = self.job.clone();
        let replicas = &job.shards[self.number as usize];
        let is_halved = job.is_replicated && !replicas.backups.is_empty();
        self.resources.allow(if is_halved { Allowance::Half } else { Allowance::Whole });
        self.keep_logs(&replicas.backups);
    }

    fn clear(&mut self) {
        self.act(Action::HangUp(None));
        let (now, deterministic) = (self.context.now, self.context.deterministic);
        let empty = Self::empty(self.number, deterministic, &self.job, self.resources.clone(), now);
        let old = std::mem::replace(self, empty);
        (self.progress, self.asks, self.copied_since) = (old.progress, old.asks, old.copied_since);
        (self.context.actions, self.context.meter) = (old.context.actions, old.context.meter);
    }
}
