//! The slots of the shared file, and the flags that say who may touch them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use memmap2::MmapRaw;
use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::process::{Resource, getrlimit};

/// A full batch and one more slice. Only the pages that are used take memory.
pub(super) const SLOT_BYTES: usize = 3 << 19;

/// A server keeps a push until its round closes, but a worker is soon done with a reply.
pub(super) const REQUEST_SLOTS: usize = 128;
pub(super) const REPLY_SLOTS: usize = 48;
pub(super) const SLOTS: usize = REQUEST_SLOTS + REPLY_SLOTS;

/// The first page has a byte for each slot that says whether it is taken, then one that the server
/// sets once it has opened the file, and then the secret.
const HEADER_BYTES: usize = 4096;
const ACCEPTED: usize = SLOTS;
pub(super) const SECRET_AT: u64 = ACCEPTED as u64 + 1;
pub(super) const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

#[derive(Debug)]
pub(super) struct Mapping(MmapRaw);

/// A slot that has been received. Dropping it frees the slot.
pub(super) struct Loan {
    mapping: Arc<Mapping>,
    slot: usize,
    length: usize,
}

impl Mapping {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        // Many of these would crowd out the program's own allocations.
        if getrlimit(Resource::As).current.is_some() {
            return Err(io::Error::other("the address space is limited"));
        }
        // Touching a page that a file has lost would kill this process.
        let is_sealed = fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || file.metadata()?.len() != FILE_BYTES as u64 {
            return Err(io::Error::other("the file is not sealed at its full size"));
        }
        MmapRaw::map_raw(file).map(Self)
    }

    /// Returns whether this call was the first.
    pub(super) fn accept(&self) -> bool {
        self.flag(ACCEPTED).swap(1, Ordering::AcqRel) == 0
    }

    pub(super) fn is_accepted(&self) -> bool {
        self.flag(ACCEPTED).load(Ordering::Acquire) != 0
    }

    /// Takes and writes the lowest free slot, which is the likeliest to be in cache.
    pub(super) fn fill(
        &self,
        mut slots: Range<usize>,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<usize> {
        let take = |&slot: &usize| {
            let flag = self.flag(slot);
            flag.load(Ordering::Relaxed) == 0 && flag.swap(1, Ordering::Acquire) == 0
        };
        let slot = (length <= SLOT_BYTES).then(|| slots.find(take))??;
        // SAFETY: the bytes are within the slot. Its flag has just given it to this thread, and the
        // receiver looks at it only once the stream has brought its number.
        write(unsafe { std::slice::from_raw_parts_mut(self.slot(slot), length) });
        Some(slot)
    }

    /// The start of a slot that the other end has filled.
    pub(super) fn borrow(self: &Arc<Self>, slot: usize, length: usize) -> Option<Loan> {
        (slot < SLOTS && length <= SLOT_BYTES).then(|| Loan { mapping: self.clone(), slot, length })
    }

    fn flag(&self, index: usize) -> &AtomicU8 {
        assert!(index <= ACCEPTED);
        // SAFETY: the byte is in the header, where both sides use it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(index)) }
    }

    fn slot(&self, slot: usize) -> *mut u8 {
        assert!(slot < SLOTS);
        self.0.as_mut_ptr().wrapping_add(HEADER_BYTES + slot * SLOT_BYTES)
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `borrow` has checked the bounds, and the file cannot shrink. The sender leaves the
        // slot alone until its flag is cleared. It is trusted with that, being one of our own user.
        unsafe { std::slice::from_raw_parts(self.mapping.slot(self.slot), self.length) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.flag(self.slot).store(0, Ordering::Release);
    }
}
