//! The simulation's event loop. It keeps the clock, and starts, steps and stops the processes.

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
use crate::parts::PartsScript;
use crate::program::{Plan, RoundScript, Script};
use crate::steps::{StepPlan, StepScript};
use crate::tables::{TablePlan, TableScript};
use crate::{collectives, reader};

pub const TICK: Duration = Duration::from_millis(100);
const TIMEOUT_SECONDS: u64 = 20;

/// What goes wrong in a run, in addition to the unreliable network.
#[derive(Debug, Clone, Copy)]
pub enum Scenario {
    None,
    /// The workers wait for each other, and the job must report that.
    Deadlock,
    /// One node dies or freezes in a job that is not meant to survive it.
    Loss {
        victim: NodeId,
        at: Duration,
        frozen: bool,
    },
    /// Nodes are lost again and again, and the job must survive. See [`crate::faults`].
    Chaos {
        is_replicated: bool,
    },
}

/// What happened in one run.
#[derive(Debug)]
pub struct Outcome {
    pub scenario: Scenario,
    pub policy: OnWorkerLoss,
    /// Whether any worker has joined the job.
    pub started: bool,
    /// The faults of [`Scenario::Chaos`]. Each has its victim, whether the victim was killed rather
    /// than partitioned, and its time.
    pub faults: Vec<(NodeId, bool, Duration)>,
    /// How each node has exited. In chaos, or if servers join and drain, expected errors are left
    /// out, such as those of victims and of processes that came after the job's end.
    pub exits: BTreeMap<NodeId, Result<()>>,
    pub workers_done_at: Duration,
    /// How many servers have moved all their shards away, and exited.
    pub drained: u32,
    /// A hash of the time and kind of every event, and of the other fields.
    pub fingerprint: u64,
}

/// An event for one of a node's state machines.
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

/// An entry in the simulation's queue.
#[derive(Clone)]
pub enum Event {
    /// An input that arises within a process. It is dropped unless this incarnation is still
    /// running.
    Local(NodeId, u64, Input),
    /// A message, which is lost if its connection has been cut by then.
    Message(Link, NodeId, Input),
    Dial(Route),
    Cut(Link),
    Tick,
    Start(NodeId),
    /// Kills a node or, if the flag is set, freezes it.
    LoseNode(NodeId, bool),
    /// Kills or partitions a random node.
    RandomFault,
    /// Ends the partition.
    Heal,
}

/// One simulated job, with its nodes, its network and its clock.
pub struct World {
    pub rng: ChaCha8Rng,
    /// The instant that the state machines see at simulated time zero.
    origin: Instant,
    pub time: Duration,
    /// The pending events, ordered by time and then by the order in which they were scheduled.
    pub queue: BTreeMap<(Duration, u64), Event>,
    /// A counter that numbers events, routes and connections.
    pub serial: u64,
    /// The probability that a given connection is cut in one tick.
    cuts_per_tick: f64,
    /// Whether servers join and drain.
    pub is_resized: bool,
    /// Whether messages are corrupted, see [`crate::garbling`]. Any result is then accepted, and
    /// only a panic fails the test.
    pub is_garbled: bool,
    pub plan: Arc<Plan>,
    pub configs: BTreeMap<NodeId, NodeConfig>,
    /// The nodes that are running, each with its incarnation.
    pub running: BTreeMap<NodeId, u64>,
    pub faults: Faults,
    pub routes: BTreeMap<Dialler, Route>,
    /// The open connections.
    pub links: BTreeMap<Link, Route>,
    /// The connections that have dropped a message in a partition. They are cut when it heals.
    pub lossy_links: Vec<Link>,
    pub scheduler: Scheduler,
    members: BTreeMap<NodeId, Member>,
    pub servers: BTreeMap<u32, Server>,
    pub workers: BTreeMap<u32, (Client, Box<dyn Script>)>,
    /// Each worker's view of the job at the time when it joined.
    pub jobs: BTreeMap<u32, JobView>,
    /// For each server and bucket, the time at which its latest computation ends. The computations
    /// of one bucket must end in order.
    pub busy_until: BTreeMap<(u32, BucketId), Duration>,
    /// For each server and shard, the time at which its latest save reaches its last milestone.
    pub saving_until: BTreeMap<(u32, u32), Duration>,
    /// The number of commands that have run, by shard and worker.
    pub commands_run: BTreeMap<(u32, u32), u8>,
    pub outcome: Outcome,
}

