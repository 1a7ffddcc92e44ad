//! The process around a node: its log, its last error, and SIGTERM.

use std::sync::mpsc;
use std::time::Duration;

use gradmill_net::log::Log;
use gradmill_net::member::Session;
use gradmill_net::runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::Outcome;
use crate::{Config, Role};

/// As a shell reports that signal.
const CODE: u8 = 128 + 15;

/// How long a server or worker has to tell the scheduler, and to hear its answer.
const GRACE: Duration = Duration::from_secs(1);

pub(super) fn run_node(role: Role, config: &Config, node: impl FnOnce() -> Outcome) -> Outcome {
    let log = config.log(role.name())?;
    exit_on_sigterm(role)?;
    tracing::dispatcher::with_default(&log.dispatch(), || match node() {
        Err(_) if Session::is_terminated() => Ok(CODE),
        // Here the log knows the rank.
        Err(error) if log.is_json => {
            tracing::error!("{error}");
            Ok(1)
        }
        outcome => outcome,
    })
}

/// It takes a handler, as the first process of a container has no default. A scheduler tells nobody
/// of its end, so that a restarted one can recover the job. A server that is draining exits by
/// itself, or at a second signal.
fn exit_on_sigterm(role: Role) -> Outcome<()> {
    let (installed, is_installed) = mpsc::channel();
    runtime::spawn("gm-signals", &Log::default(), async move {
        let Ok(mut signals) = signal(SignalKind::terminate()) else { return };
        drop::<mpsc::Sender<()>>(installed);
        signals.recv().await;
        Session::terminate_all();
        if role != Role::Scheduler {
            tokio::time::sleep(GRACE).await;
        }
        if Session::is_draining() {
            signals.recv().await;
        }
        std::process::exit(CODE.into());
    })?;
    let _by_hanging_up = is_installed.recv();
    Ok(())
}
