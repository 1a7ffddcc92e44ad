//! Pooled, aligned memory, on the host and on devices.
//!
//! Every round needs the same buffers again. Taking them from a pool avoids the page faults of
//! fresh host memory, and the device-wide wait that freeing memory costs on a GPU.

#[doc(hidden)]
pub mod arena;
mod block;
mod checksum;
mod foreign;
#[doc(hidden)]
pub mod hints;
mod span;
mod streaming;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

use self::arena::Arena;
pub use self::block::Block;
use self::block::Memory;
#[doc(hidden)]
pub use self::checksum::{TILE_BYTES, checksum};
#[doc(hidden)]
pub use self::foreign::{ForeignArrays, ForeignMemory};
#[doc(hidden)]
pub use self::span::{Span, SpanMut, copy, copy_all};
#[doc(hidden)]
pub use self::streaming::{NonTemporal, copy_non_temporal};
use crate::context::Context;
use crate::{Error, Result};

/// The alignment of every block: a cache line, and the width of an AVX-512 register.
pub const ALIGNMENT: usize = 64;

/// The smallest payload that is worth passing through shared memory. A smaller one costs no more on
/// a socket.
#[doc(hidden)]
pub const SMALLEST_SHARED_BYTES: usize = 16 << 10;

/// The default limit on the bytes that the CPU's pool keeps for reuse.
const CPU_POOL_LIMIT: usize = 4 << 30;

/// The memory of one [`Context`]. Clones share one pool.
#[derive(Clone)]
pub struct Storage {
    context: Context,
    pool: Arc<Mutex<Pool>>,
    /// Held while the pool is emptied. Otherwise another thread could fail to allocate while memory
    /// has left the pool but has not yet been freed.
    releasing: Arc<Mutex<()>>,
    /// The arena from which new host blocks come, once another process wants to read them.
    arena: Arc<OnceLock<Option<Arc<Arena>>>>,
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
    /// The free memory, by capacity. The last to be freed is the first to be reused, as it may
    /// still be in the cache.
    free: BTreeMap<usize, Vec<Memory>>,
    limit: usize,
    stats: StorageStats,
}

impl Storage {
    /// Creates a separate pool. Arrays use the pool of their [`Context::storage`] instead.
    #[doc(hidden)]
    pub fn new(context: Context) -> Self {
        // Freeing device or pinned memory waits for the whole device, so those pools keep
        // everything until memory runs out.
        let limit = if context == Context::Cpu { CPU_POOL_LIMIT } else { usize::MAX };
        let pool = Pool { free: BTreeMap::new(), limit, stats: Default::default() };
        Self {
            context,
            pool: Arc::new(Mutex::new(pool)),
            releasing: Arc::default(),
            arena: Arc::default(),
        }
    }

    /// The process's pool for [`Context::Cpu`].
    pub(crate) fn host() -> &'static Self {
        static HOST: LazyLock<Storage> = LazyLock::new(|| Storage::new(Context::Cpu));
        &HOST
    }

    /// The process's pool for [`Context::Pinned`].
    pub(crate) fn pinned() -> &'static Self {
        static PINNED: LazyLock<Storage> = LazyLock::new(|| Storage::new(Context::Pinned));
        &PINNED
    }

    /// The context in which this pool allocates.
    pub fn context(&self) -> Context {
        self.context
    }

    /// Allocates a block of `bytes` bytes, which may still hold the contents of an earlier block.
    pub fn alloc(&self, bytes: usize) -> Result<Block> {
        let exhausted = || Error::OutOfMemory { bytes, context: self.context };
        let capacity = size_class(bytes).ok_or_else(exhausted)?;
        let pooled = self.pool.lock().take(capacity);
        let memory = match pooled {
            Some(memory) => memory,
            None => self.alloc_fresh(capacity)?.ok_or_else(exhausted)?,
        };
        Ok(Block::new(memory, bytes, self.clone()))
    }

    /// Allocates a block of zeros.
    pub fn zeroed(&self, bytes: usize) -> Result<Block> {
        let mut block = self.alloc(bytes)?;
        block.span_mut().zero()?;
        Ok(block)
    }

    /// Allocates a block that holds a copy of `source`: a byte slice, or a block on any context.
    pub fn copy_of<'a>(&self, source: impl Into<Span<'a>>) -> Result<Block> {
        let source = source.into();
        let mut block = self.alloc(source.len())?;
        copy(source, block.span_mut())?;
        Ok(block)
    }

    /// Wraps borrowed memory in a block. The memory never joins the pool.
    #[doc(hidden)]
    pub fn adopt(&self, memory: ForeignMemory) -> Block {
        let bytes = memory.bytes().len();
        Block::new(Memory::Foreign(memory), bytes, self.clone())
    }

    /// Makes this pool allocate from a shared-memory arena from now on. Returns the arena, or
    /// `None` if this process cannot create one.
    #[doc(hidden)]
    pub fn share(&self) -> Option<&Arc<Arena>> {
        let open = || {
            let arena =
                Arena::new().inspect_err(|error| tracing::debug!("no arena: {error}")).ok()?;
            self.release_all();
            // Pages that leave the pool must be faulted in again by every process that reads them.
            self.set_pool_limit(CPU_POOL_LIMIT);
            Some(arena)
        };
        self.arena.get_or_init(open).as_ref()
    }

    /// Returns all pooled memory to the system.
    pub fn release_all(&self) {
        let _one_at_a_time = self.releasing.lock();
        let _freed_outside_the_lock = self.pool.lock().shrink_to(0);
    }

    /// Sets the maximum number of bytes that the pool keeps for reuse. 0 turns pooling off. By
    /// default the CPU's pool keeps 4 GiB, and other pools keep everything until an allocation
    /// fails.
    pub fn set_pool_limit(&self, bytes: usize) {
        self.pool.lock().limit = bytes;
        let _freed_outside_the_lock = self.pool.lock().shrink_to(bytes);
    }

    /// Returns the pool's current statistics.
    pub fn stats(&self) -> StorageStats {
        self.pool.lock().stats
    }

    /// Allocates from the arena or the system. If that fails, empties the pool and tries the system
    /// once more.
    fn alloc_fresh(&self, capacity: usize) -> Result<Option<Memory>> {
        let arena =
            self.arena.get().and_then(Option::as_ref).filter(|_| capacity >= SMALLEST_SHARED_BYTES);
        let mut memory = match arena.and_then(|arena| arena.alloc(capacity)) {
            Some(shared) => Some(Memory::Shared(shared)),
            None => Memory::alloc(self.context, capacity)?,
        };
        if memory.is_none() {
            self.release_all();
            memory = Memory::alloc(self.context, capacity)?;
        }
        if memory.is_some() {
            let stats = &mut self.pool.lock().stats;
            stats.misses += 1;
            stats.used_bytes += capacity;
        }
        Ok(memory)
    }

    fn give_back(&self, memory: Memory, recycle: bool) {
        let _freed_outside_the_lock = self.pool.lock().give_back(memory, recycle);
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({}, {:?})", self.context, self.stats())
    }
}

