//! The scheduler as a state machine. This module has its state, its dispatch of events, and its
//! answers to workers' requests. Each submodule adds the methods for one concern.
//!
//! A job is first *forming*, until all of its initial nodes have joined, then *running*, and then
//! *ended*. A restarted scheduler goes through *recovering* on its way to running. Every change to
//! the members or the shard map raises the epoch, and is announced before the step returns.

mod deadlock;
mod joining;
mod losses;
mod moves;
mod readers;
mod recovery;
mod reports;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gradmill_common::Result;
use gradmill_common::error::Failure;
use gradmill_common::liveness::Heartbeats;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_net::NodeConfig;
use gradmill_net::config::var;
use gradmill_proto::control::*;
use gradmill_proto::job::JobView;
use gradmill_proto::status::Verdict;

use self::joining::Claim;
use self::recovery::Recovery;
use crate::barrier::Barrier;
use crate::dashboard::Dashboard;
use crate::registry::Registry;
use crate::roster::{Link, Roster, Size};
use crate::shards::{Shape, Shards};

/// The reason for refusing a node that remembers a different job.
const FOREIGN_JOB: &str = "it belongs to a job that this scheduler did not start";

/// An input to a [`Scheduler`].
#[derive(Debug, Clone)]
pub enum Event {
    /// A node has sent a message on this connection.
    Received(Link, ToScheduler),
    /// This connection has closed.
    Disconnected(Link),
    /// Time has passed.
    Tick,
}

/// What a [`Scheduler`] asks its driver to do.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Send this message, if the link is still open.
    Send(Link, ToNode),
    /// Close the link, once the messages before this action have been sent.
    Close(Link),
    /// Exit with this result. The job is over, and every node that can be reached has been told.
    Exit(Result<(), Failure>),
}

#[derive(Debug)]
enum Stage {
    /// Some of the nodes that the job starts with have yet to join.
    Forming,
    /// This scheduler has restarted, and is collecting the reports of a running job's nodes.
    Recovering(Box<Recovery>),
    Running,
    /// The job ended at time `at`, and the scheduler waits for the nodes to say goodbye.
    Ended {
        verdict: Verdict,
        at: Instant,
    },
}

/// The state machine for the membership, keys, barriers and shard map of one job.
#[derive(Debug)]
pub struct Scheduler {
    /// The job's id. A restarted scheduler adopts the id of the job that it recovers.
    job: u64,
    /// The job's name, from `GRADMILL_JOB`.
    name: Option<String>,
    epoch: u64,
    /// The latest epoch that has been announced.
    announced_epoch: u64,
    /// Whether a worker has left since the last tick. Only servers are told, because only a server
    /// that takes over a shard needs to know.
    has_departures: bool,
    shape: Shape,
    shards: Shards,
    /// Set after a recovery, when planning the shards' moves must wait until the servers have
    /// reported the shards' sizes.
    is_plan_due: bool,
    /// The newcomers that are waiting for a rank.
    claims: Vec<Claim>,
    /// The incarnations whose refusal has been logged.
    refused: BTreeSet<u64>,
    /// Messages that arrived before they could be handled, such as during a recovery.
    deferred: Vec<(Link, ToScheduler)>,
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    stage: Stage,
    roster: Roster,
    readers: BTreeSet<Link>,
    registry: Registry,
    barrier: Barrier,
    dashboard: Dashboard,
    /// When the job last made progress.
    progress_at: Instant,
    /// When the scheduler last found every member silent, which suggests that it is cut off itself.
    all_silent_at: Option<Instant>,
    /// Since when the nodes' reports have shown a deadlock without interruption.
    stuck_since: Option<Instant>,
    next_log: Instant,
    /// The cached answer to heartbeats, so that it is computed at most once per tick.
    heartbeat_reply: Option<HeartbeatReply>,
    /// The missing nodes that the members were last told of, while the job is forming.
    announced_missing: Vec<NodeId>,
    /// The actions that the current step will return.
    actions: Vec<Action>,
}

