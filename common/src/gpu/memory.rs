//! Device memory and pinned host memory, which free themselves.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use super::Gpu;
use super::driver::Address;
use super::streams::Fences;
use crate::Result;
use crate::context::Context;

/// Memory on a device.
pub(crate) struct Allocation {
    gpu: &'static Gpu,
    /// The address is 0 if the allocation is empty.
    address: Address,
    bytes: usize,
    fences: Fences,
}

/// A range of an [`Allocation`].
#[derive(Clone, Copy)]
pub struct Region<'a> {
    allocation: &'a Allocation,
    offset: usize,
    bytes: usize,
}

/// Page-locked host memory. Like any other host memory, it stays borrowed by a transfer until the
/// transfer is over.
pub(crate) struct PinnedMemory {
    gpu: &'static Gpu,
    pointer: NonNull<u8>,
    bytes: usize,
}

impl Gpu {
    /// Allocates device memory. Returns `None` if the device does not have enough left.
    pub(crate) fn alloc(&'static self, bytes: usize) -> Result<Option<Allocation>> {
        let address = if bytes == 0 { Some(0) } else { self.check(self.driver.alloc(bytes))? };
        Ok(address.map(|address| Allocation {
            gpu: self,
            address,
            bytes,
            fences: Fences::default(),
        }))
    }

    /// Allocates zeroed, page-locked host memory. `bytes` must not be 0.
    pub(crate) fn alloc_pinned(&'static self, bytes: usize) -> Result<Option<PinnedMemory>> {
        Ok(self.check(self.driver.alloc_pinned(bytes))?.map(|pointer| {
            // SAFETY: the driver has just given us that many bytes. They are initialised here
            // because they will be lent as a slice.
            unsafe { pointer.write_bytes(0, bytes) };
            PinnedMemory { gpu: self, pointer, bytes }
        }))
    }
}

impl Allocation {
    pub(crate) fn region(&self) -> Region<'_> {
        Region { allocation: self, offset: 0, bytes: self.bytes }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // On a device that has failed the memory is leaked, as its work may never end.
        if self.bytes > 0 && self.gpu.streams.wait_for_uses(&self.fences).is_ok() {
            // A failure is ignored here, and shows in the next call to the driver.
            //
            // SAFETY: the address came from `alloc`, and all work on the memory has run.
            let _ = unsafe { self.gpu.driver.free(self.address) };
        }
    }
}

impl<'a> Region<'a> {
    pub(crate) fn context(self) -> Context {
        self.gpu().context()
    }

    pub(crate) fn len(self) -> usize {
        self.bytes
    }

    /// Narrows the region to `range`. Panics if the range is out of bounds.
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes, "{range:?} is out of bounds");
        Self { offset: self.offset + range.start, bytes: range.len(), ..self }
    }

    /// Waits for the queued work that writes the region's allocation.
    pub(crate) fn wait(self) -> Result<()> {
        self.gpu().check(self.gpu().streams.wait_for_writes(self.fences()))
    }

    pub(crate) fn gpu(self) -> &'static Gpu {
        self.allocation.gpu
    }

    pub(crate) fn address(self) -> Address {
        self.allocation.address + self.offset as Address
    }

    pub(super) fn fences(self) -> &'a Fences {
        &self.allocation.fences
    }
}

// SAFETY: this type owns plain bytes, as a `Box<[u8]>` does, and a driver may be called from any
// thread.
unsafe impl Send for PinnedMemory {}
// SAFETY: as for `Send`. A shared reference gives only shared access.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are ours and initialised, and the borrow of `self` guards them.
        unsafe { std::slice::from_raw_parts(self.pointer.as_ptr(), self.bytes) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and this borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.pointer.as_ptr(), self.bytes) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // A failure is ignored here, and shows in the next call to the driver.
        //
        // SAFETY: the pointer came from `alloc_pinned`, and nothing borrows the memory any more.
        let _ = unsafe { self.gpu.driver.free_pinned(self.pointer) };
    }
}
