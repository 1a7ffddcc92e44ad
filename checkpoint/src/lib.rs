//! Reads and writes checkpoints, in a folder or in S3. docs/checkpoint-format.md has the format.
//!
//! Every later release must read what this one writes, so the types that are serialised here may
//! gain fields only together with a new format number.

mod chain;
mod committed;
mod draft;
mod folder;
mod id;
mod lease;
mod listing;
mod location;
mod manifest;
mod name;
mod newest;
pub mod order;
mod parts;
mod progress;
mod run;
mod s3;

use gradmill_common::Error;

pub use self::chain::Chain;
pub use self::committed::{Checkpoint, decode_rounds, step_of};
pub use self::draft::{Draft, Notes};
pub use self::folder::Folder;
pub use self::id::{Author, Id};
pub use self::listing::Listing;
pub use self::location::Location;
pub use self::manifest::{Contents, Link, Manifest, NoteKind, SavedKey};
pub use self::name::Name;
pub use self::newest::MAX_READS;
pub use self::parts::{Delta, Extras, SavedPart, safetensors_dtype};
pub use self::progress::Progress;
pub use self::run::Run;

/// Returns the error for a file that is not as it was written.
pub fn damaged(file: &str, problem: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("{file} is damaged: {problem}"))
}
