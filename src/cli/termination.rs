//! Ends a node on SIGTERM. It takes a handler, as the first process of a container has no default.

use std::sync::mpsc;
use std::time::Duration;

use gradmill_common::member::Session;
use gradmill_common::runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::Outcome;
use crate::Role;

/// As a shell reports that signal.
const CODE: u8 = 128 + 15;

/// How long a server or worker has to tell the scheduler, and to hear its answer.
const GRACE: Duration = Duration::from_secs(1);

/// Runs a node. A scheduler tells nobody of its end, so that a restarted one can recover the job.
pub(super) fn run_node(role: Role, node: impl FnOnce() -> Outcome) -> Outcome {
    let (installed, is_installed) = mpsc::channel();
    runtime::spawn("gm-signals", 0, async move {
        let Ok(mut signals) = signal(SignalKind::terminate()) else { return };
        drop::<mpsc::Sender<()>>(installed);
        signals.recv().await;
        Session::terminate_all();
        if role != Role::Scheduler {
            tokio::time::sleep(GRACE).await;
        }
        std::process::exit(CODE.into());
    })?;
    let _by_hanging_up = is_installed.recv();
    node().or_else(|error| if Session::is_terminated() { Ok(CODE) } else { Err(error) })
}
