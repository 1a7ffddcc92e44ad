//! The [`Client`]'s state, and how it dispatches each kind of event.
//!
//! The parts of the protocol (lanes, series, collectives, the journal and so on) each keep their
//! own unanswered requests. This module routes replies to them, and has them resend after a
//! reconnection. The submodule `stages` moves each call on towards its end.

mod resume;
mod stages;
mod steps;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::error::Failure;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result};
use gradmill_net::NodeConfig;
use gradmill_net::member::{self, Notice};
use gradmill_proto::control::{BarrierId, SchedulerRequest, Wait};
use gradmill_proto::data::{Attendance, KeyId, Reply};
use gradmill_proto::job::JobView;
use gradmill_proto::journal::{JournalReply, ReplyKind, RequestKind};
use gradmill_proto::step::{Seniority, SeriesId};

use self::stages::{Kind, Progress};
use self::versions::OpenVersionCall;
use super::announcements::Announcements;
use super::collectives::Collectives;
use super::journal::Journal;
use super::lanes::Lanes;
use super::series::{FollowUp, Series};
use super::version_requests::VersionRequests;
use super::watch::{Waiting, Watch};
use super::{Action, Call, CallId, Callers, Event};

/// The call id for a request whose answer nobody waits for.
const NO_CALL: CallId = CallId::MAX;

/// One worker's side of the protocol, as a state machine.
#[derive(Debug)]
pub struct Client {
    node: NodeId,
    num_shards: u32,
    num_workers: u32,
    is_replicated: bool,
    on_worker_loss: OnWorkerLoss,
    /// The number from which this process counts its tickets and commands. A newcomer derives it
    /// from its incarnation, so that it does not mistake a reply to its predecessor for its own.
    first_number: u64,
    /// For a newcomer: the first round of each key that it takes part in.
    first_rounds: BTreeMap<KeyId, u64>,
    /// The first position at which collectives wait for this worker.
    first_position: u64,
    lanes: Lanes,
    seniority: Seniority,
    series: BTreeMap<SeriesId, Series>,
    /// The work that the series have handed over, until `meet_needs` does it.
    follow_ups: Vec<FollowUp>,
    collectives: Collectives,
    journal: Journal,
    version_requests: VersionRequests,
    /// The state of each unfinished call on versions.
    version_calls: BTreeMap<CallId, OpenVersionCall>,
    /// The id of the last hold that this reader has asked for.
    last_hold: u64,
    /// For a replacement under `resume_round`: the position of its first round. It is taken, and
    /// sent to the journal, at the first push.
    first_round_position: Option<u64>,
    /// Whether this newcomer numbers its barriers on from its predecessor's, as the scheduler
    /// reports them.
    continues_barrier_count: bool,
    /// The last ticket that has been given to a read of a step.
    read_ticket: u64,
    watch: Watch,
    /// The unfinished calls, oldest first.
    calls: BTreeMap<CallId, Progress>,
    callers: Callers,
    /// Whether a call has begun since the last report.
    was_called: bool,
    /// The call that made each unanswered request to the scheduler, by the request's id.
    scheduler_requests: BTreeMap<u64, CallId>,
    last_request_id: u64,
    next_barrier: BarrierId,
    announcements: Announcements,
    is_closing: bool,
    /// A `close` that is held back until the other members of its collectives no longer need this
    /// worker.
    held_close: Option<CallId>,
    /// False once the worker has hung up on the servers.
    needs_servers: bool,
    is_scheduler_gone: bool,
    /// How the job ended, once it has.
    end: Option<Result<()>>,
    actions: Vec<Action>,
}

