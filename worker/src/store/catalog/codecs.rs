//! Tracks the compression of each key, and clears a key's residual when it stops being valid.

use std::collections::BTreeSet;

use bytes::Bytes;
use gradmill_common::codec::{Codec, Compression};
use gradmill_common::key::Key;
use gradmill_common::{Result, invalid};

use super::{Catalog, Entry};
use crate::store::encoder::{Encoder, Residual, ResidualState, encode_residuals};

impl Catalog {
    pub(in crate::store) fn set_default_compression(&mut self, compression: Compression) {
        let earlier = std::mem::replace(&mut self.default_compression, compression);
        for entry in self.entries.iter_mut().filter(|entry| entry.compression.is_none()) {
            entry.change_codec(earlier, compression);
        }
    }

    pub(in crate::store) fn set_compression(
        &mut self,
        keys: &[Key],
        compression: Compression,
    ) -> Result<()> {
        for key in keys {
            let spec = &self.entry(key)?.spec;
            if compression != Compression::new()
                && (spec.is_table() || !spec.layout.dtype().is_float())
            {
                invalid!("key {key} is {spec}, but only floating-point tensors can be compressed");
            }
        }
        for key in keys {
            let default = self.default_compression;
            if let Some(entry) = self.entry_mut(key) {
                let earlier = entry.compression.replace(compression);
                entry.change_codec(earlier.unwrap_or(default), compression);
            }
        }
        Ok(())
    }

    /// Encodes the residuals of all keys for a checkpoint. Returns `None` if there are none.
    pub(in crate::store) fn residuals(&self) -> Result<Option<Bytes>> {
        encode_residuals(self.entries().map(|entry| (&entry.spec.key, &entry.residual)))
    }

    /// Installs the `saved` residuals after a load of `keys`, or of all keys if that is `None`.
    /// Also clears the residuals of transient keys, which belong to the weights from before the
    /// load.
    pub(in crate::store) fn take_residuals(
        &mut self,
        saved: Vec<(Key, ResidualState)>,
        keys: Option<&[Key]>,
    ) {
        // Checkpoints leave out transient keys, such as those through which local updates average
        // their gradients.
        for entry in self.entries.iter_mut().filter(|entry| entry.spec.key.is_transient()) {
            entry.residual = Residual::default();
        }
        let keys = keys.map(BTreeSet::from_iter);
        for (key, residual) in saved {
            if keys.as_ref().is_none_or(|keys| keys.contains(&key))
                && let Some(entry) = self.entry_mut(&key)
            {
                entry.residual = Residual::new(residual.into());
            }
        }
    }

    /// Returns the encoder for the key's next push, and the codec for its next pull.
    pub(in crate::store) fn codecs(&self, entry: &Entry) -> (Option<Encoder>, Option<Codec>) {
        if entry.spec.is_table() {
            return (None, None);
        }
        let compression = entry.compression.unwrap_or(self.default_compression);
        let dtype = entry.spec.layout.dtype();
        let [push, pull] = compression.codecs(dtype);
        let step = compression.step();
        (push.map(|codec| Encoder { codec, step, dtype, residual: entry.residual.clone() }), pull)
    }
}

impl Entry {
    /// Clears the residual if the push codec changes. Otherwise what the old codec left unsent
    /// could be applied much later, and all at once.
    fn change_codec(&mut self, from: Compression, to: Compression) {
        let dtype = self.spec.layout.dtype();
        let [old, new] = [from, to].map(|compression| compression.codecs(dtype)[0]);
        // A script may set its codec after it has loaded that codec's residual.
        if old != new && self.residual.lock().codec != new {
            self.residual = Residual::default();
        }
    }
}
