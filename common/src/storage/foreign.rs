//! Host memory that belongs to someone else, such as a NumPy array.

#![allow(unsafe_code)]

use std::any::Any;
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
    /// Nothing else writes them while they are read through this, nor uses them while they are
    /// written through it, which they must then allow.
    pub unsafe fn new(bytes: NonNull<[u8]>, owner: impl Any + Send + Sync) -> Self {
        Self { bytes, _owner: Box::new(owner) }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the promise made to `new`.
        unsafe { self.bytes.as_ref() }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the promise made to `new`.
        unsafe { self.bytes.as_mut() }
    }
}
