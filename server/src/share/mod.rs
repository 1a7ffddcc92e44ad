//! One share of the job's slices, as its primary or its backup holds it.
//!
//! A primary computes a result, sends it down its log, and commits it only once the backup has it.
//! A backup takes the log of one term, so a primary that has been deposed can commit nothing more.

mod backup;
mod duty;
mod figures;
mod log;
mod primary;
mod requests;
mod waits;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::config::NodeConfig;
use gradmill_common::device::Device;
use gradmill_common::error::Failure;
use gradmill_common::member;
use gradmill_common::net::Outage;
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::Ask;
use gradmill_common::protocol::data::{Attendance, Reply, Request, Sender, SliceId};
use gradmill_common::protocol::job::{self, Hosts};

use self::backup::Inbox;
use self::duty::Duty;
use self::log::Log;
use crate::meter::Meter;
use crate::slice::{Slice, Surroundings};
use crate::store::{Budget, Computed, Job, Report, Store};

/// What happens to a share. A `u32` is the rank of a worker, [`Sender::PRIMARY`] or, past the ranks,
/// a reader's stream.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum ShareEvent {
    Connected(u32),
    Disconnected(u32),
    Request(u32, Request),
    /// The result of an [`Action::Compute`]. Those of one slice come in order.
    Computed(SliceId, Report),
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
    /// The backup has answered on a new stream.
    BackupConnected,
    BackupDisconnected(Outage),
    BackupReplied(Reply),
}

/// What a [`Server`](crate::Server) wants done.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Action {
    /// Send this to the worker, primary or reader of this number, if it is connected.
    Reply(u32, Reply),
    /// End the streams of that number, or all. Nothing more may come from them.
    HangUp(Option<u32>),
    /// Keep a stream to this address in place of any earlier one, or have none.
    DialBackup(Option<(String, Sender)>),
    /// Send this to the backup, if it is connected.
    Log(Request),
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

#[derive(Debug, Clone, Default)]
struct Worker {
    /// `None` while it is connected.
    absent_since: Option<Instant>,
    /// That of its attendance.
    version: u64,
    /// The number of its latest command, with the result once there is one.
    command: Option<(u64, Option<Result<Bytes, String>>)>,
}

pub(crate) struct Share {
    pub(crate) number: u32,
    pub(crate) progress: u64,
    job: job::Job,
    duty: Duty,
    device: &'static dyn Device,
    budget: Arc<Budget>,
    slices: BTreeMap<SliceId, Slice>,
    workers: Vec<Worker>,
    around: Surroundings,
    /// While this is the primary, and has a backup.
    log: Option<Log>,
    inbox: Inbox,
    /// Commands that are being carried out.
    commands: usize,
    asks: u64,
}

impl Share {
    pub(crate) fn new(
        number: u32,
        config: &NodeConfig,
        job: &job::Job,
        device: &'static dyn Device,
        now: Instant,
    ) -> Self {
        let workers = job.workers.len();
        let mut share = Self {
            number,
            progress: 0,
            job: job.clone(),
            duty: Duty::Following,
            device,
            // Each share has its own part, so that a backup has room for all that its primary takes.
            budget: Budget::new(config.memory_limit, job.own_shares().count()),
            slices: BTreeMap::new(),
            workers: vec![Worker { absent_since: Some(now), ..Worker::default() }; workers],
            around: Surroundings {
                now,
                deterministic: config.deterministic,
                on_worker_loss: job.on_worker_loss,
                attendance: vec![Attendance::FULL; workers],
                running: 0,
                actions: Vec::new(),
                meter: Meter::new(workers, now),
            },
            log: None,
            inbox: Inbox::default(),
            commands: 0,
            asks: 0,
        };
        share.advance_duty();
        share
    }

