//! The tasks that a shard gives the driver during a save, and the milestones that the driver
//! reports back.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_proto::version::Note;

use crate::store::Store;

/// What the driver is to do for a draft. The driver takes a shard's tasks in order, but writes the
/// buckets in the background.
#[derive(Debug, Clone)]
pub enum SaveTask {
    /// Open the draft and make its plan, which is the result of [`Milestone::Begun`].
    Begin {
        /// The name of the checkpoint.
        name: String,
        /// Whether the workers have asked for a delta.
        is_delta: bool,
    },
    /// Capture the buckets and write them, which reaches [`Milestone::Captured`] and then
    /// [`Milestone::Written`].
    Write {
        /// The plan that the committer has made.
        plan: Bytes,
        /// The shard's buckets that go into the checkpoint.
        buckets: Vec<SavedBucket>,
    },
    /// Write one piece of a note, which reaches [`Milestone::Noted`]. If the write fails, so does
    /// the commit.
    Note {
        /// The worker that the note belongs to.
        rank: u32,
        /// The piece to write.
        note: Note,
    },
    /// Commit the draft, which reaches [`Milestone::Ended`].
    Commit {
        /// The error of a shard that could not write its files, if any.
        failure: Option<String>,
    },
    /// Find out whether another server has committed the draft, which reaches [`Milestone::Ended`].
    Find {
        /// The name that the checkpoint would have.
        name: String,
    },
    /// Drop the draft and remove its files.
    Discard,
}

/// A bucket that goes into a checkpoint.
#[derive(Debug, Clone)]
pub struct SavedBucket {
    pub(crate) store: Arc<Store>,
    /// The specs of the bucket's keys.
    pub(crate) specs: Vec<Arc<KeySpec>>,
}

/// A point that a draft reaches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Milestone {
    /// The committer has made the plan.
    Begun,
    /// The shard has captured its buckets, and training may go on.
    Captured,
    /// The shard has written its files.
    Written,
    /// One more piece of a note is on the disk.
    Noted,
    /// The draft has been committed, or never will be.
    Ended,
}
