//! The scheduler as a state machine.

mod readers;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gradmill_common::Result;
use gradmill_common::config::{Heartbeats, NodeConfig, var};
use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_common::protocol::control::*;
use gradmill_common::protocol::status::{JobStatus, MemberState, MemberStatus, Phase};

use crate::barrier::Barrier;
use crate::registry::Registry;
use crate::roster::{Link, Roster, Standing};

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
    Running,
    Ended { result: Result<(), Failure>, at: Instant },
}

/// The membership, keys and barriers of one job.
#[derive(Debug)]
pub struct Scheduler {
    job: u64,
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    stage: Stage,
    roster: Roster,
    readers: BTreeSet<Link>,
    registry: Registry,
    barrier: Barrier,
    progress_at: Instant,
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
        Ok(Self {
            job,
            heartbeats: config.heartbeats,
            timeout: config.timeout,
            log_interval: config.log_interval(),
            stage: Stage::Forming,
            roster: Roster::new(num_workers, num_servers),
            readers: BTreeSet::new(),
            registry: Registry::new(num_workers, num_servers),
            barrier: Barrier::default(),
            progress_at: now,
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
        if let Stage::Ended { result, at } = &self.stage
            && (self.roster.members.values().all(|member| member.gone)
                || now - *at >= self.heartbeats.timeout)
        {
            self.actions.push(Action::Exit(result.clone()));
        }
        std::mem::take(&mut self.actions)
    }

    /// How the job has ended, if it has.
    pub fn verdict(&self) -> Option<&Result<(), Failure>> {
        if let Stage::Ended { result, .. } = &self.stage { Some(result) } else { None }
    }

    /// The state of the job.
    pub fn status(&self, now: Instant) -> JobStatus {
        let bytes = self.registry.bytes_by_server();
        let describe = |node: NodeId| {
            let member = self.roster.members.get(&node);
            MemberStatus {
                node,
                state: member.map_or(MemberState::Missing, |member| member.state()),
                address: member.map(|member| member.hello.address.clone()).unwrap_or_default(),
                process: member.map(|member| member.hello.process.clone()).unwrap_or_default(),
                silent: member.map(|member| now - member.heard_at).unwrap_or_default(),
                bytes: if node.role == Role::Server { bytes[node.rank as usize] } else { 0 },
            }
        };
        let (phase, failure) = match &self.stage {
            Stage::Forming => (Phase::Forming, None),
            Stage::Running => (Phase::Running, None),
            Stage::Ended { result: Ok(()), .. } => (Phase::Finished, None),
            Stage::Ended { result: Err(failure), .. } => (Phase::Failed, Some(failure.to_string())),
        };
        let members = self.roster.ranks().map(describe).collect();
        let keys = self.registry.len() as u64;
        JobStatus {
            phase,
            failure,
            members,
            waits: self.waits(now),
            keys,
            idle: now - self.progress_at,
        }
    }

    fn receive(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let Some((node, member)) = self.roster.on_link(link) else {
            return match message {
                ToScheduler::Hello(hello) if hello.is_reader => self.greet_reader(link, &hello),
                _ if self.readers.contains(&link) => self.hear_reader(now, link, message),
                ToScheduler::Hello(hello) => self.greet(now, link, hello),
                _ => {}
            };
        };
        member.heard_at = now;
        match message {
            ToScheduler::Hello(_) => {}
            ToScheduler::Heartbeat(activity) => {
                if activity.progress != member.activity.progress {
                    self.progress_at = now;
                }
                member.activity = activity;
                let pulse = self.pulse(now);
                self.send(node, ToNode::Pulse(pulse));
            }
            ToScheduler::Ask { ask: Ask::Fail(failure), .. } => self.end(now, Err(failure)),
            ToScheduler::Ask { id, ask } => self.ask(now, node, id, ask),
            ToScheduler::Bye => self.lose(now, node, "it quit".into()),
        }
    }

    fn greet(&mut self, now: Instant, link: Link, hello: Hello) {
        let (role, process) = (hello.role, hello.process.clone());
        let forming = matches!(self.stage, Stage::Forming);
        let admitted = match (self.roster.find(&hello), &self.stage) {
            (Some(node), _) => Ok(node),
            _ if hello.job.is_some() => Err(FOREIGN_JOB.into()),
            (None, Stage::Ended { .. }) => Err("the job has ended".into()),
            (None, _) => {
                self.roster.admit(now, hello, !forming).inspect(|_| self.progress_at = now)
            }
        };
        let node = match admitted {
            Ok(node) => node,
            Err(reason) => {
                tracing::warn!("refused a {role} ({}): {reason}", process.escape_debug());
                return self
                    .actions
                    .extend([Action::Send(link, ToNode::Refusal(reason)), Action::Close(link)]);
            }
        };
        tracing::debug!("{node} is connected: {}", process.escape_debug());
        self.actions.extend(self.roster.connect(now, node, link).map(Action::Close));
        if forming && self.roster.missing().next().is_none() {
            tracing::debug!("all nodes have joined");
            self.stage = Stage::Running;
            self.announce();
        } else {
            self.send(node, ToNode::View(self.view(node)));
        }
    }

    fn disconnect(&mut self, now: Instant, link: Link) {
        self.readers.remove(&link);
        // Before the start a node holds nothing, so its rank is free for whoever comes next.
        if let (Some(node), Stage::Forming) = (self.roster.disconnect(now, link), &self.stage) {
            self.roster.members.remove(&node);
        }
    }

    /// Expects nothing more of `node`. That fails the job unless the node has done its part.
    fn lose(&mut self, now: Instant, node: NodeId, cause: String) {
        let Some(member) = self.roster.members.get_mut(&node) else { return };
        member.gone = true;
        let link = member.link;
        if member.standing != Standing::Left && matches!(self.stage, Stage::Running) {
            let cause = format!("{cause} ({})", member.hello.process);
            self.end(now, Err(Failure::Lost { node, cause }));
        }
        if let Some(link) = link {
            self.disconnect(now, link);
            self.actions.push(Action::Close(link));
        }
    }

    fn ask(&mut self, now: Instant, node: NodeId, id: u64, ask: Ask) {
        let (Stage::Running, Role::Worker) = (&self.stage, node.role) else { return };
        let answer = match ask {
            Ask::Register { call, specs } => {
                let refusal = self.registry.register(now, node.rank, id, call, specs).err();
                refusal.map(|error| Answer::Refused(error.to_string()))
            }
            Ask::Publish(ids) => {
                self.registry.publish(node.rank, &ids);
                Some(Answer::Done)
            }
            Ask::Withdraw { ids, reason } => {
                self.registry.withdraw(node.rank, &ids, reason);
                Some(Answer::Done)
            }
            Ask::Barrier(number) => {
                self.barrier.arrive(now, node.rank, id, number);
                None
            }
            Ask::Leaving => self.advance(now, node, Standing::Leaving),
            Ask::Left => self.advance(now, node, Standing::Left),
            Ask::Fail(_) | Ask::ListKeys { .. } => None,
        };

        let present = self.roster.present_workers();
        let mut answers = self.registry.settle(present.first().copied());
        answers.extend(
            self.barrier.release(&present).into_iter().map(|(rank, id)| (rank, id, Answer::Done)),
        );
        answers.extend(answer.map(|answer| (node.rank, id, answer)));
        if self.roster.of_role(Role::Worker).all(|(_, worker)| worker.standing == Standing::Left) {
            self.end(now, Ok(()));
        }
        for (rank, id, answer) in answers {
            self.progress_at = now;
            self.send(NodeId::worker(rank), ToNode::Answer { id, answer });
        }
    }

    fn advance(&mut self, now: Instant, node: NodeId, standing: Standing) -> Option<Answer> {
        let member = self.roster.members.get_mut(&node)?;
        member.standing = member.standing.max(standing);
        member.closing_since.get_or_insert(now);
        Some(Answer::Done)
    }

    fn tick(&mut self, now: Instant) {
        self.pulse = None;
        let expected = self.roster.members.iter().filter(|(_, member)| !member.gone);
        let overdue: Vec<_> = expected
            .filter_map(|(&node, member)| {
                Some((node, member.overdue(now, self.heartbeats.timeout)?))
            })
            .collect();
        for (node, cause) in overdue {
            self.lose(now, node, cause);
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
            Stage::Running | Stage::Ended { .. } => {}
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
        self.stage = Stage::Ended { result, at: now };
        self.announce();
    }

    fn announce(&mut self) {
        for node in self.roster.ranks() {
            self.send(node, ToNode::View(self.view(node)));
        }
        let view = ToNode::View(self.view(NodeId::READER));
        self.actions.extend(self.readers.iter().map(|&link| Action::Send(link, view.clone())));
    }

    fn send(&mut self, node: NodeId, message: ToNode) {
        let link = self.roster.members.get(&node).and_then(|member| member.link);
        self.actions.extend(link.map(|link| Action::Send(link, message)));
    }

    fn view(&self, node: NodeId) -> View {
        match &self.stage {
            Stage::Forming => View::Forming { missing: self.roster.missing().collect() },
            Stage::Running => View::Running(Job {
                id: self.job,
                rank: node.rank,
                epoch: 0,
                generation: 0,
                workers: self
                    .roster
                    .of_role(Role::Worker)
                    .map(|(_, worker)| worker.hello.incarnation)
                    .collect(),
                servers: self
                    .roster
                    .of_role(Role::Server)
                    .map(|(_, server)| server.hello.address.clone())
                    .collect(),
                heartbeats: self.heartbeats,
            }),
            Stage::Ended { result: Ok(()), .. } => View::Finished,
            Stage::Ended { result: Err(failure), .. } => View::Failed(failure.clone()),
        }
    }

    fn pulse(&mut self, now: Instant) -> Pulse {
        let pulse = self.pulse.take().unwrap_or_else(|| Pulse {
            idle: now - self.progress_at,
            waits: self.waits(now),
            silent: self.silent(now),
        });
        self.pulse.insert(pulse).clone()
    }

    /// The nodes that have missed a heartbeat, and for how long each has been silent.
    pub(crate) fn silent(&self, now: Instant) -> Vec<(NodeId, Duration)> {
        let expected =
            self.roster.members.iter().filter(|(_, member)| member.standing != Standing::Left);
        let silences = expected.map(|(&node, member)| (node, now - member.heard_at));
        silences.filter(|(_, silence)| *silence > 2 * self.heartbeats.interval).collect()
    }

    /// Who waits for whom in the whole job, longest first.
    fn waits(&self, now: Instant) -> Vec<Wait> {
        let present = self.roster.present_workers();
        let reported = |role| {
            let members =
                self.roster.of_role(role).filter(|(_, member)| member.standing != Standing::Left);
            members.flat_map(|(_, member)| member.activity.waits.iter().cloned())
        };
        let mut waits: Vec<_> = self.barrier.wait(now, &present).into_iter().collect();
        waits
            .extend(present.first().into_iter().flat_map(|&owner| self.registry.waits(now, owner)));
        waits.extend(reported(Role::Server));
        // A worker knows only that its server has not answered, and the server may know why.
        let is_explained = |node: &NodeId| waits.iter().any(|wait| wait.waiting.contains(node));
        let unexplained: Vec<_> =
            reported(Role::Worker).filter(|wait| !wait.waiting.iter().any(is_explained)).collect();
        waits.extend(unexplained);
        waits.extend(self.roster.wait_at_close(now));

        waits.sort_by_key(|wait| Reverse(wait.duration));
        let mut seen = std::collections::HashSet::new();
        waits.retain(|wait| seen.insert((wait.waiting.clone(), wait.awaited.clone())));
        waits.truncate(Wait::MAX_LISTED);
        waits
    }
}
