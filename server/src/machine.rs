//! The state machine of one of a server's threads.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::Error;
use gradmill_common::device::Device;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::member::{self, Notice};
use gradmill_net::{NodeConfig, Outage};
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::data::{Reply, Sender};
use gradmill_proto::figures::Figures;
use gradmill_proto::job::{Job, thread_of};

use crate::budget::Budget;
use crate::events::{Action, Event};
use crate::resources::{Pools, Resources};
use crate::shard::Shard;

/// What a server knows of the scheduler.
enum Contact {
    Up,
    Down,
    Gone(Error),
}

/// The shards that one thread of a server holds.
pub struct Server {
    /// Ascending. Those of which the server has no copy are empty.
    shards: Vec<Shard>,
    /// That of the whole server.
    pub(crate) budget: Arc<Budget>,
    scheduler: Contact,
    /// Whether a worker that this server no longer hears must be the end of the job.
    judges_workers: bool,
    report_interval: Duration,
    next_report: Instant,
}

impl Server {
    /// The state machines of a server that has just joined its job: one for each of
    /// `threads`, or fewer if it has fewer shards. The first event of each must be a tick.
    pub fn for_threads(
        config: &NodeConfig,
        job: &Job,
        device: &'static dyn Device,
        threads: &[Pools],
        now: Instant,
    ) -> Vec<Self> {
        let (budget, job) = (Budget::new(config.memory_limit), &Arc::new(job.clone()));
        let count = threads.len().min(job.shards_per_server() as usize);
        let server = |(thread, host): (u32, &Pools)| {
            let shard = |number: u32| {
                let resources = Resources::new(number, device, host.clone(), budget.clone());
                Shard::new(number, config, job, Arc::new(resources), now)
            };
            let is_ours =
                |&number: &u32| thread_of(number, job.first_servers, count as u32) == thread;
            Self {
                shards: (0..job.num_shards()).filter(is_ours).map(shard).collect(),
                budget: budget.clone(),
                scheduler: Contact::Up,
                judges_workers: !job.is_replicated && job.on_worker_loss == OnWorkerLoss::Fail,
                report_interval: job.heartbeats.interval / 2,
                next_report: now,
            }
        };
        (0..).zip(&threads[..count]).map(server).collect()
    }

    /// The numbers of its shards.
    pub fn shards(&self) -> impl Iterator<Item = u32> {
        self.shards.iter().map(|shard| shard.number)
    }

    /// Whether this sender may have a stream now. No event may come from one that may not.
    pub fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let shard = self.shards.iter().find(|shard| shard.number == sender.shard);
        shard
            .ok_or_else(|| Outage::Broken("this server has no copy of that shard".into()))?
            .admits(sender)
    }

    /// Takes one event, and returns what is to be done, each thing with the shard that it is for.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = (u32, Action)> {
        let mut concerned = 0..self.shards.len();
        match event {
            Event::Shard(number, event) => {
                let found = self.shards.binary_search_by_key(&number, |shard| shard.number);
                concerned = found.map_or(0..0, |index| index..index + 1);
                if let Ok(index) = found {
                    self.shards[index].step(now, event);
                }
            }
            Event::Notice(notice) => self.notice(now, notice),
            Event::Tick => self.tick(now),
        }
        self.shards[concerned].iter_mut().flat_map(Shard::actions)
    }

    /// Panics if a shard or a bucket has broken one of the rules that their types state.
    pub fn check_invariants(&self) {
        self.shards.iter().for_each(Shard::check_invariants);
    }

    /// Those of a server's figures that come from these shards. It lists every table.
    pub(crate) fn figures(&self) -> Figures {
        let (mut figures, mut tables) = (Figures::default(), BTreeMap::new());
        self.shards.iter().for_each(|shard| shard.add_figures(&mut figures, &mut tables));
        figures.largest_tables.extend(tables);
        figures
    }

    fn notice(&mut self, now: Instant, notice: Notice) {
        match notice {
            Notice::Pulse(_) => self.scheduler = Contact::Up,
            Notice::SchedulerDown => self.scheduler = Contact::Down,
            Notice::SchedulerGone(error) => self.scheduler = Contact::Gone(error),
            Notice::Changed(job) => {
                let job = Arc::new(job);
                self.shards.iter_mut().for_each(|shard| shard.see(now, &job))
            }
            Notice::Ended(result) => {
                // A worker that cannot hear the scheduler learns the cause this way.
                if let Err(Error::Job(failure)) = &result {
                    self.shards
                        .iter_mut()
                        .for_each(|shard| shard.tell_all(Reply::Failed(failure.clone())));
                }
                self.act(Action::Exit(result));
            }
            Notice::Started(_) | Notice::Answered { .. } => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        self.shards.iter_mut().for_each(|shard| shard.tick(now));
        if now >= self.next_report {
            self.next_report = now + self.report_interval;
            // Every round has a moment in which somebody is missing.
            let cutoff = now.checked_sub(self.report_interval).unwrap_or(now);
            let activity = merged(self.shards.iter_mut().map(|shard| shard.activity(now, cutoff)));
            self.act(Action::Member(member::Event::Activity(activity)));
        }
        // Without a scheduler, the server must notice for itself that the job is over.
        match &self.scheduler {
            Contact::Up => {}
            Contact::Gone(error) if self.shards.iter().all(|shard| shard.is_deserted(now)) => {
                self.act(Action::Exit(Err(error.clone())))
            }
            _ if self.judges_workers => {
                if let Some(shard) = self.shards.iter_mut().find(|shard| shard.is_serving()) {
                    shard.judge_workers(now);
                }
            }
            _ => {}
        }
    }

    fn act(&mut self, action: Action) {
        self.shards[0].act(action);
    }
}

/// What several shards or threads are doing together. Of the waits among the same nodes, it keeps the
/// longest.
pub(crate) fn merged(activities: impl Iterator<Item = Activity>) -> Activity {
    let mut all = Activity::default();
    for Activity { progress, waits, parked, shard_bytes, .. } in activities {
        all.shard_bytes.extend(shard_bytes);
        all.progress += progress;
        all.waits.extend(waits);
        for (rank, count) in parked {
            *all.parked.entry(rank).or_default() += count;
        }
    }
    all.waits.sort_by_key(|wait| Reverse(wait.duration));
    let mut seen = std::collections::BTreeSet::new();
    all.waits.retain(|wait| seen.insert((wait.waiting.clone(), wait.awaited.clone())));
    all.waits.truncate(Wait::MAX_LISTED);
    all
}
