//! Hints about how host memory is going to be used. No hint changes the memory's contents.

#![allow(unsafe_code)]

use rustix::mm::{Advice, madvise};

use super::ALIGNMENT;

/// How many rows ahead of its work a loop over scattered rows should [`prefetch`].
pub const LOOKAHEAD: usize = 12;

/// How much of a row is prefetched. After this many bytes, the processor's own prefetcher takes
/// over.
const PREFETCHED_BYTES: usize = 512;

/// The size and alignment of a huge page.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Asks for huge pages wherever a whole one lies within `bytes`. Scattered reads then wait for
/// memory once, rather than also for each level of the page table.
pub fn prefer_huge_pages(bytes: &mut [u8]) {
    let skipped = bytes.as_ptr().align_offset(HUGE_PAGE_BYTES).min(bytes.len());
    let aligned = &mut bytes[skipped..];
    let length = aligned.len() - aligned.len() % HUGE_PAGE_BYTES;
    if length > 0 {
        // SAFETY: the range is part of `bytes`, and this advice changes no contents.
        let _unsupported =
            unsafe { madvise(aligned.as_mut_ptr().cast(), length, Advice::LinuxHugepage) };
    }
}

/// Starts to bring the beginning of `bytes` into the cache, so that the waits for many rows
/// overlap.
#[inline(always)]
pub fn prefetch(bytes: &[u8]) {
    for line in bytes[..bytes.len().min(PREFETCHED_BYTES)].chunks(ALIGNMENT) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction needs only SSE, which every x86-64 has.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(line[0]);
    }
}
