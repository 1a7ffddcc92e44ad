//! The interface that hides the differences between CUDA and OpenCL.

use std::ptr::NonNull;

use super::launch::Launch;

/// The result of a call to a driver, whose error is a message.
pub(super) type DriverResult<T = ()> = Result<T, String>;

/// An address in a device's memory.
pub(super) type Address = u64;

/// A queue on the device. Each stream runs its work in order, and concurrently with the other
/// streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub(super) enum Stream {
    Upload,
    Compute,
    Download,
}

/// Work for a stream. `bytes` is never 0.
pub(super) enum Command<'a> {
    Upload { source: *const u8, target: Address, bytes: usize },
    Download { source: Address, target: *mut u8, bytes: usize },
    Copy { source: Address, target: Address, bytes: usize },
    Zero { target: Address, bytes: usize },
    Launch(&'a Launch),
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
