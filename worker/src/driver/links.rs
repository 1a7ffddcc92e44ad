//! The streams to the primary of each share. One counts as connected while all of its streams are.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gradmill_common::config::NodeConfig;
use gradmill_common::metrics::Traffic;
use gradmill_common::net::shared::SharedMemory;
use gradmill_common::net::{Credential, ExchangeEvent, LinkEvent, Outbox, Parcel, Peer};
use gradmill_common::protocol::data::{Request, Sender};
use gradmill_common::protocol::job::Job;
use gradmill_common::runtime;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;
use tracing::instrument::WithSubscriber;

use super::Input;
use crate::client::Event;

/// What has happened on one stream to a server.
pub(super) struct News {
    server: u32,
    generation: u64,
    index: usize,
    event: ExchangeEvent,
}

/// For each server, whether tensors travel to it in shared memory.
pub(crate) type Sharing = Arc<[AtomicBool]>;

struct Stream {
    outbox: Outbox<Request>,
    memory: SharedMemory,
    /// Whether the server has answered on it.
    is_up: bool,
}

struct Server {
    peer: Peer,
    sender: Sender,
    /// Counts the addresses that its share has had.
    generation: u64,
    streams: Vec<Option<Stream>>,
    has_further_streams: bool,
    tasks: JoinSet<()>,
}

pub(super) struct Links {
    pub(super) traffic: Traffic,
    /// By share, how long its replies came after those of the others, with nothing sent in between.
    pub(super) awaited: Vec<Duration>,
    last_reply: Option<Instant>,
    credential: Credential,
    shares_memory: bool,
    servers: Vec<Server>,
    sharing: Sharing,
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
        let count = if config.is_reader { 1 } else { config.connections };
        let server = |share| Server {
            peer: Peer::server(config, job, String::new()),
            sender: Sender::worker(job, share),
            generation: 0,
            streams: (0..count).map(|_| None).collect(),
            has_further_streams: false,
            tasks: JoinSet::new(),
        };
        let servers = (0..job.num_servers()).map(server).collect();
        Self {
            traffic: Traffic::default(),
            awaited: vec![Duration::ZERO; job.servers.len()],
            last_reply: None,
            credential,
            shares_memory: config.shares_memory,
            servers,
            sharing,
            inputs,
        }
    }

    /// Drops the share's streams, and dials it at `address`.
    pub(super) fn redirect(&mut self, share: u32, address: String) {
        let Some(server) = self.servers.get_mut(share as usize) else { return };
        (server.peer.address, server.has_further_streams, server.tasks) =
            (address, false, JoinSet::new());
        server.generation += 1;
        server.streams.fill_with(|| None);
        self.dial(share, 0);
    }

    /// While the server is not connected this does nothing, as the client will send it again.
    pub(super) fn send(&mut self, server: u32, request: Request) {
        let Some(server) = self.servers.get(server as usize).filter(|server| server.is_up()) else {
            return;
        };
        if let Some(stream) = &server.streams[request.stream(server.streams.len())] {
            self.last_reply = None;
            self.traffic.sent += request.credit_bytes();
            stream.outbox.push(request);
        }
    }

    /// Returns what the client is to be told.
    pub(super) fn hear(
        &mut self,
        now: Instant,
        News { server: rank, generation, index, event }: News,
    ) -> impl Iterator<Item = Event> + use<> {
        let server =
            self.servers.get_mut(rank as usize).filter(|server| server.generation == generation);
        let (change, replies) = match (event, server.map(|server| &mut server.streams[index])) {
            (LinkEvent::Opened((outbox, memory)), Some(stream)) => {
                *stream = Some(Stream { outbox, memory, is_up: false });
                (None, Vec::new())
            }
            (LinkEvent::Closed(outage), Some(stream)) => {
                *stream = None;
                (Some(Event::Disconnected(rank, outage)), Vec::new())
            }
            (LinkEvent::Received((received_bytes, replies)), Some(Some(stream))) => {
                stream.outbox.acknowledge(received_bytes);
                let is_first = !std::mem::replace(&mut stream.is_up, true);
                let is_shared = is_first.then(|| stream.memory.is_shared());
                (is_shared.and_then(|is_shared| self.answered(rank, is_shared)), replies)
            }
            _ => (None, Vec::new()),
        };
        if !replies.is_empty()
            && let Some(last_reply) = self.last_reply.replace(now)
        {
            self.awaited[rank as usize] += now - last_reply;
        }
        self.traffic.received += replies.iter().map(Parcel::payload_bytes).sum::<usize>() as u64;
        change.into_iter().chain(replies.into_iter().map(move |reply| Event::Reply(rank, reply)))
    }

    fn answered(&mut self, rank: u32, is_shared: bool) -> Option<Event> {
        tracing::debug!("server {rank} has answered; shared memory: {is_shared}");
        self.sharing[rank as usize].store(is_shared, Ordering::Relaxed);
        let server = &mut self.servers[rank as usize];
        let connected = server.is_up().then_some(Event::Connected(rank));
        if !std::mem::replace(&mut server.has_further_streams, true) {
            (1..server.streams.len()).for_each(|index| self.dial(rank, index));
        }
        connected
    }

    pub(super) fn hang_up(&mut self) {
        self.servers.clear();
    }

    /// The first stream stays on this thread, so that a small call hops no further.
    fn dial(&mut self, server: u32, index: usize) {
        let Server { peer, sender, generation, streams, tasks, .. } =
            &mut self.servers[server as usize];
        let (inputs, generation) = (self.inputs.clone(), *generation);
        let report =
            move |event| drop(inputs.send(Input::Link(News { server, generation, index, event })));
        let link = peer.clone().exchange(
            (*sender, self.credential),
            (index, streams.len()),
            self.shares_memory,
            report,
        );
        let threads = (index > 0).then(runtime::network_threads).and_then(Result::ok);
        tasks.spawn_on(link.with_current_subscriber(), &threads.unwrap_or_else(Handle::current));
    }
}

impl Server {
    fn is_up(&self) -> bool {
        self.streams.iter().all(|stream| stream.as_ref().is_some_and(|stream| stream.is_up))
    }
}
