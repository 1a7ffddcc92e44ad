//! The node's side of membership, as a state machine: joining, heartbeats, and asks that are
//! resent until they are answered. It remembers what a restarted scheduler would need.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::liveness::Heartbeats;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_common::{Error, Result};
use gradmill_proto::control::*;
use gradmill_proto::data::KeyId;
use gradmill_proto::job::Job;

use crate::{NodeConfig, Outage};

/// Nodes that start together are rarely this far apart, so an ordinary start logs nothing.
const FIRST_LOG_AFTER: Duration = Duration::from_secs(1);

/// How long a node that reports a failure waits to hear whether another came first. When a job
/// fails, its servers exit, and they must not be taken for the cause.
const VERDICT_WAIT: Duration = Duration::from_secs(2);

/// Well within the time that a restarted scheduler gives the nodes to report.
const REFUSAL_PAUSE: Duration = Duration::from_millis(400);

/// The id of the ask that reports a failure. Nobody waits for its answer.
const FAIL_ID: u64 = u64::MAX;

/// The id of a server's ask to be drained.
const DRAIN_ID: u64 = u64::MAX - 1;

/// What a [`Member`] is told.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Connected,
    Disconnected(Outage),
    Received(ToNode),
    /// The node has a question. Its answer comes as a [`Notice::Answered`].
    Ask {
        id: u64,
        ask: Ask,
    },
    /// What the next heartbeats should say.
    Activity(Activity),
    /// The worker of this rank has told this server that it is closing.
    Departed(u32),
    /// The node wants the job to end. The verdict comes as a [`Notice::Ended`].
    Fail(Failure),
    /// The process has been told to end.
    Terminate,
    Tick,
}

/// What a [`Member`] wants done.
#[derive(Debug, Clone)]
pub enum Action {
    /// Send this on the present connection, if there is one.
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
    Started(Job),
    /// A node was lost or has come, or a shard has other servers.
    Changed(Job),
    /// The scheduler has answered an ask, or is gone.
    #[allow(missing_docs)]
    Answered { id: u64, answer: Result<Answer> },
    /// The scheduler is up, and this is the state of the job.
    Pulse(Pulse),
    /// The scheduler is down, until the next `Pulse`.
    SchedulerDown,
    /// It has been down for so long that nothing waits for its restart any more.
    SchedulerGone(Error),
    /// The job is over for this node. Nothing follows.
    Ended(Result<()>),
}

/// One node's membership of a job.
#[derive(Debug)]
pub struct Member {
    hello: Hello,
    scheduler: String,
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    born: Instant,
    heard_at: Instant,
    next_heartbeat: Instant,
    next_log: Instant,
    /// Why there is no connection, while there is none.
    outage: Option<String>,
    /// Why the last scheduler that answered would not have this node, if it would not.
    refusal: Option<String>,
    missing: Vec<NodeId>,
    down: bool,
    gone: bool,
    keys: BTreeMap<KeyId, KeyRecord>,
    ended: bool,
    is_draining: bool,
    asks: BTreeMap<u64, Ask>,
    activity: Activity,
    failing: Option<(Failure, Instant)>,
}