    pub(crate) fn step(&mut self, now: Instant, event: ShareEvent) {
        self.around.now = now;
        match event {
            ShareEvent::Connected(Sender::PRIMARY) => self.inbox.confirm_again(),
            ShareEvent::Request(Sender::PRIMARY, request) => self.receive_log(request),
            ShareEvent::Connected(other) | ShareEvent::Disconnected(other)
                if self.around.is_reader(other) => {}
            ShareEvent::Connected(rank) => self.workers[rank as usize].absent_since = None,
            ShareEvent::Disconnected(rank) => self.workers[rank as usize].absent_since = Some(now),
            ShareEvent::Request(..) | ShareEvent::GraceOver { .. }
                if self.duty != Duty::Serving => {}
            ShareEvent::Request(reader, request) if self.around.is_reader(reader) => {
                self.read(reader, request)
            }
            ShareEvent::Request(rank, request) => self.request(rank, request),
            ShareEvent::Computed(id, report) => self.computed(id, report),
            ShareEvent::GraceOver { slice, round } => {
                if let Some(slice) = self.slices.get_mut(&slice) {
                    slice.end_grace(round, &mut self.around);
                }
            }
            ShareEvent::Progressed => self.progress += 1,
            ShareEvent::Commanded { worker, sequence, result } => {
                self.commanded(worker, sequence, result)
            }
            ShareEvent::BackupConnected => {
                self.log.iter_mut().for_each(|log| log.connected(&mut self.around.actions))
            }
            ShareEvent::BackupDisconnected(outage) => {
                if let Some(log) = &mut self.log {
                    log.backup.disconnected(now, outage);
                }
            }
            ShareEvent::BackupReplied(Reply::Logged { term, next }) => self.logged(term, next),
            ShareEvent::BackupReplied(_) => {}
        }
        if self.job.is_replicated {
            self.advance_duty();
        }
    }

    pub(crate) fn actions(&mut self) -> impl Iterator<Item = (u32, Action)> {
        self.around.actions.drain(..).map(|action| (self.number, action))
    }

    pub(crate) fn act(&mut self, action: Action) {
        self.around.actions.push(action);
    }

    pub(crate) fn tell_all(&mut self, reply: Reply) {
        (0..self.around.num_workers())
            .for_each(|rank| self.act(Action::Reply(rank, reply.clone())));
    }

    fn computed(&mut self, id: SliceId, report: Report) {
        self.around.running -= usize::from(!matches!(report.computed, Computed::Loaded(_)));
        // A reader must not keep a stalled job from timing out.
        let is_read =
            matches!(report.computed, Computed::Rows { rank, .. } if self.around.is_reader(rank));
        self.progress += u64::from(!is_read);
        match report.computed {
            Computed::Broken(reason) => self.give_up(reason),
            computed if self.duty == Duty::Following => self.followed(id, computed),
            _ => self.replicate(id, report),
        }
    }

    /// Lets a result take effect. If it changed anything, the backup has that.
    fn commit(&mut self, id: SliceId, computed: Computed) {
        if let Computed::Created(Err(reason)) = &computed {
            if let Some(slice) = self.slices.remove(&id) {
                slice.refuse(&format!("on {}, {reason}", self.node()), &mut self.around);
            }
        } else if let Some(slice) = self.slices.get_mut(&id) {
            slice.computed(computed, &mut self.around);
        }
    }

    fn node(&self) -> NodeId {
        NodeId::server(self.job.rank)
    }

    fn hosts(&self) -> Hosts {
        self.job.shares[self.number as usize]
    }

    fn give_up(&mut self, reason: String) {
        self.act(Action::Member(member::Event::Fail(Failure::Aborted {
            node: self.node(),
            reason,
        })));
    }

    /// Nothing waits for the answer, as the news comes in a view.
    fn ask(&mut self, ask: Ask) {
        self.asks += 1;
        let id = self.asks << 16 | u64::from(self.number);
        self.act(Action::Member(member::Event::Ask { id, ask }));
    }
}
