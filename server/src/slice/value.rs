//! The committed value of a slice, as replies lend it.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::codec::Codec;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;

#[derive(Debug, Clone)]
pub(super) struct Value {
    pub(super) exact: Bytes,
    dtype: DType,
    /// Made for the first pull that wants it, and shared by the others.
    rounded: RefCell<Option<(Codec, Bytes)>>,
}

impl Value {
    pub(super) fn new(exact: Bytes, dtype: DType) -> Self {
        Self { exact, dtype, rounded: RefCell::default() }
    }

    pub(super) fn get(&self, codec: Option<Codec>) -> Result<Bytes, String> {
        let Some(codec) = codec else { return Ok(self.exact.clone()) };
        let mut rounded = self.rounded.borrow_mut();
        let bytes = match rounded.take() {
            Some((known, bytes)) if known == codec => bytes,
            _ => self.round(codec).map_err(|error| error.to_string())?,
        };
        Ok(rounded.insert((codec, bytes)).1.clone())
    }

    fn round(&self, codec: Codec) -> Result<Bytes> {
        let mut block =
            Context::Cpu.storage()?.alloc(codec.bytes(self.exact.len() / self.dtype.size()))?;
        codec.encode(self.dtype, &self.exact, 0.0, &mut [], block.bytes_mut()?);
        Arc::new(block).lend()
    }
}
