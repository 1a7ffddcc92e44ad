//! An upload that owns its source until the device has read it.

#![allow(unsafe_code)]

use crate::Result;
use crate::gpu::driver::{Command, Stream};
use crate::gpu::{PendingTransfers, Region};
use crate::storage::Block;

/// An upload that may still be under way. Dropping this waits for the upload, which costs nothing
/// if the host has already waited for work that depends on it.
#[derive(Default)]
pub struct Transfer {
    // Fields are dropped in order, so the wait comes before the source is freed.
    _queued: Option<PendingTransfers>,
    _source: Option<Block>,
}

impl Transfer {
    /// Queues an upload that fills `target` from the start of `source`.
    pub(super) fn start(source: Block, target: Region<'_>) -> Result<Self> {
        let gpu = target.gpu();
        let bytes = &source.bytes()?[..target.len()];
        let command = Command::Upload {
            source: bytes.as_ptr(),
            target: target.address(),
            bytes: bytes.len(),
        };
        // SAFETY: moving the block does not move its memory, which is freed only after the wait.
        let mark = unsafe { gpu.submit(Stream::Upload, &[], &[target], [command])? };
        Ok(Self {
            _queued: Some(PendingTransfers { stream: Stream::Upload, marks: vec![(gpu, mark)] }),
            _source: Some(source),
        })
    }
}

impl std::fmt::Debug for Transfer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transfer")
    }
}
