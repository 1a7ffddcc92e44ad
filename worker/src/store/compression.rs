//! The verbs that set the compression of keys.

use gradmill_common::Result;
use gradmill_common::codec::Compression;

use super::{Keys, Worker};

impl Worker {
    /// Sets the compression of all present and future floating-point keys that have none of their
    /// own.
    ///
    /// The setting applies from this worker's next call, and workers need not agree on it. Rows,
    /// `broadcast` and `allreduce` are never compressed.
    pub fn set_compression(&self, compression: Compression) -> Result<()> {
        compression.check()?;
        self.catalog.lock().set_default_compression(compression);
        Ok(())
    }

    /// Gives these keys a compression of their own.
    pub fn set_compression_for(&self, keys: impl Keys, compression: Compression) -> Result<()> {
        compression.check()?;
        let keys = keys.into_keys();
        self.catalog_with(&keys)?.set_compression(&keys, compression)
    }
}
