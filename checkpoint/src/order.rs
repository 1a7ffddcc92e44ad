//! What workers order of the servers in a `load`, as the body of a command.
#![allow(missing_docs, reason = "the comment of each order explains its fields")]

use std::ops::Range;

use bytes::Bytes;
use gradmill_common::key::KeyId;
use gradmill_common::optim::StateKind;
use gradmill_common::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Id, Name, NoteKind};

/// The committer gets all that is not said to be for every shard.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// For every shard: read and check its slices of these keys, or of all, and change nothing. Unless it
    /// `is_strict`, it passes over those that the checkpoint lacks. The reply is [`Staged`].
    Stage { name: Name, keys: Option<Vec<KeyId>>, is_strict: bool },
    /// Find a checkpoint, only for the sender to read its notes. The reply is [`Staged`].
    Consult { name: Name },
    /// Reply with a piece of the sender's note in what is staged, or else in what it has consulted.
    ReadNote { kind: NoteKind, piece: usize, is_staged: bool },
    /// For every shard: put what is staged in place.
    Install,
    /// For every shard: drop it.
    Unstage,
}

/// What a shard has found, or why there is no checkpoint of that name.
pub type Staged = Result<Found, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Found {
    pub id: Id,
    /// The optimizer state that was read for the keys whose first slice is in this shard. Keys
    /// with consecutive ids and the same kind of state share an entry.
    pub states: Vec<(Range<KeyId>, Option<StateKind>)>,
}

impl Found {
    /// Keeps the reply within the limit of a command. The list only serves a warning.
    pub const MAX_STATES: usize = 10_000;
}

impl Order {
    pub fn encode(&self) -> Result<Bytes> {
        Ok(serde_json::to_vec(self).map_err(garbled)?.into())
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        serde_json::from_slice(body).map_err(garbled)
    }
}

pub fn garbled(error: serde_json::Error) -> Error {
    Error::Protocol(format!("a message about a checkpoint is garbled: {error}"))
}
