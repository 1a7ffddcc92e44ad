//! A list of buffers that is read as one, without joining them.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::sync::OwnedSemaphorePermit;

/// A [`Buf`] that consists of several pieces.
#[derive(Debug, Default)]
pub struct Rope {
    /// The unread pieces, none of which is empty.
    pieces: VecDeque<Bytes>,
    /// The total length of the pieces.
    length: usize,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Rope {
    /// Attaches a permit, which is released when the connection has written the rope and drops it.
    pub(crate) fn holding(self, permit: OwnedSemaphorePermit) -> Self {
        Self { _permit: Some(permit), ..self }
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        self.length += piece.len();
        if !piece.is_empty() {
            self.pieces.push_back(piece);
        }
    }
}

impl From<Bytes> for Rope {
    fn from(piece: Bytes) -> Self {
        let mut rope = Self::default();
        rope.push(piece);
        rope
    }
}

impl Buf for Rope {
    #[inline]
    fn remaining(&self) -> usize {
        self.length
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        for (slice, piece) in slices.iter_mut().zip(&self.pieces) {
            *slice = IoSlice::new(piece);
        }
        slices.len().min(self.pieces.len())
    }

    #[inline]
    fn advance(&mut self, mut count: usize) {
        self.length -= count;
        while let Some(piece) = self.pieces.front_mut() {
            if count < piece.len() {
                return piece.advance(count);
            }
            count -= piece.len();
            self.pieces.pop_front();
        }
    }

    /// Copies only if the bytes span several pieces. prost reads `bytes` fields through this
    /// method, so a field that lies within one piece is not copied.
    fn copy_to_bytes(&mut self, length: usize) -> Bytes {
        match self.pieces.front() {
            Some(piece) if length <= piece.len() => {
                let bytes = piece.slice(..length);
                self.advance(length);
                bytes
            }
            _ => {
                let mut joined = BytesMut::with_capacity(length);
                joined.put(self.take(length));
                joined.freeze()
            }
        }
    }
}
