//! The `Exchange` method, as a tower service so that tensors pass without tonic's copies.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use gradmill_common::net::shared::SharedMemory;
use gradmill_common::net::wire::{self, Opening};
use gradmill_common::net::{Inbound, MAX_DATA_BYTES, Outage, Outbound, Outbox, outbound, stowing};
use gradmill_common::node::NodeId;
use gradmill_common::protocol::data::Request;
use gradmill_proto::cluster as pb;
use http::header::CONTENT_TYPE;
use tokio::sync::oneshot;
use tokio_stream::StreamExt;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::BoxFuture;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::server::NamedService;

use crate::service::{Input, Inputs, Stream};

#[derive(Clone)]
pub(crate) struct Exchange {
    workers: u32,
    shares_memory: bool,
    inputs: Inputs,
    streams: Arc<AtomicU64>,
}

impl Exchange {
    pub(crate) fn new(workers: u32, shares_memory: bool, inputs: Inputs) -> Self {
        Self { workers, shares_memory, inputs, streams: Arc::default() }
    }

    async fn open(
        mut self,
        request: http::Request<Body>,
    ) -> Result<http::Response<Outbound>, Status> {
        if request.uri().path() != pb::EXCHANGE_PATH {
            return Err(Status::unimplemented("a server has one method, Exchange"));
        }
        let mut inbound = Inbound::new(request.into_body(), MAX_DATA_BYTES);
        let first = inbound.next().await?.unwrap_or_default();
        let Opening { sender, stream: index, streams, offer } = wire::decode_opening(&first)?;
        self.inputs = self.inputs.of_share(sender.share);
        let requests = wire::decode_requests(first)?;
        let number = self.streams.fetch_add(1, Ordering::Relaxed);
        let stream = match NodeId::worker(sender.rank) == NodeId::READER {
            true => {
                Stream { rank: self.workers + (number % (1 << 31)) as u32, index: 0, of: 1, number }
            }
            false => Stream { rank: sender.rank, index, of: streams, number },
        };
        let (outbox, batches) = Outbox::new();
        let (verdict, admitted) = oneshot::channel();
        self.inputs.send(Input::Opened { sender, stream, outbox, verdict });
        admitted.await.map_err(|_| Status::unavailable("the server is exiting"))?.map_err(
            |outage| match outage {
                Outage::NotServing(reason) => Status::aborted(reason),
                other => Status::failed_precondition(other.to_string()),
            },
        )?;

        let accepted =
            offer.filter(|_| self.shares_memory).map(|offer| SharedMemory::accept(&offer));
        let memory = accepted.transpose().unwrap_or_else(|error| {
            tracing::debug!("no shared memory with {}: {error}", NodeId::worker(sender.rank));
            None
        });
        let memory = memory.unwrap_or_default();

        let replies = stowing(batches.map(wire::encode_replies), memory.clone());
        let (complain, mut complaint) = oneshot::channel();
        tokio::spawn(async move {
            if let Err(status) = self.forward(stream, requests, inbound, memory).await {
                tracing::debug!("the stream of worker {} broke: {}", stream.rank, status.message());
                let _hung_up = complain.send(status);
            }
            self.inputs.send(Input::Closed(stream));
        });

        // It is asked for once the replies have ended.
        let status = async move { complaint.try_recv().ok().or(Some(Status::ok(""))) };
        let mut response = http::Response::new(outbound(replies, status));
        response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        Ok(response)
    }

    async fn forward(
        &self,
        stream: Stream,
        first: Vec<Request>,
        mut inbound: Inbound<pb::Requests>,
        memory: SharedMemory,
    ) -> Result<(), Status> {
        self.inputs.send(Input::Requests(stream, first));
        while let Some(message) = inbound.next().await? {
            self.inputs
                .send(Input::Requests(stream, wire::decode_requests(memory.fetch(message)?)?));
        }
        Ok(())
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
