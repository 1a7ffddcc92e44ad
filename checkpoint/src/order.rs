//! The orders that workers give to the servers during a `load`. Each is the body of a command.

use std::ops::Range;

use bytes::Bytes;
use gradmill_common::key::KeyId;
use gradmill_common::optim::StateKind;
use gradmill_common::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Id, Name, NoteKind};

/// One order. It goes only to the committer, unless it is said to be for every shard.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// For every shard: read and check the shard's slices of a checkpoint, but change nothing yet.
    /// The reply is [`FindResult`].
    Stage {
        /// The checkpoint to read.
        name: Name,
        /// The keys to read, or `None` for all.
        keys: Option<Vec<KeyId>>,
        /// Whether a key that the checkpoint lacks is an error. If not, the key is skipped.
        is_strict: bool,
        /// Keys that the checkpoint may lack even if `is_strict` is set.
        optional: Vec<KeyId>,
    },
    /// Find a checkpoint, only so that the sender can read its notes. The reply is [`FindResult`].
    Consult {
        /// The checkpoint to find.
        name: Name,
    },
    /// Reply with a piece of the sender's note.
    ReadNote {
        /// Which of the sender's notes to read.
        kind: NoteKind,
        /// The index of the piece.
        piece: usize,
        /// Whether to read from the staged checkpoint, rather than the one that the sender has
        /// consulted.
        is_staged: bool,
    },
    /// For every shard: put what is staged in place.
    Install,
    /// For every shard: drop what is staged.
    Unstage,
}

/// The reply to an order that looks a checkpoint up. The error says why there is none of that name.
pub type FindResult = Result<Found, String>;

/// The checkpoint that a shard has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Found {
    /// The checkpoint's id.
    pub id: Id,
    /// The optimizer state that was read for the keys whose first slice is in this shard. Keys
    /// with consecutive ids and the same kind of state share an entry.
    pub states: Vec<(Range<KeyId>, Option<StateKind>)>,
}

impl Found {
    /// The limit on the length of `states`, which keeps the reply within the limit of a command.
    /// The list may be cut short, because it is used only for a warning.
    pub const MAX_STATES: usize = 10_000;
}

impl Order {
    /// Encodes this order as the body of a command.
    pub fn encode(&self) -> Result<Bytes> {
        Ok(serde_json::to_vec(self).map_err(garbled)?.into())
    }

    /// Decodes the body of a command.
    pub fn decode(body: &[u8]) -> Result<Self> {
        serde_json::from_slice(body).map_err(garbled)
    }
}

/// Returns the error for an order or a reply that cannot be encoded or decoded.
pub fn garbled(error: serde_json::Error) -> Error {
    Error::Protocol(format!("a message about a checkpoint is garbled: {error}"))
}