/// These methods return the memory that they evict, so that the caller can free it outside the
/// lock. Freeing may wait for a device.
impl Pool {
    fn take(&mut self, capacity: usize) -> Option<Memory> {
        let memory = self.free.get_mut(&capacity)?.pop()?;
        self.stats.hits += 1;
        self.stats.pooled_bytes -= capacity;
        self.stats.used_bytes += capacity;
        Some(memory)
    }

    fn give_back(&mut self, memory: Memory, recycle: bool) -> Vec<Memory> {
        let capacity = memory.capacity();
        self.stats.used_bytes -= capacity;
        if !recycle || !(1..=self.limit).contains(&capacity) {
            return vec![memory];
        }
        // Evicting older memory, rather than refusing the new, lets the pool adapt when the sizes
        // in use change.
        let evicted = self.shrink_to(self.limit - capacity);
        self.stats.pooled_bytes += capacity;
        self.free.entry(capacity).or_default().push(memory);
        evicted
    }

    /// Evicts memory, largest first, until the pool keeps at most `bytes`.
    fn shrink_to(&mut self, bytes: usize) -> Vec<Memory> {
        let mut evicted = Vec::new();
        while self.stats.pooled_bytes > bytes
            && let Some(mut largest) = self.free.last_entry()
        {
            match largest.get_mut().pop() {
                Some(memory) => {
                    self.stats.pooled_bytes -= memory.capacity();
                    evicted.push(memory);
                }
                None => drop(largest.remove()),
            }
        }
        evicted
    }
}

/// Rounds `bytes` up to the capacity of a block. There are eight size classes for each doubling, so
/// at most an eighth is wasted.
fn size_class(bytes: usize) -> Option<usize> {
    bytes.checked_next_multiple_of((bytes.checked_next_power_of_two()? / 16).max(ALIGNMENT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_waste_little() {
        let storage = Storage::new(Context::Cpu);
        for bytes in [0, 1, 63, 64, 65, 1000, 4097, 600_000, 1 << 20, (1 << 20) + 1] {
            let block = storage.alloc(bytes).unwrap();
            assert_eq!(block.bytes().unwrap().len(), bytes);
            assert_eq!(block.bytes().unwrap().as_ptr().addr() % ALIGNMENT, 0);
            assert!(storage.stats().used_bytes <= bytes + bytes / 8 + ALIGNMENT);
        }
    }

    #[test]
    fn the_last_freed_block_is_reused_first() {
        let storage = Storage::new(Context::Cpu);
        let first = storage.alloc(4096).unwrap();
        let mut last = storage.alloc(4096).unwrap();
        last.bytes_mut().unwrap().fill(7);
        let address = last.bytes().unwrap().as_ptr();
        drop((first, last));
        let reused = storage.zeroed(4000).unwrap();
        assert_eq!(reused.bytes().unwrap().as_ptr(), address);
        assert!(reused.bytes().unwrap().iter().all(|&byte| byte == 0));
        let stats = StorageStats { used_bytes: 4096, pooled_bytes: 4096, hits: 1, misses: 2 };
        assert_eq!(storage.stats(), stats);
    }

    #[test]
    fn a_loan_keeps_its_block_out_of_the_pool() {
        let storage = Storage::new(Context::Cpu);
        let loan = Arc::new(storage.copy_of(&[1, 2, 3][..]).unwrap()).lend().unwrap().slice(1..);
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
