//! Pooled, aligned memory.
//!
//! Every round needs the same buffers again. Taking them from a pool spares the page faults that
//! fresh memory would cost each time.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::device::Context;
use crate::dtype::Element;
use crate::{Error, Result};

/// The alignment of every block: a cache line, and the width of an AVX-512 register.
pub const ALIGNMENT: usize = 64;

const DEFAULT_POOL_LIMIT: usize = 4 << 30;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

/// The memory of one [`Context`]. Clones share one pool.
#[derive(Clone)]
pub struct Storage {
    context: Context,
    pool: Arc<Mutex<Pool>>,
}

/// What a [`Storage`] holds and has done. Sizes include rounding up to a size class.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StorageStats {
    /// Bytes in live blocks.
    pub used_bytes: usize,
    /// Bytes kept for reuse.
    pub pooled_bytes: usize,
    /// Allocations that the pool served.
    pub hits: u64,
    /// Allocations that went to the system.
    pub misses: u64,
}

struct Pool {
    /// By size in lines. The last freed is the first reused, as it may still be in cache.
    free: BTreeMap<usize, Vec<Box<[Line]>>>,
    limit: usize,
    stats: StorageStats,
}

impl Storage {
    /// A pool of its own. Arrays use the one of their [`Context::storage`].
    pub fn new(context: Context) -> Self {
        let pool =
            Pool { free: BTreeMap::new(), limit: DEFAULT_POOL_LIMIT, stats: Default::default() };
        Self { context, pool: Arc::new(Mutex::new(pool)) }
    }

    /// A block of `bytes` bytes, which may hold what an earlier block left there.
    pub fn alloc(&self, bytes: usize) -> Result<Block> {
        let class = size_class(bytes);
        let pooled = self.pool.lock().take(class);
        let lines = match pooled {
            Some(lines) => lines,
            None => {
                let lines = bytemuck::try_zeroed_slice_box(class)
                    .or_else(|()| {
                        self.release_all();
                        bytemuck::try_zeroed_slice_box(class)
                    })
                    .map_err(|()| Error::OutOfMemory { bytes, context: self.context })?;
                let stats = &mut self.pool.lock().stats;
                stats.misses += 1;
                stats.used_bytes += class * ALIGNMENT;
                lines
            }
        };
        Ok(Block { lines, bytes, storage: self.clone(), recycle: true })
    }

    /// A block of zeros.
    pub fn zeroed(&self, bytes: usize) -> Result<Block> {
        let mut block = self.alloc(bytes)?;
        block.bytes_mut().fill(0);
        Ok(block)
    }

    /// A block that holds a copy of `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Block> {
        let mut block = self.alloc(bytes.len())?;
        block.bytes_mut().copy_from_slice(bytes);
        Ok(block)
    }

    /// Returns all pooled memory to the system.
    pub fn release_all(&self) {
        self.pool.lock().shrink_to(0);
    }

    /// Sets the most bytes that the pool keeps. The default is 4 GiB, and 0 turns pooling off.
    pub fn set_pool_limit(&self, bytes: usize) {
        let mut pool = self.pool.lock();
        pool.limit = bytes;
        pool.shrink_to(bytes);
    }

    /// The present figures.
    pub fn stats(&self) -> StorageStats {
        self.pool.lock().stats
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({}, {:?})", self.context, self.stats())
    }
}

impl Pool {
    fn take(&mut self, class: usize) -> Option<Box<[Line]>> {
        let lines = self.free.get_mut(&class)?.pop()?;
        self.stats.hits += 1;
        self.stats.pooled_bytes -= size_of_val(&*lines);
        self.stats.used_bytes += size_of_val(&*lines);
        Some(lines)
    }

    fn give_back(&mut self, lines: Box<[Line]>, recycle: bool) {
        let bytes = size_of_val(&*lines);
        self.stats.used_bytes -= bytes;
        if recycle && (1..=self.limit).contains(&bytes) {
            // Making room, rather than refusing, lets the pool follow a change of sizes.
            self.shrink_to(self.limit - bytes);
            self.stats.pooled_bytes += bytes;
            self.free.entry(lines.len()).or_default().push(lines);
        }
    }

