//! gRPC's message framing, done here because tonic's codec copies each payload once on sending and
//! once on receiving. On the wire this is ordinary gRPC.

use std::marker::PhantomData;
use std::sync::{Arc, Once};

use bytes::{Buf, BufMut};
use futures_util::stream::{once, unfold};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use tokio::sync::Semaphore;
use tokio_stream::{Stream, StreamExt};
use tonic::body::Body;
use tonic::{Code, Status};

use crate::gather::Gather;
use crate::rope::Rope;
use crate::shared::{SharedMemory, Stowable};

/// The largest message between a worker and a server.
pub const MAX_DATA_BYTES: usize = 4 << 20;

/// The largest message to or from the scheduler.
pub const MAX_CONTROL_BYTES: usize = 16 << 20;

/// The size of the prefix of each gRPC message: a compression flag and a 32-bit length.
const PREFIX_BYTES: usize = 5;

/// An HTTP body whose frames are lists of buffers, which are sent without being joined.
pub type Outbound = UnsyncBoxBody<Rope, Status>;

/// Returns the body of a request or response that streams `messages`. A response ends with trailers
/// that hold its `status`. For a request, `status` yields `None`.
///
/// The body takes the next message only once the previous one has been written to the kernel. Left
/// to itself, HTTP/2 would buffer three at a time, and an urgent message could overtake none of
/// them.
pub fn outbound<S>(
    messages: S,
    status: impl Future<Output = Option<Status>> + Send + 'static,
) -> Outbound
where
    S: Stream<Item: Message> + Send + 'static,
{
    let start = (Box::pin(messages), Gather::default(), Arc::new(Semaphore::new(1)));
    let frames = unfold(start, async |(mut messages, mut encoded, semaphore)| {
        // The previous frame holds the only permit until it has been written.
        let permit = semaphore.clone().acquire_owned().await.ok()?;
        let message = messages.next().await?;
        encoded.make_room(PREFIX_BYTES);
        encoded.put_u8(0);
        encoded.put_u32(message.encoded_len() as u32);
        message.encode_raw(&mut encoded);
        Some((Frame::data(encoded.take().holding(permit)), (messages, encoded, semaphore)))
    });
    let trailers = once(status).filter_map(|status| {
        let mut headers = HeaderMap::new();
        status?.add_header(&mut headers).ok()?;
        Some(Frame::trailers(headers))
    });
    StreamBody::new(frames.chain(trailers).map(Ok)).boxed_unsync()
}

/// Moves the large ones of `messages` into shared memory, and yields their stand-ins.
///
/// A stand-in is too small to fill the connection's buffer, so nothing would make the task pause.
/// It therefore yields to the runtime for each one, which lets the connection write what it has and
/// read the peer's messages.
pub fn stowing<M: Stowable>(
    messages: impl Stream<Item = M> + Send,
    memory: SharedMemory,
) -> impl Stream<Item = M> + Send {
    messages.map(move |message| memory.stow(message)).then(async |mut message| {
        if message.stowed().is_some() {
            tokio::task::yield_now().await;
        }
        message
    })
}

/// Reads the messages of a request or response body. Their `bytes` fields point into the
/// connection's own buffers.
#[derive(Debug)]
pub struct Inbound<M> {
    body: Body,
    received: Rope,
    /// The length of the next message, once its prefix has been read.
    expected: Option<usize>,
    limit: usize,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Inbound<M> {
    /// Reads messages of at most `limit` bytes from `body`.
    pub fn new(body: Body, limit: usize) -> Self {
        keep_freed_buffers();
        Self { body, received: Rope::default(), expected: None, limit, message: PhantomData }
    }

    /// Returns the next message, or `None` if the stream has ended cleanly.
    pub async fn next(&mut self) -> Result<Option<M>, Status> {
        loop {
            if let Some(message) = self.decode()? {
                return Ok(Some(message));
            }
            let Some(frame) = self.body.frame().await else {
                if self.expected.is_some() || self.received.has_remaining() {
                    return Err(Status::data_loss("the stream ended within a message"));
                }
                return Ok(None);
            };
            match frame?.into_data() {
                Ok(data) => self.received.push(data),
                Err(other) => other.trailers_ref().map_or(Ok(()), check_status)?,
            }
        }
    }

    /// Decodes the next message, if all of its bytes have arrived.
    fn decode(&mut self) -> Result<Option<M>, Status> {
        if self.expected.is_none() && self.received.remaining() >= PREFIX_BYTES {
            let compressed = self.received.get_u8();
            let length = self.received.get_u32() as usize;
            if compressed != 0 {
                return Err(Status::unimplemented("compressed messages are not supported"));
            }
            if length > self.limit {
                let problem = format!("a message has at most {} bytes, not {length}", self.limit);
                return Err(Status::resource_exhausted(problem));
            }
            self.expected = Some(length);
        }
        let Some(length) = self.expected.take_if(|length| *length <= self.received.remaining())
        else {
            return Ok(None);
        };
        // Decoding is faster from a single buffer than from a rope, so use one where that needs no
        // copy.
        let message = if length <= self.received.chunk().len() {
            M::decode(self.received.copy_to_bytes(length))
        } else {
            M::decode((&mut self.received).take(length))
        };
        message.map(Some).map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

/// Makes glibc's allocator keep freed memory for reuse.
///
/// HTTP/2 allocates a buffer for each frame that it receives. By default glibc returns such buffers
/// to the system at once, and faults their pages in again for the next frame. Once a process has
/// freed a block of nearly 32 MiB, glibc raises its thresholds and keeps up to 64 MiB. So this
/// allocates and frees such a block, without ever touching its pages.
fn keep_freed_buffers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20))));
}

