//! The `Exchange` method, written as a tower service so that tensors pass without tonic's copies.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use gradmill_common::storage::Storage;
use gradmill_net::shared::SharedMemory;
use gradmill_net::{
    Fragments, Inbound, MAX_DATA_BYTES, Migration, Outage, Outbound, Outbox, Parcel, Thread,
    outbound, stowing,
};
use gradmill_proto::cluster as pb;
use gradmill_proto::data::{
    Opening, Peer, Request, decode_opening, decode_requests, encode_replies,
};
use http::header::CONTENT_TYPE;
use tokio::sync::oneshot;
use tokio_stream::StreamExt;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::BoxFuture;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::server::NamedService;

use super::inputs::{Input, Inputs, Stream};

/// Where the streams of a shard go.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) thread: Thread,
    pub(super) inputs: Inputs,
    /// The thread's pool of memory for values, which a worker on the same host may map.
    pub(super) values: Storage,
}

/// Accepts streams, and hands each to the thread of its shard.
#[derive(Clone)]
pub(super) struct Exchange {
    /// By shard.
    routes: Arc<BTreeMap<u32, Route>>,
    shares_memory: bool,
    /// Counts the streams, to give each a unique number.
    streams: Arc<AtomicU64>,
}

impl Exchange {
    pub(super) fn new(routes: BTreeMap<u32, Route>, shares_memory: bool) -> Self {
        Self { routes: Arc::new(routes), shares_memory, streams: Arc::default() }
    }

    /// Reads a stream's first message, asks the shard to admit the sender, and moves the connection
    /// to the shard's thread.
    async fn open(self, request: http::Request<Body>) -> Result<http::Response<Outbound>, Status> {
        if request.uri().path() != pb::EXCHANGE_PATH {
            return Err(Status::unimplemented("a server has one method, Exchange"));
        }
        let migration = request.extensions().get::<Migration>().cloned().unwrap_or_default();
        let mut inbound = Inbound::new(request.into_body(), MAX_DATA_BYTES);
        let first = inbound.next().await?.unwrap_or_default();
        let Opening { sender, stream: index, streams, offer } = decode_opening(&first)?;
        let Route { thread, inputs, values } =
            self.routes.get(&sender.shard).cloned().ok_or_else(|| {
                Status::failed_precondition("this server has no copy of that shard")
            })?;
        let requests = decode_requests(first)?;
        let number = self.streams.fetch_add(1, Ordering::Relaxed);
        let stream = match sender.peer {
            Peer::Reader(_) => Stream { peer: Peer::Reader(number), index: 0, count: 1, number },
            peer => Stream { peer, index, count: streams, number },
        };
        let (outbox, batches) = Outbox::new();
        let (admission, admitted) = oneshot::channel();
        inputs.send(Input::Opened { sender, stream, outbox, admission });
        let verdict = admitted.await.map_err(|_| Status::unavailable("the server is exiting"))?;
        verdict.map_err(|outage| match outage {
            Outage::NotServing(reason) => Status::aborted(reason),
            other => Status::failed_precondition(other.to_string()),
        })?;

        // A backup sends its primary no values, so the primary need not map the pool.
        let values = Some(&values).filter(|_| stream.peer != Peer::Primary);
        let accepted =
            offer.filter(|_| self.shares_memory).map(|offer| SharedMemory::accept(&offer, values));
        let memory = accepted.transpose().unwrap_or_else(|error| {
            tracing::debug!("no shared memory with {:?}: {error}", stream.peer);
            None
        });
        let memory = memory.unwrap_or_default();
        let replies = stowing(batches.map(encode_replies), memory.clone());
        let (error_sender, mut error_receiver) = oneshot::channel();
        migration.move_to(thread);
        migration.spawn(async move {
            if let Err(status) = forward(stream, requests, inbound, memory, &inputs).await {
                tracing::debug!("the stream of {:?} broke: {}", stream.peer, status.message());
                let _hung_up = error_sender.send(status);
            }
            inputs.send(Input::Closed(stream));
        });

        // This future is polled only after the last reply, for the call's final status.
        let status = async move { error_receiver.try_recv().ok().or(Some(Status::ok(""))) };
        let mut response = http::Response::new(outbound(replies, status));
        response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        Ok(response)
    }
}

/// Hands the requests of a stream to its shard, starting with those of its first message.
async fn forward(
    stream: Stream,
    mut requests: Vec<Request>,
    mut inbound: Inbound<pb::Requests>,
    memory: SharedMemory,
    inputs: &Inputs,
) -> Result<(), Status> {
    let mut fragments = Fragments::default();
    loop {
        let credit = requests.iter().map(Parcel::credit_bytes).sum();
        let whole =
            fragments.assemble(requests).map_err(|error| Status::unavailable(error.to_string()))?;
        inputs.send(Input::Requests { stream, requests: whole, credit });
        let Some(message) = inbound.next().await? else { return Ok(()) };
        requests = decode_requests(memory.fetch(message)?)?;
    }
}

impl NamedService for Exchange {
    const NAME: &'static str = pb::server_server::SERVICE_NAME;
}

impl tower::Service<http::Request<Body>> for Exchange {
    type Response = http::Response<Outbound>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let opening = self.clone().open(request);
        Box::pin(async { Ok(opening.await.unwrap_or_else(Status::into_http)) })
    }
}
