//! The clock and the processes, in place of the drivers.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill::{Config, Context, Error, NodeId, Result, Role};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::NodeConfig;
use gradmill_net::member::{self, Member, Notice};
use gradmill_proto::control::{ToNode, ToScheduler};
use gradmill_proto::data::BucketId;
use gradmill_proto::job::JobView;
use gradmill_scheduler::{self as scheduler, Link, Scheduler};
use gradmill_server::{self as server, Pools, Server, ShardEvent};
use gradmill_worker::client::{self, Client};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::blocking::Blocking;
use crate::faults::Faults;
use crate::garbling::GARBLED_TIME;
use crate::network::{Dialler, MAX_DELAY, Purpose, Route};
use crate::parts::Sharer;
use crate::program::{Plan, Program, Script};
use crate::steps::{StepPlan, Stepper};
use crate::tables::{Streamer, TablePlan};
use crate::{collectives, reader};

pub const TICK: Duration = Duration::from_millis(100);
const TIMEOUT_SECONDS: u64 = 20;

/// What goes wrong beyond the network.
#[derive(Debug, Clone, Copy)]
pub enum Mishap {
    None,
    Deadlock,
    Loss {
        victim: NodeId,
        at: Duration,
        frozen: bool,
    },
    /// See [`crate::faults`].
    Chaos {
        is_replicated: bool,
    },
}

#[derive(Debug)]
pub struct Outcome {
    pub mishap: Mishap,
    pub policy: OnWorkerLoss,
    pub started: bool,
    /// In chaos: the victim, whether it was killed or only cut off, and when.
    pub strikes: Vec<(NodeId, bool, Duration)>,
    /// In chaos, this leaves out the errors of victims, and of those that came after the end.
    pub exits: BTreeMap<NodeId, Result<()>>,
    pub workers_done_at: Duration,
    /// How many servers have moved all their shards away, and exited.
    pub drained: u32,
    /// Of the time and the kind of everything that happened.
    pub fingerprint: u64,
}

#[derive(Debug, Clone)]
pub enum Input {
    Scheduler(scheduler::Event),
    Member(member::Event),
    Server(server::Event),
    Client(client::Event),
}

impl Input {
    pub fn shard(number: u32, event: ShardEvent) -> Self {
        Self::Server(server::Event::Shard(number, event))
    }
}

#[derive(Clone)]
pub enum Happening {
    /// Within the process of this number.
    Within(NodeId, u64, Input),
    /// A message, which is lost if its connection has been cut by then.
    Over(Link, NodeId, Input),
    Dial(Route),
    Cut(Link),
    Tick,
    Start(NodeId),
    Strike(NodeId, bool),
    Chaos,
    Heal,
}

pub struct World {
    pub rng: ChaCha8Rng,
    origin: Instant,
    pub time: Duration,
    /// By time, then in the order of scheduling.
    pub agenda: BTreeMap<(Duration, u64), Happening>,
    pub serial: u64,
    cuts_per_tick: f64,
    /// Whether servers join and drain.
    pub is_resized: bool,
    /// See [`crate::garbling`]. Any result is then right, and only a panic is wrong.
    pub is_garbled: bool,
    pub plan: Arc<Plan>,
    pub configs: BTreeMap<NodeId, NodeConfig>,
    /// The processes that run, each with its incarnation.
    pub lives: BTreeMap<NodeId, u64>,
    pub faults: Faults,
    pub routes: BTreeMap<Dialler, Route>,
    pub links: BTreeMap<Link, Route>,
    pub swallowed: Vec<Link>,
    pub scheduler: Scheduler,
    members: BTreeMap<NodeId, Member>,
    pub servers: BTreeMap<u32, Server>,
    pub workers: BTreeMap<u32, (Client, Box<dyn Script>)>,
    /// As each worker was first told it.
    pub jobs: BTreeMap<u32, JobView>,
    /// By server and bucket: when its latest work ends, as that of one bucket keeps its order.
    pub busy_until: BTreeMap<(u32, BucketId), Duration>,
    /// Likewise for saves, by server and shard.
    pub saving_until: BTreeMap<(u32, u32), Duration>,
    /// By shard and worker.
    pub commands_run: BTreeMap<(u32, u32), u8>,
    pub outcome: Outcome,
}

