//! The layout of a stream's shared file: a header of flags, followed by slots for messages.
//!
//! A flag says who may touch a slot or a lent payload. The sender sets the flag and then leaves the
//! bytes alone once it has sent them, until the receiver clears the flag.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use gradmill_common::storage::arena::map_sealed;
use memmap2::MmapRaw;

/// The size of a slot, 1.5 MiB, which holds a full batch and one more slice. Only the pages that
/// are written take up memory.
pub(super) const SLOT_BYTES: usize = 3 << 19;

/// Requests get more slots than replies, because a server keeps a push until its round closes,
/// whereas a worker is soon done with a reply.
pub(super) const REQUEST_SLOTS: usize = 128;
pub(super) const REPLY_SLOTS: usize = 48;
pub(super) const SLOTS: usize = REQUEST_SLOTS + REPLY_SLOTS;

/// The most payloads that one end may have on loan at a time.
const LOANS: usize = 2048;

/// Each [`End`] has one flag for each possible loan, and then one for each [`Signal`].
const FLAGS_PER_END: usize = LOANS + 3;

/// The number of one-byte flags at the start of the header. First comes one for each slot, which is
/// set while the slot is in use, and then come the flags of each end.
const FLAGS: usize = SLOTS + 2 * FLAGS_PER_END;

/// Where the file's 16-byte secret lies, right after the flags. Each end's arena locator follows.
pub(super) const SECRET_OFFSET: u64 = FLAGS as u64;
const HEADER_BYTES: usize = 8192;
pub(super) const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

/// One end of a stream. On the stream from a primary to its backup, the primary is the `Worker`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum End {
    Worker,
    Server,
}

impl End {
    pub(super) fn other(self) -> Self {
        if self == Self::Worker { Self::Server } else { Self::Worker }
    }

    /// Returns the indices of the flags for the payloads that this end lends.
    pub(super) fn loans(self) -> Range<usize> {
        let start = SLOTS + self as usize * FLAGS_PER_END;
        start..start + LOANS
    }

    /// Returns the offset of this end's arena locator: three `u64`s (process id, file descriptor
    /// and inode) that tell the other end how to open the arena.
    pub(super) fn arena_locator_offset(self) -> u64 {
        SECRET_OFFSET + 16 + 24 * self as u64
    }
}

/// A flag by which one end tells the other what it has done.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// This end has opened the shared file.
    Accepted,
    /// This end has mapped the other end's arena, and so can read loans.
    HasArena,
    /// This end has stopped reading the other end's arena for good.
    Gone,
}

/// One end's mapping of the shared file.
#[derive(Debug)]
pub(super) struct Mapping {
    map: MmapRaw,
    /// Which end of the stream this process is.
    pub(super) end: End,
    /// The other end's arena, mapped read-only.
    arena: OnceLock<MmapRaw>,
}

/// Received bytes that lie in a slot or in the sender's arena. Dropping the loan clears its flag,
/// which hands the bytes back to the sender.
pub(super) struct Loan {
    mapping: Arc<Mapping>,
    flag: usize,
    /// A range of the shared file if `flag` belongs to a slot, and otherwise of the arena.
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

    /// Raises one of this end's signals, and returns whether it was not raised before.
    pub(super) fn raise(&self, signal: Signal) -> bool {
        self.flag(self.end.loans().end + signal as usize).swap(1, Ordering::AcqRel) == 0
    }

    /// Returns whether the other end has raised `signal`.
    pub(super) fn is_raised(&self, signal: Signal) -> bool {
        self.is_set(self.end.other().loans().end + signal as usize)
    }

    /// Maps `file` as the other end's arena, and signals that this end can read loans.
    pub(super) fn map_arena(&self, file: &File) -> io::Result<()> {
        let arena = map_sealed(file, false)?;
        self.arena.get_or_init(|| arena);
        self.raise(Signal::HasArena);
        Ok(())
    }

    /// Sets the lowest of `flags` that is clear and returns its index, or `None` if all are set.
    /// The lowest is preferred because its slot is the likeliest to be in the CPU's cache.
    pub(super) fn claim_flag(&self, mut flags: Range<usize>) -> Option<usize> {
        flags.find(|&flag| !self.is_set(flag) && self.flag(flag).swap(1, Ordering::Acquire) == 0)
    }

    pub(super) fn is_set(&self, flag: usize) -> bool {
        self.flag(flag).load(Ordering::Acquire) != 0
    }

    /// Claims one of `slots`, has `write` fill its first `length` bytes, and returns its index.
    /// Returns `None` if no slot is free or `length` exceeds a slot.
    pub(super) fn fill(
        &self,
        slots: Range<usize>,
        length: usize,
        write: impl FnOnce(usize, &mut [u8]),
    ) -> Option<usize> {
        if length > SLOT_BYTES || slots.end > SLOTS {
            return None;
        }
        let slot = self.claim_flag(slots)?;
        // SAFETY: the bytes are within the slot. Setting the slot's flag has just given this thread
        // sole use of it, and the receiver reads it only once the stream has delivered its index.
        write(slot, unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(slot_offset(slot)), length)
        });
        Some(slot)
    }

    /// Borrows the first `length` bytes of a slot that the other end has filled. Returns `None` if
    /// the slot or the length is out of bounds.
    pub(super) fn borrow_slot(self: &Arc<Self>, slot: usize, length: usize) -> Option<Loan> {
        if slot >= SLOTS || length > SLOT_BYTES {
            return None;
        }
        let start = slot_offset(slot);
        Some(Loan { mapping: self.clone(), flag: slot, bytes: start..start + length })
    }

    /// Borrows bytes of the other end's arena, which that end has lent under `flag`. Returns `None`
    /// if the arena is not mapped, or if the range or the flag is out of bounds.
    pub(super) fn borrow_from_arena(
        self: &Arc<Self>,
        flag: usize,
        offset: usize,
        length: usize,
    ) -> Option<Loan> {
        let end = offset.checked_add(length)?;
        let arena = self.arena.get()?;
        if end > arena.len() || !self.end.other().loans().contains(&flag) {
            return None;
        }
        Some(Loan { mapping: self.clone(), flag, bytes: offset..end })
    }

    fn flag(&self, index: usize) -> &AtomicU8 {
        assert!(index < FLAGS);
        // SAFETY: the byte is in the header, where both sides use it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.map.as_mut_ptr().add(index)) }
    }
}

fn slot_offset(slot: usize) -> usize {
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
        let map = match arena.get() {
            Some(arena) if self.flag >= SLOTS => arena,
            _ => map,
        };
        // SAFETY: the bounds were checked when the loan was made, and the file is sealed against
        // shrinking. The sender leaves the bytes alone until the flag is cleared. It is trusted to
        // do so, because it is a process of the same user.
        unsafe { std::slice::from_raw_parts(map.as_ptr().add(self.bytes.start), self.bytes.len()) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.flag(self.flag).store(0, Ordering::Release);
    }
}
