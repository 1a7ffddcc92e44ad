//! The streams to the servers. A server counts as connected while all of its streams are.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gradmill_common::config::NodeConfig;
use gradmill_common::net::shared::{Offered, SharedMemory};
use gradmill_common::net::wire::{self, Opening};
use gradmill_common::net::{LinkEvent, MAX_DATA_BYTES, Outbox, Parcel, Peer, stowing};
use gradmill_common::protocol::control::Job;
use gradmill_common::protocol::data::{Reply, Request, Sender};
use gradmill_common::runtime;
use gradmill_proto::cluster as pb;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tracing::instrument::WithSubscriber;

use super::Input;
use crate::client::Event;

/// What has happened on one stream to a server.
pub(super) struct News {
    server: u32,
    index: usize,
    event: LinkEvent<(Outbox<Request>, SharedMemory), (u64, Vec<Reply>)>,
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
    streams: Vec<Option<Stream>>,
    has_further_streams: bool,
}

pub(super) struct Links {
    sender: Sender,
    shares_memory: bool,
    servers: Vec<Server>,
    sharing: Sharing,
    inputs: UnboundedSender<Input>,
    tasks: JoinSet<()>,
}

impl Links {
    pub(super) fn start(
        config: &NodeConfig,
        job: &Job,
        sender: Sender,
        sharing: Sharing,
        inputs: UnboundedSender<Input>,
    ) -> Self {
        // A server could not tell which streams are one reader's.
        let count = if config.is_reader { 1 } else { config.connections };
        let server = |address: &String| Server {
            peer: Peer {
                address: address.clone(),
                token: config.access.token.clone(),
                patience: job.heartbeats.timeout,
            },
            streams: (0..count).map(|_| None).collect(),
            has_further_streams: false,
        };
        let (servers, shares_memory) =
            (job.servers.iter().map(server).collect(), config.shares_memory);
        let mut links =
            Self { sender, shares_memory, servers, sharing, inputs, tasks: JoinSet::new() };
        (0..job.num_servers()).for_each(|server| links.dial(server, 0));
        links
    }

    /// While the server is not connected this does nothing, as the client will send it again.
    pub(super) fn send(&self, server: u32, request: Request) {
        let Some(server) = self.servers.get(server as usize).filter(|server| server.is_up()) else {
            return;
        };
        if let Some(stream) = &server.streams[request.stream(server.streams.len())] {
            stream.outbox.push(request);
        }
    }

    /// Returns what the client is to be told.
    pub(super) fn hear(
        &mut self,
        News { server: rank, index, event }: News,
    ) -> impl Iterator<Item = Event> + use<> {
        let (mut change, mut replies) = (None, Vec::new());
        if let Some(server) = self.servers.get_mut(rank as usize) {
            match (event, &mut server.streams[index]) {
                (LinkEvent::Opened((outbox, memory)), stream) => {
                    *stream = Some(Stream { outbox, memory, is_up: false })
                }
                (LinkEvent::Closed(outage), stream) => {
                    (*stream, change) = (None, Some(Event::Disconnected(rank, outage)))
                }
                (LinkEvent::Received(_), None) => {}
                (LinkEvent::Received((received_bytes, received)), Some(stream)) => {
                    stream.outbox.acknowledge(received_bytes);
                    replies = received;
                    if !std::mem::replace(&mut stream.is_up, true) {
                        let is_shared = stream.memory.is_shared();
                        tracing::debug!("server {rank} has answered; shared memory: {is_shared}");
                        self.sharing[rank as usize].store(is_shared, Ordering::Relaxed);
                        change = server.is_up().then_some(Event::Connected(rank));
                        if !std::mem::replace(&mut server.has_further_streams, true) {
                            (1..server.streams.len()).for_each(|index| self.dial(rank, index));
                        }
                    }
                }
            }
        }
        change.into_iter().chain(replies.into_iter().map(move |reply| Event::Reply(rank, reply)))
    }

    pub(super) fn hang_up(&mut self) {
        self.tasks.abort_all();
        self.servers.clear();
    }

    /// The first stream stays on this thread, so that a small call hops no further.
    fn dial(&mut self, server: u32, index: usize) {
        let Server { peer, streams, .. } = &self.servers[server as usize];
        let (sender, shares_memory, streams) = (self.sender, self.shares_memory, streams.len());
        let open = move || {
            let offered = shares_memory.then(Offered::new).transpose().unwrap_or_else(|error| {
                tracing::debug!("no shared memory: {error}");
                None
            });
            let ((mut offered, offer), (outbox, batches)) = (offered.unzip(), Outbox::new());
            let (memory, opening) =
                (SharedMemory::default(), Opening { sender, stream: index, streams, offer });
            let requests = batches.map(move |batch| wire::encode_requests(batch, &opening));
            let (handle, requests) = ((outbox, memory.clone()), stowing(requests, memory.clone()));
            let decode = move |message| {
                offered.take().into_iter().for_each(|offered| offered.settle(&memory));
                wire::decode_replies(memory.fetch(message)?)
            };
            (handle, requests, decode)
        };
        let inputs = self.inputs.clone();
        let report = move |event| drop(inputs.send(Input::Link(News { server, index, event })));
        let link = peer.clone().maintain(pb::EXCHANGE_PATH, MAX_DATA_BYTES, open, report);
        let threads = (index > 0).then(runtime::network_threads).and_then(Result::ok);
        self.tasks
            .spawn_on(link.with_current_subscriber(), &threads.unwrap_or_else(Handle::current));
    }
}

impl Server {
    fn is_up(&self) -> bool {
        self.streams.iter().all(|stream| stream.as_ref().is_some_and(|stream| stream.is_up))
    }
}
