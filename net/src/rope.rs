//! Several buffers, read as one without joining them.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::sync::OwnedSemaphorePermit;

#[derive(Debug, Default)]
pub struct Rope {
    /// None of them is empty.
    pieces: VecDeque<Bytes>,
    length: usize,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Rope {
    /// The turn ends when the connection drops this, having written it.
    pub(crate) fn holding(self, turn: OwnedSemaphorePermit) -> Self {
        Self { _turn: Some(turn), ..self }
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        self.length += piece.len();
        self.pieces.extend((!piece.is_empty()).then_some(piece));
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
        slices
            .iter_mut()
            .zip(&self.pieces)
            .map(|(slice, piece)| *slice = IoSlice::new(piece))
            .count()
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

    /// prost reads `bytes` fields through this, so one that lies in a single piece is not copied.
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
