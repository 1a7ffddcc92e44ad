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

/// One call of `Exchange`. A peer that reconnects has a new one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Stream {
    pub(super) peer: Peer,
    /// Among the streams that its peer has to the shard at once.
    pub(super) index: usize,
    pub(super) of: usize,
    pub(super) number: u64,
}

/// What the thread of a shard is told.
pub(super) enum Input {
    Opened {
        sender: Sender,
        stream: Stream,
        outbox: Outbox<Reply>,
        admission: oneshot::Sender<Result<(), Outage>>,
    },
    /// `credit` counts the bytes that have come, those of requests that are not yet whole too.
    Requests {
        stream: Stream,
        requests: Vec<Request>,
        credit: u64,
    },
    Closed(Stream),
    /// On the stream to a backup.
    Backup(LogId, ExchangeEvent),
    /// The thread for hooks has done the work that it was given for this bucket.
    Updated(BucketId, Option<Report>),
    Shard(ShardEvent),
    Notice(Notice),
}

/// The way into a thread, for news of one of its shards. What is sent after it has exited is dropped.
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

/// What the server's first thread is told. A `usize` is the number of one of the others.
pub(super) enum News {
    Notice(Notice),
    Member(usize, member::Event),
    Figures(usize, Box<Figures>),
    /// `None` if it has panicked.
    Exited(usize, Option<Result<()>>),
}
