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

/// A bucket's weights in host memory, with a cached copy in the codec that was last asked for.
#[derive(Debug, Clone)]
pub(super) struct Value {
    pub(super) exact: Bytes,
    dtype: DType,
    /// The value in a 16-bit codec. The first pull that asks for it encodes it, and later pulls
    /// share the result.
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

    pub(super) fn narrow(&self, bytes: Range<usize>) -> Self {
        Self::new(self.exact.slice(bytes), self.dtype)
    }

    /// Returns the value in `codec`, or the exact bytes if there is no codec.
    pub(super) fn get(&self, codec: Option<Codec>) -> Result<Bytes, Unreadable> {
        let Some(codec) = codec else { return Ok(self.exact.clone()) };
        let mut rounded = self.rounded.borrow_mut();
        let bytes = match rounded.take() {
            Some((known, bytes)) if known == codec => bytes,
            _ => {
                let coded = self.encode(codec).map_err(Unreadable::Failed)?;
                if codec.has_overflowed(self.dtype, &self.exact, &coded) {
                    return Err(Unreadable::OutOfRange);
                }
                coded
            }
        };
        *rounded = Some((codec, bytes.clone()));
        Ok(bytes)
    }

    fn encode(&self, codec: Codec) -> Result<Bytes, Error> {
        let elements = self.exact.len() / self.dtype.size();
        let mut block = Context::Cpu.storage()?.alloc(codec.bytes(elements))?;
        codec.encode(self.dtype, &self.exact, 0.0, &mut [], block.bytes_mut()?);
        Arc::new(block).lend()
    }
}
