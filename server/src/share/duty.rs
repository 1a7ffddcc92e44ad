//! What the scheduler's news means for a share: whom it serves, and whether it serves at all.

use std::time::Instant;

use gradmill_common::config::OnWorkerLoss;
use gradmill_common::net::Outage;
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::Ask;
use gradmill_common::protocol::data::{Attendance, Sender};
use gradmill_common::protocol::job::{Holder, Job, Presence};

use super::backup::Inbox;
use super::{Action, Share, Worker};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Duty {
    /// It repeats the primary's log or, just promoted, finishes doing so.
    Following,
    Serving,
    /// The share belongs on the backup of this term, which is whole. The last results are on their
    /// way to it.
    Yielding(u64),
    /// Both copies are equal, and the scheduler has been told.
    Yielded(u64),
    /// It has missed an entry, and the server is about to exit.
    Spoilt,
}

impl Share {
    pub(crate) fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let holder = self.job.workers.get(sender.rank as usize);
        let is_holder = holder.is_some_and(|holder| {
            holder.incarnation == sender.incarnation && holder.presence != Presence::Lost
        });
        let may_become_one = holder.is_some() && self.job.on_worker_loss != OnWorkerLoss::Fail;
        let is_outsider = [Sender::PRIMARY, NodeId::READER.rank].contains(&sender.rank);
        if sender.job != self.job.id || !(is_holder || may_become_one || is_outsider) {
            return Err(Outage::Broken("the sender is not a worker of this server's job".into()));
        }
        let is_welcome = match sender.rank {
            Sender::PRIMARY => {
                let primary = &self.job.servers[self.hosts().primary as usize];
                self.is_backup_in(sender.term) && primary.incarnation == sender.incarnation
            }
            _ => self.duty == Duty::Serving && (is_holder || is_outsider),
        };
        is_welcome.then_some(()).ok_or_else(|| {
            Outage::NotServing(format!("{} has other news from the scheduler", self.node()))
        })
    }

    pub(crate) fn see(&mut self, now: Instant, job: &Job) {
        self.around.now = now;
        let earlier = std::mem::replace(&mut self.job, job.clone());
        if earlier.shares[self.number as usize].term != self.hosts().term {
            self.inbox = Inbox::default();
            self.act(Action::HangUp(Some(Sender::PRIMARY)));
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
        self.advance_duty();
    }

    fn see_worker(&mut self, rank: u32, holder: &Holder, is_another: bool) {
        if is_another || holder.presence == Presence::Lost {
            self.act(Action::HangUp(Some(rank)));
            self.workers[rank as usize] =
                Worker { absent_since: Some(self.around.now), ..Worker::default() };
            self.slices.values_mut().for_each(|slice| slice.vacate(rank));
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
        self.around.attendance[rank as usize] = attendance;
        if self.duty == Duty::Serving {
            self.slices.values_mut().for_each(|slice| slice.reconsider(&mut self.around));
        }
    }

    /// Called after each event.
    pub(super) fn advance_duty(&mut self) {
        let hosts = self.hosts();
        let is_idle = self.around.running == 0;
        let is_copied = self.duty == Duty::Serving && self.copy_on();
        match self.duty {
            Duty::Following if hosts.primary != self.job.rank => return self.confirm(),
            Duty::Following if is_idle => self.serve(),
            Duty::Serving if !is_copied => return,
            Duty::Serving if hosts.backup == Some(self.number) => {
                self.duty = Duty::Yielding(hosts.term);
                self.act(Action::HangUp(None));
            }
            Duty::Serving => return self.ask(Ask::Copied { share: self.number, term: hosts.term }),
            Duty::Yielding(term)
                if is_idle && self.log.as_ref().is_none_or(|log| log.waiting_since().is_none()) =>
            {
                self.slices.values_mut().for_each(|slice| slice.abandon(&mut self.around));
                self.duty = Duty::Yielded(term);
                self.ask(Ask::Copied { share: self.number, term });
            }
            Duty::Yielded(term) if term != hosts.term => self.duty = Duty::Following,
            _ => return,
        }
        self.advance_duty();
    }

    fn serve(&mut self) {
        self.duty = Duty::Serving;
        self.workers.fill(Worker { absent_since: Some(self.around.now), ..Worker::default() });
        self.around.attendance =
            self.job.workers.iter().map(|holder| self.presumed_attendance(holder)).collect();
        self.open_log();
    }
}
