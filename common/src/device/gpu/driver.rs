//! All that CUDA and OpenCL do differently.

use std::ptr::NonNull;

use super::launch::Launch;

/// What a driver has to say when it fails.
pub(super) type Outcome<T = ()> = Result<T, String>;

/// An address in a device's memory.
pub(super) type Address = u64;

/// A queue on the device. Each runs its work in order, and beside the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    Upload,
    Compute,
    Download,
}

impl Stream {
    pub(super) const ALL: [Self; 3] = [Self::Upload, Self::Compute, Self::Download];
}

/// Work for a stream. No size is 0.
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

    /// The bytes that are free, and the bytes in all.
    fn memory(&self) -> Outcome<(u64, u64)>;

    /// Gives `None` if the device has not that much left.
    fn alloc(&self, bytes: usize) -> Outcome<Option<Address>>;

    /// # Safety
    /// It came from `alloc`, and no queued work uses it.
    unsafe fn free(&self, address: Address) -> Outcome;

    /// Page-locked host memory, aligned to at least 64 bytes.
    fn alloc_pinned(&self, bytes: usize) -> Outcome<Option<NonNull<u8>>>;

    /// # Safety
    /// It came from `alloc_pinned`, and nothing uses it.
    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> Outcome;

    /// # Safety
    /// All memory that the command names is valid until it has run, and nothing else writes that
    /// memory, or reads what the command writes, meanwhile.
    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> Outcome;

    /// Waits for all work on a stream.
    fn drain(&self, stream: Stream) -> Outcome;

    fn event(&'static self) -> Outcome<Box<dyn Event>>;

    /// Gives the device back to the system, if the driver can. Later calls may then fail.
    fn close(&self) {}
}

/// A point in a stream.
pub(super) trait Event: Send + Sync {
    /// Moves it behind all that is queued on `stream` now.
    fn record(&mut self, stream: Stream) -> Outcome;

    /// Makes later work on `stream` wait for it.
    fn hold(&self, stream: Stream) -> Outcome;

    /// Makes this thread wait for it.
    fn wait(&self) -> Outcome;
}
