//! Host memory that belongs to someone else, such as a NumPy array.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;

/// Borrowed bytes, and what keeps them alive.
pub struct ForeignMemory {
    bytes: NonNull<[u8]>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: these are plain bytes, and their owner is `Send` and `Sync`.
unsafe impl Send for ForeignMemory {}
// SAFETY: as for `Send`. A shared reference gives only shared access.
unsafe impl Sync for ForeignMemory {}

impl ForeignMemory {
    /// # Safety
    /// The bytes are initialised, aligned for their elements, and valid while `owner` lives.
    /// Nothing else writes a byte while it is read through this, nor uses it while it is written
    /// through this, which it must then allow.
    pub unsafe fn new(bytes: NonNull<[u8]>, owner: impl Any + Send + Sync) -> Self {
        Self { bytes, _owner: Box::new(owner) }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the promise made to `new`.
        unsafe { self.bytes.as_ref() }
    }

    /// It makes no reference to the other bytes, which another borrower may be reading.
    pub(super) fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.bytes.len());
        // SAFETY: the range is within the bytes, for which the promise was made to `new`.
        unsafe {
            NonNull::slice_from_raw_parts(self.bytes.cast::<u8>().add(range.start), range.len())
                .as_mut()
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }
}
