//! The store's public API. Each topic adds its methods to [`Worker`] in a module of its own.
//!
//! A method checks its arguments against the [`Catalog`] of known keys and builds a [`Call`], which
//! the driver thread carries out. A call that must wait for its arrays reaches the driver through
//! the engine. On either path, the calls on one key reach the driver in the order in which they
//! were made.

mod agreement;
mod allreduce;
mod arguments;
mod backlog;
mod caller;
mod catalog;
mod collectives;
mod compression;
mod donors;
mod encoder;
mod gather;
mod gradient;
mod groups;
mod keys;
mod leaving;
mod loads;
mod lookups;
mod operands;
mod optimizers;
mod outputs;
mod payload;
mod pending;
mod position;
mod reading;
mod resume;
mod routing;
mod row_calls;
mod rows;
mod saves;
mod scan;
mod snapshots;
mod steps;
mod table_options;
mod transfer;
mod verbs;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::engine::{Engine, Op, Var};
use gradmill_common::key::{Key, Mode};
use gradmill_common::node::Nodes;
use gradmill_common::{Error, Result, invalid};
use gradmill_net::{Address, NodeConfig};
use gradmill_proto::data::{KeyId, MAX_COMMAND_BYTES, Recipient};
use gradmill_proto::job::Presence;
use parking_lot::Mutex;

use self::allreduce::Allreduces;
pub use self::arguments::{Arrays, Ids, InitOptions, Keys};
use self::backlog::Backlog;
use self::caller::Caller;
use self::catalog::Catalog;
pub use self::catalog::KeyList;
pub use self::groups::CollectiveBuffers;
use self::leaving::Leaving;
pub use self::loads::{Loaded, Selection};
pub use self::lookups::{PulledRows, RowGradient, RowPlan, RowSums};
pub use self::pending::Pending;
use self::pending::Unclaimed;
pub use self::row_calls::Missing;
pub use self::saves::{Save, Saving};
pub use self::scan::RowBatch;
use self::steps::{Bookmark, OwnSeries};
pub use self::steps::{
    Ended, Ending, InheritedState, Iteration, Loop, Parts, SaveState, Series, Step, StepWrite,
    Steps, Totals,
};
pub use self::table_options::TableOptions;
pub use self::transfer::Transfer;
use crate::client::{Call, Delivery, Output};
use crate::driver::Running;
use crate::threads::Busy;

/// A list that usually has one element, such as the arrays of one key in a call. That element is
/// stored inline, so that a call with many keys does not allocate for each of them.
type InlineVec<T> = smallvec::SmallVec<[T; 1]>;

/// One worker's view of the job's keys. A `KVStore` dereferences to a `Worker`.
///
/// A `keys` parameter accepts one key or a list. A call that is refused changes nothing, and does
/// not count as this worker's push in a round. Methods may be called from several threads, and
/// inside or outside an async runtime.
#[derive(Debug)]
pub struct Worker {
    driver: Running,
    default_mode: Mode,
    /// Whether several values of one key are summed on a GPU that holds one, and not on the host.
    sums_on_device: bool,
    catalog: Arc<Mutex<Catalog>>,
    allreduces: Allreduces,
    /// The latest value given to `set_call_site`.
    call_site: AtomicU64,
    num_workers: AtomicU32,
    own_series: OwnSeries,
    /// The series that pushes go to while the script is in an iteration of `steps` and has not
    /// committed yet. No other lock is taken while this one is held.
    open_series: Mutex<Option<Arc<Series>>>,
    /// Every series that this store has created.
    series: Mutex<Vec<Weak<Series>>>,
    /// The bookmark and script state that a newcomer has fetched, kept while the job is in a later
    /// loop of steps than the newcomer's script has reached.
    found_place: Mutex<Option<(Bookmark, Bytes)>>,
    unclaimed: Unclaimed,
    backlog: Backlog,
    /// The number of calls that are queued on the engine and have not reached the driver yet.
    on_engine: Arc<AtomicUsize>,
    barrier_before_exit: AtomicBool,
    /// Set as soon as `close` or `abort` begins.
    closed: AtomicBool,
    leaving: Mutex<Option<Leaving>>,
    /// The latest save, which may still be being written.
    saving: Mutex<Option<Saving>>,
    /// The step of the version that this store reads, if it is a reader's snapshot.
    step: Option<u64>,
}