impl World {
    /// Draws a job whose workers train in rounds. With `is_chaos`, the job gets random settings for
    /// fault tolerance, and faults that those settings must survive.
    pub fn new(seed: u64, is_chaos: bool) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let origin = Instant::now();
        let workers = rng.random_range(1..=4);
        let servers = rng.random_range(1..=3);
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
        let victim = nodes[rng.random_range(0..nodes.len())];
        let at = Duration::from_millis(rng.random_range(0..2000));
        let has_loss = rng.random_bool(0.5);
        let scenario = if is_replicated || plan.policy != OnWorkerLoss::Fail {
            Scenario::Chaos { is_replicated }
        } else if plan.deadlock {
            Scenario::Deadlock
        } else if has_loss && !is_chaos {
            Scenario::Loss { victim, at, frozen: rng.random() }
        } else {
            Scenario::None
        };
        Self {
            outcome: Outcome {
                scenario,
                policy: plan.policy,
                started: false,
                faults: Vec::new(),
                exits: BTreeMap::new(),
                workers_done_at: Duration::ZERO,
                fingerprint: 0,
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
            queue: BTreeMap::new(),
            serial: 0,
            running: BTreeMap::new(),
            faults: Faults::default(),
            routes: BTreeMap::new(),
            links: BTreeMap::new(),
            lossy_links: Vec::new(),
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
                config.num_workers = Some(first);
                config.max_workers = Some(all);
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

    /// Has the workers push a stream of ids to a table. Their script does not support replacement.
    pub fn with_table_stream(mut self) -> Self {
        let plan = Arc::get_mut(&mut self.plan).unwrap();
        plan.table_stream = Some(TablePlan::new(plan.rounds.len() as u32, &mut self.rng));
        self.without_deadlock()
    }

    fn without_deadlock(mut self) -> Self {
        if matches!(self.outcome.scenario, Scenario::Deadlock) {
            self.outcome.scenario = Scenario::None;
        }
        self
    }

    /// Runs until every process has ended.
    pub fn run(mut self) -> Outcome {
        self.at(Duration::ZERO, Event::Tick);
        for (node, config) in self.configs.clone() {
            let is_extra = node.role == Role::Server && Some(node.rank) >= config.num_servers;
            if node.role == Role::Worker && Some(node.rank) >= config.num_workers {
                let later = Duration::from_millis(self.rng.random_range(0..2000));
                self.at(later, Event::Start(node));
            } else if !is_extra || self.rng.random_bool(0.2) {
                self.start(node);
            }
        }
        if let Scenario::Loss { victim, at, frozen } = self.outcome.scenario {
            self.at(at, Event::LoseNode(victim, frozen));
        }
        let mut history = DefaultHasher::new();
        while !(self.running.is_empty() || self.is_garbled && self.time > GARBLED_TIME) {
            let ((time, serial), event) = self.queue.pop_first().unwrap();
            let last_fault = self.outcome.faults.last().map_or(Duration::ZERO, |(.., at)| *at);
            let deadline = last_fault + Duration::from_secs(3 * TIMEOUT_SECONDS);
            assert!(time < deadline, "{:?} wait for ever: {:?}", self.running, self.outcome);
            (time, serial, std::mem::discriminant(&event)).hash(&mut history);
            self.time = time;
            self.dispatch(event);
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

    fn dispatch(&mut self, event: Event) {
        match event {
            Event::Local(node, incarnation, input)
                if self.running.get(&node) == Some(&incarnation) =>
            {
                self.step(node, input)
            }
            Event::Local(..) => {}
            Event::Message(link, to, input) => self.deliver(link, to, input),
            Event::Dial(route) => self.dial(route),
            Event::Cut(link) => self.cut(link),
            Event::Tick => self.tick(),
            Event::Start(node) if self.running.contains_key(&node) => {}
            Event::Start(node)
                if node == NodeId::SCHEDULER || self.scheduler.verdict().is_none() =>
            {
                self.start(node)
            }
            Event::Start(_) => {}
            Event::LoseNode(victim, frozen) => {
                self.faults.frozen =
                    (frozen && self.running.contains_key(&victim)).then_some(victim);
                self.stop(victim);
            }
            Event::RandomFault => self.inject_fault(),
            Event::Heal => self.heal(),
        }
    }

    fn tick(&mut self) {
        self.at(self.time + TICK, Event::Tick);
        for node in Vec::from_iter(self.running.keys().copied()) {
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
                self.soon(Event::Cut(link));
            }
        }
        self.schedule_fault();
        self.resize_at_random();
    }

    fn start(&mut self, node: NodeId) {
        let incarnation = self.rng.random();
        let config = &self.configs[&node];
        let now = self.now();
        self.running.insert(node, incarnation);
        if matches!(self.outcome.exits.get(&node), Some(Ok(()))) {
            self.outcome.exits.remove(&node);
        }
        if node == NodeId::SCHEDULER {
            self.scheduler = Scheduler::new(config, incarnation, now).unwrap();
        } else {
            self.members.insert(
                node,
                Member::new(config, incarnation, node.rank.to_string(), String::new(), now),
            );
            self.route((node, Purpose::Session), Some((NodeId::SCHEDULER, None)));
        }
    }

    /// Stops a process and, in chaos, schedules its restart. The connections of a dead process
    /// close at once, whereas those of a frozen process close only when a ping fails.
    pub fn stop(&mut self, node: NodeId) {
        self.running.remove(&node);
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
            self.at(self.time + after, Event::Cut(link));
        }
        let has_ended_well = matches!(self.outcome.exits.get(&node), Some(Ok(())));
        if matches!(self.outcome.scenario, Scenario::Chaos { .. })
            && !has_ended_well
            && self.scheduler.verdict().is_none()
        {
            let pause =
                2 * MAX_DELAY + Duration::from_secs(4).mul_f64(self.rng.random::<f64>().powi(4));
            self.at(self.time + pause, Event::Start(node));
        }
    }

    /// Stops a process that exits by itself, and records its result unless that is an expected
    /// error.
    pub fn exit(&mut self, node: NodeId, result: Result<()>) {
        let Some(incarnation) = self.running.get(&node) else { return };
        if node == NodeId::READER {
            return self.stop(node);
        }
        let is_late = matches!(result, Err(Error::Refused { .. }))
            || !(node == NodeId::SCHEDULER || self.has_joined(node));
        // The scheduler may expel a healthy server that a victim has reported as unreachable.
        let is_blamed = node.role == Role::Server && matches!(result, Err(Error::Expelled { .. }));
        let is_excused = node != NodeId::SCHEDULER
            && (self.faults.victims.contains(incarnation) || is_late || is_blamed);
        let is_running = self.scheduler.verdict().is_none();
        self.outcome.drained +=
            u32::from(node.role == Role::Server && is_running && result.is_ok());
        let is_chaos = matches!(self.outcome.scenario, Scenario::Chaos { .. });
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

    /// Schedules an input for the node's current process.
    pub fn later(&mut self, time: Duration, node: NodeId, input: Input) {
        if let Some(&incarnation) = self.running.get(&node) {
            self.at(time, Event::Local(node, incarnation, input));
        }
    }

    /// Feeds an input to a node's state machine, and carries out the resulting actions.
    pub fn step(&mut self, node: NodeId, input: Input) {
        match input {
            _ if !self.running.contains_key(&node) => {}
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
                    // Records are delivered at once, because later answers rely on them.
                    let is_ordered = matches!(message, ToNode::Keep(_));
                    let input = Input::Member(member::Event::Received(message));
                    if is_ordered {
                        self.deliver(link, node, input);
                    } else {
                        self.send(Some(link), node, |_| input);
                    }
                }
                scheduler::Action::Close(link) => self.at(self.time + MAX_DELAY, Event::Cut(link)),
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
                // No message may overtake the one that opens a stream.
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

    /// Passes a notice from a node's session to its server or client, which is created when the job
    /// starts.
    fn notify(&mut self, node: NodeId, notice: Notice) {
        let now = self.now();
        let config = &self.configs[&node];
        let rank = node.rank;
        match (notice, node.role) {
            // The simulation identifies nodes by rank, so it cannot run one whose rank was garbled.
            (Notice::Started(job), _) if self.is_garbled && job.rank != rank => self.stop(node),
            (Notice::Started(job), Role::Server) => {
                // A server's threads share only a memory budget, so one state machine stands for
                // all of them.
                let cpu = Context::Cpu.device().unwrap();
                let pool = [Pools::default()];
                self.servers
                    .insert(rank, Server::for_threads(config, &job, cpu, &pool, now).remove(0));
                self.step_server(node, server::Event::Tick);
            }
            (Notice::Started(job), _) => {
                self.outcome.started = true;
                let script: Box<dyn Script> = match self.plan.steps {
                    Some(_) => Box::new(StepScript::new(self.plan.clone(), &job, &mut self.rng)),
                    None if node == NodeId::READER => {
                        Box::new(Blocking::new(self.is_garbled, |client| {
                            reader::follow(client, self.plan.clone())
                        }))
                    }
                    None if self.plan.has_parts => {
                        Box::new(Blocking::new(self.is_garbled, |client| {
                            PartsScript::run(client, self.plan.clone(), job.clone())
                        }))
                    }
                    None if !self.plan.collectives.is_empty() => Box::new(
                        collectives::CollectiveScript::new(self.plan.clone(), &job, &mut self.rng),
                    ),
                    None if self.plan.table_stream.is_some() => {
                        Box::new(TableScript::new(self.plan.clone(), &job))
                    }
                    None => Box::new(RoundScript::new(self.plan.clone(), &job, &mut self.rng)),
                };
                let client = Client::new(config, &job, now).with_holds_from(self.running[&node]);
                self.workers.insert(rank, (client, script));
                self.jobs.insert(rank, job);
                self.step_client(node, client::Event::Tick);
            }
            (Notice::Ended(result), _) if !self.has_joined(node) => self.exit(node, result),
            (notice, Role::Server) => self.step(node, Input::Server(server::Event::Notice(notice))),
            (notice, _) => self.step(node, Input::Client(client::Event::Notice(notice))),
        }
    }
}
