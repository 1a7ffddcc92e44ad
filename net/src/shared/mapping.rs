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

/// The header starts with flags of one byte. There is one for each slot, which says that it is taken. Each
/// [`End`] then has one for each payload that it may have on loan, and one for each [`Signal`].
const LOANS: usize = 2048;
const FLAGS_OF_END: usize = LOANS + 3;
const FLAGS: usize = SLOTS + 2 * FLAGS_OF_END;

/// Then come the secret, and each end's word on its arena.
pub(super) const SECRET_AT: u64 = FLAGS as u64;
const HEADER_BYTES: usize = 8192;
pub(super) const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

/// One end of a stream. A primary is the worker's end of the stream to its backup.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum End {
    Worker,
    Server,
}

impl End {
    pub(super) fn other(self) -> Self {
        if self == Self::Worker { Self::Server } else { Self::Worker }
    }

    /// The flags of the payloads that it lends.
    pub(super) fn loans(self) -> Range<usize> {
        let start = SLOTS + self as usize * FLAGS_OF_END;
        start..start + LOANS
    }

    /// Where it says how to open its arena, in three words.
    pub(super) fn arena_at(self) -> u64 {
        SECRET_AT + 16 + 24 * self as u64
    }
}

/// What one end has done, for the other to see.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// It has opened the file.
    Accepted,
    /// It has mapped the other end's arena.
    HasArena,
    /// It reads nothing of that any more.
    Gone,
}

#[derive(Debug)]
pub(super) struct Mapping {
    map: MmapRaw,
    /// The end that this process is.
    pub(super) end: End,
    /// That of the other end.
    arena: OnceLock<MmapRaw>,
}

/// Bytes that have been received, in a slot or in the arena. Dropping it gives them back.
pub(super) struct Loan {
    mapping: Arc<Mapping>,
    flag: usize,
    /// Of the file, or of the arena if the flag is no slot's.
    bytes: Range<usize>,
}

impl Mapping {
    pub(super) fn new(file: &File, end: End) -> io::Result<Self> {
        let map = map_sealed(file, true)?;
        if map.len() != FILE_BYTES {
            return Err(io::Error::other("the file has another size"));
        }
        Ok(Self { map, end, arena: OnceLock::new() })
    }

    /// Returns whether this call was the first.
    pub(super) fn raise(&self, signal: Signal) -> bool {
        self.flag(self.end.loans().end + signal as usize).swap(1, Ordering::AcqRel) == 0
    }

    /// Whether the other end has raised it.
    pub(super) fn is_raised(&self, signal: Signal) -> bool {
        self.is_taken(self.end.other().loans().end + signal as usize)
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

    /// Bytes of its arena that the other end has lent under `flag`.
    pub(super) fn borrow_value(
        self: &Arc<Self>,
        flag: usize,
        offset: usize,
        length: usize,
    ) -> Option<Loan> {
        let end = offset
            .checked_add(length)
            .filter(|&end| self.arena.get().is_some_and(|arena| end <= arena.len()))?;
        self.end.other().loans().contains(&flag).then(|| Loan {
            mapping: self.clone(),
            flag,
            bytes: offset..end,
        })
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
        let Mapping { map, arena, .. } = &*self.mapping;
        let map = arena.get().filter(|_| self.flag >= SLOTS).unwrap_or(map);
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
