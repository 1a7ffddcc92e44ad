//! Waiting for a future on an ordinary thread.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How often a wait checks whether the user has interrupted it.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How many cores this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

thread_local! {
    /// The check that the innermost [`interruptibly`] on this thread has installed.
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `call`. While `call` is blocked in a [`wait`], `is_interrupted` is polled every 50 ms.
pub fn interruptibly<T>(is_interrupted: fn() -> bool, call: impl FnOnce() -> T) -> T {
    /// Puts the outer check back when it is dropped, so also if `call` panics.
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_INTERRUPTED.set(self.0);
        }
    }
    let _restore = Restore(IS_INTERRUPTED.replace(Some(is_interrupted)));
    call()
}

/// Like [`block_on`], but the user can interrupt it. Use this to wait for other nodes.
pub fn wait<F: Future>(future: F) -> Result<F::Output> {
    let Some(is_interrupted) = IS_INTERRUPTED.get() else { return Ok(block_on(future)) };
    let mut checked_at = Instant::now();
    poll_until_ready(future, || {
        thread::park_timeout(POLL_INTERVAL);
        if checked_at.elapsed() < POLL_INTERVAL {
            return Ok(());
        }
        checked_at = Instant::now();
        if is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    })
}

/// Blocks this thread until `future` is ready. Unlike tokio's `block_on`, this may be called inside
/// a runtime.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let park = || {
        thread::park();
        Ok::<_, Infallible>(())
    };
    let Ok(output) = poll_until_ready(future, park);
    output
}

/// Polls `future` on this thread, and calls `park` between polls. An error from `park` ends the
/// wait.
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
    // An enclosing tokio task cannot yield here, so its cooperative budget must not apply.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => park()?,
        }
    }
}

/// Sleeps for `time`, and then fails if the user has interrupted the call. The sleep itself cannot
/// be interrupted, so `time` should be short.
pub fn sleep(time: Duration) -> Result<()> {
    thread::sleep(time);
    if IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        return Err(Error::Interrupted);
    }
    Ok(())
}

/// Waits until a thread has finished or the user interrupts the wait. Outside [`interruptibly`]
/// this returns at once, so the caller must still join the thread.
pub fn wait_for_thread<T>(thread: &thread::JoinHandle<T>) -> Result<()> {
    let Some(is_interrupted) = IS_INTERRUPTED.get() else { return Ok(()) };
    while !thread.is_finished() {
        if is_interrupted() {
            return Err(Error::Interrupted);
        }
        thread::sleep(POLL_INTERVAL / 10);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_restores_the_outer_check() {
        let outer = || {
            let inner = || interruptibly(|| false, || panic!("the call fails"));
            assert!(std::panic::catch_unwind(inner).is_err());
            sleep(Duration::ZERO)
        };
        assert!(matches!(interruptibly(|| true, outer), Err(Error::Interrupted)));
        assert!(IS_INTERRUPTED.get().is_none());
    }
}
