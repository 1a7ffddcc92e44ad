//! The scheduler as a state machine.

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
use gradmill_proto::job::Job;
use gradmill_proto::status::Verdict;

use self::joining::Claim;
use self::recovery::Recovery;
use crate::barrier::Barrier;
use crate::dashboard::Dashboard;
use crate::registry::Registry;
use crate::roster::{Link, Roster, Size};
use crate::shards::{Shape, Shards};

const FOREIGN_JOB: &str = "it belongs to a job that this scheduler did not start";

/// What a [`Scheduler`] is told.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Received(Link, ToScheduler),
    Disconnected(Link),
    Tick,
}

/// What a [`Scheduler`] wants done.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Send this, if the link is still there.
    Send(Link, ToNode),
    /// End the link, after what was sent.
    Close(Link),
    /// The job is over, and every node that can be told knows.
    Exit(Result<(), Failure>),
}

#[derive(Debug)]
enum Stage {
    Forming,
    Recovering(Box<Recovery>),
    Running,
    Ended { verdict: Verdict, at: Instant },
}

/// The membership, keys and barriers of one job.
#[derive(Debug)]
pub struct Scheduler {
    job: u64,
    /// `GRADMILL_JOB`.
    name: Option<String>,
    epoch: u64,
    /// The epoch of which the nodes have been told.
    announced: u64,
    /// A worker has left since. Only a server that takes over a shard needs to know.
    has_departures: bool,
    shape: Shape,
    shards: Shards,
    /// After a recovery, the plan for the shards waits until the servers have said how large those are.
    is_plan_due: bool,
    claims: Vec<Claim>,
    /// The incarnations whose refusal has been logged.
    refused: BTreeSet<u64>,
    /// Messages that came before they could be answered.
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
    progress_at: Instant,
    /// When it last found that it hears nobody.
    deaf_at: Option<Instant>,
    /// Since when the reports have shown a deadlock.
    stuck_since: Option<Instant>,
    next_log: Instant,
    /// Worked out at most once a tick, however many heartbeats ask for it.
    pulse: Option<Pulse>,
    /// Whom the members were last told that the job waits for.
    announced_missing: Vec<NodeId>,
    actions: Vec<Action>,
}

