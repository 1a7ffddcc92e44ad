//! A worker that a client in any language drives through `gradmill.v1.KVStore`.

mod convert;
mod deadline;
mod pieces;
mod rounds;
mod service;
mod verbs;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use gradmill_common::config::GatewayConfig;
use gradmill_common::net::Listener;
use gradmill_common::runtime::{self, TICK};
use gradmill_common::{Error, Result};
use gradmill_proto::v1::kv_store_server::KvStoreServer;
use tokio::sync::SetOnce;
use tonic::service::interceptor::InterceptedService;

use self::deadline::Deadline;
use self::service::Service;
use self::verbs::Verbs;
use crate::Worker;

/// The largest request. A larger tensor comes in pieces.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// How long the gateway of a failed job stays, so that its client's next call learns the cause.
const EXPLAIN_WAIT: Duration = Duration::from_secs(2);

/// An open store, whichever crate has opened it.
type Store = Box<dyn Deref<Target = Worker> + Send + Sync>;

#[derive(Default)]
struct Gateway {
    /// Set once the whole job has joined.
    verbs: SetOnce<Result<Verbs>>,
    is_attached: AtomicBool,
    /// Set by the client's `Close` or `Abort`, by its loss, or by the job's failure.
    end: SetOnce<End>,
}

struct End {
    result: Result<()>,
    /// Whether a client may be there that does not know yet.
    needs_explaining: bool,
}

/// Listens, joins the job through `open`, and serves until the client closes or the job fails.
pub fn run<S>(
    config: GatewayConfig,
    open: impl FnOnce(&str) -> Result<S> + Send + 'static,
) -> Result<()>
where
    S: Deref<Target = Worker> + Send + Sync + 'static,
{
    let listener = Listener::for_gateway(&config)?;
    let join = move || {
        let store = open(&config.store_type)?;
        Ok(Verbs::new(Box::new(store), config.store_type.to_lowercase()))
    };
    runtime::join(runtime::spawn("gm-gateway", config.verbosity, serve(listener, join))?)
}

async fn serve(
    listener: Listener,
    join: impl FnOnce() -> Result<Verbs> + Send + 'static,
) -> Result<()> {
    let (gateway, address) = (Arc::new(Gateway::default()), listener.advertised.clone());
    let service =
        KvStoreServer::new(Service(gateway.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let serving = listener.serve(InterceptedService::new(service, Deadline::stamp), false).await?;
    tracing::info!("the gateway listens on {address}");

    let _set_only_here = gateway.verbs.set(blocking(join).await);
    let result = match gateway.verbs.wait().await {
        Ok(verbs) => {
            serving.set_ready(true).await;
            let End { result, needs_explaining } = gateway.await_end(verbs).await;
            serving.set_ready(false).await;
            if *needs_explaining {
                tokio::time::sleep(EXPLAIN_WAIT).await;
            }
            result.clone()
        }
        Err(error) => Err(error.clone()),
    };
    serving.stop().await;
    result
}

impl Gateway {
    async fn await_end(&self, verbs: &Verbs) -> &End {
        loop {
            if let Ok(end) = tokio::time::timeout(TICK, self.end.wait()).await {
                return end;
            }
            if let Some(failure) = verbs.worker().failure() {
                let _the_first_end_counts =
                    self.end.set(End { result: Err(failure), needs_explaining: true });
            }
        }
    }

    /// Runs a verb on a thread where it may block. It runs to its end even if the client hangs up.
    async fn call<T: Send + 'static, E: From<Error> + Send + 'static>(
        self: &Arc<Self>,
        verb: impl FnOnce(&Self, &Verbs) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        self.verbs.wait().await;
        let gateway = self.clone();
        blocking(move || match gateway.verbs.get() {
            Some(Ok(verbs)) => verb(&gateway, verbs),
            Some(Err(error)) => Err(error.clone().into()),
            None => Err(Error::Closed.into()),
        })
        .await
    }

    fn close(&self, verbs: &Verbs, skip_barrier: bool) -> Result<()> {
        verbs.worker().set_barrier_before_exit(!skip_barrier);
        let result = verbs.worker().leave();
        // A second `Close` must not end the gateway under the first.
        if !matches!(result, Err(Error::Closed)) {
            let _the_first_end_counts =
                self.end.set(End { result: result.clone(), needs_explaining: false });
        }
        result
    }

    fn abort(&self, verbs: &Verbs, reason: String) {
        verbs.worker().fail_job(reason);
        let result = verbs.worker().failure().map_or(Ok(()), Err);
        let _the_first_end_counts = self.end.set(End { result, needs_explaining: false });
    }
}

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let dispatch = tracing::dispatcher::get_default(Clone::clone);
    let task =
        tokio::task::spawn_blocking(move || tracing::dispatcher::with_default(&dispatch, call));
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
