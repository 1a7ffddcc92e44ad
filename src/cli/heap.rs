//! Keeps the C library's allocator from hoarding memory.
#![allow(unsafe_code, reason = "the standard library has no call for this setting")]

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
