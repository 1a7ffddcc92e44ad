//! The memory behind an array and its views.
//!
//! Readers share the block. A writer that finds it still shared takes a fresh one, so a push can
//! lend a gradient to the network with no copy, and without holding up the next write.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::device::Device;
use crate::engine::Var;
use crate::storage::Block;
use crate::{Error, Result};

pub(super) struct Chunk {
    pub(super) var: Var,
    pub(super) device: &'static dyn Device,
    pub(super) bytes: usize,
    /// `None` before the first write, and during each.
    block: Mutex<Option<Arc<Block>>>,
    /// Whether a write has been queued, so that a read too early fails at the call.
    written: AtomicBool,
}

impl Chunk {
    pub(super) fn new(device: &'static dyn Device, bytes: usize) -> Arc<Self> {
        let (var, block, written) = Default::default();
        Arc::new(Self { var, device, bytes, block, written })
    }

    pub(super) fn initialize(&self, block: Arc<Block>) {
        self.declare_written();
        *self.block.lock() = Some(block);
    }

    pub(super) fn declare_written(&self) {
        self.written.store(true, Ordering::Relaxed);
    }

    pub(super) fn will_be_initialized(&self) -> bool {
        self.written.load(Ordering::Relaxed)
    }

    pub(super) fn share(&self) -> Result<Arc<Block>> {
        self.block.lock().clone().ok_or(Error::Uninitialized)
    }

    /// Takes a block that nobody else holds. Without `keep_contents`, it may hold anything.
    pub(super) fn take(self: &Arc<Self>, keep_contents: bool) -> Result<Exclusive> {
        let storage = self.device.storage();
        let mut slot = self.block.lock();
        let block = match slot.take().map(Arc::try_unwrap) {
            Some(Ok(block)) => block,
            Some(Err(lent)) => {
                let fresh = if keep_contents {
                    storage.copy_of(lent.bytes())
                } else {
                    storage.alloc(self.bytes)
                };
                fresh.inspect_err(|_| *slot = Some(lent))?
            }
            None => storage.zeroed(self.bytes)?,
        };
        Ok(Exclusive { chunk: self.clone(), block: Some(block) })
    }
}

/// An array's block while it is being written. Dropping this puts it back.
pub struct Exclusive {
    chunk: Arc<Chunk>,
    block: Option<Block>,
}

impl Exclusive {
    /// The whole block, of which a view covers only its [`byte_range`](super::NDArray::byte_range).
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.block.as_mut().map_or(&mut [], Block::bytes_mut)
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        *self.chunk.block.lock() = self.block.take().map(Arc::new);
    }
}
