//! The dialling end of a data stream, from a worker to a server or from a primary to its backup.

use gradmill_common::storage::Storage;
use gradmill_proto::data::{Opening, Reply, Request, Sender, decode_replies, encode_requests};
use gradmill_proto::{Credential, cluster as pb};
use tokio_stream::StreamExt;
use tonic::Status;

use crate::shared::{Offered, SharedMemory};
use crate::{Dialer, Fragments, LinkEvent, MAX_DATA_BYTES, Outbox, stowing};

/// An event on a data stream. A new connection yields its outbox and its shared memory. A received
/// message yields its receipt (the total bytes that the peer has received) and its replies.
pub type ExchangeEvent = LinkEvent<(Outbox<Request>, SharedMemory), (u64, Vec<Reply>)>;

impl Dialer {
    /// Keeps a data stream open, redialling as needed, until the future is dropped.
    ///
    /// The stream is number `stream` of the `streams` that lead to one shard. If `shares_memory` is
    /// set, each connection offers shared memory, and lends the payloads that are blocks of
    /// `lendable`.
    pub async fn exchange(
        self,
        (sender, credential): (Sender, Credential),
        (stream, streams): (usize, usize),
        (shares_memory, lendable): (bool, Option<Storage>),
        report: impl Fn(ExchangeEvent),
    ) {
        let open = move || {
            let (mut offered, offer) = if shares_memory {
                Offered::new(lendable.as_ref())
                    .inspect_err(|error| tracing::debug!("no shared memory: {error}"))
                    .ok()
                    .unzip()
            } else {
                (None, None)
            };
            let (outbox, batches) = Outbox::new();
            let memory = SharedMemory::default();
            let opening = Opening { sender, stream, streams, offer };
            let requests = batches.map(move |batch| encode_requests(batch, &opening, credential));
            let handle = (outbox, memory.clone());
            let requests = stowing(requests, memory.clone());
            let mut fragments = Fragments::default();
            let decode = move |message| {
                // By its first message, the server has either accepted the offer or declined it.
                if let Some(offered) = offered.take() {
                    offered.settle(&memory);
                }
                let (receipt, replies) = decode_replies(memory.fetch(message)?)?;
                let replies = fragments.assemble(replies);
                Ok((receipt, replies.map_err(|error| Status::unavailable(error.to_string()))?))
            };
            (handle, requests, decode)
        };
        self.maintain(pb::EXCHANGE_PATH, MAX_DATA_BYTES, open, report).await
    }
}
