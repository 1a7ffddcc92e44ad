//! Watches the processes of a job, and stops them all at the first failure.

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::thread::JoinHandle;
use std::time::Duration;

use gradmill_common::config::NodeConfig;
use gradmill_common::protocol::status::Phase;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, timeout};

use super::{family, output};
use crate::cli::{Outcome, status};
use crate::{NodeId, Role};

/// How long the others have, after a failure, to say what they saw and exit by themselves.
const EXPLAIN_WAIT: Duration = Duration::from_millis(500);

/// How long a node has between SIGTERM and SIGKILL.
const TERMINATE_WAIT: Duration = Duration::from_secs(3);

/// Dropping it kills whatever is left.
pub(super) struct Supervisor {
    running: HashMap<Pid, NodeId>,
    copiers: Vec<JoinHandle<()>>,
    exits: unix::Signal,
    interrupts: unix::Signal,
    terminations: unix::Signal,
}

enum Happening {
    Exited(NodeId, WaitStatus),
    Signalled(Signal),
}

impl Supervisor {
    pub(super) fn new() -> io::Result<Self> {
        family::adopt_orphans()?;
        Ok(Self {
            running: HashMap::new(),
            copiers: Vec::new(),
            exits: unix::signal(SignalKind::child())?,
            interrupts: unix::signal(SignalKind::interrupt())?,
            terminations: unix::signal(SignalKind::terminate())?,
        })
    }

    /// A `direct` node writes to our own output, with no prefix.
    pub(super) fn start(
        &mut self,
        node: NodeId,
        mut command: Command,
        direct: bool,
    ) -> Outcome<()> {
        if !direct {
            let prefix = if node.role == Role::Scheduler {
                "[scheduler] ".into()
            } else {
                format!("[{node}] ")
            };
            let (stdout, out_copier) = output::prefixed(prefix.clone(), io::stdout())?;
            let (stderr, err_copier) = output::prefixed(prefix, io::stderr())?;
            command.stdout(stdout).stderr(stderr);
            self.copiers.extend([out_copier, err_copier]);
        }
        let pid = family::spawn(&mut command).map_err(|error| {
            format!("cannot start {:?} as {node}: {error}", command.get_program())
        })?;
        self.running.insert(pid, node);
        Ok(())
    }

    /// Waits for the job, and returns the exit code of the first node that fails.
    pub(super) async fn watch(&mut self, config: &NodeConfig) -> ExitCode {
        let mut next_log = Instant::now();
        while !self.running.is_empty() {
            let has_workers = self.running.values().any(|node| node.role == Role::Worker);
            if has_workers {
                next_log = Instant::now() + config.log_interval();
            }
            tokio::select! {
                happening = self.next() => match happening {
                    Happening::Exited(_, status) if status.exit_status() == Some(0) => {}
                    Happening::Exited(node, status) => return self.fail(node, status).await,
                    Happening::Signalled(signal) => {
                        say(format_args!("interrupted; stopping the job"));
                        self.stop().await;
                        return ExitCode::from(128 + signal.as_raw() as u8);
                    }
                },
                () = sleep(Duration::from_millis(100)), if !has_workers => {
                    // Workers that never joined leave the others waiting for them.
                    if status::fetch(config).await.is_ok_and(|job| job.phase == Phase::Forming) {
                        self.stop().await;
                    } else if Instant::now() >= next_log {
                        next_log += config.log_interval();
                        let nodes: Vec<_> = self.running.values().copied().collect();
                        say(format_args!("waiting for {} to exit", gradmill_common::node::name_all(&nodes)));
                    }
                }
            }
        }
        ExitCode::SUCCESS
    }

    async fn fail(&mut self, node: NodeId, status: WaitStatus) -> ExitCode {
        let (code, how) = match (status.exit_status(), status.terminating_signal().unwrap_or(0)) {
            (Some(code), _) => (code, format!("exited with status {code}")),
            (None, signal) => (128 + signal, format!("was killed by signal {signal}")),
        };
        say(format_args!("{node} {how}; stopping the job"));
        self.await_exits(EXPLAIN_WAIT).await;
        self.stop().await;
        ExitCode::from(code as u8)
    }

    async fn stop(&mut self) {
        for &group in self.running.keys() {
            let _already_gone = process::kill_process_group(group, Signal::TERM);
        }
        self.await_exits(TERMINATE_WAIT).await;
        self.running.clear();
    }

    /// Returns when all nodes have exited, the time is up, or the user insists.
    async fn await_exits(&mut self, limit: Duration) {
        let exits = async {
            while !self.running.is_empty() && matches!(self.next().await, Happening::Exited(..)) {}
        };
        let _time_is_up = timeout(limit, exits).await;
    }

    async fn next(&mut self) -> Happening {
        loop {
            // Adopted orphans are reaped here too.
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some(node) = self.running.remove(&pid) {
                    return Happening::Exited(node, status);
                }
            }
            tokio::select! {
                _ = self.exits.recv() => {}
                _ = self.interrupts.recv() => return Happening::Signalled(Signal::INT),
                _ = self.terminations.recv() => return Happening::Signalled(Signal::TERM),
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        family::kill_all();
        // With every writer dead, each copier reaches the end of its pipe.
        self.copiers.drain(..).for_each(|copier| drop(copier.join()));
    }
}

fn say(message: std::fmt::Arguments<'_>) {
    let _unread = io::stderr().write_all(format!("[launch] {message}\n").as_bytes());
}
