//! Host memory that other processes of the same user can map, so that they can read a block without
//! a copy.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals,
    memfd_create,
};
use rustix::process::{Resource, getrlimit};

/// The name under which a [`sealed_file`] appears in `/proc`.
pub const FILE_NAME: &str = "gradmill";

/// The size of an arena. This is address space, which takes memory only as it is used.
const ARENA_BYTES: usize = 32 << 30;

/// Creates an anonymous in-memory file whose size can never change. The file leaves nothing behind
/// if the process is killed, takes no room in /dev/shm, and can be opened only by processes that
/// may inspect this one.
pub fn sealed_file(bytes: usize) -> io::Result<File> {
    // The kernel would kill the process for growing a file past this limit.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
        return Err(io::Error::other("the size of files is limited"));
    }
    let file =
        File::from(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.set_len(bytes as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps all of a [`sealed_file`].
pub fn map_sealed(file: &File, is_writable: bool) -> io::Result<MmapRaw> {
    // Under a limit on address space, many such mappings would crowd out the program's own
    // allocations.
    if getrlimit(Resource::As).current.is_some() {
        return Err(io::Error::other("the address space is limited"));
    }
    // If the file could shrink, touching a page that it had lost would kill this process.
    if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the file is not sealed"));
    }
    let map = if is_writable {
        MmapRaw::map_raw(file)?
    } else {
        MmapOptions::new().map_raw_read_only(file)?
    };
    // A core dump would otherwise fill in every page.
    map.advise(Advice::DontDump)?;
    Ok(map)
}

/// A file from which a [`Storage`](super::Storage) takes its blocks.
#[derive(Debug)]
pub struct Arena {
    file: File,
    map: MmapRaw,
    unused: Mutex<Unused>,
}

/// The parts of an arena that no block is using.
#[derive(Debug, Default)]
struct Unused {
    /// The offset from which the arena has never been used.
    end: usize,
    /// The offsets of the ranges that have been freed, by their size. These ranges take no memory.
    holes: BTreeMap<usize, Vec<usize>>,
}

/// A range of an arena. Dropping it returns its pages to the system.
pub(super) struct ArenaMemory {
    arena: Arc<Arena>,
    range: Range<usize>,
}

impl Arena {
    /// Creates an arena, which takes no memory until blocks are allocated from it.
    pub fn new() -> io::Result<Arc<Self>> {
        let file = sealed_file(ARENA_BYTES)?;
        Ok(Arc::new(Self { map: map_sealed(&file, true)?, file, unused: Mutex::default() }))
    }

    /// The file that another process must open to read the blocks.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Returns the offset of `bytes` in the file, if they lie in this arena.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.map.as_ptr().addr())?;
        (offset < ARENA_BYTES).then_some(offset)
    }

    /// Allocates zeroed memory. Returns `None` if the arena or the system has run out.
    pub(super) fn alloc(self: &Arc<Self>, bytes: usize) -> Option<ArenaMemory> {
        let mut unused = self.unused.lock();
        let rounded_bytes = whole_pages(bytes);
        let start = match unused.holes.get_mut(&rounded_bytes).and_then(Vec::pop) {
            Some(hole) => hole,
            None if rounded_bytes <= ARENA_BYTES - unused.end => {
                unused.end += rounded_bytes;
                unused.end - rounded_bytes
            }
            None => return None,
        };
        drop(unused);
        let memory = ArenaMemory { arena: self.clone(), range: start..start + bytes };
        // Reserving the pages now turns a shortage into an error here, instead of a signal at the
        // first write.
        fallocate(&self.file, FallocateFlags::empty(), start as u64, rounded_bytes as u64).ok()?;
        Some(memory)
    }
}

/// Rounds a number of bytes up to a multiple of the page size.
fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

impl ArenaMemory {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is within the map, which lives as long as the arena, and was given to
        // this value alone. Other processes map the file only for reading.
        unsafe {
            std::slice::from_raw_parts(
                self.arena.map.as_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. Another process reads a block only while this one holds a loan of
        // it.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.arena.map.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

impl Drop for ArenaMemory {
    fn drop(&mut self) {
        let start = self.range.start;
        let rounded_bytes = whole_pages(self.range.len());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the pages merely stay allocated.
        let _ = fallocate(&self.arena.file, punch, start as u64, rounded_bytes as u64);
        self.arena.unused.lock().holes.entry(rounded_bytes).or_default().push(start);
    }
}
