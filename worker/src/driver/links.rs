//! The streams to the primary of each shard. One counts as connected while all of its streams are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use gradmill_common::storage::Storage;
use gradmill_net::shared::SharedMemory;
use gradmill_net::{Dialer, ExchangeEvent, LinkEvent, NodeConfig, Outbox, Parcel, runtime};
use gradmill_proto::Credential;
use gradmill_proto::data::{Peer, Request, Sender};
use gradmill_proto::figures::Traffic;
use gradmill_proto::job::Job;
use gradmill_proto::journal::Want;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;
use tracing::instrument::WithSubscriber;

use super::Input;
use crate::client::Event;

/// What has happened on one stream to a server.
pub(super) struct News {
    shard: u32,
    generation: u64,
    index: usize,
    event: ExchangeEvent,
}

/// What the store and its driver have in common.
#[derive(Debug, Clone)]
pub(crate) struct Sharing {
    /// For each shard, whether tensors travel to it in shared memory.
    pub(crate) shards: Arc<[AtomicBool]>,
    /// The memory of contributions to steps, which servers on this host read where it lies.
    pub(crate) gradients: Storage,
    /// By the newcomer's rank: the letters that this worker has been asked for, and has yet to send.
    pub(crate) wanted: Arc<Mutex<BTreeMap<u32, Want>>>,
    /// How many parts of steps it has run.
    pub(crate) parts: Arc<AtomicU64>,
}

struct Stream {
    outbox: Outbox<Request>,
    memory: SharedMemory,
    /// Whether the server has answered on it.
    is_up: bool,
}

struct Shard {
    dialer: Dialer,
    sender: Sender,
    /// Counts the addresses that its shard has had.
    generation: u64,
    streams: Vec<Option<Stream>>,
    has_further_streams: bool,
    tasks: JoinSet<()>,
}

pub(super) struct Links {
    pub(super) traffic: Traffic,
    /// By server, how long its replies came after those of the others, with nothing sent in between.
    pub(super) awaited: Vec<Duration>,
    last_reply: Option<Instant>,
    credential: Credential,
    shares_memory: bool,
    first_servers: u32,
    /// By shard.
    primaries: Vec<u32>,
    /// Whether the worker has the cores for more than one thread that moves bytes.
    has_network_threads: bool,
    shards: Vec<Shard>,
    pub(super) sharing: Sharing,
    inputs: UnboundedSender<Input>,
}

impl Links {
    pub(super) fn new(
        config: &NodeConfig,
        job: &Job,
        credential: Credential,
        sharing: Sharing,
        inputs: UnboundedSender<Input>,
    ) -> Self {
        // A server could not tell which streams are one reader's.
        let count = if config.is_reader {
            1
        } else {
            config.connections.div_ceil(job.shards_per_server() as usize)
        };
        let shard = |number| Shard {
            dialer: Dialer::server(config, job, String::new()),
            sender: Sender::worker(job, number),
            generation: 0,
            streams: (0..count).map(|_| None).collect(),
            has_further_streams: false,
            tasks: JoinSet::new(),
        };
        let shards = (0..job.num_shards()).map(shard).collect();
        Self {
            traffic: Traffic::default(),
            awaited: vec![Duration::ZERO; job.servers.len()],
            last_reply: None,
            credential,
            shares_memory: config.shares_memory,
            first_servers: job.first_servers,
            primaries: primaries_of(job),
            has_network_threads: config.connections > 1,
            shards,
            sharing,
            inputs,
        }
    }

    pub(super) fn see(&mut self, job: &Job) {
        self.primaries = primaries_of(job);
    }

    /// Drops the shard's streams, and dials it at `address`.
    pub(super) fn redirect(&mut self, number: u32, address: String) {
        let Some(shard) = self.shards.get_mut(number as usize) else { return };
        (shard.dialer.address, shard.has_further_streams, shard.tasks) =
            (address, false, JoinSet::new());
        shard.generation += 1;
        shard.streams.fill_with(|| None);
        self.dial(number, 0);
    }

