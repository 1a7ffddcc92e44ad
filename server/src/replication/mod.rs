//! The log from a shard's primary to its backup, and what each end keeps of it.
//!
//! A primary computes a result, appends it to the log, and commits it only once the backup has
//! confirmed it. A backup accepts the log of the current term only, so a deposed primary can commit
//! nothing more.

mod copying;
mod inbox;
mod log;
mod logs;

pub(crate) use self::copying::CopyProgress;
pub(crate) use self::inbox::Inbox;
pub(crate) use self::log::Log;
pub(crate) use self::logs::{DeferredOutput, Logs};
