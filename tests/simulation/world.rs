//! The clock, the network and the processes, in place of the drivers.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill::{Config, Error, NodeId, Result, Role};
use gradmill_common::config::NodeConfig;
use gradmill_common::member::{self, Member, Notice};
use gradmill_common::net::Outage;
use gradmill_common::protocol::control::ToScheduler;
use gradmill_common::protocol::data::SliceId;
use gradmill_scheduler::{self as scheduler, Link, Scheduler};
use gradmill_server::{self as server, Server};
use gradmill_worker::client::{self, Client};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::program::{Plan, Program, TOO_LARGE};

const TICK: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_millis(40);
const TIMEOUT_SECONDS: u64 = 20;
const FOR_EVER: Duration = Duration::from_secs(3 * TIMEOUT_SECONDS);

/// What goes wrong beyond the network.
#[derive(Debug, Clone, Copy)]
pub enum Mishap {
    None,
    Deadlock,
    /// A frozen node keeps its connections open.
    Loss {
        victim: NodeId,
        at: Duration,
        frozen: bool,
    },
}

#[derive(Debug)]
pub struct Outcome {
    pub mishap: Mishap,
    pub started: bool,
    pub exits: BTreeMap<NodeId, Result<()>>,
    pub workers_done_at: Duration,
    /// Of the time and the kind of everything that happened.
    pub fingerprint: u64,
}

/// The node that dials, and the one that it dials.
type Pair = (NodeId, NodeId);

#[derive(Clone)]
enum Happening {
    Scheduler(scheduler::Event),
    Member(NodeId, member::Event),
    Server(u32, server::Event),
    Client(u32, client::Event),
    /// A message, which is lost if its connection has been cut by then.
    Over(Link, Box<Happening>),
    Dial(Pair),
    Cut(Link),
    Tick,
    Strike(NodeId, bool),
}

