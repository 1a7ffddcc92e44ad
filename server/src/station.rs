//! The driver's side of one share: its streams, its link to the backup, and its workers of jobs.

use std::collections::BTreeMap;

use gradmill_common::config::NodeConfig;
use gradmill_common::metrics::Traffic;
use gradmill_common::net::{Credential, ExchangeEvent, LinkEvent, Outbox, Parcel, Peer};
use gradmill_common::protocol::data::{Reply, Request, Sender};
use gradmill_common::protocol::job::Job;
use tokio::task::JoinSet;

use crate::checkpoint::Checkpoints;
use crate::compute::Compute;
use crate::service::{Input, Inputs, Stream};
use crate::{Action, ShareEvent};

pub(crate) struct Station {
    pub(crate) traffic: Traffic,
    compute: Compute,
    checkpoints: Checkpoints,
    inputs: Inputs,
    /// By rank and index.
    streams: BTreeMap<(u32, usize), (Stream, Outbox<Reply>)>,
    /// How to dial a backup, but for its address.
    peer: Peer,
    credential: Credential,
    shares_memory: bool,
    backup: Option<BackupLink>,
}

struct BackupLink {
    term: u64,
    outbox: Option<Outbox<Request>>,
    /// Whether the backup has answered on that stream.
    is_up: bool,
    _task: JoinSet<()>,
}

impl Station {
    pub(crate) fn new(
        config: &NodeConfig,
        job: &Job,
        credential: Credential,
        compute: Compute,
        checkpoints: Checkpoints,
        inputs: Inputs,
    ) -> Self {
        let peer = Peer::server(config, job, String::new());
        let (streams, shares_memory) = (BTreeMap::new(), config.shares_memory);
        Self {
            traffic: Traffic::default(),
            compute,
            checkpoints,
            inputs,
            streams,
            peer,
            credential,
            shares_memory,
            backup: None,
        }
    }

    pub(crate) fn open(&mut self, stream: Stream, outbox: Outbox<Reply>) -> Option<ShareEvent> {
        self.streams.insert((stream.rank, stream.index), (stream, outbox));
        (stream.index == 0).then_some(ShareEvent::Connected(stream.rank))
    }

    /// Returns the requests, unless their stream has been replaced or hung up on.
    pub(crate) fn receive(&mut self, stream: Stream, requests: Vec<Request>) -> Vec<Request> {
        let Some(outbox) = self.outbox(stream) else { return Vec::new() };
        outbox.note_received(&requests);
        self.traffic.received += requests.iter().map(Parcel::credit_bytes).sum::<u64>();
        requests
    }

    pub(crate) fn close(&mut self, stream: Stream) -> Option<ShareEvent> {
        self.outbox(stream)?;
        self.streams.remove(&(stream.rank, stream.index));
        (stream.index == 0).then_some(ShareEvent::Disconnected(stream.rank))
    }

    /// Ends each after its last replies.
    pub(crate) fn end_streams(&mut self) -> impl Iterator<Item = Stream> + use<> {
        std::mem::take(&mut self.streams).into_values().map(|(stream, _)| stream)
    }

    pub(crate) fn hear_backup(&mut self, term: u64, event: ExchangeEvent) -> Vec<ShareEvent> {
        let Some(link) = self.backup.as_mut().filter(|link| link.term == term) else {
            return Vec::new();
        };
        match event {
            LinkEvent::Opened((outbox, _)) => {
                (link.outbox, link.is_up) = (Some(outbox), false);
                Vec::new()
            }
            LinkEvent::Closed(outage) => {
                link.outbox = None;
                vec![ShareEvent::BackupDisconnected(outage)]
            }
            LinkEvent::Received((received_bytes, replies)) => {
                link.outbox.iter().for_each(|outbox| outbox.acknowledge(received_bytes));
                let connected = (!std::mem::replace(&mut link.is_up, true))
                    .then_some(ShareEvent::BackupConnected);
                connected
                    .into_iter()
                    .chain(replies.into_iter().map(ShareEvent::BackupReplied))
                    .collect()
            }
        }
    }

    pub(crate) fn act(&mut self, action: Action) {
        match action {
            Action::Reply(rank, reply) => {
                // While any of its streams is down, a worker expects to ask again.
                let count = self.streams.get(&(rank, 0)).map_or(1, |(first, _)| first.of);
                if let Some((_, outbox)) = self.streams.get(&(rank, reply.stream(count))) {
                    self.traffic.sent += reply.payload_bytes() as u64;
                    outbox.push(reply);
                }
            }
            Action::HangUp(whom) => {
                self.streams.retain(|&(rank, _), _| whom.is_some_and(|whom| whom != rank))
            }
            Action::DialBackup(backup) => {
                self.backup = backup.map(|(address, sender)| self.dial(address, sender))
            }
            Action::Log(request) => {
                if let Some(BackupLink { outbox: Some(outbox), is_up: true, .. }) = &self.backup {
                    self.traffic.sent += request.credit_bytes();
                    outbox.push(request);
                }
            }
            Action::Compute { slice, store, priority, job } => {
                self.compute.job(slice, store, priority, job)
            }
            Action::StartGrace { slice, round, grace } => {
                let inputs = self.inputs.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(grace).await;
                    inputs.event(ShareEvent::GraceOver { slice, round });
                });
            }
            Action::Command { worker, sequence, id, body } => {
                self.compute.command(worker, sequence, id, body)
            }
            Action::Checkpoint { worker, sequence, body, stores } => {
                self.checkpoints.order(worker, sequence, body, stores)
            }
            // These are the driver's own.
            Action::Member(_) | Action::Exit(_) => {}
        }
    }

    pub(crate) fn flush(&mut self) {
        self.compute.flush();
    }

    fn dial(&self, address: String, sender: Sender) -> BackupLink {
        let (inputs, term, mut task) = (self.inputs.clone(), sender.term, JoinSet::new());
        let report = move |event| inputs.send(Input::Backup(term, event));
        task.spawn(Peer { address, ..self.peer.clone() }.exchange(
            (sender, self.credential),
            (0, 1),
            self.shares_memory,
            report,
        ));
        BackupLink { term, outbox: None, is_up: false, _task: task }
    }

    fn outbox(&self, stream: Stream) -> Option<&Outbox<Reply>> {
        let current = self.streams.get(&(stream.rank, stream.index));
        current.filter(|(current, _)| *current == stream).map(|(_, outbox)| outbox)
    }
}