impl Scheduler {
    /// Creates a scheduler that waits for its nodes. `job` is the job's id, and must differ from
    /// the id of any earlier scheduler's job.
    pub fn new(config: &NodeConfig, job: u64, now: Instant) -> Result<Self> {
        let num_workers = config.num_workers.ok_or_else(|| var::NUM_WORKERS.missing())?;
        let num_servers = config.num_servers.ok_or_else(|| var::NUM_SERVERS.missing())?;
        let workers = Size { first: num_workers, max: config.max_workers.unwrap_or(num_workers) };
        let servers = Size { first: num_servers, max: config.max_servers.unwrap_or(num_servers) };
        let is_replicated = config.replicas == Some(2);
        Ok(Self {
            job,
            name: config.job.clone(),
            epoch: 0,
            announced_epoch: 0,
            has_departures: false,
            shape: Shape { first_servers: servers.first, max_servers: servers.max, is_replicated },
            shards: Shards::default(),
            is_plan_due: false,
            claims: Vec::new(),
            refused: BTreeSet::new(),
            deferred: Vec::new(),
            heartbeats: config.heartbeats,
            timeout: config.timeout,
            log_interval: config.log_interval(),
            stage: Stage::Forming,
            roster: Roster::new(workers, servers, config.on_worker_loss.unwrap_or_default()),
            readers: BTreeSet::new(),
            registry: Registry::new(workers.max, servers.max, servers.max),
            barrier: Barrier::default(),
            dashboard: Dashboard::new(workers.max, config.heartbeats.interval, now),
            progress_at: now,
            all_silent_at: None,
            stuck_since: None,
            next_log: now + config.log_interval().min(Duration::from_secs(2)),
            heartbeat_reply: None,
            announced_missing: Vec::new(),
            actions: Vec::new(),
        })
    }

    /// Handles one event, and returns the resulting actions.
    pub fn step(&mut self, now: Instant, event: Event) -> Vec<Action> {
        match event {
            Event::Received(link, message) => self.receive(now, link, message),
            Event::Disconnected(link) => self.disconnect(now, link),
            Event::Tick => self.tick(now),
        }
        self.finish_recovery(now);
        if self.announced_epoch != self.epoch {
            self.announce();
        }
        if let Stage::Ended { verdict, at } = &self.stage
            && (self.roster.members.values().all(|member| member.is_gone)
                || now - *at >= self.heartbeats.timeout)
        {
            self.actions.push(Action::Exit(verdict.failure.clone().map_or(Ok(()), Err)));
        }
        std::mem::take(&mut self.actions)
    }

    /// Returns how the job has ended, if it has.
    pub fn verdict(&self) -> Option<&Verdict> {
        if let Stage::Ended { verdict, .. } = &self.stage { Some(verdict) } else { None }
    }

    fn receive(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let Some((node, member)) = self.roster.member_on_link(link) else {
            return self.receive_from_non_member(now, link, message);
        };
        member.heard_at = now;
        match message {
            ToScheduler::Hello(_) | ToScheduler::Recall(_) => {}
            ToScheduler::Heartbeat(activity) => {
                if activity.progress != member.activity.progress {
                    self.progress_at = now;
                }
                self.shards.note_sizes(&activity.shard_bytes);
                member.activity = activity;
                let reply = self.heartbeat_reply(now);
                self.send(node, ToNode::HeartbeatReply(reply));
            }
            ToScheduler::Request { request: SchedulerRequest::Fail(failure), .. } => {
                self.hear_failure(now, node, failure)
            }
            ToScheduler::Request { id, request } => self.ask(now, node, id, request),
            ToScheduler::Figures(figures) => self.dashboard.take(now, node, *figures),
            ToScheduler::Bye => self.lose(now, node, "it quit".into()),
        }
    }

    /// Handles a message on a link that has no member: from a reader, from a node that is joining,
    /// or from a node that is reporting to a restarted scheduler.
    fn receive_from_non_member(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let is_reader = self.readers.contains(&link);
        let is_reporting = match &mut self.stage {
            Stage::Recovering(recovery) => recovery.hear(link, &message),
            _ => self.held_reports().any(|(held, _)| held == link),
        };
        let is_early = matches!(self.stage, Stage::Forming | Stage::Recovering(_));
        match message {
            ToScheduler::Hello(hello) if hello.is_reader => self.greet_reader(link, &hello),
            ToScheduler::Request { request: SchedulerRequest::ListKeys { .. }, .. }
                if is_reader && is_early =>
            {
                self.deferred.push((link, message))
            }
            _ if is_reader => self.hear_reader(now, link, message),
            ToScheduler::Hello(hello) => self.greet(now, link, hello),
            ToScheduler::Request { .. } | ToScheduler::Bye if is_reporting => {
                self.deferred.push((link, message))
            }
            _ => {}
        }
    }

    /// Handles the deferred messages again, after the stage has changed.
    fn replay_deferred(&mut self, now: Instant) {
        for (link, message) in std::mem::take(&mut self.deferred) {
            self.receive(now, link, message);
        }
    }

