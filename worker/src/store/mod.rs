//! The store as users call it. Each topic adds its methods to [`Worker`] in a module of its own.

mod agreement;
mod allreduce;
mod arguments;
mod backlog;
mod caller;
mod catalog;
mod collectives;
mod compression;
mod donors;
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
mod pending;
mod position;
mod reading;
mod resume;
mod routing;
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
pub use self::groups::Share;
use self::leaving::Leaving;
pub use self::loads::{Loaded, Selection};
pub use self::lookups::{PulledRows, RowGradient, RowPlan, RowSums};
pub use self::pending::Pending;
use self::pending::Unclaimed;
pub use self::rows::Missing;
pub use self::saves::{Save, Saving};
pub use self::scan::RowBatch;
use self::steps::{Bookmark, OwnSeries};
pub use self::steps::{
    Ended, Ending, Inheritance, Iteration, Loop, Parts, SaveState, Series, Step, Steps, Totals,
    Written,
};
pub use self::table_options::TableOptions;
pub use self::transfer::Transfer;
use crate::client::{Call, Delivery, Output};
use crate::driver::Running;
use crate::threads::Busy;

/// The arrays of one key in a call. There is nearly always one, and a call may have many keys.
type Few<T> = smallvec::SmallVec<[T; 1]>;

/// One worker's view of the job's keys. A `KVStore` dereferences to one.
///
/// Wherever a method takes keys, it takes one key or a list. A call that is refused changes
/// nothing and does not use up the worker's turn in a round. Methods may be called from several
/// threads, and inside or outside an async runtime.
#[derive(Debug)]
pub struct Worker {
    driver: Running,
    default_mode: Mode,
    sums_on_device: bool,
    catalog: Arc<Mutex<Catalog>>,
    allreduces: Allreduces,
    call_site: AtomicU64,
    num_workers: AtomicU32,
    own_series: OwnSeries,
    series: Mutex<Vec<Weak<Series>>>,
    /// For a newcomer: where the job is, if that is in a later loop than its script has come to.
    found_place: Mutex<Option<(Bookmark, Bytes)>>,
    unclaimed: Unclaimed,
    backlog: Backlog,
    /// The calls that are on the engine, and have yet to reach the driver.
    on_engine: Arc<AtomicUsize>,
    barrier_before_exit: AtomicBool,
    /// From the start of `close` or `abort`.
    closed: AtomicBool,
    leaving: Mutex<Option<Leaving>>,
    saving: Mutex<Option<Saving>>,
    /// For a reader's snapshot: that of its version.
    step: Option<u64>,
}

impl Worker {
    /// Joins a job, and returns once all of its nodes have.
    #[doc(hidden)]
    pub fn join(config: &NodeConfig, default_mode: Mode, sums_on_device: bool) -> Result<Self> {
        let driver = Running::join(config)?;
        let catalog = Catalog::new(driver.job.is_for_newcomer(), driver.job.num_shards());
        Ok(Self::on(driver, Arc::new(Mutex::new(catalog)), default_mode, sums_on_device))
    }