impl Client {
    /// Creates the client of a worker that has just joined its job. The first call to `step` also
    /// returns the actions that dial the servers.
    pub fn new(config: &NodeConfig, job: &JobView, now: Instant) -> Self {
        let newcomer = job.workers.get(job.rank as usize).filter(|own| own.is_newcomer);
        let first_number = newcomer.map_or(0, |own| own.incarnation / 2);
        let mut client = Self {
            node: NodeId::worker(job.rank),
            num_shards: job.num_shards(),
            num_workers: job.max_workers(),
            is_replicated: job.is_replicated,
            on_worker_loss: job.on_worker_loss,
            first_number,
            first_rounds: BTreeMap::new(),
            first_position: 1,
            lanes: Lanes::new(first_number, job.num_shards()),
            seniority: Seniority { since: newcomer.map_or(0, |_| job.epoch), rank: job.rank },
            series: BTreeMap::new(),
            follow_ups: Vec::new(),
            collectives: Collectives::new(job.rank, job.num_shards()),
            journal: Journal::new(first_number),
            version_requests: VersionRequests::new(first_number),
            version_calls: BTreeMap::new(),
            last_hold: 0,
            first_round_position: None,
            continues_barrier_count: false,
            read_ticket: first_number,
            watch: Watch::new(config, job, now),
            calls: BTreeMap::new(),
            callers: Callers::default(),
            was_called: false,
            scheduler_requests: BTreeMap::new(),
            last_request_id: 0,
            next_barrier: BarrierId::default(),
            announcements: Announcements::default(),
            is_closing: false,
            held_close: None,
            needs_servers: true,
            is_scheduler_gone: false,
            end: None,
            actions: Vec::new(),
        };
        client.actions.extend(client.watch.dials());
        if newcomer.is_some() {
            client.skip_setup();
        }
        client
    }

