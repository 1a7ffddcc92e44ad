//! The random numbers that tell folders, runs, jobs and saves apart.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A random id. It is written as 16 hexadecimal digits, because many programs would round it if it
/// were a JSON number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub u64);

/// Names the subfolder that holds the files of one `save`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DraftId {
    /// `None` in format 1, which does not record the author.
    pub(crate) author: Option<Author>,
    pub(crate) save: Id,
}

/// The job that makes a `save`, and the run that this job is part of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Author {
    pub(crate) run: Id,
    pub(crate) job: Id,
}

/// How many low bits of a draft's id are random. The bits above them have the job's epoch.
const RANDOM_BITS: u32 = 40;

impl Id {
    /// Draws an id for a save. The id starts with the job's epoch, which rises whenever the
    /// committer changes, so the saves of different committers can be ordered.
    pub fn of_draft(epoch: u64) -> Self {
        let random = rand::random::<u64>() >> (u64::BITS - RANDOM_BITS);
        Self(epoch << RANDOM_BITS | random)
    }
}

impl DraftId {
    /// Whether the same job has begun this draft before `other`, as far as the committer of `other`
    /// can know. Any other draft of the same epoch counts as earlier.
    pub(crate) fn precedes(self, other: Self) -> bool {
        let job = |draft: Self| draft.author.map(|author| author.job);
        self != other
            && job(self) == job(other)
            && self.save.0 >> RANDOM_BITS <= other.save.0 >> RANDOM_BITS
    }

    /// Parses the name of a subfolder. Returns `None` for a subfolder that gradmill has not made.
    pub(crate) fn of_subfolder(subfolder: &str) -> Option<Self> {
        let ids = subfolder.strip_prefix("data-")?.split('-').map(|id| id.parse().ok());
        let draft = match ids.collect::<Option<Vec<Id>>>()?[..] {
            [save] => Self { author: None, save },
            [run, job, save] => Self { author: Some(Author { run, job }), save },
            _ => return None,
        };
        (draft.to_string() == subfolder).then_some(draft)
    }
}

impl fmt::Display for DraftId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.author {
            Some(Author { run, job }) => write!(f, "data-{run}-{job}-{}", self.save),
            None => write!(f, "data-{}", self.save),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Id {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
