//! Serves one gRPC service on a port, with the standard health and reflection services beside it.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::{HTTP2_WINDOW_BYTES, Listener, MAX_FRAME_BYTES, Token};
use crate::{Error, Result};

/// How long calls that are under way may hold up [`Serving::stop`].
const DRAIN_WAIT: Duration = Duration::from_secs(1);

/// Whom a port lets in, and keeps.
#[derive(Debug, Clone)]
pub struct Access {
    /// The job's secret.
    pub token: Option<Token>,
    /// Whether to listen beyond loopback without one.
    pub allow_anonymous: bool,
    /// How long a peer may be silent before it is pinged, and how long it then has to answer.
    pub patience: Duration,
}

impl Access {
    fn admit(&self, request: Request<()>) -> Result<Request<()>, Status> {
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
        B: http_body::Body<Data = bytes::Bytes, Error = Status> + Send + 'static,
    {
        let Self { socket, access, .. } = self;
        let socket = tokio::net::TcpListener::from_std(socket).map_err(Error::io("listen"))?;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(gradmill_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(S::NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let malformed = |error| Error::Protocol(format!("the built-in descriptors: {error}"));
        let (health, health_service) = tonic_health::server::health_reporter();
        let patience = Some(access.patience);
        let admit = move |request| access.admit(request);
        let server = Server::builder()
            .max_frame_size(MAX_FRAME_BYTES)
            .initial_stream_window_size(HTTP2_WINDOW_BYTES)
            .initial_connection_window_size(HTTP2_WINDOW_BYTES)
            .http2_keepalive_interval(patience)
            .http2_keepalive_timeout(patience)
            .add_service(health_service)
            .add_service(InterceptedService::new(
                reflection().build_v1().map_err(malformed)?,
                admit.clone(),
            ))
            // Older tools know only this version.
            .add_service(InterceptedService::new(
                reflection().build_v1alpha().map_err(malformed)?,
                admit.clone(),
            ))
            .add_service(InterceptedService::new(service, admit));

        let (stop, stopped) = oneshot::channel();
        let stopped = async {
            if stopped.await.is_err() {
                std::future::pending().await
            }
        };
        let incoming = TcpIncoming::from(socket).with_nodelay(Some(true));
        let task = tokio::spawn(async {
            drop(server.serve_with_incoming_shutdown(incoming, stopped).await)
        });
        let serving = Serving { name: S::NAME, health, stop, task };
        serving.set_ready(is_ready).await;
        Ok(serving)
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
