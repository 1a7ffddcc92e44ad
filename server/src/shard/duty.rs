//! What the scheduler's news means for a shard: whom it serves, and whether it serves at all.

use std::time::Instant;

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::Outage;
use gradmill_proto::control::Ask;
use gradmill_proto::data::{Attendance, Peer, Sender};
use gradmill_proto::job::{Holder, Job, Presence};

use super::{Shard, Worker};
use crate::bucket::Bucket;
use crate::events::Action;
use crate::replication::Inbox;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Duty {
    /// It repeats the primary's log or, just promoted, finishes doing so.
    Following,
    Serving,
    /// The shard belongs on the backup of this term, which is whole. The last results are on their
    /// way to it.
    Yielding(u64),
    /// Both copies are equal, and the scheduler has been told.
    Yielded(u64),
    /// It can no longer be trusted, and the server is about to exit.
    Spoilt,
}

impl Shard {
    pub(crate) fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let (is_known, is_current) = match sender.peer {
            Peer::Worker(rank) => {
                let holder = self.job.workers.get(rank as usize);
                let is_holder = holder.is_some_and(|holder| {
                    holder.incarnation == sender.incarnation && holder.presence != Presence::Lost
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

    pub(crate) fn see(&mut self, now: Instant, job: &Job) {
        self.context.now = now;
        let earlier = std::mem::replace(&mut self.job, job.clone());
        if earlier.shards[self.number as usize].term != self.replicas().term {
            self.inbox = Inbox::default();
            self.act(Action::HangUp(Some(Peer::Primary)));
            self.close_log();
            if self.duty == Duty::Serving {
                self.open_log();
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
            self.vacate_steps(rank);
        }
        self.set_attendance(rank, self.presumed_attendance(holder));
    }

    /// Until a worker says otherwise, every round waits for it. So none goes by it in a failover.
    fn presumed_attendance(&self, holder: &Holder) -> Attendance {
        match (holder.presence, self.job.on_worker_loss) {
            (Presence::Left, _) | (Presence::Lost, OnWorkerLoss::Continue) => Attendance::Absent,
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
            self.release_lingering();
        }
    }

    /// Called after each event.
    pub(super) fn advance_duty(&mut self) {
        let replicas = self.replicas();
        let is_copied = self.duty == Duty::Serving && self.copy_on();
        let is_idle = self.context.running == 0;
        match self.duty {
            Duty::Following if replicas.primary != self.job.rank => return self.confirm(),
            Duty::Following if is_idle => self.serve(),
            Duty::Serving if !is_copied => return,
            Duty::Serving if replicas.backup == Some(self.job.home_of(self.number)) => {
                self.duty = Duty::Yielding(replicas.term);
                self.put_off.clear();
                self.lingering.clear();
                self.collectives.abandon();
                self.act(Action::HangUp(None));
            }
            Duty::Serving => {
                return self.ask(Ask::Copied { shard: self.number, term: replicas.term });
            }
            Duty::Yielding(term)
                if is_idle && self.log.as_ref().is_none_or(|log| log.waiting_since().is_none()) =>
            {
                if !self.abandon_steps() {
                    return;
                }
                self.buckets.iter_mut().for_each(|bucket| bucket.abandon(&mut self.context));
                if !self.split_all() {
                    return;
                }
                self.duty = Duty::Yielded(term);
                self.ask(Ask::Copied { shard: self.number, term });
            }
            Duty::Yielded(term) if term != replicas.term => self.duty = Duty::Following,
            _ => return,
        }
        self.advance_duty();
    }

    fn serve(&mut self) {
        self.duty = Duty::Serving;
        self.workers.fill(Worker::absent(self.context.now));
        self.context.attendance =
            self.job.workers.iter().map(|holder| self.presumed_attendance(holder)).collect();
        self.open_log();
        self.take_over_steps();
        self.reconsider();
    }
}
