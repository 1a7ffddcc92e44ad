//! One shard of the job's buckets, as its primary or its backup holds it.

mod backup;
mod buckets;
mod commands;
mod duty;
mod figures;
mod journal;
mod primary;
mod reads;
mod regroup;
mod requests;
mod steps;
mod versions;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use gradmill_net::{NodeConfig, member};
use gradmill_proto::control::Ask;
use gradmill_proto::data::{Attendance, BucketId, Peer, Reply, Request};
use gradmill_proto::job::{Job, LogId, Replicas};
use gradmill_proto::step::SeriesId;

use self::buckets::Buckets;
use self::duty::Duty;
use self::primary::Commanded;
use self::versions::Versions;
use crate::bucket::Context;
use crate::budget::Allowance;
use crate::collective::Collectives;
use crate::events::{Action, Grace, ShardEvent};
use crate::journal::Journal;
use crate::meter::Meter;
use crate::replication::{Inbox, Logs};
use crate::resources::Resources;
use crate::step::Series;
use crate::versions::{Holds, Saves};
use crate::work::{Computed, Report};

/// Invariants:
/// - No two buckets have a key and slice in common.
/// - Only a primary has buckets of several keys, and it forms none while a checkpoint or a copy to the
///   backup is under way.
/// - A request is put off only while some bucket waits to be split.
/// - A result takes effect only once every backup has it.
pub(crate) struct Shard {
    pub(crate) number: u32,
    progress: u64,
    job: Arc<Job>,
    duty: Duty,
    resources: Arc<Resources>,
    buckets: Buckets,
    /// Those that will be split once their stores have finished their work.
    splitting: BTreeSet<BucketId>,
    /// Workers' requests that wait for that.
    put_off: VecDeque<(u32, Request)>,
    series: BTreeMap<SeriesId, Series>,
    /// Those of them that may be able to move on.
    stirred: BTreeSet<SeriesId>,
    collectives: Collectives,
    journal: Journal,
    versions: Versions,
    saves: Saves,
    /// The ranks that wait until all workers are leaving.
    lingering: BTreeSet<u32>,
    /// By rank.
    workers: Vec<Worker>,
    context: Context,
    /// While this is the primary.
    logs: Logs,
    /// By bucket: a copy that cannot be logged yet, and the results that have come since.
    behind_copies: BTreeMap<BucketId, Vec<Report>>,
    /// While a loaded checkpoint is being copied to the backups: the results of commands, which wait for that.
    after_load: Option<Vec<Commanded>>,
    handover_ordered_at: Instant,
    inbox: Inbox,
    /// The epoch in which this copy of the shard was begun.
    copied_since: u64,
    /// Commands that are being carried out.
    commands: usize,
    asks: u64,
}

#[derive(Debug, Clone)]
struct Worker {
    /// `None` while it is connected.
    absent_since: Option<Instant>,
    /// Whether it has been connected since the scheduler was last told that it is not.
    was_connected: bool,
    /// That of its attendance.
    version: u64,
    /// The number of its latest command, with the result once there is one.
    command: Option<(u64, Option<Result<Bytes, String>>)>,
}

impl Worker {
    fn absent(now: Instant) -> Self {
        Self { absent_since: Some(now), was_connected: false, version: 0, command: None }
    }
}

impl Shard {
    pub(crate) fn new(
        number: u32,
        config: &NodeConfig,
        job: &Arc<Job>,
        resources: Arc<Resources>,
        now: Instant,
    ) -> Self {
        resources.allow(Allowance::Backup);
        let mut shard = Self::empty(number, config.deterministic, job, resources, now);
        shard.copied_since = shard.replicas().backup_on(job.rank).map_or(0, |own| own.since);
        shard.advance_duty();
        shard
    }

    fn empty(
        number: u32,
        deterministic: bool,
        job: &Arc<Job>,
        resources: Arc<Resources>,
        now: Instant,
    ) -> Self {
        let workers = job.workers.len();
        Self {
            number,
            progress: 0,
            job: job.clone(),
            duty: Duty::Following,
            resources: resources.clone(),
            buckets: Buckets::default(),
            splitting: BTreeSet::new(),
            put_off: VecDeque::new(),
            series: BTreeMap::new(),
            stirred: BTreeSet::new(),
            collectives: Collectives::new(job),
            journal: Journal::default(),
            versions: Versions::default(),
            saves: Saves::default(),
            lingering: BTreeSet::new(),
            workers: vec![Worker::absent(now); workers],
            context: Context {
                now,
                num_shards: job.num_shards(),
                deterministic,
                on_worker_loss: job.on_worker_loss,
                attendance: vec![Attendance::FULL; workers],
                running: 0,
                step_work: BTreeMap::new(),
                holds: Holds::default(),
                budget: resources.budget.clone(),
                actions: Vec::new(),
                meter: Meter::new(workers, now),
            },
            logs: Logs::default(),
            behind_copies: BTreeMap::new(),
            after_load: None,
            handover_ordered_at: now,
            copied_since: 0,
            inbox: Inbox::default(),
            commands: 0,
            asks: 0,
        }
    }

