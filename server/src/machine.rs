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
use gradmill_proto::job::{JobView, thread_of};

use crate::budget::Budget;
use crate::events::{Action, Event};
use crate::resources::{Pools, Resources};
use crate::shard::Shard;

/// The state of a server's connection to the scheduler.
enum SchedulerContact {
    Up,
    /// The connection is lost, but may come back.
    Down,
    /// The server has stopped waiting for the scheduler. It exits with this error once its workers
    /// have gone too.
    Gone(Error),
}

/// The state machine of one of a server's threads. It holds that thread's shards.
pub struct Server {
    /// In ascending order of their numbers. A shard of which this server has no copy is empty.
    shards: Vec<Shard>,
    /// The memory budget, which all threads of the server share.
    pub(crate) budget: Arc<Budget>,
    scheduler: SchedulerContact,
    /// Whether the loss of any worker ends the job. If so, the server reports such a loss itself
    /// while it cannot reach the scheduler.
    fails_on_worker_loss: bool,
    report_interval: Duration,
    next_report: Instant,
}

impl Server {
    /// Creates the state machines of a server that has just joined its job: one for each of
    /// `threads`, or fewer if the server has fewer shards. The first event of each must be a tick.
    pub fn for_threads(
        config: &NodeConfig,
        job: &JobView,
        device: &'static dyn Device,
        threads: &[Pools],
        now: Instant,
    ) -> Vec<Self> {
        let budget = Budget::new(config.memory_limit);
        let job = &Arc::new(job.clone());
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
                scheduler: SchedulerContact::Up,
                fails_on_worker_loss: !job.is_replicated
                    && job.on_worker_loss == OnWorkerLoss::Fail,
                report_interval: job.heartbeats.interval / 2,
                next_report: now,
            }
        };
        (0..).zip(&threads[..count]).map(server).collect()
    }

    /// The numbers of this thread's shards.
    pub fn shards(&self) -> impl Iterator<Item = u32> {
        self.shards.iter().map(|shard| shard.number)
    }

    /// Checks whether `sender` may open a stream now. The driver must deliver no events from a
    /// sender that is refused.
    pub fn admits(&self, sender: &Sender) -> Result<(), Outage> {
        let shard = self.shards.iter().find(|shard| shard.number == sender.shard);
        shard
            .ok_or_else(|| Outage::Broken("this server has no copy of that shard".into()))?
            .admits(sender)
    }

    /// Handles one event, and returns the resulting actions, each with the number of its shard.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = (u32, Action)> {
        let mut affected = 0..self.shards.len();
        match event {
            Event::Shard(number, event) => {
                let found = self.shards.binary_search_by_key(&number, |shard| shard.number);
                affected = found.map_or(0..0, |index| index..index + 1);
                if let Ok(index) = found {
                    self.shards[index].step(now, event);
                }
            }
            Event::Notice(notice) => self.notice(now, notice),
            Event::Tick => self.tick(now),
        }
        self.shards[affected].iter_mut().flat_map(Shard::actions)
    }

    /// Panics if a shard or a bucket has broken one of the invariants that its type states.
    pub fn check_invariants(&self) {
        for shard in &self.shards {
            shard.check_invariants();
        }
    }

    /// Returns these shards' part of the server's figures. `largest_tables` lists every table, and
    /// the driver picks the largest.
    pub(crate) fn figures(&self) -> Figures {
        let mut figures = Figures::default();
        let mut tables = BTreeMap::new();
        for shard in &self.shards {
            shard.add_figures(&mut figures, &mut tables);
        }
        figures.largest_tables.extend(tables);
        figures
    }

    fn notice(&mut self, now: Instant, notice: Notice) {
        match notice {
            Notice::HeartbeatReply(_) => self.scheduler = SchedulerContact::Up,
            Notice::SchedulerDown => self.scheduler = SchedulerContact::Down,
            Notice::SchedulerGone(error) => self.scheduler = SchedulerContact::Gone(error),
            Notice::Changed(job) => {
                let job = Arc::new(job);
                for shard in &mut self.shards {
                    shard.update_job(now, &job);
                }
            }
            Notice::Ended(result) => {
                // A worker that cannot hear the scheduler learns the cause this way.
                if let Err(Error::Job(failure)) = &result {
                    for shard in &mut self.shards {
                        shard.reply_to_all(Reply::Failed(failure.clone()));
                    }
                }
                self.act(Action::Exit(result));
            }
            Notice::Started(_) | Notice::Answered { .. } => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        for shard in &mut self.shards {
            shard.tick(now);
        }
        if now >= self.next_report {
            self.next_report = now + self.report_interval;
            // Short waits are left out, because every round briefly waits for some worker.
            let cutoff = now.checked_sub(self.report_interval).unwrap_or(now);
            let activity =
                merge_activities(self.shards.iter_mut().map(|shard| shard.activity(now, cutoff)));
            self.act(Action::Member(member::Event::Activity(activity)));
        }
        // Without a scheduler, the server must notice for itself that the job is over.
        match &self.scheduler {
            SchedulerContact::Up => {}
            SchedulerContact::Gone(error)
                if self.shards.iter().all(|shard| shard.is_deserted(now)) =>
            {
                self.act(Action::Exit(Err(error.clone())))
            }
            _ if self.fails_on_worker_loss => {
                if let Some(shard) = self.shards.iter_mut().find(|shard| shard.is_serving()) {
                    shard.fail_if_worker_lost(now);
                }
            }
            _ => {}
        }
    }

    /// Queues an action that concerns the whole thread. The first shard carries it.
    fn act(&mut self, action: Action) {
        self.shards[0].act(action);
    }
}

/// Merges the activity of several shards or threads. If several waits have the same waiting and
/// awaited nodes, only the longest is kept.
pub(crate) fn merge_activities(activities: impl Iterator<Item = Activity>) -> Activity {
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
