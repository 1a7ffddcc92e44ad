//! Serves one gRPC service on a port, with the standard health and reflection services beside it.

use std::convert::Infallible;
use std::time::Duration;

use gradmill_common::{Error, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;

use crate::accept::Arrival;
use crate::rope::Rope;
use crate::{HTTP2_WINDOW_BYTES, Listener, MAX_FRAME_BYTES, Migration, Outbound};

/// How long calls that are under way may hold up [`Serving::stop`].
const DRAIN_WAIT: Duration = Duration::from_secs(1);

/// The most calls that one connection may have under way. The client holds further calls back.
const MAX_CALLS: u32 = 1024;

/// The largest health check request. It is small because health checks need no token.
const MAX_HEALTH_BYTES: usize = 1024;

/// A handle to a port that is being served. If the handle is dropped, the port goes on being served
/// until its runtime ends.
pub struct Serving {
    name: &'static str,
    health: HealthReporter,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Listener {
    /// Serves `service` in a task of the current runtime. Every call needs the job's token, except
    /// health checks. `is_ready` is what the health service reports at first.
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
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(gradmill_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(S::NAME)
                .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
        };
        let malformed = |error| Error::Protocol(format!("the built-in descriptors: {error}"));
        let (health, health_service) = tonic_health::server::health_reporter();
        let access = self.access.clone();
        let admit = move |request: Request<()>| {
            let offered = request.metadata().get("authorization").map(|value| value.as_bytes());
            access.admit(request.extensions().get(), offered)?;
            Ok(request)
        };
        let standard = Routes::new(health_service.max_decoding_message_size(MAX_HEALTH_BYTES))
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
        let route = move |request: http::Request<Incoming>| {
            let request = request.map(Body::new);
            let service = service.clone();
            let standard = standard.clone();
            async move {
                // A gRPC path is `/service/method`.
                if request.uri().path().split('/').nth(1) == Some(S::NAME) {
                    service.oneshot(request).await.map(|response| response.map(as_ropes))
                } else {
                    standard.oneshot(request).await.map(|response| response.map(as_ropes))
                }
            }
        };

        let timeout = self.access.timeout;
        let serve = move |Arrival { stream, caller, migration, watcher }| {
            let http2 = http2_settings(timeout, migration.clone());
            let route = route.clone();
            let service = service_fn(move |mut request: http::Request<Incoming>| {
                request.extensions_mut().insert(caller.clone());
                request.extensions_mut().insert(migration.clone());
                route(request)
            });
            let connection = watcher.watch(http2.serve_connection(TokioIo::new(stream), service));
            async { drop(connection.await) }
        };
        let (stop, stopped) = oneshot::channel();
        let task = self.accept(serve, stopped)?;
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

/// Configures hyper's HTTP/2 server. tonic's server is not used because its bodies must consist of
/// contiguous buffers, which rules out a [`Rope`].
fn http2_settings(timeout: Duration, migration: Migration) -> http2::Builder<Migration> {
    let mut http2 = http2::Builder::new(migration);
    http2
        .timer(TokioTimer::new())
        .keep_alive_interval(timeout)
        .keep_alive_timeout(timeout)
        .max_concurrent_streams(MAX_CALLS)
        .max_frame_size(MAX_FRAME_BYTES)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES);
    http2
}

impl Serving {
    /// Sets the status that the health service reports, both for the service and for the whole
    /// port.
    pub async fn set_ready(&self, is_ready: bool) {
        let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in ["", self.name] {
            self.health.set_service_status(name, status).await;
        }
    }

    /// Stops taking calls, and waits briefly for the last replies to go out.
    pub async fn stop(self) {
        let _already_stopped = self.stop.send(());
        let _a_stream_is_still_open = tokio::time::timeout(DRAIN_WAIT, self.task).await;
    }
}
