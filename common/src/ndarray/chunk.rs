//! The memory behind an array and its views.
//!
//! Readers share the block. A writer that finds it still shared takes a fresh one, so a push can
//! lend a gradient to the network with no copy, and without holding up the next write.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::device::{Context, Device};
use crate::engine::Var;
use crate::storage::{Block, Span, SpanMut};
use crate::{Error, Result};

pub(super) struct Chunk {
    pub(super) var: Var,
    pub(super) device: &'static dyn Device,
    pub(super) bytes: usize,
    /// `None` before the first write, and during one that works in place.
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

    /// Takes a block that nobody else holds. Without `keep_contents`, it may hold anything, and is
    /// only kept if it is [`complete`](Exclusive::complete)d.
    pub(super) fn take(self: &Arc<Self>, keep_contents: bool) -> Result<Exclusive> {
        let storage = self.device.storage();
        let mut slot = self.block.lock();
        let (block, provisional) = match slot.take().map(Arc::try_unwrap) {
            Some(Ok(block)) => (block, false),
            shared => {
                *slot = shared.and_then(Result::err);
                let fresh = match &*slot {
                    Some(lent) if keep_contents => storage.copy_of(&**lent),
                    None if keep_contents => storage.zeroed(self.bytes),
                    _ => storage.alloc(self.bytes),
                };
                (fresh?, !keep_contents)
            }
        };
        Ok(Exclusive { chunk: self.clone(), block: Some(block), provisional })
    }
}

/// An array's elements while they are being read. Later writes go to another block.
#[derive(Debug)]
pub struct Shared {
    pub(super) block: Arc<Block>,
    pub(super) range: Range<usize>,
}

impl Shared {
    /// Where they are.
    pub fn span(&self) -> Span<'_> {
        self.block.span().slice(self.range.clone())
    }

    /// The bytes themselves if they are on the host, and otherwise a copy on `host`.
    pub fn lend(self, host: Context) -> Result<Bytes> {
        if self.block.context().is_host() {
            return Ok(self.block.lend()?.slice(self.range));
        }
        Arc::new(host.storage()?.copy_of(self.span())?).lend()
    }

    /// The block of the array and its views.
    pub fn into_block(self) -> Arc<Block> {
        self.block
    }
}

/// An array's block while it is being written. Dropping this puts it back.
pub struct Exclusive {
    chunk: Arc<Chunk>,
    block: Option<Block>,
    /// It is a fresh block that has yet to be filled, and the chunk still has the old one.
    provisional: bool,
}

impl Exclusive {
    /// Says that every byte has been written.
    pub fn complete(mut self) {
        self.provisional = false;
    }

    /// The whole block, of which a view covers only its [`byte_range`](super::NDArray::byte_range).
    pub fn span_mut(&mut self) -> SpanMut<'_> {
        self.block.as_mut().map_or(SpanMut::Host(&mut []), Block::span_mut)
    }

    /// Some bytes of the block. An output may be the value whose other slices are still being sent.
    pub fn part_mut(&mut self, range: std::ops::Range<usize>) -> SpanMut<'_> {
        self.block.as_mut().map_or(SpanMut::Host(&mut []), |block| block.part_mut(range))
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        if !self.provisional {
            *self.chunk.block.lock() = self.block.take().map(Arc::new);
        }
    }
}
