//! The figures that a node measures of itself, and sends to the scheduler with each heartbeat.

mod histogram;

use std::time::Duration;

use gradmill_common::key::KeyId;
use serde::{Deserialize, Serialize};

pub use self::histogram::{Counts, Histogram, Times};

/// A node's totals since it joined, and its present sizes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// When the figures were taken, measured from the start of the node's session.
    pub uptime: Duration,
    /// The memory of the node's process that is in RAM.
    pub resident_bytes: u64,
    /// The tensor bytes that the node has sent and received.
    pub traffic: Traffic,
    /// On a worker, the time from the start of a push or pull to its last reply.
    pub call_time: Times,
    /// On a worker, how long it has waited for each server, by rank.
    pub servers_awaited: Vec<Duration>,
    /// On a worker, the number of parts of steps that it has run.
    pub parts: u64,
    /// The figures of a server's rounds. The remaining fields are also for servers.
    pub rounds: Rounds,
    /// The host memory that weights, tables and optimizer state take.
    pub stored_bytes: u64,
    /// The limit on `stored_bytes`.
    pub limit_bytes: u64,
    /// The GPU memory in use.
    pub device_bytes: u64,
    /// The part of `stored_bytes` that is in the tables which the server serves.
    pub table_bytes: u64,
    /// The row counts of those tables, added up.
    pub rows: RowCounts,
    /// The figures of the server's largest tables.
    pub largest_tables: Vec<(KeyId, TableFigures)>,
}

/// The figures of one table on one server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TableFigures {
    /// The size of the server's part of the table.
    pub bytes: u64,
    /// The row counts of that part.
    pub rows: RowCounts,
}

/// How many rows there are, and how many have come and gone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    /// The rows that exist at present.
    pub stored: u64,
    /// The ids that have got a row.
    pub admitted: u64,
    /// The rows that were evicted because of `expire_after` or `max_rows`.
    pub evicted: u64,
    /// The number of times that an id got no row for lack of memory.
    pub refused: u64,
}

impl std::ops::AddAssign for TableFigures {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.rows += other.rows;
    }
}

impl std::ops::AddAssign for RowCounts {
    fn add_assign(&mut self, other: Self) {
        self.stored = self.stored.saturating_add(other.stored);
        self.admitted = self.admitted.saturating_add(other.admitted);
        self.evicted = self.evicted.saturating_add(other.evicted);
        self.refused = self.refused.saturating_add(other.refused);
    }
}

/// Counts tensor bytes as they travel, that is, after compression.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    /// The bytes sent.
    pub sent: u64,
    /// The bytes received.
    pub received: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
    }
}

/// What a server measures of its rounds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rounds {
    /// The number of rounds committed. The keys of one step count as one round.
    pub count: u64,
    /// The time from the first push of a slice's round to its commit.
    pub time: Times,
    /// The time from the last push of a slice's round to its commit.
    pub update_time: Times,
    /// In async and stale modes, the updates of a slice between a worker's pull and its next push.
    pub staleness: Counts,
    /// How long each worker has been waited for, by rank.
    pub awaited: Vec<Duration>,
}

impl Rounds {
    /// Adds the figures of another shard. The same steps pass through both shards, so `count` and
    /// `awaited` take the larger value rather than the sum.
    pub fn merge(&mut self, other: &Self) {
        self.count = self.count.max(other.count);
        self.time.merge(&other.time);
        self.update_time.merge(&other.update_time);
        self.staleness.merge(&other.staleness);
        self.awaited.resize(self.awaited.len().max(other.awaited.len()), Duration::ZERO);
        for (own, &other) in self.awaited.iter_mut().zip(&other.awaited) {
            *own = other.max(*own);
        }
    }
}