    /// While the server is not connected this does nothing, as the client will send it again.
    pub(super) fn send(&mut self, number: u32, request: Request) {
        let Some(shard) = self.shards.get(number as usize).filter(|shard| shard.is_up()) else {
            return;
        };
        if let Some(stream) = &shard.streams[request.stream(shard.streams.len())] {
            self.last_reply = None;
            self.traffic.sent += request.credit_bytes();
            stream.outbox.push(request);
        }
    }

    /// Returns what the client is to be told.
    pub(super) fn hear(
        &mut self,
        now: Instant,
        News { shard: number, generation, index, event }: News,
    ) -> impl Iterator<Item = Event> + use<> {
        let shard =
            self.shards.get_mut(number as usize).filter(|shard| shard.generation == generation);
        let (change, replies) = match (event, shard.map(|shard| &mut shard.streams[index])) {
            (LinkEvent::Opened((outbox, memory)), Some(stream)) => {
                *stream = Some(Stream { outbox, memory, is_up: false });
                (None, Vec::new())
            }
            (LinkEvent::Closed(outage), Some(stream)) => {
                *stream = None;
                (Some(Event::Disconnected(number, outage)), Vec::new())
            }
            (LinkEvent::Received((received_bytes, replies)), Some(Some(stream))) => {
                stream.outbox.acknowledge(received_bytes);
                let is_first = !std::mem::replace(&mut stream.is_up, true);
                let is_shared = is_first.then(|| stream.memory.is_shared());
                (is_shared.and_then(|is_shared| self.answered(number, is_shared)), replies)
            }
            _ => (None, Vec::new()),
        };
        if !replies.is_empty()
            && let Some(last_reply) = self.last_reply.replace(now)
        {
            self.awaited[self.primaries[number as usize] as usize] += now - last_reply;
        }
        self.traffic.received += replies.iter().map(Parcel::payload_bytes).sum::<usize>() as u64;
        change.into_iter().chain(replies.into_iter().map(move |reply| Event::Reply(number, reply)))
    }

    fn answered(&mut self, number: u32, is_shared: bool) -> Option<Event> {
        tracing::debug!("shard {number} has answered; shared memory: {is_shared}");
        self.sharing.shards[number as usize].store(is_shared, Ordering::Relaxed);
        let shard = &mut self.shards[number as usize];
        let connected = shard.is_up().then_some(Event::Connected(number));
        if !std::mem::replace(&mut shard.has_further_streams, true) {
            (1..shard.streams.len()).for_each(|index| self.dial(number, index));
        }
        connected
    }

    pub(super) fn hang_up(&mut self) {
        self.shards.clear();
    }

    /// The first stream to each server stays on this thread, so that a small call hops no further.
    fn dial(&mut self, number: u32, index: usize) {
        let Shard { dialer, sender, generation, streams, tasks, .. } =
            &mut self.shards[number as usize];
        let (inputs, generation) = (self.inputs.clone(), *generation);
        let report = move |event| {
            drop(inputs.send(Input::Link(News { shard: number, generation, index, event })))
        };
        let link = dialer.clone().exchange(
            (*sender, self.credential),
            (index, streams.len()),
            (
                self.shares_memory,
                Some(self.sharing.gradients.clone()).filter(|_| sender.peer != Peer::Reader(0)),
            ),
            report,
        );
        let is_first = index == 0 && number < self.first_servers;
        let threads = (self.has_network_threads && !is_first)
            .then(runtime::network_threads)
            .and_then(Result::ok);
        tasks.spawn_on(link.with_current_subscriber(), &threads.unwrap_or_else(Handle::current));
    }
}

impl Shard {
    fn is_up(&self) -> bool {
        self.streams.iter().all(|stream| stream.as_ref().is_some_and(|stream| stream.is_up))
    }
}

fn primaries_of(job: &Job) -> Vec<u32> {
    job.shards.iter().map(|replicas| replicas.primary).collect()
}
