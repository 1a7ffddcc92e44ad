//! Decodes the gateway's requests, and refuses those that have too many entries.
//!
//! An empty tensor takes 2 bytes in a request but over 100 in memory, so the limit on a request's
//! size does not bound the memory that decoding it takes.

use std::any::TypeId;
use std::marker::PhantomData;

use prost::Message;
use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::v1::TransferRequest;

/// The most keys, tensors or lists of rows in one request. It is also the most keys in a job.
const MAX_ENTRIES: usize = 1 << 20;

/// An upper bound on the number of fields that a request has besides its entries.
const OTHER_FIELDS: usize = 16;

/// The field number of `TransferRequest.data`. Every other field of that message holds a whole
/// request.
const TRANSFER_DATA: u32 = 7;

/// A protobuf codec that sends `T` and receives `U`, and limits the entries of what it receives.
#[derive(Debug, Default)]
pub struct LimitedCodec<T, U>(PhantomData<(T, U)>);

/// The receiving half of a [`LimitedCodec`].
#[derive(Debug)]
pub struct LimitedDecoder<U>(PhantomData<U>);

impl<T: Message + 'static, U: Message + Default + 'static> Codec for LimitedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = LimitedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        LimitedDecoder(PhantomData)
    }
}

impl<U: Message + Default + 'static> Decoder for LimitedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        let is_transfer = TypeId::of::<U>() == TypeId::of::<TransferRequest>();
        if count_fields(&bytes, is_transfer) > MAX_ENTRIES + OTHER_FIELDS {
            let problem = format!("a request has at most {MAX_ENTRIES} keys or tensors");
            return Err(Status::resource_exhausted(problem));
        }
        U::decode(bytes).map(Some).map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

/// Counts the top-level fields of an encoded message or, for a `TransferRequest`, the fields of the
/// request inside it. It stops at the first malformed field, where decoding stops too.
fn count_fields(mut message: &[u8], is_transfer: bool) -> usize {
    let mut count = 0;
    while let Ok((number, kind)) = decode_key(&mut message) {
        let before = message;
        if skip_field(kind, number, &mut message, DecodeContext::default()).is_err() {
            break;
        }
        let mut field = &before[..before.len() - message.len()];
        let holds_request =
            is_transfer && number != TRANSFER_DATA && kind == WireType::LengthDelimited;
        if holds_request && decode_varint(&mut field).is_ok() {
            count += count_fields(field, false);
        } else {
            count += 1;
        }
    }
    count
}
