//! The committed value of a bucket, as replies lend it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Error;
use gradmill_common::codec::Codec;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_proto::data::Outcome;

use crate::work::skipped;

#[derive(Debug, Clone)]
pub(super) struct Value {
    pub(super) exact: Bytes,
    dtype: DType,
    /// Made for the first pull that wants it, and shared by the others.
    rounded: RefCell<Option<(Codec, Bytes)>>,
}

/// Why a pull gets no value.
#[derive(Debug)]
pub(crate) enum Unreadable {
    NoValue,
    /// The codec would turn a finite weight into an infinity.
    OutOfRange,
    Failed(Error),
}

impl From<Unreadable> for Outcome {
    fn from(unreadable: Unreadable) -> Self {
        match unreadable {
            Unreadable::NoValue => Self::Rejected("the key has no value yet".into()),
            Unreadable::OutOfRange => Self::OutOfRange,
            Unreadable::Failed(error) => skipped(error),
        }
    }
}

impl Value {
    pub(super) fn new(exact: Bytes, dtype: DType) -> Self {
        Self { exact, dtype, rounded: RefCell::default() }
    }

    pub(super) fn part(&self, bytes: Range<usize>) -> Self {
        Self::new(self.exact.slice(bytes), self.dtype)
    }

    pub(super) fn get(&self, codec: Option<Codec>) -> Result<Bytes, Unreadable> {
        let Some(codec) = codec else { return Ok(self.exact.clone()) };
        let mut rounded = self.rounded.borrow_mut();
        let bytes = match rounded.take() {
            Some((known, bytes)) if known == codec => bytes,
            _ => {
                let coded = self.round(codec).map_err(Unreadable::Failed)?;
                if codec.has_overflowed(self.dtype, &self.exact, &coded) {
                    return Err(Unreadable::OutOfRange);
                }
                coded
            }
        };
        Ok(rounded.insert((codec, bytes)).1.clone())
    }

    fn round(&self, codec: Codec) -> Result<Bytes, Error> {
        let mut block =
            Context::Cpu.storage()?.alloc(codec.bytes(self.exact.len() / self.dtype.size()))?;
        codec.encode(self.dtype, &self.exact, 0.0, &mut [], block.bytes_mut()?);
        Arc::new(block).lend()
    }
}
