//! A buffer for prost to encode into, which refers to large `bytes` fields instead of copying them.
//! The result is a [`Rope`] that can be sent with a vectored (gather) write.
#![allow(unsafe_code, reason = "`BufMut` is an unsafe trait")]

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, BytesMut};

use crate::rope::Rope;

/// The smallest field that becomes a piece of its own. A smaller one is cheaper to copy, because
/// HTTP/2 writes only 16 pieces at a time.
pub(crate) const LEND_BYTES: usize = 16 << 10;

/// The size of each buffer that small fields are copied into.
const TAIL_BYTES: usize = 128 << 10;

/// The room that is kept free for the small fields that follow a payload.
const SPARE_BYTES: usize = 4 << 10;

/// Collects an encoded message as a list of pieces.
#[derive(Debug, Default)]
pub(crate) struct Gather {
    pieces: Rope,
    /// The piece that is being written.
    tail: BytesMut,
}

impl Gather {
    /// Returns everything that has been written, and leaves the buffer empty.
    pub(crate) fn take(&mut self) -> Rope {
        self.seal();
        std::mem::take(&mut self.pieces)
    }

    /// Starts a new piece if `bytes` more would not fit in the tail, because growing the tail would
    /// copy it.
    pub(crate) fn make_room(&mut self, bytes: usize) {
        if self.tail.capacity() - self.tail.len() < bytes + SPARE_BYTES {
            self.seal();
            self.tail.reserve(TAIL_BYTES);
        }
    }

    /// Moves what has been written to the tail to the end of `pieces`.
    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push(self.tail.split().freeze());
        }
    }
}

// SAFETY: the contract of `BufMut` concerns `remaining_mut`, `chunk_mut` and `advance_mut`. All
// three delegate to `tail`, a `BytesMut`, which upholds it. The other methods are safe code.
unsafe impl BufMut for Gather {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.tail.remaining_mut()
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.tail.chunk_mut()
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has initialised `count` bytes of `chunk_mut`, which is the tail's.
        unsafe { self.tail.advance_mut(count) }
    }

    #[inline]
    fn put_slice(&mut self, source: &[u8]) {
        self.tail.put_slice(source);
    }

    /// Keeps a large `source` as a piece of its own, and copies a small one. prost writes `bytes`
    /// fields through this method, and `Bytes::copy_to_bytes` shares the bytes without copying.
    fn put<T: Buf>(&mut self, mut source: T) {
        if source.remaining() < LEND_BYTES {
            self.make_room(source.remaining());
            return self.tail.put(source);
        }
        self.seal();
        self.pieces.push(source.copy_to_bytes(source.remaining()));
    }
}
