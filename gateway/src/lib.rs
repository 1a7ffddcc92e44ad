//! A worker that a client in any language drives through `gradmill.v1.KVStore`.

mod convert;
mod deadline;
mod limits;
mod malformed;
mod pieces;
mod rounds;
mod service;
mod steps;
mod tables;
mod verbs;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use gradmill_common::{Error, Result};
use gradmill_net::runtime::TICK;
use gradmill_net::{GatewayConfig, Listener, runtime};
use gradmill_proto::v1::kv_store_server::KvStoreServer;
use gradmill_worker::Worker;
use tokio::sync::{Semaphore, SetOnce};
use tonic::Code;
use tonic::service::interceptor::InterceptedService;

use self::convert::Refusal;
use self::deadline::Deadline;
use self::malformed::MalformedAsInvalid;
use self::service::Service;
use self::verbs::Verbs;

/// The largest request. A larger tensor comes in pieces.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Each call that waits holds a thread, even after its client has given up on it.
const MAX_CALLS: usize = 256;

/// How long the gateway of a failed job stays, so that its client's next call learns the cause.
const EXPLAIN_WAIT: Duration = Duration::from_secs(2);

/// An open store, whichever crate has opened it.
type Store = Box<dyn Deref<Target = Worker> + Send + Sync>;

struct Gateway {
    /// Set once the whole job has joined.
    verbs: SetOnce<Result<Verbs>>,
    is_attached: AtomicBool,
    free_threads: Arc<Semaphore>,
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
    let listener = Listener::at(&config.listen, &config.access)?;
    let join = move || {
        let store = open(&config.store_type)?;
        Ok(Verbs::new(Box::new(store), config.store_type.to_lowercase()))
    };
    runtime::run("gm-gateway", &config.log, serve(listener, join))?
}

async fn serve(
    listener: Listener,
    join: impl FnOnce() -> Result<Verbs> + Send + 'static,
) -> Result<()> {
    let (verbs, is_attached, end) = Default::default();
    let free_threads = Arc::new(Semaphore::new(MAX_CALLS));
    let (gateway, address) =
        (Arc::new(Gateway { verbs, is_attached, free_threads, end }), listener.advertised.clone());
    let service =
        KvStoreServer::new(Service(gateway.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let service = InterceptedService::new(MalformedAsInvalid(service), Deadline::stamp);
    let serving = listener.serve(service, false).await?;
    tracing::info!("the gateway listens on {address}");

    let joined = tokio::select! {
        joined = blocking(join) => joined,
        end = gateway.end.wait() => end.result.clone().and(Err(Error::Closed)),
    };
    let _set_only_here = gateway.verbs.set(joined);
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
            match verbs.worker().failure() {
                None => {}
                Some(Error::Finished) => self.finish(Ok(()), true),
                Some(failure) => self.finish(Err(failure), true),
            }
        }
    }

    /// The first end is the one that counts.
    fn finish(&self, result: Result<()>, needs_explaining: bool) {
        let _ended_before = self.end.set(End { result, needs_explaining });
    }

    async fn joined(&self) -> Result<&Verbs> {
        self.verbs.wait().await.as_ref().map_err(Error::clone)
    }

    /// Runs a verb on a thread where it may block. It runs to its end even if the client hangs up.
    async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        verb: impl FnOnce(&Self, &Verbs) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.joined().await?;
        let Ok(thread) = self.free_threads.clone().try_acquire_owned() else {
            let problem =
                format!("{MAX_CALLS} calls are under way, counting those that were given up");
            return Err(Refusal::new(Code::ResourceExhausted, problem));
        };
        let gateway = self.clone();
        blocking(move || {
            let _held_to_the_end = thread;
            verb(&gateway, gradmill_common::blocking::block_on(gateway.joined())?)
        })
        .await
    }

    fn close(&self, verbs: &Verbs, skip_barrier: bool) -> Result<()> {
        verbs.worker().set_barrier_before_exit(!skip_barrier);
        let result = verbs.worker().leave();
        self.finish(result.clone(), false);
        result
    }

    /// It needs neither a job that has formed, nor one of the threads for calls.
    async fn abort(self: Arc<Self>, reason: String) {
        blocking(move || {
            let failure = match self.verbs.get() {
                Some(Ok(verbs)) => verbs.worker().fail_job(reason),
                _ => Some(Error::Invalid(format!("gave up before the job had formed: {reason}"))),
            };
            self.finish(failure.map_or(Ok(()), Err), false);
        })
        .await
    }

    fn is_closing(&self) -> bool {
        matches!(self.verbs.get(), Some(Ok(verbs)) if verbs.worker().is_closed())
    }
}

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let dispatch = tracing::dispatcher::get_default(Clone::clone);
    let task =
        tokio::task::spawn_blocking(move || tracing::dispatcher::with_default(&dispatch, call));
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
