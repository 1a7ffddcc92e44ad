//! The earlier state that a shard keeps for readers and for checkpoints. `version.proto` has the
//! protocol.

mod holds;
mod saves;

pub(crate) use self::holds::{Holds, KeptState, Revision};
pub(crate) use self::saves::{Requester, Saves};
