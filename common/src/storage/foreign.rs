//! Host memory that belongs to someone else, such as a NumPy array.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use crate::dtype::{DType, Layout};

/// Borrowed bytes, and the owner that keeps them alive.
pub struct ForeignMemory {
    bytes: NonNull<[u8]>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: these are plain bytes, and their owner is `Send` and `Sync`.
unsafe impl Send for ForeignMemory {}
// SAFETY: as for `Send`. A shared reference gives only shared access.
unsafe impl Sync for ForeignMemory {}

impl ForeignMemory {
    /// Borrows `bytes` for as long as the result lives.
    ///
    /// # Safety
    /// The bytes must be initialised, aligned for their elements, and valid while `owner` lives.
    /// Nothing else may write a byte while it is read through this value, or access a byte while it
    /// is written through this value. Bytes that are written must be writable.
    pub unsafe fn new(bytes: NonNull<[u8]>, owner: impl Any + Send + Sync) -> Self {
        Self { bytes, _owner: Box::new(owner) }
    }

    /// Borrows all the bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the caller of `new` guarantees that this access is valid.
        unsafe { self.bytes.as_ref() }
    }

    /// Borrows `range` for writing. This makes no reference to the other bytes, which another
    /// borrower may be reading.
    pub fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller of `new` guarantees that this access is valid.
        unsafe { part(self.bytes, range).as_mut() }
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// The arrays of one call, borrowed together so that a single array costs no allocation and no
/// lock.
pub struct ForeignArrays {
    arrays: Vec<(NonNull<[u8]>, Layout)>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: as for `ForeignMemory`.
unsafe impl Send for ForeignArrays {}
// SAFETY: as for `ForeignMemory`.
unsafe impl Sync for ForeignArrays {}

impl ForeignArrays {
    /// Borrows `arrays` for as long as the result lives.
    ///
    /// # Safety
    /// Each array must meet the conditions of [`ForeignMemory::new`]. The arrays may overlap each
    /// other.
    pub unsafe fn new(arrays: Vec<(NonNull<[u8]>, Layout)>, owner: impl Any + Send + Sync) -> Self {
        Self { arrays, _owner: Box::new(owner) }
    }

    /// The shape and type of each array.
    pub fn layouts(&self) -> impl ExactSizeIterator<Item = &Layout> {
        self.arrays.iter().map(|(_, layout)| layout)
    }

    /// The size of array `index`, in bytes.
    pub fn size(&self, index: usize) -> usize {
        self.arrays[index].0.len()
    }

    /// The element type of array `index`.
    pub fn dtype(&self, index: usize) -> DType {
        self.arrays[index].1.dtype()
    }

    /// The contents of array `index`.
    pub fn bytes(&self, index: usize) -> &[u8] {
        // SAFETY: the caller of `new` guarantees that this access is valid.
        unsafe { self.arrays[index].0.as_ref() }
    }

    /// Borrows `range` of array `index` for writing. This makes no reference to the rest of the
    /// array, which another borrower may be reading.
    pub fn bytes_mut(&mut self, index: usize, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller of `new` guarantees that this access is valid, and `&mut self` keeps
        // overlapping arrays from being used at the same time.
        unsafe { part(self.arrays[index].0, range).as_mut() }
    }

    /// Lends array `index` without a copy. All the arrays stay borrowed until the last loan ends.
    pub fn lend(self: &Arc<Self>, index: usize) -> Bytes {
        struct Loan(Arc<ForeignArrays>, usize);
        impl AsRef<[u8]> for Loan {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes(self.1)
            }
        }
        Bytes::from_owner(Loan(self.clone(), index))
    }
}

/// Narrows a pointer to `range`, without making a reference to the bytes.
fn part(bytes: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= bytes.len());
    // SAFETY: the start of the range is within the bytes, or just past them.
    NonNull::slice_from_raw_parts(unsafe { bytes.cast::<u8>().add(range.start) }, range.len())
}