    fn shrink_to(&mut self, bytes: usize) {
        while self.stats.pooled_bytes > bytes
            && let Some(mut largest) = self.free.last_entry()
        {
            match largest.get_mut().pop() {
                Some(lines) => self.stats.pooled_bytes -= size_of_val(&*lines),
                None => drop(largest.remove()),
            }
        }
    }
}

/// The lines of a block for `bytes`. Eight classes per doubling waste at most an eighth.
fn size_class(bytes: usize) -> usize {
    let lines = bytes.div_ceil(ALIGNMENT);
    lines.next_multiple_of((lines.next_power_of_two() / 16).max(1))
}

/// Aligned memory that returns to its pool when dropped. Share one through an [`Arc`].
pub struct Block {
    lines: Box<[Line]>,
    bytes: usize,
    storage: Storage,
    recycle: bool,
}

impl Block {
    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.bytes]
    }

    /// The contents, to change them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.bytes]
    }

    /// The contents as whole elements.
    pub fn elements<E: Element>(&self) -> &[E] {
        &bytemuck::cast_slice(&self.lines)[..self.bytes / size_of::<E>()]
    }

    /// The contents as whole elements, to change them.
    pub fn elements_mut<E: Element>(&mut self) -> &mut [E] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.bytes / size_of::<E>()]
    }

    /// Lends the contents without a copy. The block lives until the last loan ends.
    pub fn lend(self: Arc<Self>) -> Bytes {
        struct Loan(Arc<Block>);
        impl AsRef<[u8]> for Loan {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes()
            }
        }
        Bytes::from_owner(Loan(self))
    }

    /// Frees the memory to the system, past the pool.
    pub fn direct_free(mut self) {
        self.recycle = false;
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.storage.pool.lock().give_back(std::mem::take(&mut self.lines), self.recycle);
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes on {})", self.bytes, self.storage.context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_waste_little() {
        let storage = Storage::new(Context::Cpu);
        for bytes in [0, 1, 63, 64, 65, 1000, 4097, 600_000, 1 << 20, (1 << 20) + 1] {
            let block = storage.alloc(bytes).unwrap();
            assert_eq!(block.bytes().len(), bytes);
            assert_eq!(block.bytes().as_ptr().addr() % ALIGNMENT, 0);
            assert!(storage.stats().used_bytes <= bytes + bytes / 8 + ALIGNMENT);
        }
    }

    #[test]
    fn the_last_freed_block_is_reused_first() {
        let storage = Storage::new(Context::Cpu);
        let (first, mut last) = (storage.alloc(4096).unwrap(), storage.alloc(4096).unwrap());
        last.bytes_mut().fill(7);
        let address = last.bytes().as_ptr();
        drop((first, last));
        let reused = storage.zeroed(4000).unwrap();
        assert_eq!(reused.bytes().as_ptr(), address);
        assert!(reused.bytes().iter().all(|&byte| byte == 0));
        let stats = StorageStats { used_bytes: 4096, pooled_bytes: 4096, hits: 1, misses: 2 };
        assert_eq!(storage.stats(), stats);
    }

    #[test]
    fn a_loan_keeps_its_block_out_of_the_pool() {
        let storage = Storage::new(Context::Cpu);
        let loan = Arc::new(storage.copy_of(&[1, 2, 3]).unwrap()).lend().slice(1..);
        assert_eq!((&loan[..], storage.stats().pooled_bytes), (&[2, 3][..], 0));
        drop(loan);
        assert_eq!(storage.stats().pooled_bytes, 64);
    }

    #[test]
    fn the_pool_is_bounded_and_can_be_bypassed_or_emptied() {
        let storage = Storage::new(Context::Cpu);
        storage.set_pool_limit(3 * 1024);
        storage.alloc(1024).unwrap().direct_free();
        assert_eq!((storage.stats().used_bytes, storage.stats().pooled_bytes), (0, 0));
        drop([(); 5].map(|()| storage.alloc(1024).unwrap()));
        assert_eq!(storage.stats().pooled_bytes, 3 * 1024);
        drop(storage.alloc(8192).unwrap());
        assert_eq!(storage.stats().pooled_bytes, 3 * 1024);
        storage.release_all();
        assert_eq!(storage.stats().pooled_bytes, 0);
    }

    #[test]
    fn running_out_is_an_error() {
        for bytes in [1 << 60, usize::MAX] {
            let error = Storage::new(Context::Cpu).alloc(bytes).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        }
    }
}
