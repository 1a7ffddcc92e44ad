//! Host memory that other processes of this user can map, so that they read a block where it lies.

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

/// What such a file is called in `/proc`.
pub const FILE_NAME: &str = "gradmill";

/// Address space, which takes memory only as it is used.
const ARENA_BYTES: usize = 32 << 30;

/// Makes a file in memory that has no name, and whose size can never change. Nothing is left of it after a
/// kill, it takes no room in /dev/shm, and only those who may look into this process can open it.
pub fn sealed_file(bytes: usize) -> io::Result<File> {
    // Past this limit the kernel would kill the process.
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
    // Many of these would crowd out the program's own allocations.
    if getrlimit(Resource::As).current.is_some() {
        return Err(io::Error::other("the address space is limited"));
    }
    // Touching a page that a file has lost would kill this process.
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

#[derive(Debug, Default)]
struct Unused {
    /// All from here on has never been used.
    end: usize,
    /// By size, the offsets of the ranges that were given back. They take no memory.
    holes: BTreeMap<usize, Vec<usize>>,
}

/// A range of an arena. Dropping it returns its pages to the system.
pub(super) struct ArenaMemory {
    arena: Arc<Arena>,
    range: Range<usize>,
}

impl Arena {
    /// It takes no memory yet.
    pub fn new() -> io::Result<Arc<Self>> {
        let file = sealed_file(ARENA_BYTES)?;
        Ok(Arc::new(Self { map: map_sealed(&file, true)?, file, unused: Mutex::default() }))
    }

    /// What another process must open.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Where `bytes` start in the file, if they lie in it.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        bytes
            .as_ptr()
            .addr()
            .checked_sub(self.map.as_ptr().addr())
            .filter(|&offset| offset < ARENA_BYTES)
    }

    /// Zeros, or `None` if the arena or the system has no more.
    pub(super) fn alloc(self: &Arc<Self>, bytes: usize) -> Option<ArenaMemory> {
        let (mut unused, pages) = (self.unused.lock(), whole_pages(bytes));
        let start = match unused.holes.get_mut(&pages).and_then(Vec::pop) {
            Some(hole) => hole,
            None if pages <= ARENA_BYTES - unused.end => {
                unused.end += pages;
                unused.end - pages
            }
            None => return None,
        };
        drop(unused);
        let memory = ArenaMemory { arena: self.clone(), range: start..start + bytes };
        // Taking the pages now makes a lack of them an error, and not a signal at the first write.
        fallocate(&self.file, FallocateFlags::empty(), start as u64, pages as u64)
            .ok()
            .map(|()| memory)
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

impl ArenaMemory {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the range is within the map, which lives as long as the arena, and was given to this
        // value alone. Other processes map the file only for reading.
        unsafe {
            std::slice::from_raw_parts(
                self.arena.map.as_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. Another process reads a block only while this one holds a loan of it.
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
        let (start, pages) = (self.range.start, whole_pages(self.range.len()));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _then_the_pages_stay = fallocate(&self.arena.file, punch, start as u64, pages as u64);
        self.arena.unused.lock().holes.entry(pages).or_default().push(start);
    }
}
