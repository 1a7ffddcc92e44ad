//! The dialling end of a data stream, from a worker to a server or from a primary to its backup.

use gradmill_common::storage::Storage;
use gradmill_proto::data::{Opening, Reply, Request, Sender, decode_replies, encode_requests};
use gradmill_proto::{Credential, cluster as pb};
use tokio_stream::StreamExt;
use tonic::Status;

use crate::shared::{Offered, SharedMemory};
use crate::{Dialer, Fragments, LinkEvent, MAX_DATA_BYTES, Outbox, stowing};

/// Each message that is received has a receipt, and replies.
pub type ExchangeEvent = LinkEvent<(Outbox<Request>, SharedMemory), (u64, Vec<Reply>)>;

impl Dialer {
    /// Keeps stream `stream` of `streams` open until the future is dropped. If it shares memory, it lends
    /// the payloads that are blocks of `lendable`.
    pub async fn exchange(
        self,
        (sender, credential): (Sender, Credential),
        (stream, streams): (usize, usize),
        (shares_memory, lendable): (bool, Option<Storage>),
        report: impl Fn(ExchangeEvent),
    ) {
        let open = move || {
            let offered = shares_memory
                .then(|| Offered::new(lendable.as_ref()))
                .transpose()
                .unwrap_or_else(|error| {
                    tracing::debug!("no shared memory: {error}");
                    None
                });
            let ((mut offered, offer), (outbox, batches)) = (offered.unzip(), Outbox::new());
            let (memory, opening) =
                (SharedMemory::default(), Opening { sender, stream, streams, offer });
            let requests = batches.map(move |batch| encode_requests(batch, &opening, credential));
            let (handle, requests) = ((outbox, memory.clone()), stowing(requests, memory.clone()));
            let mut fragments = Fragments::default();
            let decode = move |message| {
                offered.take().into_iter().for_each(|offered| offered.settle(&memory));
                let (receipt, replies) = decode_replies(memory.fetch(message)?)?;
                let replies = fragments.assemble(replies);
                Ok((receipt, replies.map_err(|error| Status::unavailable(error.to_string()))?))
            };
            (handle, requests, decode)
        };
        self.maintain(pb::EXCHANGE_PATH, MAX_DATA_BYTES, open, report).await
    }
}
