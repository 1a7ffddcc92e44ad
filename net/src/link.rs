//! Dials other nodes. A link is a gRPC stream that is redialled, with back-off, whenever it breaks.
//! This module also makes the single calls with which tools query a scheduler.

use std::time::Duration;

use gradmill_proto::cluster::scheduler_client::SchedulerClient;
use gradmill_proto::cluster::{self as pb};
use gradmill_proto::job::JobView;
use gradmill_proto::status::{JobStatus, Verdict};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tokio_stream::Stream;
use tonic::body::Body;
use tonic::metadata::{GRPC_CONTENT_TYPE, MetadataMap};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use crate::framing::{Inbound, MAX_CONTROL_BYTES, Outbound, check_status, outbound};
use crate::tls::Connection;
use crate::{HTTP2_WINDOW_BYTES, MAX_FRAME_BYTES, NodeConfig, Outage, Tls, Token, socket};

const FIRST_BACKOFF: Duration = Duration::from_millis(2);

/// The longest pause between dials, which is well within the time that a node has to reconnect.
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

/// The address of a node, and the settings with which to dial it.
#[derive(Debug, Clone)]
pub struct Dialer {
    /// The node's address, as `host:port`.
    pub address: String,
    /// The job's token, if it has one.
    pub token: Option<Token>,
    /// Whether and how the connection is encrypted.
    pub tls: Tls,
    /// How long a dial or a ping may go unanswered before the connection counts as broken.
    pub timeout: Duration,
}

/// What happens on a link. `H` is the handle for sending, and `R` a received message.
#[derive(Debug)]
pub enum LinkEvent<H, R> {
    /// A new connection is open. The peer has not answered on it yet.
    Opened(H),
    /// The peer has sent a message.
    Received(R),
    /// The connection broke, or could not be made.
    Closed(Outage),
}

