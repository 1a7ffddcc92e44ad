//! Serves one gRPC service on a port, with the standard health and reflection services beside it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;
use tracing::instrument::WithSubscriber;

use super::rope::Rope;
use super::tls::{Accepted, Connection};
use super::{HTTP2_WINDOW_BYTES, Listener, MAX_FRAME_BYTES, Outbound, Tls, Token, socket};
use crate::{Error, Result};

/// How long calls that are under way may hold up [`Serving::stop`].
const DRAIN_WAIT: Duration = Duration::from_secs(1);

const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// Whom a port lets in, and keeps.
#[derive(Debug, Clone)]
pub struct Access {
    /// The job's secret.
    pub token: Option<Token>,
    /// Whether and how its connections are encrypted.
    pub tls: Tls,
    /// Whether to listen beyond loopback without one.
    pub allow_anonymous: bool,
    /// How long a peer may be silent before it is pinged, and how long it then has to answer.
    pub patience: Duration,
}

/// Marks a request that came in plain text to a port that takes TLS. Health checks, such as those of
/// Kubernetes, may.
#[derive(Clone)]
struct Unencrypted;

impl Access {
    fn admit(&self, request: Request<()>) -> Result<Request<()>, Status> {
        if request.extensions().get::<Unencrypted>().is_some() {
            return Err(Status::unauthenticated("the job needs TLS; set GRADMILL_TLS_CA"));
        }
        let offered = request.metadata().get("authorization").map(|value| value.as_bytes());
        match (&self.token, offered) {
            (Some(_), None) => Err(Status::unauthenticated("the job needs a GRADMILL_TOKEN")),
            (Some(token), Some(offered)) if !token.matches(offered) => {
                Err(Status::unauthenticated("the job has another GRADMILL_TOKEN"))
            }
            _ => Ok(request),
        }
    }
}

