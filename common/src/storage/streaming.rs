//! A copy that does not first read its target into the cache.

#![allow(unsafe_code)]

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut};

/// Like `copy_from_slice`, but with non-temporal stores, which are faster for a target that is not
/// in the cache and will not be read soon. The C library uses such stores only for copies that are
/// far larger than a key's slice.
pub fn copy_non_temporal(source: &[u8], target: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

        let (head, vectors, tail) = bytemuck::pod_align_to_mut::<_, __m128i>(target);
        let (first, rest) = source.split_at(head.len());
        let (middle, last) = rest.split_at(size_of_val(vectors));
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        // SAFETY: every x86-64 has SSE2, each store is to a vector that we hold, and the fence
        // comes before any other access to them.
        unsafe {
            for (vector, bytes) in vectors.iter_mut().zip(middle.as_chunks::<16>().0) {
                _mm_stream_si128(vector, bytemuck::cast(*bytes));
            }
            _mm_sfence();
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    target.copy_from_slice(source);
}

/// A buffer whose `put` copies with [`copy_non_temporal`].
pub struct NonTemporal<'a>(pub &'a mut [u8]);

// SAFETY: the three methods that the trait requires all forward to the slice.
unsafe impl BufMut for NonTemporal<'_> {
    fn remaining_mut(&self) -> usize {
        self.0.remaining_mut()
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.0.chunk_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller upholds the contract of `advance_mut`.
        unsafe { self.0.advance_mut(count) }
    }

    fn put<T: Buf>(&mut self, mut source: T) {
        while let chunk @ [_, ..] = source.chunk() {
            let (target, rest) = std::mem::take(&mut self.0).split_at_mut(chunk.len());
            copy_non_temporal(chunk, target);
            self.0 = rest;
            source.advance(target.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_exactly_its_bytes_at_any_alignment() {
        let source = Vec::from_iter(1..=100_u8);
        for (start, length) in (0..17).flat_map(|start| (0..70).map(move |length| (start, length)))
        {
            let mut got = [0; 100];
            let mut expected = [0; 100];
            copy_non_temporal(&source[3..][..length], &mut got[start..][..length]);
            expected[start..][..length].copy_from_slice(&source[3..][..length]);
            assert_eq!(got, expected);
        }
    }
}