impl World {
    pub fn new(seed: u64, is_chaos: bool) -> Self {
        let (mut rng, origin) = (ChaCha8Rng::seed_from_u64(seed), Instant::now());
        let (workers, servers) = (rng.random_range(1..=4), rng.random_range(1..=3));
        let mut config = Config::default()
            .for_one_host(1, workers, servers)
            .with("GRADMILL_THREADS", [1, 1, 2][rng.random_range(0..3)])
            .with("GRADMILL_TIMEOUT", TIMEOUT_SECONDS);
        let is_replicated = is_chaos && servers > 1;
        let policy = is_chaos.then(|| {
            [OnWorkerLoss::Fail, OnWorkerLoss::Wait, OnWorkerLoss::Continue][rng.random_range(0..3)]
        });
        if let Some(policy) = policy.filter(|&policy| is_replicated || policy != OnWorkerLoss::Fail)
        {
            config = config
                .with("GRADMILL_ON_WORKER_LOSS", policy)
                .with("GRADMILL_REPLICAS", 1 + u32::from(is_replicated))
                .with("PS_HEARTBEAT_TIMEOUT", 3);
        }
        let max_servers = (is_chaos && rng.random_bool(0.5)).then(|| rng.random_range(servers..=4));
        if let Some(max_servers) = max_servers {
            config = config.with("GRADMILL_MAX_SERVERS", max_servers);
        }
        let nodes = (0..max_servers.unwrap_or(servers))
            .map(NodeId::server)
            .chain((0..workers).map(NodeId::worker));
        let nodes = Vec::from_iter(nodes.chain([NodeId::SCHEDULER]));
        let own = |node: NodeId| NodeConfig {
            rank: Some(node.rank),
            ..config.for_role(node.role).unwrap()
        };

        let plan = Arc::new(Plan::new(workers, policy, &mut rng));
        let (victim, at) = (
            nodes[rng.random_range(0..nodes.len())],
            Duration::from_millis(rng.random_range(0..2000)),
        );
        let mishap = match rng.random_bool(0.5) {
            _ if is_replicated || plan.policy != OnWorkerLoss::Fail => {
                Mishap::Chaos { is_replicated }
            }
            _ if plan.deadlock => Mishap::Deadlock,
            true if !is_chaos => Mishap::Loss { victim, at, frozen: rng.random() },
            _ => Mishap::None,
        };
        let (started, strikes, exits, workers_done_at, fingerprint) = Default::default();
        Self {
            outcome: Outcome {
                mishap,
                policy: plan.policy,
                started,
                strikes,
                exits,
                workers_done_at,
                fingerprint,
                drained: 0,
            },
            is_resized: max_servers.is_some(),
            scheduler: Scheduler::new(&own(NodeId::SCHEDULER), 1, origin).unwrap(),
            cuts_per_tick: [0.0, 0.05, 0.3][rng.random_range(0..3)],
            is_garbled: false,
            configs: nodes.into_iter().map(|node| (node, own(node))).collect(),
            rng,
            origin,
            plan,
            time: Duration::ZERO,
            agenda: BTreeMap::new(),
            serial: 0,
            lives: BTreeMap::new(),
            faults: Faults::default(),
            routes: BTreeMap::new(),
            links: BTreeMap::new(),
            swallowed: Vec::new(),
            members: BTreeMap::new(),
            servers: BTreeMap::new(),
            workers: BTreeMap::new(),
            jobs: BTreeMap::new(),
            busy_until: BTreeMap::new(),
            saving_until: BTreeMap::new(),
            commands_run: BTreeMap::new(),
        }
    }

    /// Has the workers train in steps, rather than in rounds.
    pub fn in_steps(mut self) -> Self {
        let plan = Arc::get_mut(&mut self.plan).unwrap();
        plan.steps = Some(StepPlan::new(plan.rounds.len() as u32, &mut self.rng));
        self.without_deadlock()
    }