/// A port that is being served. Dropping this leaves it so, until its runtime ends.
pub struct Serving {
    name: &'static str,
    health: HealthReporter,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Listener {
    /// Serves in a task of the present runtime. Only the health service needs no token.
    pub async fn serve<S, B>(self, service: S, is_ready: bool) -> Result<Serving>
    where
        S: tower::Service<http::Request<Body>, Response = http::Response<B>, Error = Infallible>
            + NamedService
            + Clone
            + Send
            + Sync
            + 'static,
        S::Future: Send + 'static,
        B: http_body::Body<Data: Into<Rope>, Error = Status> + Send + 'static,
    {
        let Self { socket, access, own_connections, .. } = self;
        let socket = TcpListener::from_std(socket).map_err(Error::io("listen"))?;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(gradmill_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(S::NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let malformed = |error| Error::Protocol(format!("the built-in descriptors: {error}"));
        let (health, health_service) = tonic_health::server::health_reporter();
        let (patience, tls) = (access.patience, access.tls.clone());
        let admit = move |request| access.admit(request);
        let standard = Routes::new(health_service)
            .add_service(InterceptedService::new(
                reflection().build_v1().map_err(malformed)?,
                admit.clone(),
            ))
            // Older tools know only this version.
            .add_service(InterceptedService::new(
                reflection().build_v1alpha().map_err(malformed)?,
                admit.clone(),
            ))
            .prepare();
        let service = InterceptedService::new(service, admit);
        let route = service_fn(move |request: http::Request<Incoming>| {
            let (request, service, standard) =
                (request.map(Body::new), service.clone(), standard.clone());
            async move {
                match request.uri().path().split('/').nth(1) == Some(S::NAME) {
                    true => service.oneshot(request).await.map(|response| response.map(as_ropes)),
                    false => standard.oneshot(request).await.map(|response| response.map(as_ropes)),
                }
            }
        });

        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(accept(socket, route, (tls, patience), own_connections, stopped));
        let serving = Serving { name: S::NAME, health, stop, task };
        serving.set_ready(is_ready).await;
        Ok(serving)
    }
}

fn as_ropes<B>(body: B) -> Outbound
where
    B: http_body::Body<Data: Into<Rope>, Error = Status> + Send + 'static,
{
    body.map_frame(|frame| frame.map_data(Into::into)).boxed_unsync()
}

/// In place of tonic's server, which takes no body but one of plain buffers.
async fn accept<S>(
    socket: TcpListener,
    service: S,
    (tls, patience): (Tls, Duration),
    own_connections: usize,
    stop: oneshot::Receiver<()>,
) where
    S: Service<http::Request<Incoming>, Response = http::Response<Outbound>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send + 'static,
{
    let mut http2 = http2::Builder::new(TokioExecutor::new());
    http2
        .timer(TokioTimer::new())
        .keep_alive_interval(patience)
        .keep_alive_timeout(patience)
        .max_concurrent_streams(None)
        .max_frame_size(MAX_FRAME_BYTES)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES);
    let connections = GracefulShutdown::new();
    let own = Arc::new(Semaphore::new(own_connections.min(Semaphore::MAX_PERMITS)));
    let accepting = async {
        loop {
            match socket.accept().await {
                Ok((stream, _)) => {
                    socket::tune(&stream);
                    let (http2, service, tls, watcher) =
                        (http2.clone(), service.clone(), tls.clone(), connections.watcher());
                    let serve = async move |stream| {
                        let Some((stream, mark)) = secure(&tls, stream, patience).await else {
                            return;
                        };
                        let marking = service_fn(move |mut request: http::Request<Incoming>| {
                            mark.clone().map(|mark| request.extensions_mut().insert(mark));
                            service.call(request)
                        });
                        drop(
                            watcher
                                .watch(http2.serve_connection(TokioIo::new(stream), marking))
                                .await,
                        )
                    };
                    match own.clone().try_acquire_owned() {
                        Ok(place) => drop(tokio::spawn(async { (serve(stream).await, place) })),
                        Err(_) => serve_elsewhere(stream, serve),
                    }
                }
                // As when there are no more file descriptors.
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    };
    tokio::select! {
        Ok(()) = stop => {}
        () = accepting => {}
    }
    drop(socket);
    connections.shutdown().await;
}

async fn secure(
    tls: &Tls,
    stream: TcpStream,
    patience: Duration,
) -> Option<(Box<dyn Connection>, Option<Unencrypted>)> {
    match tokio::time::timeout(patience, tls.accept(stream)).await.ok()? {
        Ok(Accepted::AsRequired(stream)) => Some((stream, None)),
        Ok(Accepted::Unencrypted(stream)) => Some((Box::new(stream), Some(Unencrypted))),
        Err(error) => {
            tracing::debug!("a TLS handshake failed: {error}");
            None
        }
    }
}

/// If that fails, the connection is dropped, and its peer dials again.
fn serve_elsewhere<F>(stream: TcpStream, serve: impl FnOnce(TcpStream) -> F + Send + 'static)
where
    F: Future<Output = ()> + Send,
{
    let moved = async move {
        if let Ok(stream) = stream.into_std().and_then(TcpStream::from_std) {
            serve(stream).await;
        }
    };
    match crate::runtime::network_threads() {
        Ok(threads) => drop(threads.spawn(moved.with_current_subscriber())),
        Err(error) => tracing::warn!("{error}"),
    }
}

impl Serving {
    /// Sets what the health service says, of the service and of the port as a whole.
    pub async fn set_ready(&self, is_ready: bool) {
        let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in ["", self.name] {
            self.health.set_service_status(name, status).await;
        }
    }

    /// Takes no more calls, and lets the last replies go out.
    pub async fn stop(self) {
        let _already_stopped = self.stop.send(());
        let _a_stream_is_still_open = tokio::time::timeout(DRAIN_WAIT, self.task).await;
    }
}
