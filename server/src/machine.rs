//! The server as a state machine.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradmill_common::config::{Heartbeats, NodeConfig};
use gradmill_common::device::Device;
use gradmill_common::error::Failure;
use gradmill_common::member::{self, Notice};
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{self, Activity, Wait};
use gradmill_common::protocol::data::{Outcome, Recipient, Reply, Request, SliceId, SliceOp};
use gradmill_common::{Error, Result};

use crate::slice::{Asked, Slice, Stall, Surroundings};
use crate::store::{Budget, Computed, Job, Store};

/// What a [`Server`] is told. A `u32` is the rank of a worker or, past those, a reader's stream.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Connected(u32),
    Disconnected(u32),
    Request(u32, Request),
    /// The result of an [`Action::Compute`]. Those of one slice come in order.
    Computed(SliceId, Computed),
    /// The time of an [`Action::StartGrace`] has passed.
    GraceOver {
        slice: SliceId,
        round: u64,
    },
    /// A long [`Action::Checkpoint`] is moving on.
    Progressed,
    /// The result of an [`Action::Command`] or an [`Action::Checkpoint`].
    Commanded {
        worker: u32,
        sequence: u64,
        result: Result<Bytes, String>,
    },
    Notice(Notice),
    Tick,
}

/// What a [`Server`] wants done.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Action {
    /// Send this to the worker or reader of this number, if it is connected.
    Reply(u32, Reply),
    /// Run a job, after the earlier ones of its store.
    Compute {
        slice: SliceId,
        store: Arc<Store>,
        priority: i32,
        job: Job,
    },
    /// Start a quorum's timer.
    StartGrace {
        slice: SliceId,
        round: u64,
        grace: Duration,
    },
    /// Run the controller.
    Command {
        worker: u32,
        sequence: u64,
        id: i32,
        body: Bytes,
    },
    /// Carry out an order about a checkpoint, on these slices.
    Checkpoint {
        worker: u32,
        sequence: u64,
        body: Bytes,
        stores: Vec<(SliceId, Arc<Store>)>,
    },
    /// Tell the session with the scheduler.
    Member(member::Event),
    Exit(Result<()>),
}

#[derive(Debug, Clone)]
struct Worker {
    /// `None` while it is connected.
    absent_since: Option<Instant>,
    /// The number of its latest command, with the result once there is one.
    command: Option<(u64, Option<Result<Bytes, String>>)>,
}

/// The slices that one server holds.
pub struct Server {
    node: NodeId,
    device: &'static dyn Device,
    budget: Arc<Budget>,
    heartbeats: Heartbeats,
    slices: BTreeMap<SliceId, Slice>,
    workers: Vec<Worker>,
    around: Surroundings,
    progress: u64,
    next_report: Instant,
    scheduler_down: Option<Error>,
}

impl Server {
    /// A server of a job that has just started.
    pub fn new(
        config: &NodeConfig,
        job: &control::Job,
        device: &'static dyn Device,
        now: Instant,
    ) -> Self {
        let departures = vec![None; job.workers.len()];
        Self {
            node: NodeId::server(job.rank),
            device,
            budget: Budget::new(config.memory_limit),
            heartbeats: job.heartbeats,
            slices: BTreeMap::new(),
            workers: vec![Worker { absent_since: Some(now), command: None }; job.workers.len()],
            around: Surroundings {
                now,
                deterministic: config.deterministic,
                departures,
                actions: Vec::new(),
            },
            progress: 0,
            next_report: now,
            scheduler_down: None,
        }
    }

