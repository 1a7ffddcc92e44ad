//! What becomes of open stores when the process exits or forks.
//!
//! Python's `atexit` cannot see the exit status, so after `sys.exit(1)` it would leave the job as if
//! all were well. The C library's `on_exit` can.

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

/// The process whose threads serve the stores. A forked child has none of them.
static OWNER: OnceLock<u32> = OnceLock::new();

/// The stores that are part of a job. They stay until they are closed, with or without a reference.
static MEMBERS: Mutex<Vec<Arc<KVStore>>> = Mutex::new(Vec::new());

pub(crate) fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

/// Call before anything that needs the library's threads.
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

pub(crate) fn enrol(store: &Arc<KVStore>) {
    MEMBERS.lock().push(store.clone());
}

pub(crate) fn release(store: &Arc<KVStore>) {
    MEMBERS.lock().retain(|member| !Arc::ptr_eq(member, store));
}

fn take_members() -> Vec<Arc<KVStore>> {
    if is_forked() { Vec::new() } else { std::mem::take(&mut MEMBERS.lock()) }
}

/// For a script that dies of an exception, which is a better reason than its exit status.
#[pyfunction]
pub(crate) fn abort_open_stores(py: Python<'_>, reason: String) -> PyResult<()> {
    blocking(py, || {
        take_members().iter().for_each(|store| drop(store.fail_job(reason.clone())));
        Ok(())
    })
}

extern "C" fn leave_jobs(status: c_int, _: *mut c_void) {
    // The thread-local data of the exiting thread is gone, and a wait needs some.
    let leave = move || {
        let end = |store: Arc<KVStore>| {
            // Python is gone too, so its schedules and arrays must not be dropped.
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
    if let Ok(Ok(Err(error))) = std::thread::Builder::new().spawn(leave).map(|thread| thread.join())
    {
        let _nowhere_left_to_say_it = writeln!(std::io::stderr(), "gradmill: {error}");
        _exit(1);
    }
}
