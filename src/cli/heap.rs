//! Keeps the C library's allocator from hoarding memory.
#![allow(unsafe_code, reason = "the standard library has no calls for this")]

use std::time::Duration;
use std::{io, thread};

/// Long enough that touching the returned pages again costs a server next to nothing.
const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Makes large buffers go back to the system as soon as they are freed. By default glibc learns to
/// keep them, in an arena for each thread, so a process that reads files on ever new threads grows
/// to several times the size that it needs.
pub(super) fn release_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointer, and this setting only affects later allocations.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Starts a thread that regularly gives the heap's free pages back to the system.
///
/// A server reuses its large buffers at every step, so it cannot release each one at once. But glibc
/// also keeps what a save or a move of shards has freed, and the server would creep up in size.
pub(super) fn trim_regularly() -> io::Result<()> {
    let trim = || loop {
        thread::sleep(TRIM_INTERVAL);
        #[cfg(target_env = "gnu")]
        // SAFETY: `malloc_trim` takes no pointer, is thread-safe, and touches only free memory.
        unsafe {
            libc::malloc_trim(0);
        }
    };
    thread::Builder::new().name("gm-trim".into()).spawn(trim).map(drop)
}
