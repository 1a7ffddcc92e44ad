//! Handles open stores when the process exits or forks.
//!
//! Python's `atexit` cannot see the exit status, so after `sys.exit(1)` a worker would leave its
//! job as if it had succeeded. The C library's `on_exit` does get the status.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::{Arc, OnceLock};

use gradmill::KVStore;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::calls::{InvalidError, blocking};

// SAFETY: These are the signatures in glibc, and `_exit` takes any status.
unsafe extern "C" {
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// The id of the process whose threads serve the stores. A forked child has none of those threads.
static OWNER: OnceLock<u32> = OnceLock::new();

/// The stores that are members of a job. They stay alive until they are closed, even if Python has
/// no reference to them.
static MEMBERS: Mutex<Vec<Arc<KVStore>>> = Mutex::new(Vec::new());

pub(crate) fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

/// Fails in a forked child. The first call also registers the exit handler. Call this before
/// anything that needs the library's threads.
pub(crate) fn claim_process() -> PyResult<()> {
    OWNER.get_or_init(|| {
        // SAFETY: Python never unloads a module, so the function is still there at the exit. It
        // does not look at its argument.
        unsafe { on_exit(leave_jobs, std::ptr::null_mut()) };
        std::process::id()
    });
    if is_forked() {
        return Err(InvalidError::new_err(
            "this process was forked from one that uses gradmill, whose threads did not come along; \
             use the store in the parent, or start this process with \"spawn\"",
        ));
    }
    Ok(())
}

pub(crate) fn register(store: &Arc<KVStore>) {
    MEMBERS.lock().push(store.clone());
}

pub(crate) fn unregister(store: &Arc<KVStore>) {
    MEMBERS.lock().retain(|member| !Arc::ptr_eq(member, store));
}

fn take_members() -> Vec<Arc<KVStore>> {
    if is_forked() { Vec::new() } else { std::mem::take(&mut MEMBERS.lock()) }
}

/// Aborts all stores of a script that is dying of an exception. The exception makes a better
/// `reason` than the exit status would.
#[pyfunction]
pub(crate) fn abort_open_stores(py: Python<'_>, reason: String) -> PyResult<()> {
    blocking(py, || {
        for store in &take_members() {
            store.fail_job(reason.clone());
        }
        Ok(())
    })
}

extern "C" fn leave_jobs(status: c_int, _: *mut c_void) {
    // This runs on a new thread, because a wait needs thread-local data, and that of the exiting
    // thread has been destroyed.
    let leave = move || {
        let end = |store: Arc<KVStore>| {
            // Python has shut down, so the store's schedules and arrays must not be dropped.
            let store = std::mem::ManuallyDrop::new(store);
            if status == 0 {
                return store.leave();
            }
            store.fail_job(format!("it exited with status {status}"));
            Ok(())
        };
        take_members().into_iter().map(end).fold(Ok(()), Result::and)
    };
    if is_forked() || MEMBERS.lock().is_empty() {
        return;
    }
    if let Ok(thread) = std::thread::Builder::new().spawn(leave)
        && let Ok(Err(error)) = thread.join()
    {
        // If stderr fails too, there is nowhere left to report that.
        let _ = writeln!(std::io::stderr(), "gradmill: {error}");
        _exit(1);
    }
}
