//! The copy of a dense bucket that a save holds until the checkpoint's writer takes it.

use std::sync::Arc;

use gradmill_checkpoint::SavedPart;
use gradmill_common::key::KeySpec;
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

use crate::budget::Charge;

/// A bucket's weights and state as they were at a save. They are copied when the checkpoint's
/// writer asks for them, or just before their next change if that comes first.
pub(crate) struct Capture {
    /// The specs of the bucket's keys.
    specs: Vec<Arc<KeySpec>>,
    /// One part for each key, or `None` until the copy has been made.
    parts: Mutex<Option<Result<Vec<SavedPart>>>>,
    /// Counts the copy's memory against the budget for as long as the capture lives.
    _charge: Charge,
}

impl Capture {
    pub(super) fn new(specs: Vec<Arc<KeySpec>>, charge: Charge) -> Self {
        Self { specs, parts: Mutex::default(), _charge: charge }
    }

    /// Makes the copy. `part_of` is given each key's index in the bucket, and its spec.
    pub(super) fn fill(&self, part_of: impl Fn(usize, &KeySpec) -> Result<SavedPart>) {
        let parts = self.specs.iter().enumerate();
        let parts = parts.map(|(member, spec)| part_of(member, spec)).collect();
        *self.parts.lock() = Some(parts);
    }

    /// Takes the parts out. It fails if the copy was never made.
    pub(super) fn take_parts(&self) -> Result<Vec<SavedPart>> {
        let replaced = || Err(Error::Checkpoint("a later save has taken this one's place".into()));
        self.parts.lock().take().unwrap_or_else(replaced)
    }
}