impl Worker {
    /// Joins a job, and returns once all of the job's nodes have joined.
    #[doc(hidden)]
    pub fn join(config: &NodeConfig, default_mode: Mode, sums_on_device: bool) -> Result<Self> {
        let driver = Running::join(config)?;
        let catalog = Catalog::new(driver.job.is_for_newcomer(), driver.job.num_shards());
        Ok(Self::with_driver(driver, Arc::new(Mutex::new(catalog)), default_mode, sums_on_device))
    }

    fn with_driver(
        driver: Running,
        catalog: Arc<Mutex<Catalog>>,
        default_mode: Mode,
        sums_on_device: bool,
    ) -> Self {
        let num_workers = if driver.job.max_workers() > driver.job.first_workers {
            let workers = driver.job.workers.iter();
            workers.filter(|worker| worker.presence == Presence::Present).count() as u32
        } else {
            driver.job.first_workers
        };
        Self {
            call_site: AtomicU64::new(0),
            num_workers: num_workers.into(),
            driver,
            default_mode,
            sums_on_device,
            catalog,
            allreduces: Allreduces::new(),
            own_series: OwnSeries::default(),
            open_series: Mutex::default(),
            series: Mutex::default(),
            found_place: Mutex::default(),
            unclaimed: Unclaimed::default(),
            backlog: Backlog::default(),
            on_engine: Arc::default(),
            barrier_before_exit: AtomicBool::new(true),
            closed: AtomicBool::new(false),
            leaving: Mutex::default(),
            saving: Mutex::default(),
            step: None,
        }
    }

    /// Returns this worker's index, counted from 0.
    pub fn rank(&self) -> u32 {
        self.driver.job.rank
    }

    /// Returns the number of workers that the job started with. If the job may gain workers, or if
    /// its steps have parts, returns the number of workers in the current step instead.
    pub fn num_workers(&self) -> u32 {
        self.num_workers.load(Ordering::Relaxed)
    }

    /// Returns the maximum number of workers in the job. Every rank is less than this.
    pub fn max_workers(&self) -> u32 {
        self.driver.job.max_workers()
    }

    /// Returns whether the job may grow beyond the number of workers that it started with.
    pub fn may_gain_workers(&self) -> bool {
        self.max_workers() > self.driver.job.first_workers
    }

    /// Updates `num_workers` after `count` workers have taken part in a gather, if the job may
    /// grow.
    fn note_workers(&self, count: usize) {
        if self.may_gain_workers() {
            self.num_workers.store(count as u32, Ordering::Relaxed);
        }
    }

    fn incarnation(&self) -> u64 {
        self.driver.job.workers.get(self.rank() as usize).map_or(0, |own| own.incarnation)
    }

    /// Returns the current number of servers in the job.
    pub fn num_servers(&self) -> u32 {
        self.driver.health.job().num_servers()
    }

