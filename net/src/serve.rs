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

/// The calls that one connection may have under way. Its client holds further ones back.
const MAX_CALLS: u32 = 1024;

/// Health checks need no token, so they get little room.
const MAX_HEALTH_BYTES: usize = 1024;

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
            let (request, service, standard) =
                (request.map(Body::new), service.clone(), standard.clone());
            async move {
                match request.uri().path().split('/').nth(1) == Some(S::NAME) {
                    true => service.oneshot(request).await.map(|response| response.map(as_ropes)),
                    false => standard.oneshot(request).await.map(|response| response.map(as_ropes)),
                }
            }
        };

        let patience = self.access.patience;
        let serve = move |Arrival { stream, caller, migration, watcher }| {
            let http2 = http2_settings(patience, migration.clone());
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

/// For hyper, in place of tonic's server, which takes no body but one of plain buffers.
fn http2_settings(patience: Duration, migration: Migration) -> http2::Builder<Migration> {
    let mut http2 = http2::Builder::new(migration);
    http2
        .timer(TokioTimer::new())
        .keep_alive_interval(patience)
        .keep_alive_timeout(patience)
        .max_concurrent_streams(MAX_CALLS)
        .max_frame_size(MAX_FRAME_BYTES)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES);
    http2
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