    /// Handles one event, and returns the actions that the driver must carry out.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = Action> {
        match (event, &self.end) {
            (Event::Call(id, _), Some(end)) => {
                self.actions.push(Action::Finish(id, end.clone().and(Err(Error::Closed))));
            }
            (_, Some(_)) => {}
            // Refuse new calls, as the servers no longer expect this worker in any round.
            (Event::Call(id, call), _) if self.is_closing && !matches!(call, Call::Abort(_)) => {
                self.actions.push(Action::Finish(id, Err(Error::Closed)));
            }
            (Event::Call(id, call), _) => self.begin(now, id, call),
            (Event::Connected(shard), _) => {
                self.watch.connected(shard);
                self.announcements.resend(shard, &mut self.actions);
                self.lanes.resend(shard, &mut self.actions);
                self.resend_steps(shard);
                self.collectives.resend(shard, &mut self.actions);
                self.journal.resend(shard, &mut self.actions);
                self.version_requests.resend(shard, &mut self.actions);
            }
            (Event::Disconnected(shard, outage), _) => self.watch.disconnected(now, shard, outage),
            (Event::Reply(shard, reply), _) => {
                self.watch.progressed(now);
                self.reply(shard, reply);
            }
            (Event::Notice(notice), _) => self.notice(now, notice),
            (Event::Callers(callers), _) => self.callers = callers,
            (Event::Tick, _) => self.tick(now),
        }
        self.settle_lanes();
        self.actions.drain(..)
    }

    /// Panics if the lanes have broken one of the invariants that their type documents.
    pub fn check_invariants(&self) {
        self.lanes.check_invariants();
    }

    fn reply(&mut self, shard: u32, reply: Reply) {
        match reply {
            Reply::Bucket { bucket, keys, ticket, outcome, value, .. } => {
                let first = self.actions.len();
                self.lanes.reply(bucket, keys, ticket, outcome, value, &mut self.actions);
                self.keep_arrivals(first)
            }
            Reply::Prepared { bucket, ticket, vote } => {
                self.lanes.voted(bucket, ticket, vote, &mut self.actions)
            }
            Reply::Step { series, attempt, reply } => {
                self.step_reply(shard, series, attempt, reply)
            }
            Reply::Segment(id, reply) => {
                if let Some((call, error)) = self.collectives.reply(id, reply, &mut self.actions) {
                    self.settle(call, error);
                }
                self.close_once_released();
            }
            Reply::Journal(reply) => self.journal_reply(*reply),
            Reply::Version(reply) => self.version_reply(*reply),
            Reply::Attended(_) | Reply::Command { .. } | Reply::AllLeaving => {
                self.acknowledged(shard, reply)
            }
            Reply::Logged { .. } | Reply::Fragment(_) => {}
            Reply::Failed(failure) => {
                self.fail(failure.clone());
                self.end(Err(failure.into()));
            }
        }
    }

    fn journal_reply(&mut self, reply: JournalReply) {
        match reply.kind {
            // A newcomer that has yet to find its own place cannot be a donor, so it sends an empty
            // letter.
            Some(ReplyKind::Wanted(want)) if self.lanes.repeats_setup => {
                let post = RequestKind::Post(want);
                self.journal.request(NO_CALL, post, Bytes::new(), &mut self.actions);
            }
            Some(ReplyKind::Wanted(want)) => self.actions.push(Action::Wanted(want)),
            _ => {
                if let Some(call) = self.journal.answered(reply.ticket) {
                    self.settle_journal(call, reply);
                }
            }
        }
    }

    fn notice(&mut self, now: Instant, notice: Notice) {
        if let Notice::SchedulerGone(_) | Notice::HeartbeatReply(_) = notice {
            self.is_scheduler_gone = matches!(notice, Notice::SchedulerGone(_));
        }
        match notice {
            // Once the worker has hung up on the servers, only the scheduler could finish its
            // `close`.
            Notice::SchedulerGone(error) | Notice::Answered { answer: Err(error), .. }
                if !self.needs_servers =>
            {
                self.end(Err(error))
            }
            Notice::Answered { id, answer } => {
                self.watch.progressed(now);
                if let Some(call) = self.scheduler_requests.remove(&id) {
                    let error = answer.and_then(|answer| self.answered(call, id, answer)).err();
                    self.settle(call, error);
                }
            }
            Notice::HeartbeatReply(reply) => self.watch.record_heartbeat_reply(now, Some(reply)),
            Notice::SchedulerDown | Notice::SchedulerGone(_) => {
                self.watch.record_heartbeat_reply(now, None)
            }
            Notice::Changed(job) if self.needs_servers => {
                self.watch.follow_primaries(now, &job, &mut self.actions)
            }
            Notice::Ended(result) => self.end(result),
            Notice::Started(_) | Notice::Changed(_) => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        if let Some((server, incarnation, cause)) = self.watch.lost_server(now)
            && self.needs_servers
        {
            // In a job that survives losses, the scheduler decides who is lost, because this worker
            // may be the one that is cut off.
            let is_resilient = self.is_replicated || self.on_worker_loss != OnWorkerLoss::Fail;
            if !is_resilient || self.is_scheduler_gone {
                self.fail(Failure::Lost { node: server, cause });
            } else if self.node != NodeId::READER {
                // Only a worker reports the server. A reader waits for the job to notice.
                self.ask(NO_CALL, SchedulerRequest::Suspect { incarnation, cause });
            }
        }
        if self.watch.is_due(now) {
            self.report(now);
        }
    }

    /// Hands the oldest call that somebody waits for to the watch.
    fn report(&mut self, now: Instant) {
        let was_called = std::mem::take(&mut self.was_called);
        let is_blocked = !was_called && self.callers.are_blocked;
        let oldest_with = |is_wanted: fn(Kind) -> bool| {
            self.calls.iter().find(|(_, progress)| is_wanted(progress.kind))
        };
        // Nobody waits for a plain push, nor yet for a preview. A save runs in the background, so
        // it counts only if the worker is blocked and waits for nothing else.
        let mut oldest =
            oldest_with(|kind| !matches!(kind, Kind::Push | Kind::Preview | Kind::Save));
        if oldest.is_none() && is_blocked {
            oldest = oldest_with(|kind| kind == Kind::Save);
        }
        // `close` waits for the other workers, which have timeouts of their own.
        let may_time_out = oldest
            .is_some_and(|(_, progress)| !matches!(progress.kind, Kind::Close | Kind::Linger));
        let waiting = oldest.map(|(&id, progress)| Waiting {
            wait: self.describe(now, id, progress),
            call: self
                .callers
                .call
                .as_deref()
                .map_or_else(|| progress.kind.to_string(), String::from),
            blocked_on: is_blocked.then(|| self.unanswered() as u64),
            may_time_out,
        });
        self.watch.report(now, waiting, &mut self.actions);
    }

    /// Counts everything that this worker waits for. The scheduler proves a deadlock from this
    /// number.
    fn unanswered(&self) -> usize {
        self.lanes.unanswered()
            + self.announcements.unanswered()
            + self.scheduler_requests.len()
            + self.collectives.awaited().count()
            + self.journal.awaited().count()
            + self.version_requests.awaited().count()
            + self.awaited_in_steps().count()
    }

    /// Describes what a call waits for, and on which nodes, for logs and errors.
    fn describe(&self, now: Instant, id: CallId, progress: &Progress) -> Wait {
        let without_lanes = self
            .awaited_in_steps()
            .chain(self.collectives.awaited())
            .chain(self.journal.awaited())
            .chain(self.version_requests.awaited());
        let without_lanes = without_lanes.filter(|(call, _)| *call == id).map(|(_, shard)| shard);
        let shards = self
            .announcements
            .awaited(id)
            .chain(self.lanes.holding(id).map(|(_, shard)| shard))
            .chain(without_lanes);
        let mut awaited =
            Vec::from_iter(BTreeSet::from_iter(shards.map(|shard| self.watch.primary(shard))));
        if awaited.is_empty() {
            awaited.push(NodeId::SCHEDULER);
        }
        let key = if progress.kind == Kind::Step {
            None
        } else {
            self.lanes.holding(id).next().map(|(spec, _)| &spec.key)
        };
        let what = match (&self.callers.call, key) {
            (_, Some(key)) if !key.is_transient() => format!("the {} of key {key}", progress.kind),
            (Some(call), _) => call.to_string(),
            (None, Some(_)) => Wait::COLLECTIVE.into(),
            (None, None) => progress.kind.to_string(),
        };
        Wait { waiting: vec![self.node], awaited, what, duration: now - progress.since }
    }

    /// Sends a request to the scheduler. Returns how many things the call must wait for, which is
    /// always one.
    fn ask(&mut self, call: CallId, request: SchedulerRequest) -> usize {
        self.last_request_id += 1;
        self.scheduler_requests.insert(self.last_request_id, call);
        self.actions
            .push(Action::Member(member::Event::Request { id: self.last_request_id, request }));
        1
    }

    /// Tells all shards which rounds are to wait for this worker. Returns how many things the call
    /// must wait for.
    fn attend(&mut self, call: CallId, attendance: Attendance) -> usize {
        self.announcements.attend(call, self.num_shards, attendance, &mut self.actions)
    }

    fn fail(&mut self, failure: Failure) {
        self.actions.push(Action::Member(member::Event::Fail(failure)));
    }

    fn hang_up(&mut self) {
        self.needs_servers = false;
        self.actions.push(Action::HangUp);
    }

    /// Records how the job has ended for this worker, and finishes all open calls. Only `close` can
    /// succeed: the others get the job's error, or `Error::Closed`.
    fn end(&mut self, result: Result<()>) {
        self.end = Some(result.clone());
        self.hang_up();
        self.lanes = Lanes::default();
        self.series.clear();
        self.version_calls.clear();
        let open = Vec::from_iter(self.calls.iter().map(|(&id, progress)| (id, progress.kind)));
        let cut_short = result.clone().and(Err(Error::Closed));
        for (id, kind) in open {
            self.finish(id, if kind == Kind::Close { result.clone() } else { cut_short.clone() });
        }
    }
}