    /// Takes one event, and returns what is to be done.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = Action> {
        self.around.now = now;
        match event {
            Event::Connected(reader) | Event::Disconnected(reader)
                if self.around.is_reader(reader) => {}
            Event::Request(reader, request) if self.around.is_reader(reader) => {
                self.read(reader, request)
            }
            Event::Connected(rank) => self.workers[rank as usize].absent_since = None,
            Event::Disconnected(rank) => self.workers[rank as usize].absent_since = Some(now),
            Event::Request(rank, request) => self.request(rank, request),
            Event::Computed(id, computed) => self.computed(id, computed),
            Event::GraceOver { slice, round } => {
                if let Some(slice) = self.slices.get_mut(&slice) {
                    slice.close_open_round(round, &mut self.around);
                }
            }
            Event::Progressed => self.progress += 1,
            Event::Commanded { worker, sequence, result } => {
                self.workers[worker as usize].command = Some((sequence, Some(result.clone())));
                self.reply(worker, Reply::Command { sequence, result });
            }
            Event::Notice(notice) => self.notice(notice),
            Event::Tick => self.tick(now),
        }
        self.around.actions.drain(..)
    }

    fn computed(&mut self, id: SliceId, computed: Computed) {
        // A reader must not keep a stalled job from timing out.
        let is_read =
            matches!(computed, Computed::Rows { rank, .. } if self.around.is_reader(rank));
        self.progress += u64::from(!is_read);
        match &computed {
            Computed::Broken(reason) => {
                return self.fail(Failure::Aborted { node: self.node, reason: reason.clone() });
            }
            Computed::Created(Err(reason)) => {
                if let Some(slice) = self.slices.remove(&id) {
                    slice.refuse(&format!("on {}, {reason}", self.node), &mut self.around);
                }
            }
            _ => {}
        }
        if let Some(slice) = self.slices.get_mut(&id) {
            slice.computed(computed, &mut self.around);
        }
    }

    fn read(&mut self, reader: u32, request: Request) {
        let Request::Slice { slice, ticket, priority, op } = request else { return };
        let held = self.slices.get(&slice).ok_or_else(|| not_held(self.node, slice));
        if let Err(reason) = held.and_then(|held| held.read(reader, ticket, op, &mut self.around)) {
            let outcome = Outcome::Rejected(reason);
            self.reply(reader, Reply::Slice { slice, ticket, priority, outcome, value: None });
        }
    }

    fn request(&mut self, rank: u32, request: Request) {
        match request {
            Request::Slice { slice, ticket, priority, op } => {
                let asked = Asked {
                    ticket,
                    priority,
                    is_push: false,
                    wants_value: false,
                    codec: None,
                    since: self.around.now,
                };
                if let Err(reason) = self.slice_request(rank, slice, asked, op) {
                    self.around.reply(rank, slice, asked, Outcome::Rejected(reason), None);
                }
            }
            Request::Release { slice, round, scale } => {
                if let Some(slice) = self.slices.get_mut(&slice) {
                    slice.release(rank, round, scale, &mut self.around);
                }
            }
            Request::Leave { unfinished } => {
                self.around.departures[rank as usize].get_or_insert(unfinished);
                self.slices.values_mut().for_each(|slice| slice.on_departure(&mut self.around));
                self.reply(rank, Reply::Left);
            }
            Request::Command { sequence, recipient, body } => match self.workers[rank as usize]
                .command
                .clone()
            {
                Some((latest, Some(result))) if latest == sequence => {
                    self.reply(rank, Reply::Command { sequence, result })
                }
                Some((latest, result)) if latest >= sequence || result.is_none() => {}
                _ => {
                    self.workers[rank as usize].command = Some((sequence, None));
                    let worker = rank;
                    self.around.actions.push(match recipient {
                        Recipient::Controller(id) => Action::Command { worker, sequence, id, body },
                        Recipient::Checkpoints => {
                            let kept = self.slices.values().filter_map(Slice::for_checkpoints);
                            Action::Checkpoint { worker, sequence, body, stores: kept.collect() }
                        }
                    });
                }
            },
        }
    }

    fn slice_request(
        &mut self,
        rank: u32,
        id: SliceId,
        asked: Asked,
        op: SliceOp,
    ) -> Result<(), String> {
        let around = &mut self.around;
        match (self.slices.entry(id), op) {
            (Entry::Vacant(vacant), SliceOp::Init { spec, value, state_slots }) => {
                spec.check(around.num_workers()).map_err(|error| error.to_string())?;
                let index = id.index as usize;
                if index >= spec.slices() || value.len() != spec.slice_bytes(index).len() {
                    return Err(format!(
                        "{} has no slice {index} of {} bytes",
                        spec.layout,
                        value.len()
                    ));
                }
                let store = Store::new(self.device, spec.clone(), index, &self.budget)
                    .map_err(|error| error.to_string())?;
                vacant
                    .insert(Slice::new(id, spec, store, Job::Init { value, state_slots }, around))
                    .request(rank, asked, None, around)
            }
            (entry, SliceOp::Remove) => {
                if let Entry::Occupied(slice) = entry {
                    slice.get().check_unused()?;
                    slice.remove();
                }
                around.reply(rank, id, asked, Outcome::Done, None);
                Ok(())
            }
            (Entry::Vacant(_), _) => Err(not_held(self.node, id)),
            (Entry::Occupied(slice), SliceOp::Rows { verb, payload }) => {
                slice.into_mut().request_rows(rank, asked, verb, payload, around)
            }
            (Entry::Occupied(slice), op) => {
                let (wants_value, codec, push) = match op {
                    SliceOp::Init { .. } | SliceOp::Remove | SliceOp::Rows { .. } => {
                        (false, None, None)
                    }
                    SliceOp::Pull(codec) => (true, codec, None),
                    SliceOp::Push(push) => (push.pull, push.pull_codec, Some(push)),
                };
                let asked = Asked { wants_value, codec, is_push: push.is_some(), ..asked };
                slice.into_mut().request(rank, asked, push, around)
            }
        }
    }

    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Pulse(_) => self.scheduler_down = None,
            Notice::SchedulerDown(error) => self.scheduler_down = Some(error),
            Notice::Ended(result) => {
                // A worker that cannot hear the scheduler learns the cause this way.
                if let Err(Error::Job(failure)) = &result {
                    for rank in 0..self.around.num_workers() {
                        self.reply(rank, Reply::Failed(failure.clone()));
                    }
                }
                self.around.actions.push(Action::Exit(result));
            }
            Notice::Started(_) | Notice::Answered { .. } => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        if now >= self.next_report {
            self.next_report = now + self.heartbeats.interval / 2;
            let activity = Activity { progress: self.progress, waits: self.waits(now) };
            self.around.actions.push(Action::Member(member::Event::Activity(activity)));
        }
        if let Some(error) = self.scheduler_down.clone() {
            self.judge_workers(now, error);
        }
    }

    /// Without a scheduler, the server must notice for itself that the job is over.
    fn judge_workers(&mut self, now: Instant, scheduler_down: Error) {
        let is_gone = |rank: &u32| {
            let absent_since = self.workers[*rank as usize].absent_since;
            absent_since.is_some_and(|since| now - since >= Heartbeats::RECONNECT_GRACE)
        };
        let gone: Vec<_> = (0..self.around.num_workers()).filter(is_gone).collect();
        if gone.len() == self.workers.len() {
            self.around.actions.push(Action::Exit(Err(scheduler_down)));
        } else if let Some(&rank) =
            gone.iter().find(|&&rank| self.around.departures[rank as usize].is_none())
        {
            let cause = format!("its connection to {} closed", self.node);
            self.fail(Failure::Lost { node: NodeId::worker(rank), cause });
        }
    }

    /// The longest wait for each set of waiting and awaited workers.
    fn waits(&self, now: Instant) -> Vec<Wait> {
        // Every round has a moment in which somebody is missing.
        let cutoff = now.checked_sub(self.heartbeats.interval / 2).unwrap_or(now);
        let mut waits = BTreeMap::<_, Wait>::new();
        for slice in self.slices.values() {
            let Some(Stall { waiting, awaited, what, since }) = slice.stall(cutoff, &self.around)
            else {
                continue;
            };
            let (parties, duration) = ((waiting, awaited), now - since);
            if waits.get(&parties).is_none_or(|longest| duration > longest.duration) {
                let workers = |ranks: &[u32]| ranks.iter().copied().map(NodeId::worker).collect();
                let what = format!("{what} of key {}", slice.spec.key);
                let wait = Wait {
                    waiting: workers(&parties.0),
                    awaited: workers(&parties.1),
                    what,
                    duration,
                };
                waits.insert(parties, wait);
            }
        }
        let mut waits: Vec<_> = waits.into_values().collect();
        waits.sort_by_key(|wait| Reverse(wait.duration));
        waits.truncate(Wait::MAX_LISTED);
        waits
    }

    fn reply(&mut self, rank: u32, reply: Reply) {
        self.around.actions.push(Action::Reply(rank, reply));
    }

    fn fail(&mut self, failure: Failure) {
        self.around.actions.push(Action::Member(member::Event::Fail(failure)));
    }
}

fn not_held(server: NodeId, slice: SliceId) -> String {
    format!("{server} does not hold slice {}", slice.index)
}
