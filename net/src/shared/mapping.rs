//! The slots of a stream's shared file, and the flags that say who may touch them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use gradmill_common::storage::arena::map_sealed;
use memmap2::MmapRaw;

/// A full batch and one more slice. Only the pages that are used take memory.
pub(super) const SLOT_BYTES: usize = 3 << 19;

/// A server keeps a push until its round closes, but a worker is soon done with a reply.
pub(super) const REQUEST_SLOTS: usize = 128;
pub(super) const REPLY_SLOTS: usize = 48;
pub(super) const SLOTS: usize = REQUEST_SLOTS + REPLY_SLOTS;

/// The first page starts with flags of one byte. There is one for each slot, which says that it is taken,
/// one for each value that may be on loan from the server's arena, and one for each [`Signal`].
pub(super) const LOANS: Range<usize> = SLOTS..SLOTS + 2048;
const FLAGS: usize = LOANS.end + 3;

/// Then come the secret, and the server's word on its arena.
pub(super) const SECRET_AT: u64 = FLAGS as u64;
pub(super) const ARENA_AT: u64 = SECRET_AT + 16;
const HEADER_BYTES: usize = 4096;
pub(super) const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

/// What one end has done, for the other to see.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// The server has opened the file.
    Accepted,
    /// The worker has mapped the server's arena.
    HasArena,
    /// The worker reads nothing of that any more.
    Gone,
}

#[derive(Debug)]
pub(super) struct Mapping {
    map: MmapRaw,
    /// On the worker.
    arena: OnceLock<MmapRaw>,
}

/// Bytes that have been received, in a slot or in the arena. Dropping it gives them back.
pub(super) struct Loan {
    mapping: Arc<Mapping>,
    flag: usize,
    /// Of the file, or of the arena if the flag is among the [`LOANS`].
    bytes: Range<usize>,
}

impl Mapping {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        let map = map_sealed(file, true)?;
        if map.len() != FILE_BYTES {
            return Err(io::Error::other("the file has another size"));
        }
        Ok(Self { map, arena: OnceLock::new() })
    }

    /// Returns whether this call was the first.
    pub(super) fn raise(&self, signal: Signal) -> bool {
        self.flag(LOANS.end + signal as usize).swap(1, Ordering::AcqRel) == 0
    }

    pub(super) fn is_raised(&self, signal: Signal) -> bool {
        self.is_taken(LOANS.end + signal as usize)
    }

    pub(super) fn map_arena(&self, file: &File) -> io::Result<()> {
        let arena = map_sealed(file, false)?;
        self.arena.get_or_init(|| arena);
        self.raise(Signal::HasArena);
        Ok(())
    }

    /// Sets the lowest of these flags that is clear. Its slot is the likeliest to be in cache.
    pub(super) fn take(&self, mut flags: Range<usize>) -> Option<usize> {
        flags.find(|&flag| !self.is_taken(flag) && self.flag(flag).swap(1, Ordering::Acquire) == 0)
    }

    pub(super) fn is_taken(&self, flag: usize) -> bool {
        self.flag(flag).load(Ordering::Acquire) != 0
    }

    /// Takes and writes one of these slots.
    pub(super) fn fill(
        &self,
        slots: Range<usize>,
        length: usize,
        write: impl FnOnce(usize, &mut [u8]),
    ) -> Option<usize> {
        let slot = (length <= SLOT_BYTES && slots.end <= SLOTS).then(|| self.take(slots))??;
        // SAFETY: the bytes are within the slot. Its flag has just given it to this thread, and the
        // receiver looks at it only once the stream has brought its number.
        write(slot, unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(start_of(slot)), length)
        });
        Some(slot)
    }

    /// The start of a slot that the other end has filled.
    pub(super) fn borrow_slot(self: &Arc<Self>, slot: usize, length: usize) -> Option<Loan> {
        let loan = || Loan {
            mapping: self.clone(),
            flag: slot,
            bytes: start_of(slot)..start_of(slot) + length,
        };
        (slot < SLOTS && length <= SLOT_BYTES).then(loan)
    }

    /// Bytes of its arena that the server has lent under `flag`.
    pub(super) fn borrow_value(
        self: &Arc<Self>,
        flag: usize,
        offset: usize,
        length: usize,
    ) -> Option<Loan> {
        let end = offset
            .checked_add(length)
            .filter(|&end| self.arena.get().is_some_and(|arena| end <= arena.len()))?;
        LOANS.contains(&flag).then(|| Loan { mapping: self.clone(), flag, bytes: offset..end })
    }

    fn flag(&self, index: usize) -> &AtomicU8 {
        assert!(index < FLAGS);
        // SAFETY: the byte is in the header, where both sides use it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.map.as_mut_ptr().add(index)) }
    }
}

fn start_of(slot: usize) -> usize {
    HEADER_BYTES + slot * SLOT_BYTES
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.arena.get().is_some() {
            self.raise(Signal::Gone);
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        let Mapping { map, arena } = &*self.mapping;
        let map = arena.get().filter(|_| LOANS.contains(&self.flag)).unwrap_or(map);
        // SAFETY: the bounds were checked when it was made, and the file cannot shrink. The sender leaves
        // the bytes alone until the flag is cleared. It is trusted with that, being one of our own user.
        unsafe { std::slice::from_raw_parts(map.as_ptr().add(self.bytes.start), self.bytes.len()) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.flag(self.flag).store(0, Ordering::Release);
    }
}