    /// Has the workers share the parts of steps. In one job of four, a reader follows them. A job
    /// that goes on without lost workers may start with only some of its workers.
    pub fn in_parts(mut self) -> Self {
        if self.plan.policy == OnWorkerLoss::Continue {
            let all = self.plan.rounds.len() as u32;
            let first = self.rng.random_range(1..=all);
            for config in self.configs.values_mut() {
                (config.num_workers, config.max_workers) = (Some(first), Some(all));
            }
        }
        if self.rng.random_ratio(1, 4) {
            let worker = self.configs[&NodeId::worker(0)].clone();
            self.configs
                .insert(NodeId::READER, NodeConfig { is_reader: true, rank: None, ..worker });
        }
        Arc::get_mut(&mut self.plan).unwrap().has_parts = true;
        self.without_deadlock()
    }

    /// Has the workers make collectives, and nothing else.
    pub fn in_groups(mut self) -> Self {
        let plan = Arc::get_mut(&mut self.plan).unwrap();
        plan.collectives = collectives::draw(plan.rounds.len() as u32, &mut self.rng);
        self.without_deadlock()
    }

    /// Has the workers push a stream of ids to a table. None of them can be replaced.
    pub fn with_table_stream(mut self) -> Self {
        let plan = Arc::get_mut(&mut self.plan).unwrap();
        plan.table_stream = Some(TablePlan::new(plan.rounds.len() as u32, &mut self.rng));
        self.without_deadlock()
    }

    fn without_deadlock(mut self) -> Self {
        if matches!(self.outcome.mishap, Mishap::Deadlock) {
            self.outcome.mishap = Mishap::None;
        }
        self
    }

    /// Runs until every process has ended.
    pub fn run(mut self) -> Outcome {
        self.at(Duration::ZERO, Happening::Tick);
        for (node, config) in self.configs.clone() {
            let is_extra = node.role == Role::Server && Some(node.rank) >= config.num_servers;
            if node.role == Role::Worker && Some(node.rank) >= config.num_workers {
                let later = Duration::from_millis(self.rng.random_range(0..2000));
                self.at(later, Happening::Start(node));
            } else if !is_extra || self.rng.random_bool(0.2) {
                self.start(node);
            }
        }
        if let Mishap::Loss { victim, at, frozen } = self.outcome.mishap {
            self.at(at, Happening::Strike(victim, frozen));
        }
        let mut history = DefaultHasher::new();
        while !(self.lives.is_empty() || self.is_garbled && self.time > GARBLED_TIME) {
            let ((time, serial), happening) = self.agenda.pop_first().unwrap();
            let last_strike = self.outcome.strikes.last().map_or(Duration::ZERO, |(.., at)| *at);
            let for_ever = last_strike + Duration::from_secs(3 * TIMEOUT_SECONDS);
            assert!(time < for_ever, "{:?} wait for ever: {:?}", self.lives, self.outcome);
            (time, serial, std::mem::discriminant(&happening)).hash(&mut history);
            self.time = time;
            self.happen(happening);
        }
        format!("{:?}", self.outcome).hash(&mut history);
        Outcome { fingerprint: history.finish(), ..self.outcome }
    }

    /// The ranks and scripts of the workers that have joined, without the reader.
    pub fn trainers(&self) -> impl Iterator<Item = (u32, &dyn Script)> {
        self.workers.range(..NodeId::READER.rank).map(|(&rank, (_, script))| (rank, &**script))
    }

