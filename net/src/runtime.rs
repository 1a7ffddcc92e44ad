//! Threads and time for the thin layer that drives the state machines.

use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gradmill_common::blocking::cores;
use gradmill_common::{Error, Result};
use tokio::runtime::{Handle, Runtime};
use tokio::time::{Interval, MissedTickBehavior};

use crate::log::Log;

/// How often a state machine is told the time when nothing else happens.
pub const TICK: Duration = Duration::from_millis(50);

/// Runs `task` on a thread and a single-threaded runtime of its own. A message that stays on one
/// thread from socket to state machine and back costs less than half of one that hops.
pub fn spawn<T: Send + 'static>(
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinHandle<T>> {
    let logger = log.dispatch();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::io("start a runtime"))?;
    let run = move || {
        let output = tracing::dispatcher::with_default(&logger, || runtime.block_on(task));
        // A host name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        output
    };
    thread::Builder::new().name(name.into()).spawn(run).map_err(Error::io("start a thread"))
}

/// As [`spawn`], and waits for the output. The caller may be inside a runtime, or not.
pub fn run<T: Send + 'static>(
    name: &str,
    log: &Log,
    task: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    spawn(name, log, task).map(join)
}

/// Threads for the connections that a node's own thread could not keep up with. They start on first
/// use, and serve the whole process.
pub fn network_threads() -> Result<Handle> {
    const MOST: usize = 8;
    static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(cores().min(MOST)).thread_name("gm-network").enable_all();
        builder.build().map_err(Error::io("start the network's threads"))
    });
    RUNTIME.as_ref().map(|runtime| runtime.handle().clone()).map_err(Error::clone)
}

/// Waits for a thread, and passes on its panic.
pub fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Time as state machines see it. It stands still while the process is suspended, as under a
/// debugger, so that on waking nobody is blamed for a silence that was our own.
#[derive(Debug)]
pub struct Clock {
    ticks: Interval,
    read_at: Instant,
    now: Instant,
}

impl Clock {
    const LONGEST_STEP: Duration = Duration::from_millis(500);

    /// Must be called inside a runtime.
    pub fn start() -> Self {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let now = Instant::now();
        Self { ticks, read_at: now, now }
    }

    /// The present time.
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
