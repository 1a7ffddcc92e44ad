//! The store as users call it.

mod agreement;
mod arguments;
mod backlog;
mod caller;
mod catalog;
mod checkpoints;
mod collectives;
mod compression;
mod gradient;
mod pending;
mod reading;
mod resume;
mod routing;
mod rows;
mod transfer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::config::NodeConfig;
use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::engine::{Engine, Op, Var};
use gradmill_common::error::Failure;
use gradmill_common::key::{Key, KeySpec, Mode};
use gradmill_common::ndarray::NDArray;
use gradmill_common::node::{NodeId, Nodes};
use gradmill_common::optim::{Optimizer, Schedule};
use gradmill_common::protocol::data::{KeyId, MAX_COMMAND_BYTES, Recipient};
use gradmill_common::table::TableSpec;
use gradmill_common::{Error, Result, invalid, runtime};
use parking_lot::{Mutex, MutexGuard};

pub use self::arguments::{Arrays, Ids, InitOptions, Keys};
use self::backlog::Backlog;
pub(crate) use self::caller::{Arrival, Caller};
use self::catalog::Catalog;
pub use self::checkpoints::Notes;
pub use self::pending::Pending;
use self::pending::Unclaimed;
pub use self::rows::TableOptions;
pub use self::transfer::Transfer;
use crate::client::{Call, Delivery, NewKey, Output};
use crate::driver::Running;

/// The arrays of one key in a call. There is nearly always one, and a call may have many keys.
type Few<T> = smallvec::SmallVec<[T; 1]>;

/// The reason for an abort goes to every node, and into every log.
const MAX_REASON_BYTES: usize = 4096;

/// One worker's view of the job's keys.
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
    /// Held during an `allreduce`, which is two rounds.
    allreduce_turn: Mutex<()>,
    unclaimed: Unclaimed,
    backlog: Backlog,
    barrier_before_exit: AtomicBool,
    /// From the start of `close` or `abort`.
    closed: AtomicBool,
    leaving: Mutex<Option<Leaving>>,
}

#[derive(Debug)]
enum Leaving {
    UnderWay(Pending),
    Over(Result<()>),
}

impl Worker {
    /// Joins a job, and returns once all of its nodes have.
    #[doc(hidden)]
    pub fn join(config: &NodeConfig, default_mode: Mode, sums_on_device: bool) -> Result<Self> {
        let driver = Running::join(config)?;
        let catalog = Catalog::new(driver.job.is_for_newcomer());
        Ok(Self {
            driver,
            default_mode,
            sums_on_device,
            catalog: Arc::new(Mutex::new(catalog)),
            allreduce_turn: Mutex::default(),
            unclaimed: Unclaimed::default(),
            backlog: Backlog::default(),
            barrier_before_exit: AtomicBool::new(true),
            closed: AtomicBool::new(false),
            leaving: Mutex::default(),
        })
    }

    /// This worker's index, from 0.
    pub fn rank(&self) -> u32 {
        self.driver.job.rank
    }

    /// The number of workers that the job started with.
    pub fn num_workers(&self) -> u32 {
        self.driver.job.num_workers()
    }

    /// The number of servers.
    pub fn num_servers(&self) -> u32 {
        self.driver.job.num_servers()
    }

