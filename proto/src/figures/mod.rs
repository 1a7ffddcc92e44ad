//! What a node measures of itself. It goes to the scheduler with each heartbeat.

mod histogram;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::histogram::{Counts, Histogram, Times};
use crate::data::KeyId;

/// A node's totals since it joined, and its present sizes. The help text of its metrics explains each.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Figures {
    /// When they were taken, from the start of the node's session.
    pub uptime: Duration,
    pub resident_bytes: u64,
    pub traffic: Traffic,
    /// A worker's, as is the next.
    pub call_time: Times,
    /// By rank.
    pub servers_awaited: Vec<Duration>,
    /// The parts of steps that a worker has run.
    pub parts: u64,
    /// A server's, as is the rest.
    pub rounds: Rounds,
    pub stored_bytes: u64,
    pub limit_bytes: u64,
    pub device_bytes: u64,
    /// The part of `stored_bytes` that is in tables which it serves.
    pub table_bytes: u64,
    pub rows: RowCounts,
    pub largest_tables: Vec<(KeyId, TableFigures)>,
}

/// What a server has of one table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TableFigures {
    pub bytes: u64,
    pub rows: RowCounts,
}

/// How many rows there are, and how many have come and gone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    /// At present.
    pub stored: u64,
    /// The ids that have got a row.
    pub admitted: u64,
    /// The rows that have gone by `expire_after` or `max_rows`.
    pub evicted: u64,
    /// The times that an id got none for lack of memory.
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

/// Tensor bytes, as they travel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Traffic {
    pub sent: u64,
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
#[allow(missing_docs)]
pub struct Rounds {
    pub count: u64,
    pub time: Times,
    pub update_time: Times,
    pub staleness: Counts,
    /// By rank.
    pub awaited: Vec<Duration>,
}

impl Rounds {
    /// Takes in those of another shard. The same steps pass through both, so they count once.
    pub fn merge(&mut self, other: &Self) {
        self.count = self.count.max(other.count);
        self.time.merge(&other.time);
        self.update_time.merge(&other.update_time);
        self.staleness.merge(&other.staleness);
        self.awaited.resize(self.awaited.len().max(other.awaited.len()), Duration::ZERO);
        self.awaited.iter_mut().zip(&other.awaited).for_each(|(own, other)| *own = *other.max(own));
    }
}