    pub(crate) fn step(&mut self, now: Instant, event: ShardEvent) {
        self.context.now = now;
        match event {
            ShardEvent::Connected(Peer::Primary) => self.inbox.confirm_again(),
            ShardEvent::Connected(Peer::Worker(rank)) => {
                self.workers[rank as usize].absent_since = None;
                self.workers[rank as usize].was_connected = true;
                self.tell_of_orphans(rank);
                self.with_journal(|journal, scope| journal.connected(rank, scope));
            }
            ShardEvent::Disconnected(Peer::Worker(rank)) => {
                self.workers[rank as usize].absent_since = Some(now)
            }
            ShardEvent::Disconnected(reader @ Peer::Reader(_)) => self.release_holds_of(reader),
            ShardEvent::Connected(_) | ShardEvent::Disconnected(_) => {}
            ShardEvent::Request(Peer::Primary, request) => self.receive_log(request),
            ShardEvent::Request(..) | ShardEvent::GraceOver(_) if self.duty != Duty::Serving => {}
            ShardEvent::Request(peer, Request::Version(request)) => {
                self.version_request(peer, *request)
            }
            ShardEvent::Request(Peer::Worker(rank), request) => self.request(rank, request),
            ShardEvent::Request(reader, request) => self.read(reader, request),
            ShardEvent::Computed(id, report) => self.computed(id, report),
            ShardEvent::GraceOver(Grace::Attempt(series, attempt)) => {
                self.end_grace(series, attempt)
            }
            ShardEvent::GraceOver(Grace::Round(bucket, round)) => {
                if let Some(bucket) = self.buckets.get_mut(bucket) {
                    bucket.end_grace(round, &mut self.context);
                }
            }
            ShardEvent::Progressed => self.progress += 1,
            ShardEvent::Saved(draft, milestone, result) => {
                self.progress += 1;
                self.saves.reach(draft, milestone, result, &mut self.context.actions)
            }
            ShardEvent::Commanded { worker, sequence, result } => {
                self.commanded(worker, sequence, result)
            }
            ShardEvent::BackupConnected(backup) => {
                if let Some(log) = self.logs.to(backup) {
                    log.connected(&mut self.context.actions);
                }
            }
            ShardEvent::BackupDisconnected(backup, outage) => {
                if let Some(log) = self.logs.to(backup) {
                    log.backup.disconnected(now, outage);
                }
            }
            ShardEvent::BackupReplied(backup, Reply::Logged { term, next }) => {
                self.logged(LogId { backup, term }, next)
            }
            ShardEvent::BackupReplied(..) => {}
        }
        self.catch_up();
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.context.now = now;
        self.watch_backups(now);
        self.watch_workers(now);
        self.catch_up();
    }

    /// Does all that the latest event has made possible.
    fn catch_up(&mut self) {
        loop {
            self.finish_splits();
            self.advance_steps();
            self.advance_duty();
            if self.stirred.is_empty() {
                return self.advance_versions();
            }
        }
    }

    pub(crate) fn actions(&mut self) -> impl Iterator<Item = (u32, Action)> {
        self.context.actions.drain(..).map(|action| (self.number, action))
    }

    pub(crate) fn act(&mut self, action: Action) {
        self.context.actions.push(action);
    }

    pub(crate) fn tell_all(&mut self, reply: Reply) {
        (0..self.context.num_workers())
            .for_each(|rank| self.act(Action::Reply(Peer::Worker(rank), reply.clone())));
    }

    pub(crate) fn check_invariants(&self) {
        self.buckets.check_invariants();
        self.check_steps();
        let is_primary =
            matches!(self.duty, Duty::Serving | Duty::Yielding(_) | Duty::Clearing | Duty::Spoilt);
        for bucket in self.buckets.iter() {
            assert!(
                is_primary || bucket.num_keys() == 1,
                "a backup has joined the keys of {:?}",
                bucket.id()
            );
            assert_eq!(
                bucket.must_split,
                self.splitting.contains(&bucket.id()),
                "{:?} would never be split",
                bucket.id()
            );
        }
        assert!(
            self.put_off.is_empty() || !self.splitting.is_empty(),
            "a request would be put off for good"
        );
    }

    fn computed(&mut self, id: BucketId, report: Report) {
        self.context.running -= usize::from(!matches!(report.computed, Computed::Loaded(_)));
        // A reader must not keep a stalled job from timing out.
        let is_read = matches!(report.computed, Computed::Rows { peer: Peer::Reader(_), .. });
        self.progress += u64::from(!is_read);
        match report.computed {
            Computed::Broken(reason) => self.give_up(reason),
            _ if self.duty == Duty::Clearing => {}
            computed if self.duty == Duty::Following => self.followed(id, computed),
            _ => self.replicate(id, report),
        }
    }

    /// Lets a result take effect. If it changed anything, the backup has that.
    fn commit(&mut self, id: BucketId, computed: Computed) {
        if let Computed::Step(series, result) = computed {
            self.stepped(id, series, result);
        } else if let Computed::Created(Err(reason)) = &computed {
            if let Some(bucket) = self.buckets.remove(id) {
                bucket.refuse(&format!("on {}, {reason}", self.node()), &mut self.context);
            }
        } else if let Some(bucket) = self.buckets.get_mut(id) {
            if matches!(computed, Computed::Ended { .. }) && !bucket.spec().key.is_transient() {
                self.versions.loaded_step = None;
            }
            bucket.computed(computed, &mut self.context);
            self.splitting.extend(bucket.must_split.then_some(id));
        }
    }

    fn node(&self) -> NodeId {
        NodeId::server(self.job.rank)
    }

    fn replicas(&self) -> &Replicas {
        &self.job.shards[self.number as usize]
    }

    fn give_up(&mut self, reason: String) {
        self.act(Action::Member(member::Event::Fail(Failure::Aborted {
            node: self.node(),
            reason,
        })));
    }

    /// Nothing waits for the answer, as the news comes in a view.
    fn ask(&mut self, ask: Ask) {
        self.asks += 1;
        let id = self.asks << u32::BITS | u64::from(self.number);
        self.act(Action::Member(member::Event::Ask { id, ask }));
    }
}
