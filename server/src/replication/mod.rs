//! The log from a shard's primary to its backup, and what each end keeps of it.
//!
//! A primary computes a result, sends it down its log, and commits it only once the backup has it. A
//! backup takes the log of one term, so a primary that has been deposed can commit nothing more.

mod copying;
mod inbox;
mod log;
mod logs;

pub(crate) use self::copying::Copying;
pub(crate) use self::inbox::Inbox;
pub(crate) use self::log::Log;
pub(crate) use self::logs::{Deferred, Logs};
