//! A piece of memory from a pool.

use std::fmt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;

use super::arena::ArenaMemory;
use super::{ALIGNMENT, ForeignMemory, Span, SpanMut, Storage, copy};
use crate::Result;
use crate::context::Context;
use crate::dtype::Element;
use crate::gpu::{Allocation, Gpu, PinnedMemory};

/// A cache line. Heap memory is allocated as a slice of these, to align it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line([u8; ALIGNMENT]);

/// The allocation behind a [`Block`].
pub(super) enum Memory {
    Heap(Box<[Line]>),
    Shared(ArenaMemory),
    Pinned(PinnedMemory),
    Foreign(ForeignMemory),
    /// The allocation keeps its record of queued work while it is in the pool, so its next user
    /// waits for that work too.
    Device(Box<Allocation>),
}

impl Memory {
    /// Returns `None` if there is not enough memory. `capacity` is a multiple of the alignment.
    pub(super) fn alloc(context: Context, capacity: usize) -> Result<Option<Self>> {
        // Memory can be pinned only through a GPU that is already open.
        let pinning_gpu =
            if context == Context::Pinned && capacity > 0 { Gpu::first_open() } else { None };
        Ok(match (context, pinning_gpu) {
            (Context::Cuda(_) | Context::OpenCl(_), _) => {
                Gpu::open(context)?.alloc(capacity)?.map(|memory| Self::Device(Box::new(memory)))
            }
            (_, Some(gpu)) => gpu.alloc_pinned(capacity)?.map(Self::Pinned),
            _ => bytemuck::try_zeroed_slice_box(capacity / ALIGNMENT).ok().map(Self::Heap),
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.span().len()
    }

    fn span(&self) -> Span<'_> {
        match self {
            Self::Heap(lines) => Span::Host(bytemuck::cast_slice(lines)),
            Self::Shared(memory) => Span::Host(memory.bytes()),
            Self::Pinned(memory) => Span::Host(memory.bytes()),
            Self::Foreign(memory) => Span::Host(memory.bytes()),
            Self::Device(allocation) => Span::Device(allocation.region()),
        }
    }

    fn span_mut(&mut self) -> SpanMut<'_> {
        match self {
            Self::Heap(lines) => SpanMut::Host(bytemuck::cast_slice_mut(lines)),
            Self::Shared(memory) => SpanMut::Host(memory.bytes_mut()),
            Self::Pinned(memory) => SpanMut::Host(memory.bytes_mut()),
            Self::Foreign(memory) => SpanMut::Host(memory.bytes_mut(0..memory.size())),
            Self::Device(allocation) => SpanMut::Device(allocation.region()),
        }
    }
}

/// Aligned memory that returns to its pool when dropped. Share one through an [`Arc`].
///
/// The contents of a block on a GPU cannot be borrowed: [`Storage::copy_of`] fetches them.
pub struct Block {
    memory: Memory,
    bytes: usize,
    storage: Storage,
    recycle: bool,
}

impl Block {
    pub(super) fn new(memory: Memory, bytes: usize, storage: Storage) -> Self {
        Self { memory, bytes, storage, recycle: true }
    }

    /// The context that holds the block.
    pub fn context(&self) -> Context {
        self.storage.context
    }

    /// The block's size in bytes.
    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Borrows the contents. Fails if the block is on a GPU.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.span().on_host()
    }

    /// Borrows the contents mutably. Fails if the block is on a GPU.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.span_mut().on_host()
    }

    /// Borrows the contents as elements, leaving out any partial element at the end.
    pub fn elements<E: Element>(&self) -> Result<&[E]> {
        let whole = self.bytes - self.bytes % size_of::<E>();
        Ok(bytemuck::cast_slice(&self.bytes()?[..whole]))
    }

    /// Borrows the contents mutably as elements, leaving out any partial element at the end.
    pub fn elements_mut<E: Element>(&mut self) -> Result<&mut [E]> {
        let whole = self.bytes - self.bytes % size_of::<E>();
        Ok(bytemuck::cast_slice_mut(&mut self.bytes_mut()?[..whole]))
    }

    /// Lends the contents without a copy. The block lives until the last loan ends.
    #[doc(hidden)]
    pub fn lend(self: Arc<Self>) -> Result<Bytes> {
        struct Loan(Arc<Block>);
        impl AsRef<[u8]> for Loan {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes().unwrap_or_default()
            }
        }
        self.bytes()?;
        Ok(Bytes::from_owner(Loan(self)))
    }

    /// Overwrites the contents with `source`: a byte slice or a block of the same size.
    pub fn copy_from<'a>(&mut self, source: impl Into<Span<'a>>) -> Result<()> {
        copy(source.into(), self.span_mut())
    }

    /// Frees the memory to the system, bypassing the pool.
    pub fn direct_free(mut self) {
        self.recycle = false;
    }

    #[doc(hidden)]
    pub fn span(&self) -> Span<'_> {
        self.memory.span().slice(0..self.bytes)
    }

    /// Borrows only `range` for writing. Unlike a slice of `span_mut`, this makes no reference to
    /// the rest of foreign memory, which may be in use elsewhere.
    pub(crate) fn part_mut(&mut self, range: std::ops::Range<usize>) -> SpanMut<'_> {
        match &mut self.memory {
            Memory::Foreign(memory) => SpanMut::Host(memory.bytes_mut(range)),
            memory => memory.span_mut().slice(range),
        }
    }

    #[doc(hidden)]
    pub fn span_mut(&mut self) -> SpanMut<'_> {
        self.memory.span_mut().slice(0..self.bytes)
    }
}

impl<'a> From<&'a Block> for Span<'a> {
    fn from(block: &'a Block) -> Self {
        block.span()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let memory = std::mem::replace(&mut self.memory, Memory::Heap(Box::default()));
        if !matches!(memory, Memory::Foreign(_)) {
            self.storage.give_back(memory, self.recycle);
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes on {})", self.bytes, self.context())
    }
}