    fn disconnect(&mut self, now: Instant, link: Link) {
        self.readers.remove(&link);
        self.claims.retain(|claim| claim.link != link);
        self.deferred.retain(|(from, _)| *from != link);
        match (self.roster.disconnect(now, link), &mut self.stage) {
            // Before the start a node holds nothing, so its rank is free for whoever comes next.
            (Some(node), Stage::Forming) => {
                self.roster.members.remove(&node);
            }
            (_, Stage::Recovering(recovery)) => recovery.disconnect(link),
            _ => {}
        }
    }

    /// Handles a member's request. Requests are ignored unless the job is running.
    fn ask(&mut self, now: Instant, node: NodeId, id: u64, request: SchedulerRequest) {
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        let rank = node.rank;
        let answer = match request {
            SchedulerRequest::Suspect { incarnation, cause } => {
                self.suspect(now, incarnation, cause);
                return self.send(node, ToNode::Answer { id, answer: Answer::Done });
            }
            _ if node.role == Role::Server => {
                let answer = self.hear_server(rank, request);
                return self.send(node, ToNode::Answer { id, answer });
            }
            SchedulerRequest::Register { call, specs } => {
                let refusal = self.registry.register(now, rank, id, call, specs).err();
                refusal.map(|error| Answer::Refused(error.to_string()))
            }
            SchedulerRequest::Publish(ids) => {
                self.registry.publish(rank, &ids);
                Some(Answer::Done)
            }
            SchedulerRequest::Withdraw { ids, reason } => {
                self.registry.withdraw(rank, &ids, reason);
                Some(Answer::Done)
            }
            SchedulerRequest::Barrier(barrier) => {
                self.finish_joining(node);
                self.barrier.arrive(now, rank, id, barrier);
                None
            }
            SchedulerRequest::Pass(barrier) => {
                self.finish_joining(node);
                self.barrier.pass(rank, barrier);
                Some(Answer::Reached(self.barrier.reached(rank)))
            }
            SchedulerRequest::Leaving => {
                self.advance_closing_state(now, node, ClosingState::Leaving)
            }
            SchedulerRequest::Left => self.advance_closing_state(now, node, ClosingState::Left),
            SchedulerRequest::Fail(_)
            | SchedulerRequest::ListKeys { .. }
            | SchedulerRequest::Copied { .. }
            | SchedulerRequest::Yielded { .. } => None,
        };
        self.settle(now, answer.map(|answer| (rank, id, answer)));
    }

    /// Sends every answer that the registry and the barrier can give by now, and then `last`, which
    /// is a rank, a request id and an answer. Also ends the job if all workers have finished.
    fn settle(&mut self, now: Instant, last: Option<(u32, u64, Answer)>) {
        let mut answers = self.registry.settle(self.roster.key_owner());
        let released = self.barrier.release(&self.roster.present_workers());
        answers.extend(released.into_iter().map(|(rank, id)| (rank, id, Answer::Done)).chain(last));
        // The records go out before the answers, so that no worker uses a key that a restarted
        // scheduler could not learn of.
        for batch in KeyRecord::in_batches(std::mem::take(&mut self.registry.changed_records)) {
            let owners =
                BTreeSet::from_iter(batch.iter().map(|record| NodeId::worker(record.owner)));
            for node in self.roster.servers().into_iter().chain(owners) {
                self.send(node, ToNode::Keep(batch.clone()));
            }
        }
        if self.roster.unfinished_workers().next().is_none() {
            self.end(now, Ok(()));
        }
        for (rank, id, answer) in answers {
            self.progress_at = now;
            self.send(NodeId::worker(rank), ToNode::Answer { id, answer });
        }
    }

    /// Makes barriers wait for a worker that was still joining, starting with the first barrier
    /// that has not been released yet.
    fn finish_joining(&mut self, node: NodeId) {
        if self.roster.members.get(&node).is_some_and(|member| member.is_joining) {
            let unreleased = self.barrier.first_unreleased(&self.roster.present_workers());
            self.barrier.pass(node.rank, unreleased.unwrap_or_default());
            self.roster.members.entry(node).and_modify(|member| member.is_joining = false);
        }
    }

    /// Sets the job's shards once its servers are known, and starts an empty registry for them.
    fn set_shards(&mut self, shards: Shards) {
        let Roster { workers, servers, .. } = self.roster;
        self.registry = Registry::new(workers.max, servers.max, shards.replicas.len() as u32);
        self.shards = shards;
    }

    /// Raises the epoch and returns it. [`step`](Self::step) announces it before returning.
    fn next_epoch(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch
    }

