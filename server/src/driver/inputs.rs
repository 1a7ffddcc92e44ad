//! The messages between a server's threads.

use gradmill_common::Result;
use gradmill_net::member::{self, Notice};
use gradmill_net::{ExchangeEvent, Outage, Outbox};
use gradmill_proto::data::{BucketId, Peer, Reply, Request, Sender};
use gradmill_proto::figures::Figures;
use gradmill_proto::job::LogId;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use crate::events::ShardEvent;
use crate::work::Report;

/// Identifies one call of `Exchange`. A peer that reconnects gets a new stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Stream {
    pub(super) peer: Peer,
    /// The stream's index among those that its peer keeps open to the shard.
    pub(super) index: usize,
    /// How many streams the peer keeps open to the shard.
    pub(super) count: usize,
    /// Unique among all streams that this server has accepted.
    pub(super) number: u64,
}

/// A message to the thread of a shard.
pub(super) enum Input {
    /// A peer wants to open a stream. The thread answers on `admission`.
    Opened {
        sender: Sender,
        stream: Stream,
        outbox: Outbox<Reply>,
        admission: oneshot::Sender<Result<(), Outage>>,
    },
    /// Requests have arrived. `credit` counts the bytes received, including fragments of requests
    /// that are not complete yet.
    Requests {
        stream: Stream,
        requests: Vec<Request>,
        credit: u64,
    },
    Closed(Stream),
    /// An event on the stream to a backup.
    Backup(LogId, ExchangeEvent),
    /// The hooks' thread has finished the work that it was given for this bucket.
    Updated(BucketId, Option<Report>),
    Shard(ShardEvent),
    Notice(Notice),
}

/// Sends inputs for one shard to that shard's thread. Inputs are dropped once the thread has
/// exited.
#[derive(Clone)]
pub(super) struct Inputs {
    shard: u32,
    sender: UnboundedSender<(u32, Input)>,
}

impl Inputs {
    pub(super) fn new(sender: UnboundedSender<(u32, Input)>) -> Self {
        Self { shard: 0, sender }
    }

    pub(super) fn of_shard(&self, shard: u32) -> Self {
        Self { shard, sender: self.sender.clone() }
    }

    pub(super) fn send(&self, input: Input) {
        let _exited = self.sender.send((self.shard, input));
    }

    pub(super) fn event(&self, event: ShardEvent) {
        self.send(Input::Shard(event));
    }
}

/// A message to the supervisor. Each `usize` is the number of the thread that sent it.
pub(super) enum SupervisorInput {
    Notice(Notice),
    Member(usize, member::Event),
    Figures(usize, Box<Figures>),
    /// A thread has ended, with its result or, if it has panicked, with `None`.
    Exited(usize, Option<Result<()>>),
}
