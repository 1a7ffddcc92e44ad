//! Threads, runtimes and a clock for the drivers of the state machines.

use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gradmill_common::blocking::cores;
use gradmill_common::{Error, Result};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{Interval, MissedTickBehavior};

use crate::log::Log;

/// How often a state machine is told the time when nothing else happens.
pub const TICK: Duration = Duration::from_millis(50);

/// Runs `task` on a new thread with a single-threaded runtime of its own. A message that stays on
/// one thread, from socket to state machine and back, costs less than half as much as one that
/// crosses threads.
pub fn spawn<T: Send + 'static>(
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinHandle<T>> {
    spawn_on(&mut Builder::new_current_thread(), name, log, task)
}

/// Like [`spawn`], for a task that works with files. Each call to the file system takes a helper
/// thread, and without a limit their number would creep up to the most calls that ever overlap.
pub fn spawn_for_files<T: Send + 'static>(
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinHandle<T>> {
    const HELPER_THREADS: usize = 4;
    spawn_on(Builder::new_current_thread().max_blocking_threads(HELPER_THREADS), name, log, task)
}

fn spawn_on<T: Send + 'static>(
    builder: &mut Builder,
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinHandle<T>> {
    let logger = log.dispatch();
    let runtime = builder.enable_all().build().map_err(Error::io("start a runtime"))?;
    let run = move || {
        let output = tracing::dispatcher::with_default(&logger, || runtime.block_on(task));
        // A host name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        output
    };
    thread::Builder::new().name(name.into()).spawn(run).map_err(Error::io("start a thread"))
}

/// Runs `task` as [`spawn`] does, and waits for its output. This works whether or not the caller is
/// inside a runtime.
pub fn run<T: Send + 'static>(
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    spawn(name, log, task).map(join)
}

/// Returns a multi-threaded runtime for the connections that a node's own thread could not keep up
/// with. Its threads start on first use, and the whole process shares them.
pub fn network_threads() -> Result<Handle> {
    const MAX_THREADS: usize = 8;
    static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(cores().min(MAX_THREADS)).thread_name("gm-network").enable_all();
        builder.build().map_err(Error::io("start the network's threads"))
    });
    RUNTIME.as_ref().map(|runtime| runtime.handle().clone()).map_err(Error::clone)
}

/// Waits for a thread, and passes on its panic.
pub fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The clock that drives state machines. It stands still while the process is suspended, as under a
/// debugger, so that on waking the node does not blame its peers for its own pause.
#[derive(Debug)]
pub struct Clock {
    ticks: Interval,
    /// The real time of the last reading.
    read_at: Instant,
    /// The time that the last reading returned.
    now: Instant,
}

impl Clock {
    /// The most that the clock advances between two readings. A longer gap counts as a suspension.
    const LONGEST_STEP: Duration = Duration::from_millis(500);

    /// Starts a clock. Must be called inside a runtime.
    pub fn start() -> Self {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let now = Instant::now();
        Self { ticks, read_at: now, now }
    }

    /// Returns the current time, less the time that the process has spent suspended.
    pub fn now(&mut self) -> Instant {
        let previous = std::mem::replace(&mut self.read_at, Instant::now());
        self.now += (self.read_at - previous).min(Self::LONGEST_STEP);
        self.now
    }

    /// Waits for the next [`TICK`].
    pub async fn tick(&mut self) {
        self.ticks.tick().await;
    }
}
