//! The gateway: a worker that a client in any language drives through `gradmill.v1.KVStore`.
//!
//! `service` has the gRPC methods. They run the blocking calls of `verbs` on threads of their own,
//! and a call that has started runs to its end even if its client hangs up. A gateway can also
//! serve a reader or an open checkpoint, as its [`Purpose`] says.

mod convert;
mod deadline;
mod last_calls;
mod limits;
mod malformed;
mod pieces;
mod rounds;
mod service;
mod snapshots;
mod steps;
mod tables;
mod verbs;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use gradmill_common::blocking::block_on;
use gradmill_common::{Error, Result};
use gradmill_net::runtime::TICK;
use gradmill_net::{GatewayConfig, Listener, runtime};
use gradmill_proto::v1::kv_store_server::KvStoreServer;
use gradmill_worker::Worker;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};
use tonic::Code;
use tonic::service::interceptor::InterceptedService;

use self::convert::Refusal;
use self::deadline::Deadline;
use self::malformed::MalformedAsInvalid;
use self::service::Service;
use self::snapshots::Snapshots;
use self::verbs::Verbs;

/// The size limit of a request. A larger tensor must come in pieces, through `Transfer`.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The most calls that may be under way. Each holds a thread while it waits, even after its client
/// has given up on it.
const MAX_CALLS: usize = 256;

/// How long the gateway of a failed job stays up, so that its client's next call learns the cause.
const EXPLAIN_WAIT: Duration = Duration::from_secs(2);

/// An open store, whichever crate has opened it.
type Store = Arc<dyn Deref<Target = Worker> + Send + Sync>;

/// What a gateway is for.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    /// The gateway is a worker or a reader of a job, and ends with its client.
    Job {
        /// Whether a reader goes on with the next job once its own has failed.
        reconnects: bool,
    },
    /// The gateway serves checkpoints to any number of clients, none of which can end it.
    Checkpoints {
        /// Whether the gateway switches to each new checkpoint.
        follows: bool,
    },
}

/// The state that all gRPC calls share.
struct Gateway {
    purpose: Purpose,
    /// The current store, set once the whole job has joined. If the gateway switches stores, a call
    /// keeps the one that it began with.
    verbs: SetOnce<Result<Mutex<Arc<Verbs>>>>,
    snapshots: Snapshots,
    /// Whether a client has called `Attach`.
    is_attached: AtomicBool,
    /// One permit for each further call that may start.
    free_threads: Arc<Semaphore>,
    /// Set by the client's `Close` or `Abort`, by its loss, or by the job's failure.
    end: SetOnce<End>,
}

/// How the gateway has ended.
struct End {
    result: Result<()>,
    /// Whether there may be a client that does not know of the end yet. The gateway then stays up
    /// for `EXPLAIN_WAIT`.
    needs_explaining: bool,
}

impl Purpose {
    fn switches_stores(self) -> bool {
        match self {
            Self::Job { reconnects } => reconnects,
            Self::Checkpoints { follows } => follows,
        }
    }

    fn ends_with_client(self) -> bool {
        matches!(self, Self::Job { .. })
    }
}

/// Runs a gateway. It listens, gets its store from `open`, and serves until the client closes or
/// the job fails. A gateway that reconnects or follows keeps calling `open`, and switches to each
/// store that it returns.
pub fn run<S>(
    config: GatewayConfig,
    purpose: Purpose,
    mut open: impl FnMut(&str) -> Result<S> + Send + 'static,
) -> Result<()>
where
    S: Deref<Target = Worker> + Send + Sync + 'static,
{
    let listener = Listener::at(&config.listen, &config.access)?;
    let join = move || {
        let store = open(&config.store_type)?;
        Ok(Verbs::new(Arc::new(store), config.store_type.to_lowercase()))
    };
    runtime::run("gm-gateway", &config.log, serve(listener, purpose, join))?
}