impl Scheduler {
    /// A scheduler that waits for its nodes. `job` must differ from that of any earlier one.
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
            announced: 0,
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
            deaf_at: None,
            stuck_since: None,
            next_log: now + config.log_interval().min(Duration::from_secs(2)),
            pulse: None,
            announced_missing: Vec::new(),
            actions: Vec::new(),
        })
    }

    /// Takes one event, and returns what is to be done.
    pub fn step(&mut self, now: Instant, event: Event) -> Vec<Action> {
        match event {
            Event::Received(link, message) => self.receive(now, link, message),
            Event::Disconnected(link) => self.disconnect(now, link),
            Event::Tick => self.tick(now),
        }
        self.finish_recovery(now);
        if self.announced != self.epoch {
            self.announce();
        }
        if let Stage::Ended { verdict, at } = &self.stage
            && (self.roster.members.values().all(|member| member.gone)
                || now - *at >= self.heartbeats.timeout)
        {
            self.actions.push(Action::Exit(verdict.failure.clone().map_or(Ok(()), Err)));
        }
        std::mem::take(&mut self.actions)
    }

    /// How the job has ended, if it has.
    pub fn verdict(&self) -> Option<&Verdict> {
        if let Stage::Ended { verdict, .. } = &self.stage { Some(verdict) } else { None }
    }

    fn receive(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let Some((node, member)) = self.roster.on_link(link) else {
            return self.hear_outsider(now, link, message);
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
                let pulse = self.pulse(now);
                self.send(node, ToNode::Pulse(pulse));
            }
            ToScheduler::Ask { ask: Ask::Fail(failure), .. } => {
                self.hear_failure(now, node, failure)
            }
            ToScheduler::Ask { id, ask } => self.ask(now, node, id, ask),
            ToScheduler::Figures(figures) => self.dashboard.take(now, node, *figures),
            ToScheduler::Bye => self.lose(now, node, "it quit".into()),
        }
    }

    fn hear_outsider(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let is_reader = self.readers.contains(&link);
        let is_reporting = match &mut self.stage {
            Stage::Recovering(recovery) => recovery.hear(link, &message),
            _ => self.held_reports().any(|(held, _)| held == link),
        };
        let is_early = matches!(self.stage, Stage::Forming | Stage::Recovering(_));
        match message {
            ToScheduler::Hello(hello) if hello.is_reader => self.greet_reader(link, &hello),
            ToScheduler::Ask { ask: Ask::ListKeys { .. }, .. } if is_reader && is_early => {
                self.deferred.push((link, message))
            }
            _ if is_reader => self.hear_reader(now, link, message),
            ToScheduler::Hello(hello) => self.greet(now, link, hello),
            ToScheduler::Ask { .. } | ToScheduler::Bye if is_reporting => {
                self.deferred.push((link, message))
            }
            _ => {}
        }
    }

    fn replay(&mut self, now: Instant) {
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
            (Some(node), Stage::Forming) => drop(self.roster.members.remove(&node)),
            (_, Stage::Recovering(recovery)) => recovery.disconnect(link),
            _ => {}
        }
    }

    fn ask(&mut self, now: Instant, node: NodeId, id: u64, ask: Ask) {
        let (Stage::Running, rank) = (&self.stage, node.rank) else { return };
        let answer = match ask {
            Ask::Suspect { incarnation, cause } => {
                self.suspect(now, incarnation, cause);
                return self.send(node, ToNode::Answer { id, answer: Answer::Done });
            }
            _ if node.role == Role::Server => {
                let answer = self.hear_server(rank, ask);
                return self.send(node, ToNode::Answer { id, answer });
            }
            Ask::Register { call, specs } => {
                let refusal = self.registry.register(now, rank, id, call, specs).err();
                refusal.map(|error| Answer::Refused(error.to_string()))
            }
            Ask::Publish(ids) => {
                self.registry.publish(rank, &ids);
                Some(Answer::Done)
            }
            Ask::Withdraw { ids, reason } => {
                self.registry.withdraw(rank, &ids, reason);
                Some(Answer::Done)
            }
            Ask::Barrier(mark) => {
                self.count_in(node);
                self.barrier.arrive(now, rank, id, mark);
                None
            }
            Ask::Pass(mark) => {
                self.count_in(node);
                self.barrier.pass(rank, mark);
                Some(Answer::Reached(self.barrier.reached(rank)))
            }
            Ask::Leaving => self.advance(now, node, Standing::Leaving),
            Ask::Left => self.advance(now, node, Standing::Left),
            Ask::Fail(_) | Ask::ListKeys { .. } | Ask::Copied { .. } | Ask::Yielded { .. } => None,
        };
        self.settle(now, answer.map(|answer| (rank, id, answer)));
    }

    /// Gives every answer that can be given by now, and then `last`.
    fn settle(&mut self, now: Instant, last: Option<(u32, u64, Answer)>) {
        let mut answers = self.registry.settle(self.roster.key_owner());
        let released = self.barrier.release(&self.roster.present_workers());
        answers.extend(released.into_iter().map(|(rank, id)| (rank, id, Answer::Done)).chain(last));
        // Before the answers, so that no key is in use that a restarted scheduler could not learn of.
        for batch in KeyRecord::in_batches(std::mem::take(&mut self.registry.news)) {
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

    /// From now on barriers wait for a worker that is joining: those that have not opened yet.
    fn count_in(&mut self, node: NodeId) {
        if self.roster.members.get(&node).is_some_and(|member| member.is_joining) {
            let closed = self.barrier.first_closed(&self.roster.present_workers());
            self.barrier.pass(node.rank, closed.unwrap_or_default());
            self.roster.members.entry(node).and_modify(|member| member.is_joining = false);
        }
    }

    /// Fixes the job's shards, which is possible once its servers are known.
    fn set_shards(&mut self, shards: Shards) {
        let Roster { workers, servers, .. } = self.roster;
        self.registry = Registry::new(workers.max, servers.max, shards.replicas.len() as u32);
        self.shards = shards;
    }

    fn next_epoch(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch
    }

    fn advance(&mut self, now: Instant, node: NodeId, standing: Standing) -> Option<Answer> {
        let member = self.roster.members.get_mut(&node)?;
        member.standing = member.standing.max(standing);
        member.closing_since.get_or_insert(now);
        self.has_departures |= standing == Standing::Left;
        Some(Answer::Done)
    }

    fn tick(&mut self, now: Instant) {
        self.pulse = None;
        let at_barrier = self.barrier.wait(now, &self.roster.present_workers());
        self.dashboard.tick(now, &at_barrier.map(|wait| wait.awaited).unwrap_or_default());
        self.check_liveness(now);
        self.settle_claims(now);
        if matches!(self.stage, Stage::Running) {
            self.check_for_deadlock(now);
            self.resume_moves();
            self.release_drained();
        }
        if std::mem::take(&mut self.has_departures) && self.announced == self.epoch {
            self.announced = self.next_epoch();
            self.show(self.roster.servers());
        }

        let (idle, log_due) = (now - self.progress_at, now >= self.next_log);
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

    /// The first end is the one that counts.
    fn end(&mut self, now: Instant, result: Result<(), Failure>) {
        if matches!(self.stage, Stage::Ended { .. }) {
            return;
        }
        if let Err(Failure::Lost { node, .. }) = &result
            && let Some(member) = self.roster.members.get_mut(node)
        {
            member.gone = true;
        }
        let members = self.roster.members.iter();
        let absent = members
            .filter(|(_, member)| member.link.is_none() && member.standing != Standing::Left);
        let verdict =
            Verdict { failure: result.err(), absent: absent.map(|(node, _)| *node).collect() };
        self.stage = Stage::Ended { verdict, at: now };
        self.announce();
    }

    fn announce(&mut self) {
        self.announced = self.epoch;
        self.show(self.roster.ranks());
        let view = ToNode::View(self.view(NodeId::READER));
        self.actions.extend(self.readers.iter().map(|&link| Action::Send(link, view.clone())));
    }

    fn show(&mut self, nodes: Vec<NodeId>) {
        nodes.into_iter().for_each(|node| self.send(node, ToNode::View(self.view(node))));
    }

    fn send(&mut self, node: NodeId, message: ToNode) {
        let link = self.roster.members.get(&node).and_then(|member| member.link);
        self.actions.extend(link.map(|link| Action::Send(link, message)));
    }

    fn view(&self, node: NodeId) -> View {
        match &self.stage {
            Stage::Forming => View::Forming { missing: self.roster.missing().collect() },
            Stage::Recovering(_) => View::Recovering,
            _ if self.roster.has_drained(node) => View::Finished,
            Stage::Running => View::Running(Job {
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
