//! The server as a state machine.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::Error;
use gradmill_common::config::{NodeConfig, OnWorkerLoss};
use gradmill_common::device::Device;
use gradmill_common::member::{self, Notice};
use gradmill_common::metrics::Figures;
use gradmill_common::net::Outage;
use gradmill_common::protocol::control::{Activity, Wait};
use gradmill_common::protocol::data::{Reply, Sender};
use gradmill_common::protocol::job::Job;

use crate::share::{Action, Share, ShareEvent};

/// More than the status page lists, as servers may differ on which are the largest.
const REPORTED_TABLES: usize = 32;

/// What a [`Server`] is told.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Share(u32, ShareEvent),
    Notice(Notice),
    Tick,
}

/// What a server knows of the scheduler.
enum Contact {
    Up,
    Down,
    Gone(Error),
}

/// The shares that one server holds.
pub struct Server {
    /// Its own comes first.
    shares: Vec<Share>,
    scheduler: Contact,
    /// Whether a worker that this server no longer hears must be the end of the job.
    judges_workers: bool,
    report_interval: Duration,
    next_report: Instant,
}

impl Server {
    /// A server that has just joined its job. Its first actions come with the first step.
    pub fn new(config: &NodeConfig, job: &Job, device: &'static dyn Device, now: Instant) -> Self {
        Self {
            shares: job
                .own_shares()
                .map(|number| Share::new(number, config, job, device, now))
                .collect(),
            scheduler: Contact::Up,
            judges_workers: !job.is_replicated && job.on_worker_loss == OnWorkerLoss::Fail,
            report_interval: job.heartbeats.interval / 2,
            next_report: now,
        }
    }

    /// Whether this sender may have a stream now. No event may come from one that may not.
    pub fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let share = self.shares.iter().find(|share| share.number == sender.share);
        share
            .ok_or_else(|| Outage::Broken("this server has no copy of that share".into()))?
            .admits(sender)
    }

    /// Takes one event, and returns what is to be done, each thing with the share that it is for.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = (u32, Action)> {
        match event {
            Event::Share(number, event) => {
                if let Some(share) = self.shares.iter_mut().find(|share| share.number == number) {
                    share.step(now, event);
                }
            }
            Event::Notice(notice) => self.notice(now, notice),
            Event::Tick => self.tick(now),
        }
        self.shares.iter_mut().flat_map(Share::actions)
    }

    /// Those of its figures that come from its slices.
    pub(crate) fn figures(&self) -> Figures {
        let (mut figures, mut tables) = (Figures::default(), BTreeMap::new());
        self.shares.iter().for_each(|share| share.add_figures(&mut figures, &mut tables));
        figures.table_bytes = tables.values().sum();
        figures.largest_tables.extend(tables);
        figures.largest_tables.sort_by_key(|&(_, bytes)| Reverse(bytes));
        figures.largest_tables.truncate(REPORTED_TABLES);
        figures
    }

    fn notice(&mut self, now: Instant, notice: Notice) {
        match notice {
            Notice::Pulse(_) => self.scheduler = Contact::Up,
            Notice::SchedulerDown => self.scheduler = Contact::Down,
            Notice::SchedulerGone(error) => self.scheduler = Contact::Gone(error),
            Notice::Changed(job) => self.shares.iter_mut().for_each(|share| share.see(now, &job)),
            Notice::Ended(result) => {
                // A worker that cannot hear the scheduler learns the cause this way.
                if let Err(Error::Job(failure)) = &result {
                    self.shares
                        .iter_mut()
                        .for_each(|share| share.tell_all(Reply::Failed(failure.clone())));
                }
                self.act(Action::Exit(result));
            }
            Notice::Started(_) | Notice::Answered { .. } => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        self.shares.iter_mut().for_each(|share| share.watch_backup(now));
        if now >= self.next_report {
            self.next_report = now + self.report_interval;
            // Every round has a moment in which somebody is missing.
            let cutoff = now.checked_sub(self.report_interval).unwrap_or(now);
            let mut activity = Activity::default();
            for share in &mut self.shares {
                share.add_activity(now, cutoff, &mut activity);
            }
            activity.waits.sort_by_key(|wait| Reverse(wait.duration));
            activity.waits.truncate(Wait::MAX_LISTED);
            self.act(Action::Member(member::Event::Activity(activity)));
        }
        // Without a scheduler, the server must notice for itself that the job is over.
        match &self.scheduler {
            Contact::Up => {}
            Contact::Gone(error) if self.shares.iter().all(|share| share.is_deserted(now)) => {
                self.act(Action::Exit(Err(error.clone())))
            }
            _ if self.judges_workers => self.shares[0].judge_workers(now),
            _ => {}
        }
    }

    fn act(&mut self, action: Action) {
        self.shares[0].act(action);
    }
}