    /// Records that a worker has begun or finished closing.
    fn advance_closing_state(
        &mut self,
        now: Instant,
        node: NodeId,
        closing_state: ClosingState,
    ) -> Option<Answer> {
        let member = self.roster.members.get_mut(&node)?;
        member.closing_state = member.closing_state.max(closing_state);
        member.closing_since.get_or_insert(now);
        self.has_departures |= closing_state == ClosingState::Left;
        Some(Answer::Done)
    }

    fn tick(&mut self, now: Instant) {
        self.heartbeat_reply = None;
        let at_barrier = self.barrier.wait(now, &self.roster.present_workers());
        self.dashboard.tick(now, &at_barrier.map(|wait| wait.awaited).unwrap_or_default());
        self.check_liveness(now);
        self.settle_claims(now);
        if matches!(self.stage, Stage::Running) {
            self.check_for_deadlock(now);
            self.resume_moves();
            self.release_drained();
        }
        if std::mem::take(&mut self.has_departures) && self.announced_epoch == self.epoch {
            // Marking the new epoch as announced keeps `step` from sending it to the workers too.
            self.announced_epoch = self.next_epoch();
            self.send_views(self.roster.servers());
        }

        let idle = now - self.progress_at;
        let log_due = now >= self.next_log;
        if log_due {
            self.next_log = now + self.log_interval;
        }
        match self.stage {
            Stage::Forming => {
                let missing: Vec<_> = self.roster.missing().collect();
                if idle >= self.timeout {
                    let waits = format!("the job waits for {} to join", name_all(&missing));
                    return self.end(now, Err(Failure::Stalled { after: idle, waits }));
                }
                if log_due {
                    tracing::info!("waiting for {} to join", name_all(&missing));
                    self.refuse_held_reports();
                }
                if missing != self.announced_missing {
                    self.announced_missing = missing;
                    self.announce();
                }
            }
            Stage::Running if log_due => {
                for wait in self.waits(now).iter().filter(|wait| wait.duration >= self.log_interval)
                {
                    tracing::warn!("{wait} ({:.0?} so far)", wait.duration);
                }
            }
            Stage::Recovering(_) | Stage::Running | Stage::Ended { .. } => {}
        }
    }

    /// Ends the job and tells every node. Only the first call has an effect, so the first failure
    /// is the one that is reported.
    fn end(&mut self, now: Instant, result: Result<(), Failure>) {
        if matches!(self.stage, Stage::Ended { .. }) {
            return;
        }
        if let Err(Failure::Lost { node, .. }) = &result
            && let Some(member) = self.roster.members.get_mut(node)
        {
            member.is_gone = true;
        }
        let members = self.roster.members.iter();
        let absent = members.filter(|(_, member)| {
            member.link.is_none() && member.closing_state != ClosingState::Left
        });
        let verdict =
            Verdict { failure: result.err(), absent: absent.map(|(node, _)| *node).collect() };
        self.stage = Stage::Ended { verdict, at: now };
        self.announce();
    }

    /// Sends the current view to every member and reader.
    fn announce(&mut self) {
        self.announced_epoch = self.epoch;
        self.send_views(self.roster.ranks());
        let view = ToNode::View(self.view(NodeId::READER));
        self.actions.extend(self.readers.iter().map(|&link| Action::Send(link, view.clone())));
    }

    fn send_views(&mut self, nodes: Vec<NodeId>) {
        for node in nodes {
            self.send(node, ToNode::View(self.view(node)));
        }
    }

    /// Sends a message to a member, or drops it if the member is not connected.
    fn send(&mut self, node: NodeId, message: ToNode) {
        if let Some(link) = self.roster.members.get(&node).and_then(|member| member.link) {
            self.actions.push(Action::Send(link, message));
        }
    }

    /// Returns the state of the job as `node` is told it.
    fn view(&self, node: NodeId) -> View {
        match &self.stage {
            Stage::Forming => View::Forming { missing: self.roster.missing().collect() },
            Stage::Recovering(_) => View::Recovering,
            _ if self.roster.has_drained(node) => View::Finished,
            Stage::Running => View::Running(JobView {
                id: self.job,
                name: self.name.clone(),
                rank: node.rank,
                epoch: self.epoch,
                shards: self.shards.replicas.clone(),
                workers: self.roster.holders(Role::Worker),
                servers: self.roster.holders(Role::Server),
                first_workers: self.roster.workers.first,
                first_servers: self.roster.servers.first,
                heartbeats: self.heartbeats,
                is_replicated: self.shape.is_replicated,
                on_worker_loss: self.roster.on_worker_loss,
            }),
            Stage::Ended { verdict, .. } => {
                verdict.failure.clone().map_or(View::Finished, View::Failed)
            }
        }
    }
}