async fn serve(
    listener: Listener,
    purpose: Purpose,
    mut join: impl FnMut() -> Result<Verbs> + Send + 'static,
) -> Result<()> {
    let gateway = Arc::new(Gateway {
        purpose,
        verbs: SetOnce::default(),
        snapshots: Snapshots::default(),
        is_attached: AtomicBool::new(false),
        free_threads: Arc::new(Semaphore::new(MAX_CALLS)),
        end: SetOnce::default(),
    });
    let address = listener.advertised.clone();
    let service =
        KvStoreServer::new(Service(gateway.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let service = InterceptedService::new(MalformedAsInvalid(service), Deadline::stamp);
    let serving = listener.serve(service, false).await?;
    tracing::info!("the gateway listens on {address}");

    // Joining blocks until the whole job has formed, and a client may abort before then.
    let joined = tokio::select! {
        (joined, join) = blocking(move || (join(), join)) => joined.inspect(|_| {
            if purpose.switches_stores() {
                let gateway = gateway.clone();
                tokio::spawn(blocking(move || gateway.switch_stores(join)));
            }
        }),
        end = gateway.end.wait() => end.result.clone().and(Err(Error::Closed)),
    };
    let _set_only_here = gateway.verbs.set(joined.map(|verbs| Mutex::new(Arc::new(verbs))));
    let result = match gateway.joined().await.map(drop) {
        Ok(()) => {
            serving.set_ready(true).await;
            let End { result, needs_explaining } = gateway.await_end().await;
            serving.set_ready(false).await;
            if *needs_explaining {
                tokio::time::sleep(EXPLAIN_WAIT).await;
            }
            result.clone()
        }
        Err(error) => Err(error),
    };
    serving.stop().await;
    result
}

impl Gateway {
    /// Waits for the gateway's end, and meanwhile polls whether the job has failed. A gateway that
    /// switches stores outlives its job.
    async fn await_end(&self) -> &End {
        loop {
            if let Ok(end) = tokio::time::timeout(TICK, self.end.wait()).await {
                return end;
            }
            let verbs = self.current().filter(|_| !self.purpose.switches_stores());
            if let Some(error) = verbs.and_then(|verbs| verbs.worker().failure()) {
                self.finish_with_job(error);
            }
        }
    }

    /// Replaces the current store with each one that `next` returns. Blocks until `next` fails,
    /// which ends the gateway.
    fn switch_stores(&self, mut next: impl FnMut() -> Result<Verbs>) {
        let Ok(current) = block_on(self.verbs.wait()) else { return };
        loop {
            match next() {
                // The old store may take a while to free, so it is dropped outside the lock.
                Ok(verbs) => {
                    let _old = std::mem::replace(&mut *current.lock(), Arc::new(verbs));
                }
                Err(error) => return self.finish_with_job(error),
            }
        }
    }

    /// Ends the gateway because its job is over. `Error::Finished` is a clean end.
    fn finish_with_job(&self, error: Error) {
        self.finish(if matches!(error, Error::Finished) { Ok(()) } else { Err(error) }, true);
    }

    /// Ends the gateway. Only the first call has any effect.
    fn finish(&self, result: Result<()>, needs_explaining: bool) {
        let _ended_before = self.end.set(End { result, needs_explaining });
    }

    /// Waits until the job has formed, and returns the current store's verbs.
    async fn joined(&self) -> Result<Arc<Verbs>> {
        self.verbs.wait().await.as_ref().map(|current| current.lock().clone()).map_err(Error::clone)
    }

    /// Returns the current store's verbs, or `None` if the gateway has not joined a job.
    fn current(&self) -> Option<Arc<Verbs>> {
        Some(self.verbs.get()?.as_ref().ok()?.lock().clone())
    }

    /// Runs a verb on a thread where it may block. The verb runs to its end even if the client
    /// hangs up. It runs on the snapshot with the id `snapshot` or, if that is 0, on the current
    /// store.
    async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        snapshot: u64,
        verb: impl FnOnce(&Self, &Verbs) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let verbs = if snapshot == 0 { self.joined().await } else { self.snapshots.get(snapshot) }?;
        let Ok(thread) = self.free_threads.clone().try_acquire_owned() else {
            let problem =
                format!("{MAX_CALLS} calls are under way, counting those that were given up");
            return Err(Refusal::new(Code::ResourceExhausted, problem));
        };
        let gateway = self.clone();
        blocking(move || {
            let _held_to_the_end = thread;
            verb(&gateway, &verbs)
        })
        .await
    }

    fn close(&self, verbs: &Verbs, skip_barrier: bool) -> Result<()> {
        if !self.purpose.ends_with_client() {
            return Ok(());
        }
        verbs.worker().set_barrier_before_exit(!skip_barrier);
        let result = verbs.worker().leave();
        self.finish(result.clone(), false);
        result
    }

    /// Fails the job and ends the gateway. Unlike `call`, this works before the job has formed and
    /// when all threads for calls are taken.
    async fn abort(self: Arc<Self>, reason: String) {
        if !self.purpose.ends_with_client() {
            return;
        }
        blocking(move || {
            let failure = match self.current() {
                Some(verbs) => verbs.worker().fail_job(reason),
                _ => Some(Error::Invalid(format!("gave up before the job had formed: {reason}"))),
            };
            self.finish(failure.map_or(Ok(()), Err), false);
        })
        .await
    }

    fn is_closing(&self) -> bool {
        self.current().is_some_and(|verbs| verbs.worker().is_closed())
    }
}

/// Runs `call` on a blocking thread with the current log, and passes on any panic.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let dispatch = tracing::dispatcher::get_default(Clone::clone);
    let task =
        tokio::task::spawn_blocking(move || tracing::dispatcher::with_default(&dispatch, call));
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
