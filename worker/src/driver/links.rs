//! The worker's streams to the primary of each shard.
//!
//! A shard counts as connected only while all of its streams are up. This module never resends:
//! after a reconnection the client sends again whatever is unanswered.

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
use gradmill_proto::job::JobView;
use gradmill_proto::journal::Want;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;
use tracing::instrument::WithSubscriber;

use super::Input;
use crate::client::Event;

/// An event on one stream to a server.
pub(super) struct StreamEvent {
    shard: u32,
    /// The shard's `generation` when the stream was dialled.
    generation: u64,
    /// Which of the shard's streams this is.
    index: usize,
    event: ExchangeEvent,
}

/// The state that the store and its driver share.
#[derive(Debug, Clone)]
pub(crate) struct Sharing {
    /// For each shard, whether tensors travel to it in shared memory.
    pub(crate) shards: Arc<[AtomicBool]>,
    /// The memory for contributions to steps, which servers on this host read in place.
    pub(crate) gradients: Storage,
    /// The letters that newcomers have asked this worker for and that it has yet to send, by the
    /// newcomer's rank.
    pub(crate) wanted: Arc<Mutex<BTreeMap<u32, Want>>>,
    /// How many parts of steps this worker has run.
    pub(crate) parts: Arc<AtomicU64>,
}

struct Stream {
    outbox: Outbox<Request>,
    memory: SharedMemory,
    /// Whether the server has answered on this stream.
    is_up: bool,
}

/// The streams to one shard's primary.
struct Shard {
    dialer: Dialer,
    sender: Sender,
    /// Counts how often the shard has been redirected, so that events from the streams to an
    /// earlier address are ignored.
    generation: u64,
    /// An entry is `None` while its stream is not open.
    streams: Vec<Option<Stream>>,
    /// Whether the streams after the first have been dialled, which happens once the server has
    /// answered on the first.
    has_further_streams: bool,
    /// One task for each dialled stream. Dropping the set closes the streams.
    tasks: JoinSet<()>,
}

pub(super) struct Links {
    pub(super) traffic: Traffic,
    /// For each server, the total time by which its replies trailed the previous reply from any
    /// server, with nothing sent in between. This shows which server the worker waits for.
    pub(super) awaited: Vec<Duration>,
    /// When the last reply arrived, or `None` if a request has been sent since.
    last_reply: Option<Instant>,
    credential: Credential,
    shares_memory: bool,
    /// The number of servers that the job started with.
    first_servers: u32,
    /// The rank of each shard's primary.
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
        job: &JobView,
        credential: Credential,
        sharing: Sharing,
        inputs: UnboundedSender<Input>,
    ) -> Self {
        // A reader gets one stream, as a server could not tell which streams belong to one reader.
        let streams_per_shard = if config.is_reader {
            1
        } else {
            config.connections.div_ceil(job.shards_per_server() as usize)
        };
        let shard = |number| Shard {
            dialer: Dialer::server(config, job, String::new()),
            sender: Sender::worker(job, number),
            generation: 0,
            streams: (0..streams_per_shard).map(|_| None).collect(),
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

    /// Records which server is each shard's primary after a change to the job.
    pub(super) fn update_primaries(&mut self, job: &JobView) {
        self.primaries = primaries_of(job);
    }

    /// Drops the shard's streams, and dials it at `address`.
    pub(super) fn redirect(&mut self, number: u32, address: String) {
        let Some(shard) = self.shards.get_mut(number as usize) else { return };
        shard.dialer.address = address;
        shard.has_further_streams = false;
        shard.tasks = JoinSet::new();
        shard.generation += 1;
        shard.streams.fill_with(|| None);
        self.dial(number, 0);
    }

    /// Queues a request for a shard. If the shard is not connected, the request is dropped, as the
    /// client will send it again once it is.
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

    /// Applies an event from a stream, and returns the events to pass on to the client.
    pub(super) fn handle_event(
        &mut self,
        now: Instant,
        StreamEvent { shard: number, generation, index, event }: StreamEvent,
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
                let was_up = std::mem::replace(&mut stream.is_up, true);
                if was_up {
                    (None, replies)
                } else {
                    let is_shared = stream.memory.is_shared();
                    (self.on_first_answer(number, is_shared), replies)
                }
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

    /// Handles the server's first answer on a stream, and dials the shard's other streams if that
    /// has not been done. Returns `Connected` if all of them are up.
    fn on_first_answer(&mut self, number: u32, is_shared: bool) -> Option<Event> {
        tracing::debug!("shard {number} has answered; shared memory: {is_shared}");
        self.sharing.shards[number as usize].store(is_shared, Ordering::Relaxed);
        let shard = &mut self.shards[number as usize];
        let connected = shard.is_up().then_some(Event::Connected(number));
        if !std::mem::replace(&mut shard.has_further_streams, true) {
            for index in 1..shard.streams.len() {
                self.dial(number, index);
            }
        }
        connected
    }

    pub(super) fn hang_up(&mut self) {
        self.shards.clear();
    }

    /// Starts the task that keeps stream `index` of a shard open. The first stream to each server
    /// stays on the driver's thread, so that a small call needs no hop to another thread.
    fn dial(&mut self, number: u32, index: usize) {
        let Shard { dialer, sender, generation, streams, tasks, .. } =
            &mut self.shards[number as usize];
        let inputs = self.inputs.clone();
        let generation = *generation;
        let report = move |event| {
            drop(inputs.send(Input::Link(StreamEvent { shard: number, generation, index, event })))
        };
        let is_reader = sender.peer == Peer::Reader(0);
        let lendable = if is_reader { None } else { Some(self.sharing.gradients.clone()) };
        let link = dialer.clone().exchange(
            (*sender, self.credential),
            (index, streams.len()),
            (self.shares_memory, lendable),
            report,
        );
        let is_first = index == 0 && number < self.first_servers;
        let threads = if self.has_network_threads && !is_first {
            runtime::network_threads().ok()
        } else {
            None
        };
        tasks.spawn_on(link.with_current_subscriber(), &threads.unwrap_or_else(Handle::current));
    }
}

impl Shard {
    fn is_up(&self) -> bool {
        self.streams.iter().all(|stream| stream.as_ref().is_some_and(|stream| stream.is_up))
    }
}

fn primaries_of(job: &JobView) -> Vec<u32> {
    job.shards.iter().map(|replicas| replicas.primary).collect()
}
