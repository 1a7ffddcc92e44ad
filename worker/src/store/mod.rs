//! The store as users call it.

mod arguments;
mod caller;
mod pending;
mod table;
mod transfer;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::config::NodeConfig;
use gradmill_common::dtype::Layout;
use gradmill_common::engine::{Engine, Op, Property, Var};
use gradmill_common::key::{Key, KeySpec, Mode, Reduce};
use gradmill_common::ndarray::NDArray;
use gradmill_common::node::Nodes;
use gradmill_common::optim::{Optimizer, Schedule};
use gradmill_common::protocol::data::{KeyId, MAX_COMMAND_BYTES};
use gradmill_common::{Error, Result, invalid};
use parking_lot::Mutex;

pub use self::arguments::{Arrays, InitOptions, Keys};
use self::caller::Backlog;
pub(crate) use self::caller::Caller;
pub use self::pending::Pending;
use self::table::Table;
pub use self::transfer::Transfer;
use crate::client::{Call, Delivery, Output};
use crate::driver::Running;

/// Keeps a message to the scheduler within its limit, however long the names.
const KEYS_PER_REGISTRATION: usize = 512;

/// One worker's view of the job's keys.
///
/// Wherever a method takes keys, it takes one key or a list. A call that is refused changes
/// nothing and does not use up the worker's turn in a round. Methods may be called from several
/// threads, and inside or outside an async runtime.
#[derive(Debug)]
pub struct Worker {
    driver: Running,
    default_mode: Mode,
    table: Arc<Mutex<Table>>,
    /// The buffers of `allreduce`. The lock also keeps two threads from initialising keys at once.
    scratch: Mutex<HashMap<(Layout, bool), Key>>,
    backlog: Backlog,
    barrier_before_exit: AtomicBool,
    closed: bool,
}

impl Worker {
    /// Joins a job, and returns once all of its nodes have.
    #[doc(hidden)]
    pub fn join(config: &NodeConfig, default_mode: Mode) -> Result<Self> {
        Ok(Self {
            driver: Running::join(config)?,
            default_mode,
            table: Arc::default(),
            scratch: Mutex::default(),
            backlog: Backlog::default(),
            barrier_before_exit: AtomicBool::new(true),
            closed: false,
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

    /// Creates keys. Every worker calls this, in any order of keys: rank 0's values win, and the
    /// others' shapes and types are checked. It returns when the keys are readable.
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
        let _one_at_a_time = self.scratch.lock();
        self.create_keys(keys.into_keys(), &values.into_arrays(), options)
    }

    fn create_keys(&self, keys: Vec<Key>, values: &[&NDArray], options: InitOptions) -> Result<()> {
        if keys.len() != values.len() {
            invalid!(
                "init takes one value for each key, but got {} for {}",
                values.len(),
                keys.len()
            );
        }
        let (mode, reduce) = (options.mode.unwrap_or(self.default_mode), options.reduce);
        let mut seen = HashSet::new();
        let mut declared = Vec::new();
        for (key, value) in keys.into_iter().zip(values) {
            if !seen.insert(key.clone()) {
                invalid!("key {key} is listed twice in one init");
            }
            let spec = KeySpec { key, layout: value.layout().clone(), mode, reduce };
            spec.check(self.num_workers())?;
            declared.push((Arc::new(spec), value.snapshot()?.lend().slice(value.byte_range())));
        }
        let specs: Vec<_> = declared.iter().map(|(spec, _)| spec.clone()).collect();
        let choice = self.table.lock().check_new(&specs, options.optimizer)?;

        let mut ids = Vec::new();
        for some in declared.chunks(KEYS_PER_REGISTRATION) {
            ids.extend(self.call(Call::Init(some.to_vec()), []).output()?.keys);
        }
        self.table.lock().insert(ids.into_iter().zip(specs), &choice);
        Ok(())
    }

    /// Sets the optimizer of all present and future floating-point keys that have none of their
    /// own. It applies from this worker's next push, and every worker must set the same rule.
    /// The optimizer's state is kept unless the family or the convention changes.
    pub fn set_optimizer(&self, optimizer: Optimizer) -> Result<()> {
        self.table.lock().set_default_optimizer(optimizer)
    }

    /// Gives these keys an optimizer of their own, or with `None` opts them out of optimizers.
    pub fn set_optimizer_for(
        &self,
        keys: impl Keys,
        optimizer: impl Into<Option<Optimizer>>,
    ) -> Result<()> {
        self.table.lock().set_optimizer(&keys.into_keys(), optimizer.into())
    }

    /// Changes the rate of the optimizer that [`set_optimizer`](Self::set_optimizer) set.
    pub fn set_learning_rate(&self, lr: impl Into<Schedule>) -> Result<()> {
        self.table.lock().set_default_learning_rate(lr.into())
    }

    /// Changes the rate for these keys, each of which then has its optimizer to itself.
    pub fn set_learning_rate_for(&self, keys: impl Keys, lr: impl Into<Schedule>) -> Result<()> {
        self.table.lock().set_learning_rate(&keys.into_keys(), &lr.into())
    }

    /// Starts a push or pull with a priority or a weight.
    pub fn transfer(&self) -> Transfer<'_> {
        Transfer::new(self)
    }

    /// Contributes to the keys' next round, and returns without waiting for it. The arrays may be
    /// reused at once. Several values for one key are summed first.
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
        let layout = self.table.lock().entry(&key)?.spec.layout.clone();
        let out = NDArray::empty(layout.shape(), layout.dtype())?;
        self.pull(key, &out)?;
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
        self.wait_for(&keys.into_keys(), Call::Flush)
    }

