//! The name of a checkpoint.

use std::fmt;

use gradmill_common::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 200;
const PUNCTUATION: &str = "._-=+,:@ ";

/// The name of a checkpoint. It is a single component of a path, so it cannot lead out of the
/// checkpoint folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// Whether this is "latest", which stands for the checkpoint that was saved last.
    pub fn is_latest(&self) -> bool {
        self.0 == "latest"
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        if !(1..=MAX_BYTES).contains(&name.len()) {
            invalid!("a checkpoint's name has from 1 to {MAX_BYTES} bytes, not {}", name.len());
        }
        let is_allowed = |each: char| each.is_alphanumeric() || PUNCTUATION.contains(each);
        if name.starts_with('.') || !name.chars().all(is_allowed) {
            invalid!(
                "{name:?} is no name for a checkpoint; use letters, digits and {PUNCTUATION:?}, \
                 with no dot in front. The folder is set by GRADMILL_CHECKPOINT_DIR, which \
                 in a job is read by the servers"
            );
        }
        Ok(Self(name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
