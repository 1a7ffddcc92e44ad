//! A node's side of its session with the scheduler, as a state machine.
//!
//! It joins the job, sends heartbeats, and resends each request to the scheduler on every new
//! connection until the request is answered. It also remembers what a restarted scheduler needs to
//! rebuild the job.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::liveness::Heartbeats;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_common::{Error, Result};
use gradmill_proto::control::*;
use gradmill_proto::data::KeyId;
use gradmill_proto::job::JobView;

use crate::{NodeConfig, Outage};

/// How long a node waits for the job to form before it logs that it is waiting. Nodes that start
/// together are rarely this far apart, so an ordinary start logs nothing.
const FIRST_LOG_AFTER: Duration = Duration::from_secs(1);

/// How long a node that has reported a failure waits to hear whether another failure came first.
/// When a job fails its servers exit, and their exits must not be mistaken for the cause.
const VERDICT_WAIT: Duration = Duration::from_secs(2);

/// How long a member of a running job waits to redial after a scheduler has refused it. This is
/// well within the time that a restarted scheduler gives the nodes to report.
const REFUSAL_PAUSE: Duration = Duration::from_millis(400);

/// The id of the request that reports a failure. Nobody waits for its answer.
const FAIL_ID: u64 = u64::MAX;

/// The id of a server's request to be drained.
const DRAIN_ID: u64 = u64::MAX - 1;

/// An input to a [`Member`].
#[derive(Debug, Clone)]
pub enum Event {
    /// A new connection to the scheduler is open.
    Connected,
    /// The connection to the scheduler broke, or could not be made.
    Disconnected(Outage),
    /// The scheduler has sent a message.
    Received(ToNode),
    /// The node has a request for the scheduler. The answer comes as a [`Notice::Answered`].
    Request {
        /// Chosen by the node, and repeated in the answer.
        id: u64,
        /// The request.
        request: SchedulerRequest,
    },
    /// Sets what the following heartbeats report.
    Activity(Activity),
    /// The worker of this rank has told this server that it is closing.
    Departed(u32),
    /// The node reports a failure. How the job has ended then comes as a [`Notice::Ended`].
    Fail(Failure),
    /// The process has been told to end, as by SIGTERM.
    Terminate,
    /// Time has passed.
    Tick,
}

/// What a [`Member`] asks its driver to do.
#[derive(Debug, Clone)]
pub enum Action {
    /// Send this message on the current connection, if there is one.
    Send(ToScheduler),
    /// Drop the connection, and dial again only after this long.
    Pause(Duration),
    /// Tell the rest of the node.
    Notify(Notice),
}

/// What the rest of the node learns from its session.
#[derive(Debug, Clone)]
pub enum Notice {
    /// All nodes have joined. Only `Ended` can come before this.
    Started(JobView),
    /// A node has joined or was lost, or a shard's servers have changed.
    Changed(JobView),
    /// The scheduler has answered a request. The answer is an error if the scheduler is gone.
    Answered {
        /// The id that the request had.
        id: u64,
        /// The scheduler's answer.
        answer: Result<Answer>,
    },
    /// The scheduler is up, and this is the state of the job.
    HeartbeatReply(HeartbeatReply),
    /// The scheduler has been silent for the heartbeat timeout. The next `HeartbeatReply` means
    /// that it is back.
    SchedulerDown,
    /// The scheduler has been down for so long that calls stop waiting for its restart, and fail.
    SchedulerGone(Error),
    /// The job is over for this node. Nothing follows.
    Ended(Result<()>),
}

/// The state machine for one node's membership of a job.
#[derive(Debug)]
pub struct Member {
    /// The first message on each connection. Once the job has started, its `recovery_report` holds
    /// what a restarted scheduler needs.
    hello: Hello,
    /// The scheduler's address, for errors and logs.
    scheduler: String,
    /// The node's own settings until the job starts, and from then on the scheduler's.
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    created_at: Instant,
    /// When the scheduler was last heard.
    heard_at: Instant,
    next_heartbeat: Instant,
    next_log: Instant,
    /// Why there is no connection, or `None` while there is one.
    outage: Option<String>,
    /// Why a scheduler has refused this node after the job's start. The next heartbeat reply clears
    /// it.
    refusal: Option<String>,
    /// The nodes that the job is waiting for before it can start.
    missing: Vec<NodeId>,
    /// Whether the scheduler has been silent for the heartbeat timeout.
    is_scheduler_down: bool,
    /// Whether the scheduler has been silent for `timeout` too, so that requests fail.
    is_scheduler_gone: bool,
    /// The key records that the scheduler has given this node to keep for a restart.
    keys: BTreeMap<KeyId, KeyRecord>,
    ended: bool,
    is_draining: bool,
    /// The unanswered requests, by id.
    requests: BTreeMap<u64, SchedulerRequest>,
    activity: Activity,
    /// The failure that this node has reported, and the deadline for the scheduler's verdict.
    failing: Option<(Failure, Instant)>,
}