    fn wait_for(&self, keys: &[Key], call: fn(Vec<KeyId>) -> Call) -> Result<Delivery> {
        let table = self.table.lock();
        table.check_not_held(keys)?;
        let entries: Vec<_> = keys.iter().map(|key| table.entry(key)).collect::<Result<_>>()?;
        let call = call(entries.iter().map(|entry| entry.id).collect());
        let pending = self.call(call, entries.iter().map(|entry| &entry.turn));
        drop(table);
        pending.wait()
    }

    /// Gives every worker rank 0's values. All workers call it, and it takes a round of the keys,
    /// which must be in `sync` mode. Keys that do not exist yet are created in that mode.
    pub fn broadcast<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<()> {
        let (keys, values, outs) = (keys.into_keys(), values.into_arrays(), outs.into_arrays());
        let pairs = arguments::pair(&keys, &values)?;
        if values.len() != keys.len() || keys.iter().collect::<HashSet<_>>().len() != keys.len() {
            invalid!("broadcast takes one value for each key");
        }
        let unknown = pairs.filter(|(key, _)| self.table.lock().entry(key).is_err());
        let (new_keys, new_values): (Vec<_>, Vec<_>) = unknown.unzip();
        self.init_with(new_keys, new_values, InitOptions::new().mode(Mode::Sync))?;
        self.transfer().broadcast(keys, values, outs)
    }

    /// The sum or mean of every worker's `value`. It needs no key, and is never optimized.
    /// The servers keep one buffer for each shape, type and reduction that has been used.
    pub fn allreduce(&self, value: &NDArray, reduce: Reduce) -> Result<NDArray> {
        let signature = (value.layout().clone(), reduce == Reduce::Mean);
        let mut scratch = self.scratch.lock();
        let known = scratch.get(&signature).cloned();
        let key = known.clone().unwrap_or(Key::Scratch(scratch.len() as u32));
        if known.is_none() {
            let options = InitOptions::new().mode(Mode::Sync).reduce(reduce).optimizer(None);
            self.create_keys(vec![key.clone()], &[value], options)?;
            scratch.insert(signature, key.clone());
        }
        drop(scratch);
        let out = NDArray::empty(value.shape(), value.dtype())?;
        self.pushpull(key, value, &out)?;
        Ok(out)
    }

    /// Waits for every worker that has not left. After it, a pull of an `async` or `stale` key
    /// sees all pushes that any worker made before it.
    pub fn barrier(&self) -> Result<()> {
        self.barrier_async().wait().map(drop)
    }

    /// As [`barrier`](Self::barrier), without waiting.
    pub fn barrier_async(&self) -> Pending {
        let table = self.table.lock();
        let without_rounds = table.entries().filter(|entry| !entry.spec.mode.has_rounds());
        self.call(Call::Barrier, without_rounds.map(|entry| &entry.turn))
    }

    /// Runs every server's controller once, and returns each one's reply or error, by rank.
    pub fn send_command(&self, id: i32, body: &[u8]) -> Result<Vec<Result<Vec<u8>>>> {
        if body.len() > MAX_COMMAND_BYTES {
            invalid!("a command has at most {MAX_COMMAND_BYTES} bytes, not {}", body.len());
        }
        let call = Call::Command { id, body: Bytes::copy_from_slice(body) };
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

    /// Waits until all of this worker's pushes have taken effect.
    pub fn flush_all(&self) -> Result<Delivery> {
        let keys: Vec<_> =
            self.table.lock().entries().map(|entry| entry.spec.key.clone()).collect();
        self.flush(keys)
    }

    #[doc(hidden)]
    pub fn close(mut self) -> Result<()> {
        let table = self.table.lock();
        if let Err(error) = table.check_no_open_group() {
            drop(table);
            self.abort(&error);
            return Err(error);
        }
        let call =
            Call::Close { wait_for_others: self.barrier_before_exit.load(Ordering::Relaxed) };
        let pending = self.call(call, table.entries().map(|entry| &entry.turn));
        drop(table);
        self.closed = true;
        pending.wait().map(drop)
    }

    #[doc(hidden)]
    pub fn abort(mut self, reason: impl ToString) {
        self.fail_job(reason.to_string());
    }

    fn fail_job(&mut self, reason: String) {
        self.closed = true;
        let _the_failure = self.call(Call::Abort(reason), []).wait();
    }

    /// Makes a call after the earlier ones on the keys of `turns`.
    fn call<'a>(&self, call: Call, turns: impl IntoIterator<Item = &'a Var>) -> Pending {
        self.submit(Op::new("call").in_turn(turns).touches(0), move |_| Ok(call))
    }

    /// Queues `op` on the engine. When it is ready, `prepare` makes the call.
    fn submit(
        &self,
        op: Op,
        prepare: impl FnOnce(&mut Caller) -> Result<Call> + Send + 'static,
    ) -> Pending {
        let (resolver, pending) = Pending::new();
        let calls = self.driver.calls.clone();
        Engine::global().push_async(op.property(Property::NoSkip), move |ticket| {
            let mut caller = Caller::new(ticket.start(), resolver);
            // The turn is counted by now, so a call that cannot be made would leave a gap.
            let call =
                prepare(&mut caller).unwrap_or_else(|error: Error| Call::Abort(error.to_string()));
            caller.hand_over(call, &calls);
        });
        pending
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.closed {
            let reason = if std::thread::panicking() {
                "it panicked"
            } else {
                "it dropped its store without calling close"
            };
            self.fail_job(reason.into());
        }
    }
}