pub struct World {
    rng: ChaCha8Rng,
    origin: Instant,
    time: Duration,
    /// By time, then in the order of scheduling.
    agenda: BTreeMap<(Duration, u64), Happening>,
    serial: u64,
    cuts_per_tick: f64,
    plan: Arc<Plan>,
    configs: BTreeMap<NodeId, NodeConfig>,
    /// The processes that still run.
    alive: Vec<NodeId>,
    frozen: Option<NodeId>,
    links: BTreeMap<Link, Pair>,
    scheduler: Scheduler,
    members: BTreeMap<NodeId, Member>,
    servers: BTreeMap<u32, Server>,
    workers: BTreeMap<u32, (Client, Program)>,
    /// When each slice's latest job ends: those of one slice keep their order.
    busy_until: BTreeMap<(u32, SliceId), Duration>,
    /// By server and worker.
    commands_run: BTreeMap<(u32, u32), u8>,
    outcome: Outcome,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut rng, origin) = (ChaCha8Rng::seed_from_u64(seed), Instant::now());
        let (workers, servers) = (rng.random_range(1..=4), rng.random_range(1..=3));
        let config = Config::default()
            .for_one_host(1, workers, servers)
            .with("GRADMILL_TIMEOUT", TIMEOUT_SECONDS);
        let nodes = (0..servers).map(NodeId::server).chain((0..workers).map(NodeId::worker));
        let own = |node: NodeId| NodeConfig {
            rank: Some(node.rank),
            ..config.for_role(node.role).unwrap()
        };
        let configs: BTreeMap<_, _> = nodes.map(|node| (node, own(node))).collect();
        let member = |(&node, config)| {
            (node, Member::new(config, rng.random(), String::new(), String::new(), origin))
        };
        let members = configs.iter().map(member).collect();
        let alive: Vec<_> = configs.keys().copied().chain([NodeId::SCHEDULER]).collect();

        let plan = Arc::new(Plan::new(workers, &mut rng));
        let (victim, at) = (
            alive[rng.random_range(0..alive.len())],
            Duration::from_millis(rng.random_range(0..2000)),
        );
        let mishap = match rng.random_bool(0.5) {
            _ if plan.deadlock => Mishap::Deadlock,
            true => Mishap::Loss { victim, at, frozen: rng.random() },
            false => Mishap::None,
        };
        let outcome = Outcome {
            mishap,
            started: false,
            exits: BTreeMap::new(),
            workers_done_at: Duration::ZERO,
            fingerprint: 0,
        };
        let scheduler = Scheduler::new(&own(NodeId::SCHEDULER), 1, origin).unwrap();
        let cuts_per_tick = [0.0, 0.05, 0.3][rng.random_range(0..3)];
        let (time, agenda, serial, frozen, links, servers, workers, busy_until, commands_run) =
            Default::default();
        Self {
            rng,
            origin,
            time,
            agenda,
            serial,
            cuts_per_tick,
            plan,
            configs,
            alive,
            frozen,
            links,
            scheduler,
            members,
            servers,
            workers,
            busy_until,
            commands_run,
            outcome,
        }
    }

    /// Runs until every process has ended.
    pub fn run(mut self) -> Outcome {
        self.at(Duration::ZERO, Happening::Tick);
        for node in self.configs.keys().copied().collect::<Vec<_>>() {
            self.soon(Happening::Dial((node, NodeId::SCHEDULER)));
        }
        if let Mishap::Loss { victim, at, frozen } = self.outcome.mishap {
            self.at(at, Happening::Strike(victim, frozen));
        }
        let mut history = DefaultHasher::new();
        while !self.alive.is_empty() {
            let ((time, serial), happening) = self.agenda.pop_first().unwrap();
            assert!(time < FOR_EVER, "{:?} wait for ever: {:#?}", self.alive, self.outcome);
            (time, serial, std::mem::discriminant(&happening)).hash(&mut history);
            self.time = time;
            self.happen(happening);
        }
        format!("{:?}", self.outcome).hash(&mut history);
        Outcome { fingerprint: history.finish(), ..self.outcome }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Scheduler(event) => self.step_scheduler(event),
            Happening::Member(node, event) => self.step_member(node, event),
            Happening::Server(rank, event) => self.step_server(rank, event),
            Happening::Client(rank, event) => self.step_client(rank, event),
            Happening::Over(link, message) if self.links.contains_key(&link) => {
                self.happen(*message)
            }
            Happening::Over(..) => {}
            Happening::Dial(pair) => self.dial(pair),
            Happening::Cut(link) => self.cut(link),
            Happening::Tick => self.tick(),
            Happening::Strike(victim, frozen) => {
                self.frozen = (frozen && self.alive.contains(&victim)).then_some(victim);
                self.stop(victim);
            }
        }
    }

    fn tick(&mut self) {
        self.at(self.time + TICK, Happening::Tick);
        self.step_scheduler(scheduler::Event::Tick);
        for node in self.alive.clone() {
            self.step_member(node, member::Event::Tick);
            match node.role {
                Role::Server => self.step_server(node.rank, server::Event::Tick),
                Role::Worker => self.step_client(node.rank, client::Event::Tick),
                Role::Scheduler => {}
            }
        }
        for link in self.links.keys().copied().collect::<Vec<_>>() {
            if self.rng.random_bool(self.cuts_per_tick) {
                self.soon(Happening::Cut(link));
            }
        }
    }

    fn step_scheduler(&mut self, event: scheduler::Event) {
        if !self.alive.contains(&NodeId::SCHEDULER) {
            return;
        }
        for action in self.scheduler.step(self.origin + self.time, event) {
            match action {
                scheduler::Action::Send(link, message) => {
                    if let Some(&pair) = self.links.get(&link) {
                        self.send(pair, |_| {
                            Happening::Member(pair.0, member::Event::Received(message))
                        });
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
        let (pair, mut actions) = ((node, NodeId::SCHEDULER), Vec::new());
        if let Some(member) = self.members.get_mut(&node).filter(|_| self.alive.contains(&node)) {
            member.step(self.origin + self.time, event, &mut actions);
        }
        for action in actions {
            let received = |message| {
                move |link| Happening::Scheduler(scheduler::Event::Received(link, message))
            };
            match action {
                // Nothing passes the message that opens a stream.
                member::Action::Send(hello @ ToScheduler::Hello(_)) => {
                    self.happen(received(hello)(self.link(pair).unwrap()))
                }
                member::Action::Send(message) => self.send(pair, received(message)),
                member::Action::HangUp => unreachable!("no other scheduler takes the address"),
                member::Action::Notify(notice) => self.notify(node, notice),
            }
        }
    }

    fn notify(&mut self, node: NodeId, notice: Notice) {
        let (now, config, rank) = (self.origin + self.time, &self.configs[&node], node.rank);
        match (notice, node.role) {
            (Notice::Started(job), Role::Server) => drop(self.servers.insert(
                rank,
                Server::new(config, &job, gradmill::Context::Cpu.device().unwrap(), now),
            )),
            (Notice::Started(job), _) => {
                self.outcome.started = true;
                let program =
                    Program::new(self.plan.clone(), rank, job.num_servers(), &mut self.rng);
                self.workers.insert(rank, (Client::new(config, &job, now), program));
                (0..job.num_servers())
                    .for_each(|server| self.soon(Happening::Dial((node, NodeId::server(server)))));
            }
            (notice, Role::Server) if self.servers.contains_key(&rank) => {
                self.step_server(rank, server::Event::Notice(notice))
            }
            (notice, Role::Worker) if self.workers.contains_key(&rank) => {
                self.step_client(rank, client::Event::Notice(notice))
            }
            (Notice::Ended(result), _) => self.exit(node, result),
            (notice, _) => unreachable!("{notice:?} before the start"),
        }
    }

    fn step_server(&mut self, rank: u32, event: server::Event) {
        let node = NodeId::server(rank);
        let Some(machine) = self.servers.get_mut(&rank).filter(|_| self.alive.contains(&node))
        else {
            return;
        };
        for action in machine.step(self.origin + self.time, event).collect::<Vec<_>>() {
            match action {
                server::Action::Reply(worker, reply) => {
                    self.send((NodeId::worker(worker), node), |_| {
                        Happening::Client(worker, client::Event::Reply(rank, reply))
                    });
                }
                server::Action::Compute { slice, store, job, .. } => {
                    let done = self.time + self.delay();
                    let done = *self
                        .busy_until
                        .entry((rank, slice))
                        .and_modify(|busy| *busy = done.max(*busy))
                        .or_insert(done);
                    let computed = match job {
                        server::Job::Init { value, .. } if value[..] == TOO_LARGE.to_le_bytes() => {
                            Some(server::Computed::Created(Err("no room".into())))
                        }
                        job => store.run(job, None),
                    };
                    if let Some(computed) = computed {
                        self.at(
                            done,
                            Happening::Server(rank, server::Event::Computed(slice, computed)),
                        );
                    }
                }
                server::Action::StartGrace { slice, round, grace } => {
                    self.at(
                        self.time + grace,
                        Happening::Server(rank, server::Event::GraceOver { slice, round }),
                    );
                }
                server::Action::Command { worker, sequence, .. } => {
                    let runs = self
                        .commands_run
                        .entry((rank, worker))
                        .and_modify(|runs| *runs += 1)
                        .or_insert(1);
                    let result = Ok(vec![*runs].into());
                    self.soon(Happening::Server(
                        rank,
                        server::Event::Commanded { worker, sequence, result },
                    ));
                }
                server::Action::Checkpoint { .. } => unreachable!("no program saves"),
                server::Action::Member(event) => self.at(self.time, Happening::Member(node, event)),
                server::Action::Exit(result) => self.exit(node, result),
            }
        }
    }

    fn step_client(&mut self, rank: u32, event: client::Event) {
        let node = NodeId::worker(rank);
        let Some((machine, _)) = self.workers.get_mut(&rank).filter(|_| self.alive.contains(&node))
        else {
            return;
        };
        for action in machine.step(self.origin + self.time, event).collect::<Vec<_>>() {
            let slowest =
                self.workers.values().map(|(_, program)| program.barriers_reached).min().unwrap();
            let program = &mut self.workers.get_mut(&rank).unwrap().1;
            match action {
                client::Action::Send(server, request) => {
                    self.send((node, NodeId::server(server)), |_| {
                        Happening::Server(server, server::Event::Request(rank, request))
                    });
                }
                client::Action::Deliver { call, value, .. } => program.deliver(call, &value),
                client::Action::Finish(call, Ok(output)) => program.finish(call, output, slowest),
                client::Action::Finish(call, Err(Error::NotCreated { .. })) => program.refuse(call),
                client::Action::Finish(_, Err(error)) => return self.exit(node, Err(error)),
                client::Action::Member(event) => self.at(self.time, Happening::Member(node, event)),
                client::Action::HangUp => {}
            }
        }
        let program = &mut self.workers.get_mut(&rank).unwrap().1;
        match program.next_call() {
            Some((id, call)) => self.step_client(rank, client::Event::Call(id, call)),
            None if program.is_done() => self.exit(node, Ok(())),
            None => {}
        }
    }

    fn exit(&mut self, node: NodeId, result: Result<()>) {
        if self.alive.contains(&node) {
            self.outcome.exits.insert(node, result);
            self.outcome.workers_done_at =
                if node.role == Role::Worker { self.time } else { self.outcome.workers_done_at };
            self.stop(node);
        }
    }
}

/// The network.
impl World {
    fn at(&mut self, time: Duration, happening: Happening) {
        self.serial += 1;
        self.agenda.insert((time, self.serial), happening);
    }

    fn delay(&mut self) -> Duration {
        MAX_DELAY.mul_f64(self.rng.random::<f64>().powi(3))
    }

    fn soon(&mut self, happening: Happening) {
        let time = self.time + self.delay();
        self.at(time, happening);
    }

    fn link(&self, pair: Pair) -> Option<Link> {
        self.links.iter().find(|(_, ends)| **ends == pair).map(|(link, _)| *link)
    }

    /// Each copy takes its own time, so messages pass each other.
    fn send(&mut self, pair: Pair, message: impl FnOnce(Link) -> Happening) {
        let Some(link) = self.link(pair) else { return };
        let message = message(link);
        if self.rng.random_bool(0.1) {
            // A copy may even outlive its connection, as one that a server has already read does.
            let time = self.time + 10 * self.delay();
            self.at(time, message.clone());
        }
        self.soon(Happening::Over(link, Box::new(message)));
    }

    fn dial(&mut self, pair @ (from, to): Pair) {
        let serving = to.role == Role::Scheduler || self.servers.contains_key(&to.rank);
        if !self.alive.contains(&from) {
        } else if self.alive.contains(&to) && serving {
            self.serial += 1;
            self.links.insert(self.serial, pair);
            if to.role == Role::Scheduler {
                return self.step_member(from, member::Event::Connected);
            }
            self.step_server(to.rank, server::Event::Connected(from.rank));
            self.step_client(from.rank, client::Event::Connected(to.rank));
        } else if self.alive.contains(&to) || self.frozen == Some(to) {
            self.redial(pair, Outage::Broken("no answer".into()), TICK);
        } else {
            self.redial(pair, Outage::Refused, TICK);
        }
    }

    fn redial(&mut self, pair @ (from, to): Pair, outage: Outage, backoff: Duration) {
        self.at(self.time + backoff, Happening::Dial(pair));
        match to.role {
            Role::Scheduler => self.step_member(from, member::Event::Disconnected(outage)),
            _ => self.step_client(from.rank, client::Event::Disconnected(to.rank, outage)),
        }
    }

    fn cut(&mut self, link: Link) {
        let Some(pair @ (from, to)) = self.links.remove(&link) else { return };
        match to.role {
            Role::Scheduler => self.step_scheduler(scheduler::Event::Disconnected(link)),
            _ => self.step_server(to.rank, server::Event::Disconnected(from.rank)),
        }
        let backoff = self.delay();
        self.redial(pair, Outage::Broken("cut".into()), backoff);
    }

    /// The connections of a dead process close at once; those of a frozen one when a ping fails.
    fn stop(&mut self, node: NodeId) {
        self.alive.retain(|&other| other != node);
        let after = if self.frozen == Some(node) { Duration::from_secs(15) } else { MAX_DELAY };
        let theirs = self.links.iter().filter(|(_, (from, to))| [from, to].contains(&&node));
        for link in theirs.map(|(link, _)| *link).collect::<Vec<_>>() {
            self.at(self.time + after, Happening::Cut(link));
        }
    }
}