    fn on(
        driver: Running,
        catalog: Arc<Mutex<Catalog>>,
        default_mode: Mode,
        sums_on_device: bool,
    ) -> Self {
        let present = driver.job.workers.iter().filter(|each| each.presence == Presence::Present);
        let num_workers = match driver.job.max_workers() > driver.job.first_workers {
            true => present.count() as u32,
            false => driver.job.first_workers,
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

    /// This worker's index, from 0.
    pub fn rank(&self) -> u32 {
        self.driver.job.rank
    }

    /// The number of workers that the job started with. If it may gain workers, or if its steps have parts, it is
    /// the number of those in the current step.
    pub fn num_workers(&self) -> u32 {
        self.num_workers.load(Ordering::Relaxed)
    }

    /// The most workers that the job may have. Every rank is below it.
    pub fn max_workers(&self) -> u32 {
        self.driver.job.max_workers()
    }

    /// Whether that is more than it started with.
    pub fn may_gain_workers(&self) -> bool {
        self.max_workers() > self.driver.job.first_workers
    }

    /// So many workers have just taken part in a collective.
    fn note_workers(&self, count: usize) {
        if self.may_gain_workers() {
            self.num_workers.store(count as u32, Ordering::Relaxed);
        }
    }

    fn incarnation(&self) -> u64 {
        self.driver.job.workers.get(self.rank() as usize).map_or(0, |own| own.incarnation)
    }

    /// The number of servers that the job has now.
    pub fn num_servers(&self) -> u32 {
        self.driver.health.job().num_servers()
    }

    /// How tensors travel to the servers that have answered so far: `shm` through shared memory,
    /// `grpc`, or `mixed`.
    pub fn transport(&self) -> &'static str {
        let sharing = &self.driver.sharing.shards;
        match sharing.iter().filter(|shares| shares.load(Ordering::Relaxed)).count() {
            0 => "grpc",
            count if count == sharing.len() => "shm",
            _ => "mixed",
        }
    }

    /// That of keys which are created without one.
    #[doc(hidden)]
    pub fn default_mode(&self) -> Mode {
        self.default_mode
    }

    /// Adds a line to this worker's log.
    #[doc(hidden)]
    pub fn log(&self, message: &str) {
        tracing::dispatcher::with_default(&self.driver.log, || tracing::info!("{message}"));
    }

    /// Whether any server is on another host, so that weights can come down while gradients go up.
    #[doc(hidden)]
    pub fn has_links(&self) -> bool {
        let is_local =
            |address: &str| Address::parse(address).is_ok_and(|address| address.is_loopback());
        let job = self.driver.health.job();
        let mut primaries = job.shards.iter().map(|each| &job.servers[each.primary as usize]);
        self.transport() != "shm" && !primaries.all(|server| is_local(&server.address))
    }

    /// Runs every server's controller once, and returns each one's reply or error, in the order of their
    /// ranks. A server that is lost, or has no shard yet, is left out.
    pub fn send_command(&self, id: i32, body: &[u8]) -> Result<Vec<Result<Vec<u8>>>> {
        self.check_is_member()?;
        if body.len() > MAX_COMMAND_BYTES {
            invalid!("a command has at most {MAX_COMMAND_BYTES} bytes, not {}", body.len());
        }
        let shards = self.driver.health.job().one_shard_of_each_server();
        let (recipient, body) = (Recipient::Controller(id), Bytes::copy_from_slice(body));
        let call = Call::Command { shards: shards.clone(), recipient, body };
        let Output { mut replies, .. } = self.call(call, []).output()?;
        let replies = shards.iter().filter_map(|shard| replies.remove(shard));
        Ok(replies.map(|reply| reply.map(Vec::from)).collect())
    }

    /// How many of `nodes` are lost, or have been silent for longer than `timeout`. It needs no
    /// round trip, and still answers once the job has failed. While the scheduler is silent, a
    /// question about any other node is an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        self.driver.health.num_dead_nodes(nodes, timeout)
    }

    /// Why the job has failed, if it has.
    #[doc(hidden)]
    pub fn failure(&self) -> Option<Error> {
        self.driver.health.failure()
    }

    /// For a store whose calls come from outside this process, which may make another at any time.
    #[doc(hidden)]
    pub fn expect_calls(&self) -> Busy {
        self.driver.threads.busy()
    }

    /// For a call that has no way to return a [`Delivery`]: the next one that has will.
    fn without_delivery(&self, result: Result<Delivery>) -> Result<()> {
        result.map(|delivery| self.unclaimed.keep(delivery))
    }

    /// Makes a flush or a drain of `keys`.
    fn wait_for(&self, keys: &[Key], call: fn(Vec<KeyId>) -> Call) -> Result<Pending> {
        let catalog = self.catalog.lock();
        catalog.check_not_held(keys)?;
        let entries: Vec<_> = keys.iter().map(|key| catalog.entry(key)).collect::<Result<_>>()?;
        let call = call(entries.iter().map(|entry| entry.id).collect());
        Ok(self.call(call, entries.iter().map(|entry| &entry.turn)))
    }

    /// Makes a call after the earlier ones on the keys of `turns`.
    fn call<'a>(&self, call: Call, turns: impl IntoIterator<Item = &'a Var>) -> Pending {
        let (resolver, pending) = Pending::new(self, None);
        self.submit(
            Op::new("call").in_turn(turns).touches(0),
            Caller::new(resolver, false, None),
            || call,
        );
        pending
    }

    /// Queues `op` on the engine, and sends the call that `prepare` makes once `op` is ready. `op`
    /// ends there: the gradients are lent by then, and the call has its place in each key's order.
    fn submit(&self, op: Op, caller: Caller, prepare: impl FnOnce() -> Call + Send + 'static) {
        self.driver.threads.add_current();
        let (calls, busy, on_engine) =
            (self.driver.calls.clone(), self.driver.threads.busy(), self.on_engine.clone());
        on_engine.fetch_add(1, Ordering::Relaxed);
        Engine::global().push(op.essential(), move || {
            calls.send(prepare(), caller);
            on_engine.fetch_sub(1, Ordering::Release);
            drop(busy);
            Ok(())
        });
    }

    /// Whether a call may go straight to the driver, as no earlier one could be passed on the way. Calls
    /// on keys are submitted with the catalog locked, so this stays true while it is.
    fn is_engine_clear(&self) -> bool {
        self.on_engine.load(Ordering::Acquire) == 0
    }
}