impl Dialer {
    /// Keeps a call of the streaming method at `path` open, redialling as needed, until the future
    /// is dropped.
    ///
    /// `open` is called for each new connection, and returns three things: a handle for sending,
    /// the stream of outgoing messages that the handle feeds, and a function that checks and
    /// converts each received message. A received message may have at most `limit` bytes.
    pub async fn maintain<H, S, D, M, R>(
        self,
        path: &'static str,
        limit: usize,
        open: impl Fn() -> (H, S, D),
        report: impl Fn(LinkEvent<H, R>),
    ) where
        S: Stream<Item: Message> + Send + 'static,
        D: FnMut(M) -> Result<R, Status>,
        M: Message + Default,
    {
        let mut backoff = Duration::ZERO;
        loop {
            let attempt = async {
                let mut connection = self.connect_http2().await?;
                let (handle, messages, mut decode) = open();
                report(LinkEvent::Opened(handle));
                let response = connection.send_request(self.request(path, messages)?).await?;
                check_status(response.headers())?;
                let mut inbound = Inbound::new(Body::new(response.into_body()), limit);
                while let Some(message) = inbound.next().await? {
                    report(LinkEvent::Received(decode(message)?));
                    backoff = Duration::ZERO;
                }
                Ok(())
            };
            let outage =
                attempt.await.err().unwrap_or(Outage::Broken("it closed the stream".into()));
            tracing::debug!("no connection to {}: {outage}", self.address);
            report(LinkEvent::Closed(outage));
            tokio::time::sleep(backoff).await;
            backoff = (2 * backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        }
    }

    /// Returns a dialer for the job's scheduler.
    pub fn scheduler(config: &NodeConfig) -> Self {
        // A dead connection must be replaced before the scheduler gives its node up.
        let timeout = config.heartbeats.timeout / 3;
        Self::with_job_access(config, config.scheduler.to_string(), timeout)
    }

    /// Returns a dialer for the server of `job` at `address`.
    pub fn server(config: &NodeConfig, job: &JobView, address: String) -> Self {
        Self::with_job_access(config, address, job.heartbeats.timeout)
    }

    fn with_job_access(
        NodeConfig { access, .. }: &NodeConfig,
        address: String,
        timeout: Duration,
    ) -> Self {
        Self { address, token: access.token.clone(), tls: access.tls.clone(), timeout }
    }

    /// Asks a scheduler for the state of its job.
    pub async fn status(&self) -> Result<JobStatus, Outage> {
        let (mut client, request) = self.scheduler_call().await?;
        Ok(client.status(request).await?.into_inner().try_into()?)
    }

    /// Waits for a scheduler's job to end.
    pub async fn verdict(&self) -> Result<Verdict, Outage> {
        let (mut client, request) = self.scheduler_call().await?;
        Ok(client.await_verdict(request).await?.into_inner().try_into()?)
    }

    /// Asks a scheduler to drain a server. The inner error is the scheduler's reason for refusing.
    pub async fn drain(&self, server: u32) -> Result<Result<(), String>, Outage> {
        let (mut client, request) = self.scheduler_call().await?;
        match client.drain(request.map(|_| pb::DrainRequest { server })).await {
            Err(status) if status.code() == Code::FailedPrecondition => {
                Ok(Err(status.message().into()))
            }
            answer => Ok(answer.map(|_| Ok(()))?),
        }
    }

    /// Asks the standard gRPC health service whether the node is ready.
    pub async fn is_serving(&self) -> Result<bool, Outage> {
        let answer = HealthClient::new(self.tonic_channel().await?)
            .check(HealthCheckRequest::default())
            .await?;
        Ok(answer.into_inner().status() == ServingStatus::Serving)
    }

    /// Returns a client for one call to a scheduler, and an empty request that carries the token.
    async fn scheduler_call(
        &self,
    ) -> Result<(SchedulerClient<Channel>, tonic::Request<pb::Empty>), Outage> {
        let client = SchedulerClient::new(self.tonic_channel().await?)
            .max_decoding_message_size(MAX_CONTROL_BYTES);
        let metadata = MetadataMap::from_headers(self.credentials());
        Ok((client, tonic::Request::from_parts(metadata, Default::default(), pb::Empty {})))
    }

    /// Opens a channel for tonic's generated clients.
    async fn tonic_channel(&self) -> Result<Channel, Outage> {
        let endpoint = Endpoint::from_shared(format!("http://{}", self.address))?
            .http2_keep_alive_interval(self.timeout / 2)
            .keep_alive_timeout(self.timeout);
        // The socket is opened here and handed to tonic, because tonic would hide why a dial
        // failed.
        let mut socket = Some(self.open_socket().await?);
        let connector = tower::service_fn(move |_| {
            std::future::ready(socket.take().ok_or("the connection broke"))
        });
        Ok(endpoint.connect_with_connector(connector).await?)
    }

    /// Opens a TCP connection, and does the TLS handshake if there is one.
    async fn open_socket(&self) -> Result<TokioIo<Box<dyn Connection>>, Outage> {
        // `HttpConnector` tries a name's IPv6 and IPv4 addresses side by side.
        let mut connector = HttpConnector::new();
        let uri = self.uri("/")?;
        connector.set_connect_timeout(Some(self.timeout));
        let stream = connector.oneshot(uri.clone()).await.map_err(Outage::from_error)?.into_inner();
        socket::tune(&stream);
        let secured = self.tls.connect(uri.host().unwrap_or_default(), stream);
        Ok(TokioIo::new(
            tokio::time::timeout(self.timeout, secured).await.map_err(Outage::from_error)??,
        ))
    }

    /// Opens an HTTP/2 connection for a stream. tonic's channel is not used because its bodies must
    /// consist of contiguous buffers, which rules out an [`Outbound`].
    async fn connect_http2(&self) -> Result<SendRequest<Outbound>, Outage> {
        let stream = self.open_socket().await?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.timeout / 2)
            .keep_alive_timeout(self.timeout)
            .max_frame_size(MAX_FRAME_BYTES)
            .initial_stream_window_size(HTTP2_WINDOW_BYTES)
            .initial_connection_window_size(HTTP2_WINDOW_BYTES)
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    fn uri(&self, path: &str) -> Result<Uri, Outage> {
        Uri::try_from(format!("http://{}{path}", self.address)).map_err(Outage::from_error)
    }

    fn credentials(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(token) = &self.token {
            token.add_to(&mut headers);
        }
        headers
    }

    fn request<S>(&self, path: &'static str, messages: S) -> Result<Request<Outbound>, Outage>
    where
        S: Stream<Item: Message> + Send + 'static,
    {
        let mut request = Request::new(outbound(messages, std::future::ready(None)));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri(path)?;
        *request.headers_mut() = self.credentials();
        request.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        Ok(request)
    }
}
