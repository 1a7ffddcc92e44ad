//! The messages of `journal.proto`. They need no conversion, because the journal checks the fields
//! that it uses.

pub use crate::cluster::gathered::Entry as GatherEntry;
pub use crate::cluster::journal_entry::Kind as EntryKind;
pub use crate::cluster::journal_reply::Kind as ReplyKind;
pub use crate::cluster::journal_request::Kind as RequestKind;
pub use crate::cluster::want::Stage;
pub use crate::cluster::{Empty, Gathered, JournalReply, JournalRequest, Offer, Want};

/// The shard that keeps the journal.
pub const SHARD: u32 = 0;

/// The position of a worker during its script's setup.
pub const SETUP: u64 = 0;