/// Fails if the headers or trailers carry a gRPC error.
pub(crate) fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use gradmill_common::blocking::block_on;
    use gradmill_proto::cluster::{BucketReply, Command, Replies, Reply, reply};
    use proptest::prelude::*;

    use super::super::gather::LEND_BYTES;
    use super::*;

    fn arriving(pieces: Vec<Bytes>) -> Body {
        let frames = pieces.into_iter().map(Frame::data).map(Ok::<_, Status>);
        Body::new(StreamBody::new(tokio_stream::iter(frames)))
    }

    fn read(bytes: &[u8], piece: usize) -> Result<Vec<Command>, Status> {
        let pieces: Vec<_> = bytes.chunks(piece).map(Bytes::copy_from_slice).collect();
        let mut inbound = Inbound::new(arriving(pieces), 1000);
        std::iter::from_fn(|| block_on(inbound.next()).transpose()).collect()
    }

    fn framed(message: &Command) -> Vec<u8> {
        [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat()
    }

    #[test]
    fn a_large_payload_is_never_copied() {
        let sent = Command { sequence: 7, id: Some(-1), body: vec![9; LEND_BYTES].into() };
        let frame = block_on(outbound(tokio_stream::iter([sent.clone()]), async { None }).frame());
        let mut rope = frame.unwrap().unwrap().into_data().unwrap();
        let pieces = std::iter::from_fn(|| {
            rope.has_remaining().then(|| rope.copy_to_bytes(rope.chunk().len()))
        });
        let mut inbound = Inbound::<Command>::new(arriving(pieces.collect()), MAX_DATA_BYTES);
        let received = block_on(inbound.next()).unwrap().unwrap();
        assert_eq!(received, sent);
        assert_eq!(received.body.as_ptr(), sent.body.as_ptr());
        assert_eq!(block_on(inbound.next()).unwrap(), None);
    }

    #[test]
    fn small_payloads_share_a_few_pieces() {
        let value = |filler| Some(vec![filler; 4 << 10].into());
        let kind = |filler| {
            reply::Kind::Bucket(BucketReply { value: value(filler), ..Default::default() })
        };
        let replies = (0..64).map(|filler| Reply { kind: Some(kind(filler)) }).collect();
        let sent = Replies { replies, ..Default::default() };
        let frame = block_on(outbound(tokio_stream::iter([sent.clone()]), async { None }).frame());
        let mut rope = frame.unwrap().unwrap().into_data().unwrap();
        assert_eq!(rope.chunks_vectored(&mut [std::io::IoSlice::new(&[]); 16]), 3);
        rope.advance(PREFIX_BYTES);
        assert_eq!(Replies::decode(rope).unwrap(), sent);
    }

    #[test]
    fn bad_frames_are_refused_by_their_prefix() {
        assert_eq!(read(&[0, 255, 255, 255, 255], 5).unwrap_err().code(), Code::ResourceExhausted);
        assert_eq!(read(&[1, 0, 0, 0, 0], 5).unwrap_err().code(), Code::Unimplemented);
        assert_eq!(read(&[0, 0, 0, 0, 9, 8], 5).unwrap_err().code(), Code::DataLoss);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn messages_survive_any_split(bodies: Vec<Vec<u8>>, sequence: u64, piece in 1..300_usize) {
            let command = |body: Vec<u8>| Command { sequence, id: None, body: body.into() };
            let messages: Vec<_> = bodies.into_iter().map(command).collect();
            let bytes: Vec<_> = messages.iter().flat_map(framed).collect();
            prop_assert_eq!(read(&bytes, piece).unwrap(), messages);
        }

        #[test]
        fn noise_reads_as_prost_reads_it(noise: Vec<u8>, piece in 1..20_usize) {
            let bytes = [&[0, 0, 0, 0, noise.len() as u8], &noise[..]].concat();
            let expected = Command::decode(&noise[..]).ok().map(|message| vec![message]);
            prop_assert_eq!(read(&bytes, piece).ok(), expected);
        }
    }
}