impl Member {
    /// Creates a node that has yet to join. `address` is where workers reach it, if it is a server.
    pub fn new(
        config: &NodeConfig,
        incarnation: u64,
        address: String,
        process: String,
        now: Instant,
    ) -> Self {
        Self {
            hello: Hello {
                role: config.role,
                is_reader: config.is_reader,
                job_name: config.job.clone(),
                rank: config.rank,
                preferred_rank: config.preferred_rank,
                incarnation,
                recovery_report: None,
                replicas: config.replicas,
                on_worker_loss: config.on_worker_loss,
                num_workers: config.num_workers,
                num_servers: config.num_servers,
                max_workers: config.max_workers,
                max_servers: config.max_servers,
                memory_limit: config.memory_limit as u64,
                address,
                threads: config.threads,
                cores: gradmill_common::blocking::cores() as u32,
                process,
            },
            scheduler: config.scheduler.to_string(),
            heartbeats: config.heartbeats,
            timeout: config.timeout,
            log_interval: config.log_interval(),
            created_at: now,
            heard_at: now,
            next_heartbeat: now,
            next_log: now + FIRST_LOG_AFTER.min(config.log_interval()),
            outage: Some("no connection yet".into()),
            refusal: None,
            missing: Vec::new(),
            is_scheduler_down: false,
            is_scheduler_gone: false,
            keys: BTreeMap::new(),
            ended: false,
            is_draining: false,
            requests: BTreeMap::new(),
            activity: Activity::default(),
            failing: None,
        }
    }

    /// Handles one event, and appends the resulting actions to `actions`.
    pub fn step(&mut self, now: Instant, event: Event, actions: &mut Vec<Action>) {
        if self.ended {
            return;
        }
        match event {
            Event::Connected => {
                self.outage = None;
                self.next_heartbeat = now;
                let keys = self.keys.len();
                self.remember(|report| report.keys = keys);
                actions.push(Action::Send(ToScheduler::Hello(self.hello.clone())));
                let resend = |(&id, request): (_, &SchedulerRequest)| {
                    Action::Send(ToScheduler::Request { id, request: request.clone() })
                };
                actions.extend(self.requests.iter().map(resend));
            }
            Event::Disconnected(Outage::Denied(reason) | Outage::OverLimit(reason))
            | Event::Received(ToNode::Refusal(reason)) => {
                self.on_refusal(reason, actions);
            }
            Event::Disconnected(outage) => {
                self.outage = Some(outage.to_string());
                if matches!(outage, Outage::Untrusted(_)) && !self.has_started() {
                    self.end(Err(self.scheduler_down_error(now)), actions);
                }
            }
            Event::Received(ToNode::View(view)) => {
                // A scheduler that keeps refusing this node must not count as being up.
                if self.refusal.is_none() {
                    self.heard_at = now;
                }
                self.on_view(view, actions);
            }
            Event::Received(ToNode::Probe) => self.send_heartbeat(now, actions),
            Event::Received(ToNode::Keep(records)) => {
                for record in records {
                    record.merge_into(&mut self.keys);
                }
            }
            Event::Received(ToNode::HeartbeatReply(reply)) => {
                self.heard_at = now;
                self.is_scheduler_gone = false;
                self.refusal = None;
                if std::mem::take(&mut self.is_scheduler_down) {
                    tracing::info!("the scheduler answers again");
                }
                if self.has_started() {
                    actions.push(Action::Notify(Notice::HeartbeatReply(reply)));
                }
            }
            Event::Received(ToNode::Answer { id: DRAIN_ID, answer }) => {
                match (self.requests.remove(&DRAIN_ID), answer) {
                    (Some(_), Answer::Refused(why)) => {
                        self.quit(now, &format!(", and {why}"), actions)
                    }
                    (Some(_), _) => self.is_draining = true,
                    (None, _) => {}
                }
            }
            Event::Received(ToNode::Answer { id, answer }) => {
                if let Answer::Reached(barrier) = answer {
                    self.remember(|report| report.reached = report.reached.max(Some(barrier)));
                }
                if self.requests.remove(&id).is_some() {
                    actions.push(Action::Notify(Notice::Answered { id, answer: Ok(answer) }));
                }
            }
            Event::Request { id, request } => self.ask(id, request, actions),
            Event::Activity(activity) => self.activity = activity,
            Event::Departed(rank) => self.remember(|report| report.departed.extend([rank])),
            Event::Fail(failure) => self.fail(now, failure, actions),
            Event::Terminate => self.terminate(now, actions),
            Event::Tick => self.tick(now, actions),
        }
    }

