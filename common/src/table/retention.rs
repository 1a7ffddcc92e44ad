//! Which ids get a row, and how long they keep it.

use std::fmt;
use std::time::Duration;

use super::PARTITIONS;

/// How long a row stays after its last push. A number of rounds or a [`Duration`] converts into it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    /// A row is removed by the last of this many consecutive rounds of its table that do not push
    /// it.
    Rounds(u64),
    /// A row is removed by the first round after this much time.
    Time(Duration),
}

impl From<u64> for Expiry {
    fn from(rounds: u64) -> Self {
        Self::Rounds(rounds)
    }
}

impl From<Duration> for Expiry {
    fn from(time: Duration) -> Self {
        Self::Time(time)
    }
}

/// The limits on a table's rows, which `TableOptions` explains in full. By default every id gets a
/// row, and keeps it forever.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retention {
    /// The number of rounds that must push an id before it gets a row.
    pub admit_after: Option<u32>,
    /// The maximum number of candidates, which are ids that have been pushed but have no row yet.
    pub max_candidates: Option<u64>,
    /// How long a row stays after its last push.
    pub expire_after: Option<Expiry>,
    /// The maximum number of rows. Beyond it, the least recently pushed rows are evicted.
    pub max_rows: Option<u64>,
}

impl Retention {
    /// The number of bits in which a candidate's rounds are counted.
    pub const COUNT_BITS: u32 = 6;

    pub(crate) const MAX_ROUNDS_TO_ADMIT: u32 = 1 << Self::COUNT_BITS;
    pub(crate) const MAX_CANDIDATES: u64 = 1 << 32;

    /// Whether rows are removed by age, in which case the table must track the age of each row.
    pub fn keeps_ages(&self) -> bool {
        self.expire_after.is_some() || self.max_rows.is_some()
    }

    /// The maximum number of rows in one partition. The caps of all partitions add up to
    /// `max_rows`.
    pub fn cap_of(&self, partition: usize) -> u64 {
        let share = |rows: u64| (rows + (PARTITIONS - 1 - partition) as u64) / PARTITIONS as u64;
        self.max_rows.map_or(u64::MAX, |rows| share(rows.min(u64::MAX / 2)))
    }

    /// How many ids without a row each partition remembers.
    pub fn candidates_per_partition(&self) -> usize {
        let default = self.max_rows.unwrap_or(1 << 22).clamp(1 << 20, Self::MAX_CANDIDATES);
        match self.admit_after {
            Some(2..) => (self.max_candidates.unwrap_or(default) as usize).div_ceil(PARTITIONS),
            _ => 0,
        }
    }
}

/// Writes each limit that is set, with a comma before it.
impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = [
            ("admit_after", self.admit_after.map(u64::from)),
            ("max_candidates", self.max_candidates),
            ("max_rows", self.max_rows),
        ];
        for (name, number) in numbers {
            if let Some(number) = number {
                write!(f, ", {name} {number}")?;
            }
        }
        match self.expire_after {
            Some(Expiry::Rounds(rounds)) => write!(f, ", expire_after {rounds} rounds"),
            Some(Expiry::Time(time)) => write!(f, ", expire_after {time:?}"),
            None => Ok(()),
        }
    }
}
