//! One shard of the job's buckets, as its primary or its backup holds it.

mod backup;
mod buckets;
mod commands;
mod figures;
mod journal;
mod phase;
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
use gradmill_proto::control::SchedulerRequest;
use gradmill_proto::data::{Attendance, BucketId, Peer, Reply, Request};
use gradmill_proto::job::{JobView, LogId, Replicas};
use gradmill_proto::step::SeriesId;

use self::buckets::Buckets;
use self::phase::Phase;
use self::primary::CommandResult;
use self::versions::Versions;
use crate::bucket::Context;
use crate::budget::Allowance;
use crate::collective::Collectives;
use crate::events::{Action, GraceTimer, ShardEvent};
use crate::journal::Journal;
use crate::meter::Meter;
use crate::replication::{Inbox, Logs};
use crate::resources::Resources;
use crate::step::Series;
use crate::versions::{Holds, Saves};
use crate::work::{Computed, Report};

/// One shard on one server, which may be its primary, be a backup, or have no copy.
///
/// Invariants:
/// - No two buckets hold the same slice of the same key.
/// - Only a primary has buckets of several keys, and it forms none while a command or a copy to a
///   backup is under way.
/// - A request is postponed only while some bucket waits to be split.
/// - A result takes effect only once every backup has it.
pub(crate) struct Shard {
    pub(crate) number: u32,
    /// Rises whenever the shard gets work done, so that the scheduler can tell that the job has not
    /// stalled.
    progress: u64,
    job: Arc<JobView>,
    phase: Phase,
    resources: Arc<Resources>,
    buckets: Buckets,
    /// The buckets that will be split once their stores have finished their work.
    splitting: BTreeSet<BucketId>,
    /// The requests that wait for those splits, each with its worker's rank.
    postponed: VecDeque<(u32, Request)>,
    series: BTreeMap<SeriesId, Series>,
    /// The series that an event has touched, and that may therefore be able to advance.
    series_to_advance: BTreeSet<SeriesId>,
    collectives: Collectives,
    journal: Journal,
    versions: Versions,
    saves: Saves,
    /// The ranks that wait until all workers are leaving.
    lingering: BTreeSet<u32>,
    /// By rank.
    workers: Vec<Worker>,
    context: Context,
    /// The logs to the backups, while this is the primary.
    logs: Logs,
    /// By bucket: a copy that cannot be logged yet, followed by the results that have come since.
    behind_copies: BTreeMap<BucketId, Vec<Report>>,
    /// While a loaded checkpoint is being copied to the backups: the results of commands, which are
    /// held back until the copy is done.
    after_load: Option<Vec<CommandResult>>,
    /// When the scheduler last ordered or cancelled a handover of this shard.
    handover_ordered_at: Instant,
    /// The primary's log, while this is a backup.
    inbox: Inbox,
    /// The epoch in which this copy of the shard was begun.
    copied_since: u64,
    /// How many commands are being carried out. Orders to load a checkpoint count as commands.
    running_commands: usize,
    /// How many requests the shard has sent the scheduler, to give each a unique id.
    num_scheduler_requests: u64,
}