    /// Returns whether the scheduler has agreed to move this server's shards away, after an
    /// [`Event::Terminate`].
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    fn has_started(&self) -> bool {
        self.hello.recovery_report.is_some()
    }

    /// Updates what a restarted scheduler would be told. Does nothing before the job has started.
    fn remember(&mut self, change: impl FnOnce(&mut RecoveryReport)) {
        if let Some(report) = self.hello.recovery_report.as_deref_mut() {
            change(report);
        }
    }

    /// Sends a request, and keeps it for resending until it is answered.
    fn ask(&mut self, id: u64, request: SchedulerRequest, actions: &mut Vec<Action>) {
        self.remember(|report| match request {
            SchedulerRequest::Barrier(barrier) => {
                report.reached = report.reached.max(Some(barrier.next()))
            }
            SchedulerRequest::Pass(barrier) => report.reached = report.reached.max(Some(barrier)),
            SchedulerRequest::Leaving if id != DRAIN_ID => {
                report.closing_state = report.closing_state.max(ClosingState::Leaving)
            }
            SchedulerRequest::Left => report.closing_state = ClosingState::Left,
            _ => {}
        });
        actions.push(Action::Send(ToScheduler::Request { id, request: request.clone() }));
        self.requests.insert(id, request);
    }

    /// Reports a failure to the scheduler, unless this node has already reported one.
    fn fail(&mut self, now: Instant, failure: Failure, actions: &mut Vec<Action>) {
        if self.failing.is_none() {
            self.failing = Some((failure.clone(), now + VERDICT_WAIT));
            self.ask(FAIL_ID, SchedulerRequest::Fail(failure), actions);
        }
    }

    /// Handles SIGTERM: a server of an elastic job asks to be drained, and any other node quits.
    fn terminate(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let is_elastic =
            self.hello.recovery_report.as_ref().is_some_and(|report| report.job.is_elastic());
        if is_elastic && self.hello.role == Role::Server {
            self.ask(DRAIN_ID, SchedulerRequest::Leaving, actions);
        } else {
            self.quit(now, "", actions);
        }
    }

    /// Tells the scheduler that this node aborts, with `detail` added to the reason. A reader, or a
    /// node whose job has not started, just ends.
    fn quit(&mut self, now: Instant, detail: &str, actions: &mut Vec<Action>) {
        match &self.hello.recovery_report {
            Some(report) if !self.hello.is_reader => {
                let node = NodeId { role: self.hello.role, rank: report.job.rank };
                let reason = format!("it got SIGTERM{detail}");
                self.fail(now, Failure::Aborted { node, reason }, actions)
            }
            _ => self.end(Err(Error::Interrupted), actions),
        }
    }

    fn on_view(&mut self, view: View, actions: &mut Vec<Action>) {
        match view {
            View::Forming { missing } => self.missing = missing,
            View::Running(job) if self.has_started() => self.on_job_change(job, actions),
            View::Recovering => {
                let batches = KeyRecord::in_batches(self.keys.values().cloned()).into_iter();
                actions.extend(batches.map(ToScheduler::Recall).map(Action::Send));
            }
            View::Expelled(reason) => self.end(Err(Error::Expelled { reason }), actions),
            View::Running(job) => {
                let ranks = if self.hello.role == Role::Server {
                    job.max_servers()
                } else {
                    job.max_workers()
                };
                let fits =
                    if self.hello.is_reader { job.is_for_reader() } else { job.rank < ranks };
                if !fits {
                    let reason = format!("it assigned rank {} of {ranks}", job.rank);
                    return self.end(Err(Error::Refused { reason }), actions);
                }
                self.hello.rank = Some(job.rank);
                self.hello.recovery_report = Some(Box::new(RecoveryReport {
                    job: job.clone(),
                    ..RecoveryReport::default()
                }));
                self.heartbeats = job.heartbeats;
                self.next_heartbeat = self.heard_at;
                actions.push(Action::Notify(Notice::Started(job)));
            }
            View::Finished if self.hello.is_reader => self.end(Err(Error::Finished), actions),
            View::Finished => self.end(Ok(()), actions),
            View::Failed(failure) => self.end(Err(failure.into()), actions),
        }
    }

    /// Passes on a newer epoch of the job. A view of a different job counts as a refusal.
    fn on_job_change(&mut self, job: JobView, actions: &mut Vec<Action>) {
        let Some(RecoveryReport { job: known, .. }) = self.hello.recovery_report.as_deref_mut()
        else {
            return;
        };
        let identity = |job: &JobView| {
            (
                job.id,
                job.rank,
                job.max_workers(),
                job.max_servers(),
                job.num_shards(),
                job.is_replicated,
            )
        };
        if identity(&job) != identity(known) {
            self.on_refusal("it runs another job".into(), actions);
        } else if job.epoch > known.epoch {
            known.clone_from(&job);
            actions.push(Action::Notify(Notice::Changed(job)));
        }
    }