impl Member {
    /// A node that has yet to join. `address` is where workers reach it, if it is a server.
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
                memory: None,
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
            born: now,
            heard_at: now,
            next_heartbeat: now,
            next_log: now + FIRST_LOG_AFTER.min(config.log_interval()),
            outage: Some("no connection yet".into()),
            refusal: None,
            missing: Vec::new(),
            down: false,
            gone: false,
            keys: BTreeMap::new(),
            ended: false,
            is_draining: false,
            asks: BTreeMap::new(),
            activity: Activity::default(),
            failing: None,
        }
    }

    /// Takes one event, and adds what is to be done to `actions`.
    pub fn step(&mut self, now: Instant, event: Event, actions: &mut Vec<Action>) {
        if self.ended {
            return;
        }
        match event {
            Event::Connected => {
                self.outage = None;
                self.next_heartbeat = now;
                let keys = self.keys.len();
                self.remember(|memory| memory.keys = keys);
                actions.push(Action::Send(ToScheduler::Hello(self.hello.clone())));
                let resend =
                    |(&id, ask): (_, &Ask)| Action::Send(ToScheduler::Ask { id, ask: ask.clone() });
                actions.extend(self.asks.iter().map(resend));
            }
            Event::Disconnected(Outage::Denied(reason) | Outage::OverLimit(reason))
            | Event::Received(ToNode::Refusal(reason)) => {
                self.refused(reason, actions);
            }
            Event::Disconnected(outage) => {
                self.outage = Some(outage.to_string());
                if matches!(outage, Outage::Untrusted(_)) && !self.has_started() {
                    self.end(Err(self.scheduler_down(now)), actions);
                }
            }
            Event::Received(ToNode::View(view)) => {
                self.heard_at = if self.refusal.is_some() { self.heard_at } else { now };
                self.see(view, actions);
            }
            Event::Received(ToNode::Probe) => self.beat(now, actions),
            Event::Received(ToNode::Keep(records)) => {
                records.into_iter().for_each(|record| record.merge_into(&mut self.keys))
            }
            Event::Received(ToNode::Pulse(pulse)) => {
                (self.heard_at, self.gone, self.refusal) = (now, false, None);
                if std::mem::take(&mut self.down) {
                    tracing::info!("the scheduler answers again");
                }
                if self.has_started() {
                    actions.push(Action::Notify(Notice::Pulse(pulse)));
                }
            }
            Event::Received(ToNode::Answer { id: DRAIN_ID, answer }) => {
                match (self.asks.remove(&DRAIN_ID), answer) {
                    (Some(_), Answer::Refused(why)) => {
                        self.quit(now, &format!(", and {why}"), actions)
                    }
                    (Some(_), _) => self.is_draining = true,
                    (None, _) => {}
                }
            }
            Event::Received(ToNode::Answer { id, answer }) => {
                if let Answer::Reached(mark) = answer {
                    self.remember(|memory| memory.reached = memory.reached.max(Some(mark)));
                }
                if self.asks.remove(&id).is_some() {
                    actions.push(Action::Notify(Notice::Answered { id, answer: Ok(answer) }));
                }
            }
            Event::Ask { id, ask } => self.ask(id, ask, actions),
            Event::Activity(activity) => self.activity = activity,
            Event::Departed(rank) => self.remember(|memory| memory.departed.extend([rank])),
            Event::Fail(failure) => self.fail(now, failure, actions),
            Event::Terminate => self.terminate(now, actions),
            Event::Tick => self.tick(now, actions),
        }
    }

    /// Whether the scheduler has agreed to move this server's shards away, after a [`Event::Terminate`].
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    fn has_started(&self) -> bool {
        self.hello.memory.is_some()
    }

    fn remember(&mut self, change: impl FnOnce(&mut Memory)) {
        self.hello.memory.as_deref_mut().map(change);
    }

    fn ask(&mut self, id: u64, ask: Ask, actions: &mut Vec<Action>) {
        self.remember(|memory| match ask {
            Ask::Barrier(mark) => memory.reached = memory.reached.max(Some(mark.next())),
            Ask::Pass(mark) => memory.reached = memory.reached.max(Some(mark)),
            Ask::Leaving if id != DRAIN_ID => {
                memory.standing = memory.standing.max(Standing::Leaving)
            }
            Ask::Left => memory.standing = Standing::Left,
            _ => {}
        });
        actions.push(Action::Send(ToScheduler::Ask { id, ask: ask.clone() }));
        self.asks.insert(id, ask);
    }

    fn fail(&mut self, now: Instant, failure: Failure, actions: &mut Vec<Action>) {
        if self.failing.is_none() {
            self.failing = Some((failure.clone(), now + VERDICT_WAIT));
            self.ask(FAIL_ID, Ask::Fail(failure), actions);
        }
    }

    fn terminate(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let is_elastic = self.hello.memory.as_ref().is_some_and(|memory| memory.job.is_elastic());
        match is_elastic && self.hello.role == Role::Server {
            true => self.ask(DRAIN_ID, Ask::Leaving, actions),
            false => self.quit(now, "", actions),
        }
    }

    fn quit(&mut self, now: Instant, detail: &str, actions: &mut Vec<Action>) {
        match &self.hello.memory {
            Some(memory) if !self.hello.is_reader => {
                let node = NodeId { role: self.hello.role, rank: memory.job.rank };
                let reason = format!("it got SIGTERM{detail}");
                self.fail(now, Failure::Aborted { node, reason }, actions)
            }
            _ => self.end(Err(Error::Interrupted), actions),
        }
    }

    fn see(&mut self, view: View, actions: &mut Vec<Action>) {
        match view {
            View::Forming { missing } => self.missing = missing,
            View::Running(job) if self.has_started() => self.see_change(job, actions),
            View::Recovering => {
                let batches = KeyRecord::in_batches(self.keys.values().cloned()).into_iter();
                actions.extend(batches.map(ToScheduler::Recall).map(Action::Send));
            }
            View::Expelled(reason) => self.end(Err(Error::Expelled { reason }), actions),
            View::Running(job) => {
                let peers = if self.hello.role == Role::Server {
                    job.max_servers()
                } else {
                    job.max_workers()
                };
                let fits =
                    if self.hello.is_reader { job.is_for_reader() } else { job.rank < peers };
                if !fits {
                    let reason = format!("it assigned rank {} of {peers}", job.rank);
                    return self.end(Err(Error::Refused { reason }), actions);
                }
                self.hello.rank = Some(job.rank);
                self.hello.memory =
                    Some(Box::new(Memory { job: job.clone(), ..Memory::default() }));
                self.heartbeats = job.heartbeats;
                self.next_heartbeat = self.heard_at;
                actions.push(Action::Notify(Notice::Started(job)));
            }
            View::Finished if self.hello.is_reader => self.end(Err(Error::Finished), actions),
            View::Finished => self.end(Ok(()), actions),
            View::Failed(failure) => self.end(Err(failure.into()), actions),
        }
    }

    fn see_change(&mut self, job: Job, actions: &mut Vec<Action>) {
        let Some(Memory { job: known, .. }) = self.hello.memory.as_deref_mut() else { return };
        let identity = |job: &Job| {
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
            self.refused("it runs another job".into(), actions);
        } else if job.epoch > known.epoch {
            known.clone_from(&job);
            actions.push(Action::Notify(Notice::Changed(job)));
        }
    }

    fn beat(&mut self, now: Instant, actions: &mut Vec<Action>) {
        self.next_heartbeat = now + self.heartbeats.interval;
        let epoch = self.hello.memory.as_ref().map_or(0, |memory| memory.job.epoch);
        let activity = Activity { epoch, ..self.activity.clone() };
        actions.push(Action::Send(ToScheduler::Heartbeat(activity)));
    }

    fn refused(&mut self, reason: String, actions: &mut Vec<Action>) {
        if !self.has_started() {
            return self.end(Err(Error::Refused { reason }), actions);
        }
        // It may have been started with a wrong setting, and be put right. Rounds go on meanwhile.
        self.refusal = Some(format!("the one at its address refuses this node, as {reason}"));
        self.outage.clone_from(&self.refusal);
        actions.push(Action::Pause(REFUSAL_PAUSE));
    }

    fn tick(&mut self, now: Instant, actions: &mut Vec<Action>) {
        if self.outage.is_none() && now >= self.next_heartbeat {
            self.beat(now, actions);
        }
        if let Some((failure, deadline)) = &self.failing
            && (self.down || now >= *deadline)
        {
            // With no verdict, this may be a consequence rather than the cause.
            let mut failure = failure.clone();
            if let Failure::Lost { cause, .. } | Failure::Stalled { waits: cause, .. } =
                &mut failure
            {
                *cause = format!("{cause}, while {}", self.scheduler_down(now));
            }
            self.end(Err(failure.into()), actions);
        } else if !self.has_started() {
            self.keep_joining(now, actions);
        } else if self.gone || now - self.heard_at >= self.timeout.max(self.heartbeats.timeout) {
            self.declare_gone(now, actions);
        } else if now - self.heard_at >= self.heartbeats.timeout && !self.down {
            self.down = true;
            let effect = match self.hello.is_reader {
                true => "reads go on, but the search for a new key waits",
                false => "rounds go on, but init, barrier and close wait",
            };
            tracing::warn!("{}; {effect} for its restart", self.scheduler_down(now));
            actions.push(Action::Notify(Notice::SchedulerDown));
        }
    }

    fn keep_joining(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let admitted = self.outage.is_none() && !self.missing.is_empty();
        if now - self.born >= self.timeout {
            let waits = format!("the job waits for {} to join", name_all(&self.missing));
            if admitted {
                self.fail(now, Failure::Stalled { after: now - self.born, waits }, actions);
            } else {
                self.end(Err(self.scheduler_down(now)), actions);
            }
        } else if now >= self.next_log {
            self.next_log = now + self.log_interval;
            if admitted {
                tracing::info!("waiting for {} to join", name_all(&self.missing));
            } else {
                tracing::info!("waiting for the scheduler at {}: {}", self.scheduler, self.cause());
            }
        }
    }

    fn declare_gone(&mut self, now: Instant, actions: &mut Vec<Action>) {
        let error = self.scheduler_down(now);
        self.down = true;
        if !std::mem::replace(&mut self.gone, true) {
            tracing::warn!("{error}; whatever needs it now fails");
            actions.push(Action::Notify(Notice::SchedulerGone(error.clone())));
        }
        let unanswered = std::mem::take(&mut self.asks).into_keys();
        actions.extend(
            unanswered
                .map(|id| Action::Notify(Notice::Answered { id, answer: Err(error.clone()) })),
        );
    }

    fn cause(&self) -> &str {
        self.refusal
            .as_ref()
            .or(self.outage.as_ref())
            .map_or("the connection is open, but silent", |cause| cause)
    }

    fn scheduler_down(&self, now: Instant) -> Error {
        let (address, cause) = (self.scheduler.clone(), self.cause().into());
        Error::SchedulerDown { address, silent: now - self.heard_at, cause }
    }

    fn end(&mut self, result: Result<()>, actions: &mut Vec<Action>) {
        self.ended = true;
        actions.extend([Action::Send(ToScheduler::Bye), Action::Notify(Notice::Ended(result))]);
    }
}