    pub fn now(&self) -> Instant {
        self.origin + self.time
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Within(node, life, input) if self.lives.get(&node) == Some(&life) => {
                self.step(node, input)
            }
            Happening::Within(..) => {}
            Happening::Over(link, to, input) => self.deliver(link, to, input),
            Happening::Dial(route) => self.dial(route),
            Happening::Cut(link) => self.cut(link),
            Happening::Tick => self.tick(),
            Happening::Start(node) if self.lives.contains_key(&node) => {}
            Happening::Start(node)
                if node == NodeId::SCHEDULER || self.scheduler.verdict().is_none() =>
            {
                self.start(node)
            }
            Happening::Start(_) => {}
            Happening::Strike(victim, frozen) => {
                self.faults.frozen = (frozen && self.lives.contains_key(&victim)).then_some(victim);
                self.stop(victim);
            }
            Happening::Chaos => self.strike_at_random(),
            Happening::Heal => self.heal(),
        }
    }

    fn tick(&mut self) {
        self.at(self.time + TICK, Happening::Tick);
        for node in Vec::from_iter(self.lives.keys().copied()) {
            self.step(node, Input::Member(member::Event::Tick));
            self.step(
                node,
                match node.role {
                    Role::Scheduler => Input::Scheduler(scheduler::Event::Tick),
                    Role::Server => Input::Server(server::Event::Tick),
                    Role::Worker => Input::Client(client::Event::Tick),
                },
            );
        }
        for link in Vec::from_iter(self.links.keys().copied()) {
            if self.rng.random_bool(self.cuts_per_tick) {
                self.soon(Happening::Cut(link));
            }
        }
        self.plan_a_strike();
        self.resize_at_random();
    }

    fn start(&mut self, node: NodeId) {
        let (life, config, now) = (self.rng.random(), &self.configs[&node], self.now());
        self.lives.insert(node, life);
        self.outcome.exits.extract_if(node..=node, |_, exit| exit.is_ok()).for_each(drop);
        if node == NodeId::SCHEDULER {
            self.scheduler = Scheduler::new(config, life, now).unwrap();
        } else {
            self.members
                .insert(node, Member::new(config, life, node.rank.to_string(), String::new(), now));
            self.route((node, Purpose::Session), Some((NodeId::SCHEDULER, None)));
        }
    }

    /// The connections of a dead process close at once; those of a frozen one when a ping fails.
    pub fn stop(&mut self, node: NodeId) {
        self.lives.remove(&node);
        self.routes.retain(|(from, _), _| *from != node);
        match node.role {
            Role::Server => drop(self.servers.remove(&node.rank)),
            Role::Worker => drop(self.workers.remove(&node.rank)),
            Role::Scheduler => {}
        }
        let after =
            if self.faults.frozen == Some(node) { Duration::from_secs(15) } else { MAX_DELAY };
        let theirs =
            self.links.iter().filter(|(_, route)| [route.dialler.0, route.to].contains(&node));
        for link in Vec::from_iter(theirs.map(|(link, _)| *link)) {
            self.at(self.time + after, Happening::Cut(link));
        }
        let has_ended_well = matches!(self.outcome.exits.get(&node), Some(Ok(())));
        if matches!(self.outcome.mishap, Mishap::Chaos { .. })
            && !has_ended_well
            && self.scheduler.verdict().is_none()
        {
            let pause =
                2 * MAX_DELAY + Duration::from_secs(4).mul_f64(self.rng.random::<f64>().powi(4));
            self.at(self.time + pause, Happening::Start(node));
        }
    }

    pub fn exit(&mut self, node: NodeId, result: Result<()>) {
        let Some(life) = self.lives.get(&node) else { return };
        if node == NodeId::READER {
            return self.stop(node);
        }
        let is_late = matches!(result, Err(Error::Refused { .. }))
            || !(node == NodeId::SCHEDULER || self.has_joined(node));
        // One that a victim accuses may be given up in its place.
        let is_blamed = node.role == Role::Server && matches!(result, Err(Error::Expelled { .. }));
        let is_excused = node != NodeId::SCHEDULER
            && (self.faults.victims.contains(life) || is_late || is_blamed);
        let is_running = self.scheduler.verdict().is_none();
        self.outcome.drained +=
            u32::from(node.role == Role::Server && is_running && result.is_ok());
        let is_chaos = matches!(self.outcome.mishap, Mishap::Chaos { .. });
        if result.is_ok() || !(is_excused && (is_chaos || self.is_resized)) {
            self.outcome.exits.insert(node, result);
        }
        if node.role == Role::Worker {
            self.outcome.workers_done_at = self.time;
        }
        self.stop(node);
    }

    fn has_joined(&self, node: NodeId) -> bool {
        match node.role {
            Role::Server => self.servers.contains_key(&node.rank),
            _ => self.workers.contains_key(&node.rank),
        }
    }

    pub fn later(&mut self, time: Duration, node: NodeId, input: Input) {
        if let Some(&life) = self.lives.get(&node) {
            self.at(time, Happening::Within(node, life, input));
        }
    }

    pub fn step(&mut self, node: NodeId, input: Input) {
        match input {
            _ if !self.lives.contains_key(&node) => {}
            Input::Scheduler(event) => self.step_scheduler(event),
            Input::Member(event) => self.step_member(node, event),
            Input::Server(event) => self.step_server(node, event),
            Input::Client(event) => self.step_client(node, event),
        }
    }

    fn step_scheduler(&mut self, event: scheduler::Event) {
        for action in self.scheduler.step(self.now(), event) {
            match action {
                scheduler::Action::Send(link, message) => {
                    let Some(node) = self.links.get(&link).map(|route| route.dialler.0) else {
                        continue;
                    };
                    // An answer relies on the records that were sent before it.
                    let is_ordered = matches!(message, ToNode::Keep(_));
                    let input = Input::Member(member::Event::Received(message));
                    match is_ordered {
                        true => self.deliver(link, node, input),
                        false => self.send(Some(link), node, |_| input),
                    }
                }
                scheduler::Action::Close(link) => {
                    self.at(self.time + MAX_DELAY, Happening::Cut(link))
                }
                scheduler::Action::Exit(result) => {
                    self.exit(NodeId::SCHEDULER, result.map_err(Into::into))
                }
            }
        }
    }

    fn step_member(&mut self, node: NodeId, event: member::Event) {
        let (now, mut actions) = (self.now(), Vec::new());
        if let Some(member) = self.members.get_mut(&node) {
            member.step(now, event, &mut actions);
        }
        for action in actions {
            let link = self.link(|route| route.dialler == (node, Purpose::Session));
            let received =
                |message, link| Input::Scheduler(scheduler::Event::Received(link, message));
            match action {
                // Nothing passes the message that opens a stream.
                member::Action::Send(hello @ ToScheduler::Hello(_)) => {
                    self.deliver(link.unwrap(), NodeId::SCHEDULER, received(hello, link.unwrap()))
                }
                member::Action::Send(message) => {
                    self.send(link, NodeId::SCHEDULER, |link| received(message, link))
                }
                member::Action::Pause(_) => {
                    self.route((node, Purpose::Session), Some((NodeId::SCHEDULER, None)))
                }
                member::Action::Notify(notice) => self.notify(node, notice),
            }
        }
    }

    fn notify(&mut self, node: NodeId, notice: Notice) {
        let (now, config, rank) = (self.now(), &self.configs[&node], node.rank);
        match (notice, node.role) {
            // The world knows its nodes by their ranks.
            (Notice::Started(job), _) if self.is_garbled && job.rank != rank => self.stop(node),
            (Notice::Started(job), Role::Server) => {
                // Threads share nothing but a budget, so one stands for them all.
                let (cpu, pool) = (Context::Cpu.device().unwrap(), [Pools::default()]);
                self.servers
                    .insert(rank, Server::for_threads(config, &job, cpu, &pool, now).remove(0));
                self.step_server(node, server::Event::Tick);
            }
            (Notice::Started(job), _) => {
                self.outcome.started = true;
                let program: Box<dyn Script> = match self.plan.steps {
                    Some(_) => Box::new(Stepper::new(self.plan.clone(), &job, &mut self.rng)),
                    None if node == NodeId::READER => {
                        Box::new(Blocking::new(self.is_garbled, |line| {
                            reader::follow(line, self.plan.clone())
                        }))
                    }
                    None if self.plan.has_parts => {
                        Box::new(Blocking::new(self.is_garbled, |line| {
                            Sharer::run(line, self.plan.clone(), job.clone())
                        }))
                    }
                    None if !self.plan.collectives.is_empty() => {
                        Box::new(collectives::Member::new(self.plan.clone(), &job, &mut self.rng))
                    }
                    None if self.plan.table_stream.is_some() => {
                        Box::new(Streamer::new(self.plan.clone(), &job))
                    }
                    None => Box::new(Program::new(self.plan.clone(), &job, &mut self.rng)),
                };
                let client = Client::new(config, &job, now).with_holds_from(self.lives[&node]);
                self.workers.insert(rank, (client, program));
                self.jobs.insert(rank, job);
                self.step_client(node, client::Event::Tick);
            }
            (Notice::Ended(result), _) if !self.has_joined(node) => self.exit(node, result),
            (notice, Role::Server) => self.step(node, Input::Server(server::Event::Notice(notice))),
            (notice, _) => self.step(node, Input::Client(client::Event::Notice(notice))),
        }
    }
}