    fn send_heartbeat(&mut self, now: Instant, actions: &mut Vec<Action>) {
        self.next_heartbeat = now + self.heartbeats.interval;
        let epoch = self.hello.recovery_report.as_ref().map_or(0, |report| report.job.epoch);
        let activity = Activity { epoch, ..self.activity.clone() };
        actions.push(Action::Send(ToScheduler::Heartbeat(activity)));
    }

    /// Ends a node that has yet to start. A member of a running job keeps redialling instead.
    fn on_refusal(&mut self, reason: String, actions: &mut Vec<Action>) {
        if !self.has_started() {
            return self.end(Err(Error::Refused { reason }), actions);
        }
        // A restarted scheduler may have a wrong setting, which its operator can still correct.
        // Rounds go on in the meantime.
        self.refusal = Some(format!("the one at its address refuses this node, as {reason}"));
        self.outage.clone_from(&self.refusal);
        actions.push(Action::Pause(REFUSAL_PAUSE));
    }

    fn tick(&mut self, now: Instant, actions: &mut Vec<Action>) {
        if self.outage.is_none() && now >= self.next_heartbeat {
            self.send_heartbeat(now, actions);
        }
        if let Some((failure, deadline)) = &self.failing
            && (self.is_scheduler_down || now >= *deadline)
        {
            // Without the scheduler's verdict, this failure may be a consequence and not the cause,
            // so the error also says that the scheduler is silent.
            let mut failure = failure.clone();
            if let Failure::Lost { cause, .. } | Failure::Stalled { waits: cause, .. } =
                &mut failure
            {
                *cause = format!("{cause}, while {}", self.scheduler_down_error(now));
            }
            self.end(Err(failure.into()), actions);
        } else if !self.has_started() {
            self.keep_joining(now, actions);
        } else if self.is_scheduler_gone
            || now - self.heard_at >= self.timeout.max(self.heartbeats.timeout)
        {
            self.declare_gone(now, actions);
        } else if now - self.heard_at >= self.heartbeats.timeout && !self.is_scheduler_down {
            self.is_scheduler_down = true;
            let effect = if self.hello.is_reader {
                "reads go on, but the search for a new key waits"
            } else {
                "rounds go on, but init, barrier and close wait"
            };
            tracing::warn!("{}; {effect} for its restart", self.scheduler_down_error(now));
            actions.push(Action::Notify(Notice::SchedulerDown));
        }
    }

    /// Logs what the node is waiting for while the job forms, and gives up after the timeout.
    fn keep_joining(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let admitted = self.outage.is_none() && !self.missing.is_empty();
        if now - self.created_at >= self.timeout {
            let waits = format!("the job waits for {} to join", name_all(&self.missing));
            if admitted {
                self.fail(now, Failure::Stalled { after: now - self.created_at, waits }, actions);
            } else {
                self.end(Err(self.scheduler_down_error(now)), actions);
            }
        } else if now >= self.next_log {
            self.next_log = now + self.log_interval;
            if admitted {
                tracing::info!("waiting for {} to join", name_all(&self.missing));
            } else {
                tracing::info!(
                    "waiting for the scheduler at {}: {}",
                    self.scheduler,
                    self.silence_cause()
                );
            }
        }
    }

    /// Stops waiting for the scheduler's restart, and fails every unanswered request.
    fn declare_gone(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let error = self.scheduler_down_error(now);
        self.is_scheduler_down = true;
        if !std::mem::replace(&mut self.is_scheduler_gone, true) {
            tracing::warn!("{error}; whatever needs it now fails");
            actions.push(Action::Notify(Notice::SchedulerGone(error.clone())));
        }
        let unanswered = std::mem::take(&mut self.requests).into_keys();
        actions.extend(
            unanswered
                .map(|id| Action::Notify(Notice::Answered { id, answer: Err(error.clone()) })),
        );
    }

    /// Returns the best known reason why the scheduler is not heard.
    fn silence_cause(&self) -> &str {
        self.refusal
            .as_ref()
            .or(self.outage.as_ref())
            .map_or("the connection is open, but silent", |cause| cause)
    }

    fn scheduler_down_error(&self, now: Instant) -> Error {
        let address = self.scheduler.clone();
        let cause = self.silence_cause().into();
        Error::SchedulerDown { address, silent: now - self.heard_at, cause }
    }

    fn end(&mut self, result: Result<()>, actions: &mut Vec<Action>) {
        self.ended = true;
        actions.extend([Action::Send(ToScheduler::Bye), Action::Notify(Notice::Ended(result))]);
    }
}
