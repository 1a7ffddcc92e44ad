//! An encoding target that keeps large `bytes` fields where they are.
#![allow(unsafe_code, reason = "`BufMut` is an unsafe trait")]

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, BytesMut};

use crate::rope::Rope;

/// Below this, a copy costs less than a piece of its own, as HTTP/2 writes only 16 pieces at a time.
pub(crate) const LEND_BYTES: usize = 16 << 10;

const TAIL_BYTES: usize = 128 << 10;

/// For the small fields that follow a payload.
const SPARE_BYTES: usize = 4 << 10;

/// Collects an encoded message as a list of pieces.
#[derive(Debug, Default)]
pub(crate) struct Gather {
    pieces: Rope,
    tail: BytesMut,
}

impl Gather {
    /// Takes what has been written.
    pub(crate) fn take(&mut self) -> Rope {
        self.seal();
        std::mem::take(&mut self.pieces)
    }

    /// Starts a new piece if `bytes` more would not fit, since growing would copy.
    pub(crate) fn make_room(&mut self, bytes: usize) {
        if self.tail.capacity() - self.tail.len() < bytes + SPARE_BYTES {
            self.seal();
            self.tail.reserve(TAIL_BYTES);
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push(self.tail.split().freeze());
        }
    }
}

// SAFETY: the three methods that the contract is about go straight to `tail`, a `BytesMut`, which
// keeps it. The others are safe code.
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

    /// prost writes `bytes` fields through this, and `Bytes::copy_to_bytes` does not copy.
    fn put<T: Buf>(&mut self, mut source: T) {
        if source.remaining() < LEND_BYTES {
            self.make_room(source.remaining());
            return self.tail.put(source);
        }
        self.seal();
        self.pieces.push(source.copy_to_bytes(source.remaining()));
    }
}
