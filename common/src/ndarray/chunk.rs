//! The memory behind an array and its views.
//!
//! The memory is copied on write. Readers share the block, and a writer that finds it still shared
//! takes a fresh one. So a push can lend a gradient to the network without a copy, and without
//! holding up the next write.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::device::{Context, Device};
use crate::engine::Var;
use crate::storage::{Block, Span, SpanMut};
use crate::{Error, Result};

/// The block and the engine variable that an array shares with its views.
pub(super) struct Chunk {
    pub(super) var: Var,
    pub(super) device: &'static dyn Device,
    pub(super) bytes: usize,
    /// `None` before the first write, and during a write that works in place.
    block: Mutex<Option<Arc<Block>>>,
    /// Whether a write has been queued. This lets a premature read fail in the call that makes it.
    written: AtomicBool,
}

impl Chunk {
    pub(super) fn new(device: &'static dyn Device, bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            var: Var::new(),
            device,
            bytes,
            block: Mutex::new(None),
            written: AtomicBool::new(false),
        })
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

    /// Takes a block that nobody else holds, for writing. Without `keep_contents`, that may be a
    /// fresh block with arbitrary contents, which replaces the old block only if the caller calls
    /// [`complete`](Exclusive::complete).
    pub(super) fn take(self: &Arc<Self>, keep_contents: bool) -> Result<Exclusive> {
        let storage = self.device.storage();
        let mut slot = self.block.lock();
        let (block, provisional) = match slot.take().map(Arc::try_unwrap) {
            Some(Ok(block)) => (block, false),
            shared => {
                // The block is shared or missing. Put back what there was, and allocate another.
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
    /// The bytes of the elements, on the array's own context.
    pub fn span(&self) -> Span<'_> {
        self.block.span().slice(self.range.clone())
    }

    /// Lends the bytes themselves if they are on the host, and otherwise a copy on `host`.
    pub fn lend(self, host: Context) -> Result<Bytes> {
        if self.block.context().is_host() {
            return Ok(self.block.lend()?.slice(self.range));
        }
        Arc::new(host.storage()?.copy_of(self.span())?).lend()
    }
}

/// An array's block while it is being written. Dropping this puts the block back.
pub struct Exclusive {
    chunk: Arc<Chunk>,
    block: Option<Block>,
    /// Whether this is a fresh block that has yet to be filled, while the chunk still has the old
    /// one.
    provisional: bool,
}

impl Exclusive {
    /// Declares that every byte has been written.
    pub fn complete(mut self) {
        self.provisional = false;
    }

    /// The whole block, of which a view covers only its [`byte_range`](super::NDArray::byte_range).
    pub fn span_mut(&mut self) -> SpanMut<'_> {
        self.block.as_mut().map_or(SpanMut::Host(&mut []), Block::span_mut)
    }

    /// Borrows only `range` of the block. The rest may be in use, because a call's output may also
    /// be its input, whose other slices are still being sent.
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
