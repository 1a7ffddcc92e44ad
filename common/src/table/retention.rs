//! Which ids get a row, and how long they keep it.

use std::fmt;
use std::time::Duration;

use super::PARTITIONS;
use crate::{Result, invalid};

/// How long a row stays after its last push. A number of rounds or a [`Duration`] converts into it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    /// It goes with the last of so many rounds of its table without a push of it.
    Rounds(u64),
    /// It goes with the first round after so long.
    Time(Duration),
}

impl Expiry {
    #[doc(hidden)]
    pub fn from_seconds(seconds: f64) -> Result<Self> {
        let time = Duration::try_from_secs_f64(seconds);
        time.map(Self::Time).or_else(|_| invalid!("expire_after cannot be {seconds} seconds"))
    }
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

/// `TableOptions` explains the fields. By default every id gets a row, for good.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Retention {
    pub admit_after: Option<u32>,
    pub max_candidates: Option<u64>,
    pub expire_after: Option<Expiry>,
    pub max_rows: Option<u64>,
}

impl Retention {
    /// A candidate's count has so many bits.
    pub const COUNT_BITS: u32 = 6;

    const MOST_ROUNDS_TO_ADMIT: u32 = 1 << Self::COUNT_BITS;
    const MOST_CANDIDATES: u64 = 1 << 32;

    /// Whether rows go by their age, which each must then have.
    pub fn keeps_ages(&self) -> bool {
        self.expire_after.is_some() || self.max_rows.is_some()
    }

    /// The most rows in one partition. These add up to `max_rows`.
    pub fn cap_of(&self, partition: usize) -> u64 {
        let share = |rows: u64| (rows + (PARTITIONS - 1 - partition) as u64) / PARTITIONS as u64;
        self.max_rows.map_or(u64::MAX, |rows| share(rows.min(u64::MAX / 2)))
    }

    /// How many ids without a row each partition remembers.
    pub fn candidates_per_partition(&self) -> usize {
        let default = self.max_rows.unwrap_or(1 << 22).clamp(1 << 20, Self::MOST_CANDIDATES);
        match self.admit_after {
            Some(2..) => (self.max_candidates.unwrap_or(default) as usize).div_ceil(PARTITIONS),
            _ => 0,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { admit_after, max_candidates, expire_after, max_rows } = *self;
        let (most_rounds, most_candidates) = (Self::MOST_ROUNDS_TO_ADMIT, Self::MOST_CANDIDATES);
        if let Some(rounds) = admit_after.filter(|rounds| !(1..=most_rounds).contains(rounds)) {
            invalid!("admit_after must be from 1 to {most_rounds}, not {rounds}");
        }
        if let Some(count) = max_candidates.filter(|count| !(1..=most_candidates).contains(count)) {
            invalid!("max_candidates must be from 1 to {most_candidates}, not {count}");
        }
        if let Some(rows) = max_rows.filter(|&rows| rows < PARTITIONS as u64) {
            invalid!("max_rows must be at least {PARTITIONS}, one for each partition, not {rows}");
        }
        match expire_after {
            Some(Expiry::Rounds(0)) => invalid!("expire_after must be at least 1 round"),
            Some(Expiry::Time(time)) if time.as_millis() == 0 => {
                invalid!("expire_after must be at least a millisecond")
            }
            _ => Ok(()),
        }
    }
}

/// Each setting that it has, after a comma.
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