    /// How tensors travel to the servers that have answered so far: `shm` through shared memory,
    /// `grpc`, or `mixed`.
    pub fn transport(&self) -> &'static str {
        let sharing = &self.driver.sharing;
        match sharing.iter().filter(|shares| shares.load(Ordering::Relaxed)).count() {
            0 => "grpc",
            count if count == sharing.len() => "shm",
            _ => "mixed",
        }
    }

    /// Creates keys. Every worker calls this, in any order of keys: rank 0's values win, and the
    /// others' shapes and types are checked. It returns when the keys are readable.
    ///
    /// If a server has no room for one, none is created, and every worker gets that error.
    pub fn init<'a>(&self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.init_with(keys, values, InitOptions::new())
    }

    /// As [`init`](Self::init), with a mode, reduction or optimizer of the keys' own.
    pub fn init_with<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        options: InitOptions,
    ) -> Result<()> {
        let (keys, values) = (keys.into_keys(), values.into_arrays());
        if keys.len() != values.len() {
            invalid!(
                "init takes one value for each key, but got {} for {}",
                values.len(),
                keys.len()
            );
        }
        let declare = |(key, value): (_, &NDArray)| {
            Ok((key, value.layout().clone(), value.snapshot()?.lend(Context::Cpu)?))
        };
        self.declare(
            keys.into_iter().zip(values).map(declare).collect::<Result<_>>()?,
            None,
            options,
        )
    }

    fn declare(
        &self,
        keys: Vec<(Key, Layout, Bytes)>,
        table: Option<TableSpec>,
        options: InitOptions,
    ) -> Result<()> {
        self.check_is_member()?;
        if let Some(key) = rows::repeated(keys.iter().map(|(key, ..)| key)) {
            invalid!("key {key} is listed twice in one init");
        }
        let (mode, reduce) = (options.mode.unwrap_or(self.default_mode), options.reduce);
        let mut declared = Vec::new();
        for (key, layout, value) in keys {
            let spec = KeySpec { key, layout, table, mode, reduce };
            spec.check(self.num_workers())?;
            declared.push(NewKey { spec: Arc::new(spec), value, state_slots: 0 });
        }
        let specs: Vec<_> = declared.iter().map(|key| key.spec.clone()).collect();
        let choice = self.catalog.lock().check_new(&mut declared, options.optimizer)?;

        let ids = self.call(Call::Init(declared), []).output()?.keys;
        self.catalog.lock().insert(ids.iter().copied().zip(specs), &choice);
        self.catch_up(ids)
    }

    /// Sets the optimizer of all present and future floating-point keys that have none of their
    /// own. It applies from this worker's next push, and every worker must set the same rule.
    /// The optimizer's state is kept unless the family or the convention changes.
    pub fn set_optimizer(&self, optimizer: Optimizer) -> Result<()> {
        self.settings()?.set_default_optimizer(optimizer)
    }

    /// Gives these keys an optimizer of their own, or with `None` opts them out of optimizers.
    pub fn set_optimizer_for(
        &self,
        keys: impl Keys,
        optimizer: impl Into<Option<Optimizer>>,
    ) -> Result<()> {
        self.settings()?.set_optimizer(&keys.into_keys(), optimizer.into())
    }

    /// Gives each set of keys an optimizer of its own, as parameter groups do in PyTorch. Their
    /// `clip_norm`, which must be the same, is one norm over all the sets.
    pub fn set_optimizer_groups<K: Keys>(
        &self,
        groups: impl IntoIterator<Item = (K, Optimizer)>,
    ) -> Result<()> {
        let groups = groups.into_iter().map(|(keys, optimizer)| (keys.into_keys(), optimizer));
        self.settings()?.set_optimizer_groups(groups.collect())
    }

    /// Changes the rate of the optimizer that [`set_optimizer`](Self::set_optimizer) set.
    pub fn set_learning_rate(&self, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_default_learning_rate(lr.into())
    }

    /// Changes the rate for these keys, each of which then has its optimizer to itself.
    pub fn set_learning_rate_for(&self, keys: impl Keys, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_learning_rate(&keys.into_keys(), &lr.into())
    }

    /// Whether the key's next push would be optimized.
    #[doc(hidden)]
    pub fn has_optimizer(&self, key: &Key) -> Result<bool> {
        self.catalog.lock().has_optimizer(key)
    }

    fn settings(&self) -> Result<MutexGuard<'_, Catalog>> {
        self.check_is_member().map(|()| self.catalog.lock())
    }

    /// Starts a push or pull with a priority or a weight.
    pub fn transfer(&self) -> Transfer<'_> {
        Transfer::new(self)
    }

    /// Contributes to the keys' next round, and returns without waiting for it. The arrays may be
    /// reused at once. Several values for one key are summed first, and sent in its type.
    ///
    /// If the round fails, the next pull or flush of the key reports that, or else `close`.
    pub fn push<'a>(&self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.transfer().push(keys, values)
    }

    /// Takes this worker's turn in the keys' next round, and adds nothing.
    pub fn abstain(&self, keys: impl Keys) -> Result<()> {
        self.transfer().abstain(keys)
    }

    /// Reads the keys into `outs`, after all of this worker's earlier pushes have taken effect.
    pub fn pull<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Delivery> {
        self.transfer().pull(keys, outs)
    }

    /// As [`pull`](Self::pull), without waiting. Reading `outs` waits for it.
    pub fn pull_async<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.transfer().pull_async(keys, outs)
    }

    /// Pulls one key into a new array.
    pub fn get(&self, key: impl Into<Key>) -> Result<NDArray> {
        let key = key.into();
        let layout = self.layout(&key)?;
        let out = NDArray::empty(layout.shape(), layout.dtype())?;
        self.without_delivery(self.pull(key, &out))?;
        Ok(out)
    }

    /// Pushes, and reads the result of that round into `outs`, in one round trip.
    pub fn pushpull<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.transfer().pushpull(keys, values, outs)
    }

    /// As [`pushpull`](Self::pushpull), without waiting. Reading `outs` waits for it.
    pub fn pushpull_async<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.transfer().pushpull_async(keys, values, outs)
    }

    /// Waits until this worker's pushes of these keys have taken effect.
    pub fn flush(&self, keys: impl Keys) -> Result<Delivery> {
        let delivery = self.wait_for(&keys.into_keys(), Call::Flush)?.wait()?;
        self.unclaimed.raise().map(|()| delivery)
    }

    /// Waits until all of this worker's pushes have taken effect.
    pub fn flush_all(&self) -> Result<Delivery> {
        self.flush(self.all_keys())
    }

    /// As `flush_all`, but leaves the pushes' errors for the calls that report them.
    #[doc(hidden)]
    pub fn drain(&self) -> Result<()> {
        self.wait_for(&self.all_keys(), Call::Drain)?.output().map(drop)
    }

    fn all_keys(&self) -> Vec<Key> {
        self.catalog.lock().entries().map(|entry| entry.spec.key.clone()).collect()
    }

    /// For a call that has no way to return a [`Delivery`]: the next one that has will.
    fn without_delivery(&self, result: Result<Delivery>) -> Result<()> {
        result.map(|delivery| self.unclaimed.keep(delivery))
    }

    fn wait_for(&self, keys: &[Key], call: fn(Vec<KeyId>) -> Call) -> Result<Pending> {
        let catalog = self.catalog.lock();
        catalog.check_not_held(keys)?;
        let entries: Vec<_> = keys.iter().map(|key| catalog.entry(key)).collect::<Result<_>>()?;
        let call = call(entries.iter().map(|entry| entry.id).collect());
        Ok(self.call(call, entries.iter().map(|entry| &entry.turn)))
    }

    /// Waits for every worker that has not left. After it, a pull of an `async` or `stale` key
    /// sees all pushes that any worker made before it.
    pub fn barrier(&self) -> Result<()> {
        self.check_is_member()?;
        self.without_delivery(self.barrier_async().wait())
    }

    /// As [`barrier`](Self::barrier), without waiting.
    pub fn barrier_async(&self) -> Pending {
        let catalog = self.catalog.lock();
        let without_rounds = catalog.entries().filter(|entry| !entry.spec.mode.has_rounds());
        let call = if catalog.is_excused() {
            Call::Flush(Vec::new())
        } else {
            Call::Barrier(catalog.position())
        };
        self.call(call, without_rounds.map(|entry| &entry.turn))
    }

    /// Runs every server's controller once, and returns each one's reply or error, by rank.
    pub fn send_command(&self, id: i32, body: &[u8]) -> Result<Vec<Result<Vec<u8>>>> {
        self.check_is_member()?;
        if body.len() > MAX_COMMAND_BYTES {
            invalid!("a command has at most {MAX_COMMAND_BYTES} bytes, not {}", body.len());
        }
        let (servers, recipient) = (0..self.num_servers(), Recipient::Controller(id));
        let call = Call::Command { servers, recipient, body: Bytes::copy_from_slice(body) };
        let Output { replies, .. } = self.call(call, []).output()?;
        Ok(replies.into_iter().map(|reply| reply.map(Vec::from)).collect())
    }

    /// How many of `nodes` are lost, or have been silent for longer than `timeout`. It needs no
    /// round trip, and still answers once the job has failed. While the scheduler is silent, a
    /// question about any other node is an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        self.driver.health.num_dead_nodes(nodes, timeout)
    }

    /// Whether `close` waits for the other workers, as it does by default.
    pub fn set_barrier_before_exit(&self, wait: bool) {
        self.barrier_before_exit.store(wait, Ordering::Relaxed);
    }

    /// What `close` does, for a store that several threads share. Later calls fail, but this one
    /// may be repeated: it then goes on waiting, and gives the same result.
    #[doc(hidden)]
    pub fn leave(&self) -> Result<()> {
        let mut leaving = self.leaving.lock();
        let leaving = leaving.get_or_insert_with(|| self.start_leaving());
        let result = match leaving {
            // It leaves nothing undone, however the job has ended.
            Leaving::UnderWay(pending) if self.is_reader() => runtime::wait(pending).map(drop),
            Leaving::UnderWay(pending) => {
                runtime::wait(pending)?.and_then(|_| self.unclaimed.raise())
            }
            Leaving::Over(result) => result.clone(),
        };
        *leaving = Leaving::Over(result.clone());
        result
    }

    fn start_leaving(&self) -> Leaving {
        let catalog = self.catalog.lock();
        if let Err(error) = catalog.check_no_open_group() {
            drop(catalog);
            self.fail_job(error.to_string());
            return Leaving::Over(Err(error));
        }
        self.closed.store(true, Ordering::Relaxed);
        let call =
            Call::Close { wait_for_others: self.barrier_before_exit.load(Ordering::Relaxed) };
        Leaving::UnderWay(self.call(call, catalog.entries().map(|entry| &entry.turn)))
    }

    /// Whether `close` or `abort` has been called.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// What `abort` does, for a store that several threads share. Returns the job's failure, which
    /// a server may tell of before the scheduler does, unless the job had ended well.
    #[doc(hidden)]
    pub fn fail_job(&self, reason: String) -> Option<Error> {
        self.blame(NodeId::worker(self.rank()), reason)
    }

    /// If `node` is not this worker, the job fails whatever `GRADMILL_ON_WORKER_LOSS` says.
    fn blame(&self, node: NodeId, mut reason: String) -> Option<Error> {
        self.closed.store(true, Ordering::Relaxed);
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        let ended = self.call(Call::Abort(Failure::Aborted { node, reason }), []).wait();
        ended.err().filter(|error| !matches!(error, Error::Closed))
    }

    /// Why the job has failed, if it has.
    #[doc(hidden)]
    pub fn failure(&self) -> Option<Error> {
        self.driver.health.failure()
    }

    /// The shape and type of a key, or of a row if it is a table.
    pub fn layout(&self, key: impl Into<Key>) -> Result<Layout> {
        Ok(self.spec(key)?.layout.clone())
    }

    /// What the workers have agreed on about a key.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        let keys = [key.into()];
        Ok(self.catalog_with(&keys)?.entry(&keys[0])?.spec.clone())
    }

    /// Makes a call after the earlier ones on the keys of `turns`.
    fn call<'a>(&self, call: Call, turns: impl IntoIterator<Item = &'a Var>) -> Pending {
        let (resolver, pending) = Pending::new(&self.unclaimed, None);
        self.submit(
            Op::new("call").in_turn(turns).touches(0),
            Caller::new(resolver, false, None),
            || call,
        );
        pending
    }

    /// Queues `op` on the engine. When it is ready, `prepare` makes the call. That completes it:
    /// the gradients are lent by then, and the call's place in the order of each key is fixed.
    fn submit(&self, op: Op, caller: Caller, prepare: impl FnOnce() -> Call + Send + 'static) {
        let calls = self.driver.calls.clone();
        Engine::global().push(op.essential(), move || {
            calls.send(prepare(), caller);
            Ok(())
        });
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !*self.closed.get_mut() && !self.is_reader() {
            let reason = if std::thread::panicking() {
                "it panicked"
            } else {
                "it dropped its store without calling close"
            };
            self.fail_job(reason.into());
        }
    }
}
