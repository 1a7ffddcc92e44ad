//! The streams of one shard: the incoming ones from its workers, readers and primary, and the
//! outgoing ones to its backups.

use std::collections::BTreeMap;

use gradmill_net::{Dialer, ExchangeEvent, LinkEvent, NodeConfig, Outbox, Parcel};
use gradmill_proto::Credential;
use gradmill_proto::data::{Peer, Reply, Request, Sender};
use gradmill_proto::figures::Traffic;
use gradmill_proto::job::{JobView, LogId};
use tokio::task::JoinSet;

use super::inputs::{Input, Inputs, Stream};
use crate::events::ShardEvent;

pub(super) struct Streams {
    pub(super) traffic: Traffic,
    inputs: Inputs,
    /// The incoming streams, by peer and index.
    open: BTreeMap<(Peer, usize), (Stream, Outbox<Reply>)>,
    /// The settings for dialling a backup. The address is filled in for each one.
    dialer: Dialer,
    credential: Credential,
    shares_memory: bool,
    /// By rank.
    backups: BTreeMap<u32, BackupLink>,
}

/// The outgoing stream to one backup, which is redialled until this is dropped.
struct BackupLink {
    term: u64,
    outbox: Option<Outbox<Request>>,
    /// Whether the backup has answered on the current connection.
    is_up: bool,
    _task: JoinSet<()>,
}

impl Streams {
    pub(super) fn new(
        config: &NodeConfig,
        job: &JobView,
        credential: Credential,
        inputs: Inputs,
    ) -> Self {
        Self {
            traffic: Traffic::default(),
            inputs,
            open: BTreeMap::new(),
            dialer: Dialer::server(config, job, String::new()),
            credential,
            shares_memory: config.shares_memory,
            backups: BTreeMap::new(),
        }
    }

    /// Adds a stream, in place of any with the same peer and index. Only a peer's stream 0 tells
    /// the state machine that the peer has connected or disconnected.
    pub(super) fn open(&mut self, stream: Stream, outbox: Outbox<Reply>) -> Option<ShardEvent> {
        self.open.insert((stream.peer, stream.index), (stream, outbox));
        (stream.index == 0).then_some(ShardEvent::Connected(stream.peer))
    }

    /// Counts received bytes. Returns false if their stream has been replaced or hung up on.
    pub(super) fn receive(&mut self, stream: Stream, bytes: u64) -> bool {
        let Some(outbox) = self.outbox(stream) else { return false };
        outbox.note_received(bytes);
        self.traffic.received += bytes;
        true
    }

    pub(super) fn close(&mut self, stream: Stream) -> Option<ShardEvent> {
        self.outbox(stream)?;
        self.open.remove(&(stream.peer, stream.index));
        (stream.index == 0).then_some(ShardEvent::Disconnected(stream.peer))
    }

    /// Ends every incoming stream after its last replies, and returns the streams.
    pub(super) fn end_all(&mut self) -> impl Iterator<Item = Stream> + use<> {
        std::mem::take(&mut self.open).into_values().map(|(stream, _)| stream)
    }

    /// Ends the streams of one peer or, with `None`, of all peers.
    pub(super) fn hang_up(&mut self, whom: Option<Peer>) {
        self.open.retain(|&(peer, _), _| whom.is_some_and(|whom| whom != peer));
    }

    pub(super) fn reply(&mut self, peer: Peer, reply: Reply) {
        // A reply whose stream is down can be dropped, because the worker will then ask again.
        let count = self.open.get(&(peer, 0)).map_or(1, |(first, _)| first.count);
        if let Some((_, outbox)) = self.open.get(&(peer, reply.stream(count))) {
            self.traffic.sent += reply.payload_bytes() as u64;
            outbox.push(reply);
        }
    }

    pub(super) fn dial_backup(&mut self, backup: u32, target: Option<(String, Sender)>) {
        self.backups.remove(&backup);
        let Some((address, sender)) = target else { return };
        let inputs = self.inputs.clone();
        let term = sender.term;
        let mut task = JoinSet::new();
        let report = move |event| inputs.send(Input::Backup(LogId { backup, term }, event));
        let dialer = Dialer { address, ..self.dialer.clone() };
        task.spawn(dialer.exchange(
            (sender, self.credential),
            (0, 1),
            (self.shares_memory, None),
            report,
        ));
        self.backups.insert(backup, BackupLink { term, outbox: None, is_up: false, _task: task });
    }

    pub(super) fn log(&mut self, backup: u32, request: Request) {
        if let Some(BackupLink { outbox: Some(outbox), is_up: true, .. }) =
            self.backups.get(&backup)
        {
            self.traffic.sent += request.credit_bytes();
            outbox.push(request);
        }
    }

    /// Turns an event on a backup's stream into events for the state machine. Events of an earlier
    /// term are ignored.
    pub(super) fn backup_event(&mut self, log: LogId, event: ExchangeEvent) -> Vec<ShardEvent> {
        let LogId { backup, term } = log;
        let Some(link) = self.backups.get_mut(&backup).filter(|link| link.term == term) else {
            return Vec::new();
        };
        match event {
            LinkEvent::Opened((outbox, _)) => {
                link.outbox = Some(outbox);
                link.is_up = false;
                Vec::new()
            }
            LinkEvent::Closed(outage) => {
                link.outbox = None;
                vec![ShardEvent::BackupDisconnected(backup, outage)]
            }
            LinkEvent::Received((received_bytes, replies)) => {
                if let Some(outbox) = &link.outbox {
                    outbox.acknowledge(received_bytes);
                }
                let mut events = Vec::new();
                if !link.is_up {
                    link.is_up = true;
                    events.push(ShardEvent::BackupConnected(backup));
                }
                events.extend(
                    replies.into_iter().map(|reply| ShardEvent::BackupReplied(backup, reply)),
                );
                events
            }
        }
    }

    /// Returns the stream's outbox, unless the stream has been closed or replaced.
    fn outbox(&self, stream: Stream) -> Option<&Outbox<Reply>> {
        let current = self.open.get(&(stream.peer, stream.index));
        current.filter(|(current, _)| *current == stream).map(|(_, outbox)| outbox)
    }
}
