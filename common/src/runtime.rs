//! Threads and time for the thin layer that drives the state machines.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Runtime};
use tokio::time::{Interval, MissedTickBehavior};

use crate::log::Log;
use crate::member::Health;
use crate::{Error, Result};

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

/// How many this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// A scheduler or server on a thread of its own.
#[derive(Debug)]
pub struct Running {
    /// What it knows of the other nodes.
    pub health: Health,
    /// It ends with the job.
    pub thread: JoinHandle<Result<()>>,
}

impl Running {
    /// Waits for the end of the job, and says how it ended.
    pub fn wait(self) -> Result<()> {
        while let Some(is_interrupted) = IS_INTERRUPTED.get().filter(|_| !self.thread.is_finished())
        {
            if is_interrupted() {
                return Err(Error::Interrupted);
            }
            thread::sleep(TICK / 10);
        }
        join(self.thread)
    }
}

/// Waits for a thread, and passes on its panic.
fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

thread_local! {
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `call`. While that is in a [`wait`], `is_interrupted` is asked on every [`TICK`].
pub fn interruptibly<T>(is_interrupted: fn() -> bool, call: impl FnOnce() -> T) -> T {
    let outer = IS_INTERRUPTED.replace(Some(is_interrupted));
    let output = call();
    IS_INTERRUPTED.set(outer);
    output
}

/// As [`block_on`], for a wait on other nodes, which a user may want to give up.
pub fn wait<F: Future>(future: F) -> Result<F::Output> {
    let Some(is_interrupted) = IS_INTERRUPTED.get() else { return Ok(block_on(future)) };
    let mut asked_at = Instant::now();
    poll_until_ready(future, || {
        thread::park_timeout(TICK);
        if asked_at.elapsed() < TICK {
            return Ok(());
        }
        asked_at = Instant::now();
        if is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    })
}

/// Blocks this thread until `future` is ready. Unlike tokio's, it may be called inside a runtime.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let park = || {
        thread::park();
        Ok::<_, Infallible>(())
    };
    let Ok(output) = poll_until_ready(future, park);
    output
}

fn poll_until_ready<F: Future, E>(
    future: F,
    mut park: impl FnMut() -> Result<(), E>,
) -> Result<F::Output, E> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // An enclosing tokio task cannot yield here, so its budget must not apply.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => park()?,
        }
    }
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
