//! Waiting for a future on an ordinary thread.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How often a wait asks whether the user has given it up.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How many cores this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

thread_local! {
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `call`. While that is in a [`wait`], `is_interrupted` is asked every 50 ms.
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
        thread::park_timeout(POLL_INTERVAL);
        if asked_at.elapsed() < POLL_INTERVAL {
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

/// Sleeps for a short while, unless the user has given the call up.
pub fn sleep(time: Duration) -> Result<()> {
    thread::sleep(time);
    match IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        true => Err(Error::Interrupted),
        false => Ok(()),
    }
}

/// Waits for a thread to finish, unless the user gives that up.
pub fn wait_for_thread<T>(thread: &thread::JoinHandle<T>) -> Result<()> {
    while let Some(is_interrupted) = IS_INTERRUPTED.get().filter(|_| !thread.is_finished()) {
        if is_interrupted() {
            return Err(Error::Interrupted);
        }
        thread::sleep(POLL_INTERVAL / 10);
    }
    Ok(())
}
