//! What the state machine is told, and what it wants done.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_net::Outage;
use gradmill_net::member::{self, Notice};
use gradmill_proto::data::{BucketId, Peer, Reply, Request, Sender};
use gradmill_proto::step::SeriesId;

use crate::store::Store;
use crate::versions::{Milestone, SaveTask};
use crate::work::{Report, Work};

/// What a [`Server`](crate::Server) is told.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Event {
    Shard(u32, ShardEvent),
    Notice(Notice),
    Tick,
}

/// What happens to one shard.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum ShardEvent {
    Connected(Peer),
    Disconnected(Peer),
    Request(Peer, Request),
    /// The result of an [`Action::Compute`]. Those of one bucket come in order.
    Computed(BucketId, Report),
    /// The time of an [`Action::StartGrace`] has passed.
    GraceOver(Grace),
    /// A long load or save is moving on.
    Progressed,
    /// An [`Action::Save`] has brought the draft of this number so far, or has failed to.
    Saved(u64, Milestone, Result<Bytes, String>),
    /// The result of an [`Action::Command`] or an [`Action::Checkpoint`].
    Commanded {
        worker: u32,
        sequence: u64,
        result: Result<Bytes, String>,
    },
    /// The backup of this rank has answered on a new stream.
    BackupConnected(u32),
    BackupDisconnected(u32, Outage),
    BackupReplied(u32, Reply),
}

/// What a quorum's timer is for.
#[derive(Debug, Clone, Copy)]
pub enum Grace {
    /// A bucket's round of this number.
    Round(BucketId, u64),
    /// A series' attempt of this number.
    Attempt(SeriesId, u64),
}

/// What a shard wants done.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Action {
    /// Send this, if the peer is connected.
    Reply(Peer, Reply),
    /// End the streams of that peer, or of all. Nothing more may come from them.
    HangUp(Option<Peer>),
    /// Keep a stream to the backup of this rank, at this address and in place of any earlier one, or have none.
    DialBackup(u32, Option<(String, Sender)>),
    /// Send this to that backup, if it is connected.
    Log(u32, Request),
    /// Have the store do this, after the earlier work of its bucket.
    Compute { bucket: BucketId, store: Arc<Store>, work: Work },
    /// Start a quorum's timer.
    StartGrace(Grace, Duration),
    /// Run the controller.
    Command { worker: u32, sequence: u64, id: i32, body: Bytes },
    /// Carry out an order to load a checkpoint, on these buckets. Each has one key.
    Checkpoint { worker: u32, sequence: u64, body: Bytes, stores: Vec<(BucketId, Arc<Store>)> },
    /// Do this for the draft of this number.
    Save(u64, SaveTask),
    /// Tell the session with the scheduler.
    Member(member::Event),
    /// This thread has no more to do.
    Exit(Result<()>),
}