    /// Returns how tensors travel to the servers that have answered so far: `"shm"` for shared
    /// memory, `"grpc"`, or `"mixed"`.
    pub fn transport(&self) -> &'static str {
        let sharing = &self.driver.sharing.shards;
        match sharing.iter().filter(|shares| shares.load(Ordering::Relaxed)).count() {
            0 => "grpc",
            count if count == sharing.len() => "shm",
            _ => "mixed",
        }
    }

    /// Returns the mode of keys that are created without an explicit mode.
    #[doc(hidden)]
    pub fn default_mode(&self) -> Mode {
        self.default_mode
    }

    /// Adds a line to this worker's log.
    #[doc(hidden)]
    pub fn log(&self, message: &str) {
        tracing::dispatcher::with_default(&self.driver.log, || tracing::info!("{message}"));
    }

    /// Returns whether any shard's primary is reached over a network link. If so, weights can be
    /// downloaded while gradients are still being uploaded.
    #[doc(hidden)]
    pub fn has_links(&self) -> bool {
        let is_local =
            |address: &str| Address::parse(address).is_ok_and(|address| address.is_loopback());
        let job = self.driver.health.job();
        let mut primaries = job.shards.iter().map(|shard| &job.servers[shard.primary as usize]);
        self.transport() != "shm" && !primaries.all(|server| is_local(&server.address))
    }

    /// Runs every server's controller once with `id` and `body`, and returns each server's reply or
    /// error in rank order. A server that is lost, or has no shard yet, is left out.
    pub fn send_command(&self, id: i32, body: &[u8]) -> Result<Vec<Result<Vec<u8>>>> {
        self.check_is_member()?;
        if body.len() > MAX_COMMAND_BYTES {
            invalid!("a command has at most {MAX_COMMAND_BYTES} bytes, not {}", body.len());
        }
        let shards = self.driver.health.job().one_shard_of_each_server();
        let recipient = Recipient::Controller(id);
        let body = Bytes::copy_from_slice(body);
        let call = Call::Command { shards: shards.clone(), recipient, body };
        let Output { mut replies, .. } = self.call(call, []).output()?;
        let replies = shards.iter().filter_map(|shard| replies.remove(shard));
        Ok(replies.map(|reply| reply.map(Vec::from)).collect())
    }

    /// Returns how many of `nodes` are lost, or have been silent for longer than `timeout`.
    ///
    /// This needs no round trip, and still answers after the job has failed. While the scheduler is
    /// silent, asking about any other node returns an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        self.driver.health.num_dead_nodes(nodes, timeout)
    }

    /// Returns the cause of the job's failure, or `None` if the job has not failed.
    #[doc(hidden)]
    pub fn failure(&self) -> Option<Error> {
        self.driver.health.failure()
    }

    /// Keeps this worker from being reported as blocked for as long as the returned guard lives.
    /// The gateway needs this, because its calls come from another process, which may make a new
    /// one at any time.
    #[doc(hidden)]
    pub fn expect_calls(&self) -> Busy {
        self.driver.threads.busy()
    }

    /// Discards the [`Delivery`] of a call that cannot return one. Its dropped keys are kept, and
    /// reported by the next call that does return a `Delivery`.
    fn without_delivery(&self, result: Result<Delivery>) -> Result<()> {
        result.map(|delivery| self.unclaimed.keep(delivery))
    }

    /// Starts a flush or a drain of `keys`. `call` is `Call::Flush` or `Call::Drain`.
    fn wait_for(&self, keys: &[Key], call: fn(Vec<KeyId>) -> Call) -> Result<Pending> {
        let catalog = self.catalog.lock();
        catalog.check_not_held(keys)?;
        let entries: Vec<_> = keys.iter().map(|key| catalog.entry(key)).collect::<Result<_>>()?;
        let call = call(entries.iter().map(|entry| entry.id).collect());
        Ok(self.call(call, entries.iter().map(|entry| &entry.turn)))
    }

    /// Starts a call that has no arrays. It is ordered after the earlier calls on the keys whose
    /// `Entry::turn` variables are given in `turns`.
    fn call<'a>(&self, call: Call, turns: impl IntoIterator<Item = &'a Var>) -> Pending {
        let (resolver, pending) = Pending::new(self, None);
        self.submit(
            Op::new("call").in_turn(turns).touches(0),
            Caller::new(resolver, false, None),
            || call,
        );
        pending
    }

    /// Queues `op` on the engine. Once `op` is ready, `prepare` builds the call, which is sent to
    /// the driver.
    ///
    /// The operation does not wait for the reply. When the call is sent, its gradients have been
    /// lent to it, and its place in each key's order is fixed.
    fn submit(&self, op: Op, caller: Caller, prepare: impl FnOnce() -> Call + Send + 'static) {
        self.driver.threads.add_current();
        let calls = self.driver.calls.clone();
        let busy = self.driver.threads.busy();
        let on_engine = self.on_engine.clone();
        on_engine.fetch_add(1, Ordering::Relaxed);
        Engine::global().push(op.essential(), move || {
            calls.send(prepare(), caller);
            on_engine.fetch_sub(1, Ordering::Release);
            drop(busy);
            Ok(())
        });
    }

    /// Returns whether no call is queued on the engine, so that a new call can go straight to the
    /// driver without overtaking one. Calls on keys are submitted with the catalog locked, so a
    /// `true` result holds for as long as the caller keeps that lock.
    fn is_engine_clear(&self) -> bool {
        self.on_engine.load(Ordering::Acquire) == 0
    }
}
