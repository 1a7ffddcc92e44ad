//! The earlier state that a shard keeps for readers and for checkpoints. `version.proto` has the
//! protocol.

mod holds;
mod saves;

pub(crate) use self::holds::{Holds, Kept, Revision};
pub use self::saves::{Milestone, SaveTask, SavedBucket};
pub(crate) use self::saves::{Requester, Saves};
