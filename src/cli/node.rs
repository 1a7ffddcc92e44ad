//! Sets up the process that runs a node: its log, the report of its final error, and SIGTERM.

use std::sync::mpsc;
use std::time::Duration;

use gradmill_net::log::Log;
use gradmill_net::member::Session;
use gradmill_net::runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::Outcome;
use crate::{Config, Role};

/// The exit code after SIGTERM, which is the code that a shell reports for that signal.
const SIGTERM_EXIT_CODE: u8 = 128 + 15;

/// How long a server or worker has after SIGTERM to tell the scheduler that it is ending, and to
/// hear the answer.
const SIGTERM_GRACE: Duration = Duration::from_secs(1);

/// Runs `node` with the log of `role` and a handler for SIGTERM.
pub(super) fn run_node(role: Role, config: &Config, node: impl FnOnce() -> Outcome) -> Outcome {
    let log = config.log(role.name())?;
    exit_on_sigterm(role)?;
    tracing::dispatcher::with_default(&log.dispatch(), || match node() {
        Err(_) if Session::is_terminated() => Ok(SIGTERM_EXIT_CODE),
        // Report the error here, where the log knows the node's rank.
        Err(error) if log.is_json => {
            tracing::error!("{error}");
            Ok(1)
        }
        outcome => outcome,
    })
}

/// Installs a handler that ends the process on SIGTERM. A handler is needed because the first
/// process of a container has no default action for the signal.
///
/// A scheduler tells no other node that it is ending, so that a restarted scheduler can recover the
/// job. A server that is draining exits by itself, or on a second signal.
fn exit_on_sigterm(role: Role) -> Outcome<()> {
    let (installed, is_installed) = mpsc::channel();
    runtime::spawn("gm-signals", &Log::default(), async move {
        let Ok(mut signals) = signal(SignalKind::terminate()) else { return };
        drop::<mpsc::Sender<()>>(installed);
        signals.recv().await;
        Session::terminate_all();
        if role != Role::Scheduler {
            tokio::time::sleep(SIGTERM_GRACE).await;
        }
        if Session::is_draining() {
            signals.recv().await;
        }
        std::process::exit(SIGTERM_EXIT_CODE.into());
    })?;
    // Nothing is ever sent. The thread drops its sender once it has set up the handler.
    let _ = is_installed.recv();
    Ok(())
}