/// What a shard knows of the process that holds one rank.
#[derive(Debug, Clone)]
struct Worker {
    /// Since when the worker has had no stream to the shard, or `None` while it has one.
    absent_since: Option<Instant>,
    /// Whether the worker has connected since the shard last reported it to the scheduler as gone.
    was_connected: bool,
    /// The version of the worker's latest attendance.
    version: u64,
    /// The number of the worker's latest command, with the result once there is one.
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
        job: &Arc<JobView>,
        resources: Arc<Resources>,
        now: Instant,
    ) -> Self {
        resources.allow(Allowance::Backup);
        let mut shard = Self::empty(number, config.deterministic, job, resources, now);
        shard.copied_since = shard.replicas().backup_on(job.rank).map_or(0, |own| own.since);
        shard.advance_phase();
        shard
    }

    fn empty(
        number: u32,
        deterministic: bool,
        job: &Arc<JobView>,
        resources: Arc<Resources>,
        now: Instant,
    ) -> Self {
        let workers = job.workers.len();
        Self {
            number,
            progress: 0,
            job: job.clone(),
            phase: Phase::Following,
            resources: resources.clone(),
            buckets: Buckets::default(),
            splitting: BTreeSet::new(),
            postponed: VecDeque::new(),
            series: BTreeMap::new(),
            series_to_advance: BTreeSet::new(),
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
            running_commands: 0,
            num_scheduler_requests: 0,
        }
    }

    pub(crate) fn step(&mut self, now: Instant, event: ShardEvent) {
        self.context.now = now;
        match event {
            ShardEvent::Connected(Peer::Primary) => self.inbox.confirm_again(),
            ShardEvent::Connected(Peer::Worker(rank)) => {
                self.workers[rank as usize].absent_since = None;
                self.workers[rank as usize].was_connected = true;
                self.send_orphan_votes(rank);
                self.with_journal(|journal, scope| journal.connected(rank, scope));
            }
            ShardEvent::Disconnected(Peer::Worker(rank)) => {
                self.workers[rank as usize].absent_since = Some(now)
            }
            ShardEvent::Disconnected(reader @ Peer::Reader(_)) => self.release_holds_of(reader),
            ShardEvent::Connected(_) | ShardEvent::Disconnected(_) => {}
            ShardEvent::Request(Peer::Primary, request) => self.receive_log(request),
            ShardEvent::Request(..) | ShardEvent::GraceOver(_) if self.phase != Phase::Serving => {}
            ShardEvent::Request(peer, Request::Version(request)) => {
                self.version_request(peer, *request)
            }
            ShardEvent::Request(Peer::Worker(rank), request) => self.request(rank, request),
            ShardEvent::Request(reader, request) => self.read(reader, request),
            ShardEvent::Computed(id, report) => self.computed(id, report),
            ShardEvent::GraceOver(GraceTimer::Attempt(series, attempt)) => {
                self.end_grace(series, attempt)
            }
            ShardEvent::GraceOver(GraceTimer::Round(bucket, round)) => {
                if let Some(bucket) = self.buckets.get_mut(bucket) {
                    bucket.end_grace(round, &mut self.context);
                }
            }
            ShardEvent::Progressed => self.progress += 1,
            ShardEvent::SaveProgressed(draft, milestone, result) => {
                self.progress += 1;
                self.saves.reach(draft, milestone, result, &mut self.context.actions)
            }
            ShardEvent::CommandFinished { worker, sequence, result } => {
                self.command_finished(worker, sequence, result)
            }
            ShardEvent::BackupConnected(backup) => {
                if let Some(log) = self.logs.get_mut(backup) {
                    log.connected(&mut self.context.actions);
                }
            }
            ShardEvent::BackupDisconnected(backup, outage) => {
                if let Some(log) = self.logs.get_mut(backup) {
                    log.backup.disconnected(now, outage);
                }
            }
            ShardEvent::BackupReplied(backup, Reply::Logged { term, next }) => {
                self.logged(LogId { backup, term }, next)
            }
            ShardEvent::BackupReplied(..) => {}
        }
        self.advance();
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.context.now = now;
        self.watch_backups(now);
        self.watch_workers(now);
        self.advance();
    }

    /// Does everything that the latest event has made possible.
    fn advance(&mut self) {
        loop {
            self.finish_splits();
            self.advance_steps();
            self.advance_phase();
            if self.series_to_advance.is_empty() {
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

    /// Sends `reply` to every worker.
    pub(crate) fn reply_to_all(&mut self, reply: Reply) {
        for rank in 0..self.context.num_workers() {
            self.act(Action::Reply(Peer::Worker(rank), reply.clone()));
        }
    }

    pub(crate) fn check_invariants(&self) {
        self.buckets.check_invariants();
        self.check_steps();
        let is_primary = matches!(
            self.phase,
            Phase::Serving | Phase::Yielding(_) | Phase::Clearing | Phase::Broken
        );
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
            self.postponed.is_empty() || !self.splitting.is_empty(),
            "a request would be put off for good"
        );
    }

    fn computed(&mut self, id: BucketId, report: Report) {
        self.context.running -= usize::from(!matches!(report.computed, Computed::Loaded(_)));
        // A reader must not keep a stalled job from timing out.
        let is_read = matches!(report.computed, Computed::Rows { peer: Peer::Reader(_), .. });
        self.progress += u64::from(!is_read);
        match report.computed {
            Computed::Broken(reason) => self.abort(reason),
            _ if self.phase == Phase::Clearing => {}
            computed if self.phase == Phase::Following => self.followed(id, computed),
            _ => self.replicate(id, report),
        }
    }

    /// Lets a result take effect. If the work changed anything, every backup already has that
    /// change.
    fn commit(&mut self, id: BucketId, computed: Computed) {
        if let Computed::Step(series, result) = computed {
            self.step_computed(id, series, result);
        } else if let Computed::Created(Err(reason)) = &computed {
            if let Some(bucket) = self.buckets.remove(id) {
                bucket.refuse(&format!("on {}, {reason}", self.node()), &mut self.context);
            }
        } else if let Some(bucket) = self.buckets.get_mut(id) {
            if matches!(computed, Computed::Ended { .. }) && !bucket.spec().key.is_transient() {
                self.versions.loaded_step = None;
            }
            bucket.computed(computed, &mut self.context);
            if bucket.must_split {
                self.splitting.insert(id);
            }
        }
    }

    fn node(&self) -> NodeId {
        NodeId::server(self.job.rank)
    }

    fn replicas(&self) -> &Replicas {
        &self.job.shards[self.number as usize]
    }

    /// Reports to the scheduler that this server has failed.
    fn abort(&mut self, reason: String) {
        self.act(Action::Member(member::Event::Fail(Failure::Aborted {
            node: self.node(),
            reason,
        })));
    }

    /// Sends the scheduler a request. Nothing waits for the answer, because any effect shows in the
    /// next update of the job.
    fn ask(&mut self, request: SchedulerRequest) {
        self.num_scheduler_requests += 1;
        let id = self.num_scheduler_requests << u32::BITS | u64::from(self.number);
        self.act(Action::Member(member::Event::Request { id, request }));
    }
}
