//! The messages of `version.proto`. They need no conversion, because their receivers check the
//! fields that they use.

pub use crate::cluster::note::Kind as NoteKind;
pub use crate::cluster::version_request::Kind as RequestKind;
pub use crate::cluster::{Begin, Commit, Cut, Empty, Hold, Note, VersionReply, VersionRequest};

/// The shard that keeps the workers' notes, and commits a checkpoint.
pub const COMMITTER: u32 = 0;

/// The error for a request about a save that the shard no longer knows of.
pub const INTERRUPTED: &str = "the loss of a node has interrupted this save";

impl Cut {
    /// Advances each count of this cut to that of `other`, wherever `other` is further.
    pub fn merge(&mut self, other: &Self) {
        for (own, theirs) in
            [(&mut self.attempts, &other.attempts), (&mut self.rounds, &other.rounds)]
        {
            for (&key, &count) in theirs {
                let own = own.entry(key).or_default();
                *own = count.max(*own);
            }
        }
        self.most_steps = self.most_steps.max(other.most_steps);
        self.most_rounds = self.most_rounds.max(other.most_rounds);
    }

    /// Whether the shard that has answered with this cut is already at the `merged` cut.
    pub fn has_reached(&self, merged: &Self) -> bool {
        self.attempts == merged.attempts
            && self.rounds.iter().all(|(key, count)| merged.rounds.get(key) == Some(count))
    }

    /// The number by which users know the version.
    pub fn step(&self) -> u64 {
        if self.most_steps > 0 { self.most_steps } else { self.most_rounds }
    }
}
