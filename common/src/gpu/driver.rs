//! The interface that hides the differences between CUDA and OpenCL.

use std::ptr::NonNull;

use crate::dtype::DType;

/// The number of threads in a group. It must match `cuda.h` and `opencl.h`.
pub(crate) const GROUP_SIZE: u32 = 256;

/// The size of a table, which fills the 4 KiB of arguments that a CUDA launch can carry.
pub(crate) const TABLE_WORDS: usize = 512;

/// The result of a call to a driver, whose error is a message.
pub(crate) type DriverResult<T = ()> = Result<T, String>;

/// An address in a device's memory.
pub(crate) type Address = u64;

/// A queue on the device. Each stream runs its work in order, and concurrently with the other
/// streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub(crate) enum Stream {
    Upload,
    Compute,
    Download,
}

/// Work for a stream. `bytes` is never 0.
pub(crate) enum Command<'a> {
    Upload { source: *const u8, target: Address, bytes: usize },
    Download { source: Address, target: *mut u8, bytes: usize },
    Copy { source: Address, target: Address, bytes: usize },
    Zero { target: Address, bytes: usize },
    Launch(&'a Launch),
}

/// A kernel, as it is built for one element type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub(crate) kernel: &'static str,
    pub(crate) dtype: DType,
}

impl Entry {
    pub(super) fn symbol(self) -> String {
        format!("{}_{}", self.kernel, self.dtype)
    }
}

/// One run of a kernel. Its grid has a row of groups for each record.
pub(crate) struct Launch {
    pub(crate) entry: Entry,
    pub(crate) table: [u64; TABLE_WORDS],
    /// Every buffer that the table points to.
    pub(crate) addresses: Vec<Address>,
    /// For each record, the number of groups at which no thread would have to loop.
    pub(crate) widths: Vec<usize>,
}

impl Launch {
    /// Returns the number of groups in a row of the grid, and the number of rows. Threads loop if a
    /// row is too short for its record.
    pub(super) fn grid(&self) -> (u32, u32) {
        let widest = self.widths.iter().copied().max().unwrap_or(1);
        let rows = self.widths.len();
        // If one large slice set the width for many small ones, nearly all threads would be idle.
        // So the width is capped at a multiple of the mean.
        let cap = 4 * self.widths.iter().sum::<usize>().div_ceil(rows);
        (widest.min(cap.max(16)).min(1 << 20) as u32, rows as u32)
    }
}

/// An open device. Any thread may call it.
#[allow(unsafe_code, reason = "it only declares what callers must promise")]
pub(super) trait Driver: Send + Sync {
    fn name(&self) -> &str;

    /// Returns the free bytes and the total bytes of the device's memory.
    fn memory(&self) -> DriverResult<(u64, u64)>;

    /// Allocates device memory. Returns `None` if the device does not have enough left.
    fn alloc(&self, bytes: usize) -> DriverResult<Option<Address>>;

    /// # Safety
    /// `address` must have come from `alloc`, and no queued work may use the memory.
    unsafe fn free(&self, address: Address) -> DriverResult;

    /// Allocates page-locked host memory, aligned to at least 64 bytes.
    fn alloc_pinned(&self, bytes: usize) -> DriverResult<Option<NonNull<u8>>>;

    /// # Safety
    /// `pointer` must have come from `alloc_pinned`, and nothing may use the memory.
    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> DriverResult;

    /// # Safety
    /// All memory that the command names must stay valid until the command has run. Until then,
    /// nothing else may write that memory, or read what the command writes.
    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> DriverResult;

    /// Waits for all work on a stream.
    fn drain(&self, stream: Stream) -> DriverResult;

    /// Creates an event that has not been recorded yet.
    fn event(&'static self) -> DriverResult<Box<dyn Event>>;

    /// Gives the device back to the system, if the driver can. Later calls may then fail.
    fn close(&self) {}
}

/// A point in a stream.
pub(super) trait Event: Send + Sync {
    /// Moves the event behind all the work that is now queued on `stream`.
    fn record(&mut self, stream: Stream) -> DriverResult;

    /// Makes later work on `stream` wait for the event.
    fn block_stream(&self, stream: Stream) -> DriverResult;

    /// Blocks this thread until the device has reached the event.
    fn wait(&self) -> DriverResult;
}
