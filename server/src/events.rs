//! The events that the server's state machine takes, and the actions that it returns.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_net::Outage;
use gradmill_net::member::{self, Notice};
use gradmill_proto::data::{BucketId, Peer, Reply, Request, Sender};
use gradmill_proto::step::SeriesId;

use crate::save_task::{Milestone, SaveTask};
use crate::store::Store;
use crate::work::{Report, Work};

/// An input to a [`Server`](crate::Server).
#[derive(Debug, Clone)]
pub enum Event {
    /// Something has happened to the shard with this number.
    Shard(u32, ShardEvent),
    /// News from the server's session with the scheduler.
    Notice(Notice),
    /// Time has passed. The driver sends this at regular intervals.
    Tick,
}

/// An event that concerns one shard.
#[derive(Debug, Clone)]
pub enum ShardEvent {
    /// The peer has opened a stream to the shard.
    Connected(Peer),
    /// The peer's stream has closed.
    Disconnected(Peer),
    /// The peer has sent a request.
    Request(Peer, Request),
    /// The result of an [`Action::Compute`]. The results of one bucket arrive in order.
    Computed(BucketId, Report),
    /// The timer of an [`Action::StartGrace`] has expired.
    GraceOver(GraceTimer),
    /// A long load or save has made progress, so the job has not stalled.
    Progressed,
    /// An [`Action::Save`] has reached this milestone of the numbered draft, or has failed to.
    SaveProgressed(u64, Milestone, Result<Bytes, String>),
    /// The result of an [`Action::Command`] or an [`Action::LoadOrder`].
    CommandFinished {
        /// The rank of the worker that sent the command.
        worker: u32,
        /// The worker's number for the command.
        sequence: u64,
        /// The body of the reply, or the text of the error.
        result: Result<Bytes, String>,
    },
    /// The backup of this rank has answered on a new stream.
    BackupConnected(u32),
    /// The stream to the backup of this rank has closed, or could not be opened.
    BackupDisconnected(u32, Outage),
    /// The backup of this rank has sent a reply.
    BackupReplied(u32, Reply),
}

/// Identifies a grace period: the time for which a quorum waits for stragglers.
#[derive(Debug, Clone, Copy)]
pub enum GraceTimer {
    /// The grace period of a bucket's round with this number.
    Round(BucketId, u64),
    /// The grace period of a series' attempt with this number.
    Attempt(SeriesId, u64),
}

/// Something that the driver must do for a shard.
#[derive(Debug, Clone)]
pub enum Action {
    /// Send this reply, if the peer is connected.
    Reply(Peer, Reply),
    /// End the streams of this peer or, with `None`, of all peers. The driver must deliver no more
    /// events from those streams.
    HangUp(Option<Peer>),
    /// Keep a stream open to the backup of this rank, at the given address and in place of any
    /// earlier stream. With `None`, only close the earlier stream.
    DialBackup(u32, Option<(String, Sender)>),
    /// Send this request to the backup of this rank, if the backup is connected.
    Log(u32, Request),
    /// Run work on a store, after all earlier work of the same bucket.
    Compute {
        /// The bucket that the report goes to.
        bucket: BucketId,
        /// The bucket's store.
        store: Arc<Store>,
        /// What the store is to do.
        work: Work,
    },
    /// Send [`ShardEvent::GraceOver`] after this much time.
    StartGrace(GraceTimer, Duration),
    /// Run the user's controller, and send [`ShardEvent::CommandFinished`] with the result.
    Command {
        /// The rank of the worker that sent the command.
        worker: u32,
        /// The worker's number for the command.
        sequence: u64,
        /// The id that the user gave the command.
        id: i32,
        /// The bytes that the user gave the command.
        body: Bytes,
    },
    /// Carry out a worker's order about loading a checkpoint, and send
    /// [`ShardEvent::CommandFinished`] with the result.
    LoadOrder {
        /// The rank of the worker that sent the order.
        worker: u32,
        /// The worker's number for the order, which it counts among its commands.
        sequence: u64,
        /// The encoded order.
        body: Bytes,
        /// The buckets that a load may fill. Each has exactly one key.
        stores: Vec<(BucketId, Arc<Store>)>,
    },
    /// Carry out this task for the draft with this number.
    Save(u64, SaveTask),
    /// Pass this event to the server's session with the scheduler.
    Member(member::Event),
    /// Stop this thread, with this result.
    Exit(Result<()>),
}
