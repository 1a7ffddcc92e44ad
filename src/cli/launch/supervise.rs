//! Watches the processes of a job, and stops them all at a failure that the job cannot survive.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io::{self, PipeWriter, Write};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::thread::JoinHandle;
use std::time::Duration;

use gradmill_common::node::name_all;
use gradmill_net::log::Log;
use gradmill_net::{Dialer, NodeConfig};
use gradmill_proto::status::{MemberState, Phase, Verdict};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, timeout};

use super::family::{self, Family};
use super::output::{self, Label};
use super::restarts::{Response, Restarts};
use crate::cli::{Outcome, Program};
use crate::{Failure, NodeId, Role};

/// How long the others have, after a failure, to say what they saw and exit by themselves.
const EXPLAIN_WAIT: Duration = Duration::from_millis(500);

/// How long a node that gave up has to clean up and print its own error.
const CULPRIT_WAIT: Duration = Duration::from_secs(10);

/// How long a process has between SIGTERM and SIGKILL.
const TERMINATE_WAIT: Duration = Duration::from_secs(3);

/// By default, sshd drops logins once 10 are under way.
const MAX_LOGINS: usize = 8;

const POLL: Duration = Duration::from_millis(20);

/// Dropping it kills whatever is left.
pub(super) struct Supervisor<'r> {
    family: Family,
    running: HashMap<Pid, NodeId>,
    exited: HashMap<NodeId, WaitStatus>,
    /// All output goes through these threads, so a reader that stalls cannot stall the supervisor.
    writers: Vec<JoinHandle<()>>,
    exits: unix::Signal,
    stop_signals: Vec<(Signal, unix::Signal)>,
    interrupted: bool,
    /// Each is held open for as long as its node is to run.
    inputs: HashMap<NodeId, Arc<PipeWriter>>,
    /// Each ends when its process has begun to read, as `ssh` does once it has logged in.
    feeders: Vec<JoinHandle<io::Result<()>>>,
    restarts: &'r mut Restarts,
    log: Log,
    verdict: Arc<OnceLock<Verdict>>,
    /// That of a worker which failed once it had left the job. The others still finish.
    late_code: i32,
}

enum Happening {
    Exited(NodeId),
    Signalled(Signal),
}

impl<'r> Supervisor<'r> {
    pub(super) fn new(restarts: &'r mut Restarts, log: Log, program: &Program) -> io::Result<Self> {
        let signals = [Signal::INT, Signal::TERM, Signal::QUIT, Signal::HUP];
        let wanted =
            signals.into_iter().filter(|&signal| signal != Signal::HUP || !family::ignores(signal));
        let listen =
            |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        let stop_signals = wanted.map(listen).collect::<io::Result<_>>()?;
        Ok(Self {
            family: Family::new(program)?,
            running: HashMap::new(),
            exited: HashMap::new(),
            writers: Vec::new(),
            exits: unix::signal(SignalKind::child())?,
            stop_signals,
            interrupted: false,
            restarts,
            log,
            inputs: HashMap::new(),
            feeders: Vec::new(),
            verdict: Arc::default(),
            late_code: 0,
        })
    }

    /// Gives the process `input` and some blank lines, and then no end of it.
    pub(super) fn start_with_input(
        &mut self,
        node: NodeId,
        mut command: Command,
        mut input: Vec<u8>,
    ) -> Outcome<()> {
        let (reader, writer) = io::pipe()?;
        // More than the pipe holds, so that writing it waits for the reader.
        input.resize(input.len() + rustix::pipe::fcntl_setpipe_size(&writer, 1)?, b'\n');
        command.stdin(reader);
        self.start(node, command, false)?;
        let writer = self.inputs.entry(node).insert_entry(Arc::new(writer)).get().clone();
        // If that fails, the process has exited, and says why.
        self.feeders.push(std::thread::Builder::new().spawn(move || (&*writer).write_all(&input))?);
        Ok(())
    }

    /// Waits until another login may start. Returns the exit code, if a signal comes first.
    pub(super) async fn await_logins(&mut self) -> Option<u8> {
        loop {
            self.feeders.retain(|feeder| !feeder.is_finished());
            if self.feeders.len() < MAX_LOGINS {
                return None;
            }
            if let Ok(signal) = timeout(POLL, poll_fn(|context| self.poll_signals(context))).await {
                return Some(128 + signal.as_raw() as u8);
            }
        }
    }

    /// A `direct` node writes to our own output, with no prefix.
    pub(super) fn start(
        &mut self,
        node: NodeId,
        mut command: Command,
        direct: bool,
    ) -> Outcome<()> {
        if !direct {
            let errors = match self.log.is_json {
                true => Label::Json(self.log.of(node)),
                false => Label::prefix(node),
            };
            let (stdout, out_copier) = output::labelled(Label::prefix(node), io::stdout())?;
            let (stderr, err_copier) = output::labelled(errors, io::stderr())?;
            command.stdout(stdout).stderr(stderr);
            self.writers.extend([out_copier, err_copier]);
        }
        let pid = self.family.spawn(&mut command).map_err(|error| {
            format!("cannot start {:?} as {node}: {error}", command.get_program())
        })?;
        self.running.insert(pid, node);
        self.exited.remove(&node);
        self.writers.retain(|writer| !writer.is_finished());
        Ok(())
    }

    /// Sees the job to its end, and returns the exit code of the node that caused a failure. `None` asks
    /// for the whole job to be started again.
    pub(super) async fn run(
        mut self,
        config: &NodeConfig,
        start: impl Fn(&mut Self, NodeId) -> Outcome<()>,
    ) -> Option<u8> {
        let code = self.watch(config, start).await;
        self.family.terminate_all();
        self.await_until(TERMINATE_WAIT, |this| this.family.is_empty()).await;
        self.family.kill_all();
        // With every node dead, each writer reaches the end of its pipe, if its reader lets it.
        let patience = if self.interrupted { EXPLAIN_WAIT } else { Duration::MAX };
        self.await_until(patience, |this| this.writers.iter().all(JoinHandle::is_finished)).await;
        code.or(self.interrupted.then_some(1)).map(|code| code as u8)
    }

    async fn watch(
        &mut self,
        config: &NodeConfig,
        start: impl Fn(&mut Self, NodeId) -> Outcome<()>,
    ) -> Option<i32> {
        let scheduler = Dialer::scheduler(config);
        tokio::spawn(await_verdict(scheduler.clone(), self.verdict.clone()));
        let (mut formed, mut next_log) = (false, None);
        while self.running.values().any(|&node| !self.came_too_late(node)) {
            let has_workers = self.has_workers();
            let quitter = self.exited.keys().copied().min();
            tokio::select! {
                happening = self.next() => match happening {
                    Happening::Exited(node) if self.exited[&node].exit_status() == Some(0) => {}
                    Happening::Exited(node) => match self.respond(node, &scheduler).await {
                        Response::Stop => return Some(self.fail(node).await),
                        Response::RestartJob => return None,
                        Response::Tolerate => {}
                        Response::Restart => {
                            if let Err(error) = start(self, node) {
                                self.say(format!("{error}; stopping the job"));
                                return Some(1);
                            }
                            // It may find no job left to recover.
                            formed &= node.role != Role::Scheduler;
                        }
                    },
                    Happening::Signalled(signal) => {
                        self.say("interrupted; stopping the job".into());
                        return Some(128 + signal.as_raw());
                    }
                },
                // A node that ends without ever joining leaves the others waiting for it.
                job = sleep_then(scheduler.status()), if quitter.is_some() && !formed => match (job, quitter) {
                    (Ok(job), _) if job.phase != Phase::Forming => formed = true,
                    (Ok(_), _) if !has_workers => break,
                    (Ok(job), Some(quitter))
                        if job.members.iter().any(|each| each.node.role == Role::Worker && each.state == MemberState::Alive) =>
                    {
                        self.say(format!("{quitter} exited without joining, so the job cannot start; stopping it"));
                        return Some(1);
                    }
                    _ => {}
                },
                () = tokio::time::sleep_until(next_log.unwrap_or(Instant::now())), if !has_workers => {
                    if next_log.replace(Instant::now() + config.log_interval()).is_some() {
                        self.say(format!("waiting for {} to exit", name_all(&Vec::from_iter(self.running.values().copied()))));
                    }
                }
            }
        }
        Some(self.late_code)
    }

    /// Decides about a node that has died, and says so unless the job stops.
    async fn respond(&mut self, node: NodeId, scheduler: &Dialer) -> Response {
        let (code, how) = self.fate(node);
        let is_error = self.exited[&node].exit_status().is_some();
        if is_error && node.role == Role::Worker && self.cannot_replace(node, scheduler).await {
            let response = self.restarts.give_up_job(Instant::now().into_std());
            if response == Response::RestartJob {
                self.say(format!("{node} {how}, as the script cannot replace a lost worker; restarting the whole job"));
            }
            return response;
        }
        let response = self.restarts.respond(Instant::now().into_std(), node, is_error);
        let has_failed = self.verdict.get().is_some_and(|verdict| verdict.failure.is_some());
        if response == Response::Stop || has_failed {
            return Response::Stop;
        }
        let is_over = self.verdict.get().is_some() || self.workers_are_done();
        if node.role == Role::Worker && self.has_left(node, scheduler).await {
            self.late_code = code;
            self.say(format!("{node} {how}, after it had left the job"));
        } else if response == Response::Restart && !is_over {
            self.say(format!("{node} {how}; restarting it"));
            return response;
        } else if self.has_hope() {
            self.say(format!("{node} {how}"));
        } else {
            return Response::Stop;
        }
        Response::Tolerate
    }

    /// Whether `worker` has failed after the loss of one, in a job that has not called `resume_round`.
    async fn cannot_replace(&self, worker: NodeId, scheduler: &Dialer) -> bool {
        self.restarts.is_replacing()
            && self.verdict.get().is_none()
            && !self.has_left(worker, scheduler).await
            && matches!(timeout(EXPLAIN_WAIT, scheduler.status()).await, Ok(Ok(job)) if job.phase == Phase::Running && !job.expects_replacements)
    }

    async fn has_left(&self, worker: NodeId, scheduler: &Dialer) -> bool {
        let status = timeout(EXPLAIN_WAIT, scheduler.status()).await;
        match (self.verdict.get(), status) {
            (Some(verdict), _) => !verdict.absent.contains(&worker),
            (None, Ok(Ok(job))) => job
                .members
                .iter()
                .any(|each| (each.node, each.state) == (worker, MemberState::Left)),
            _ => false,
        }
    }

    /// Whether it is a restarted node that the job has ended without. It would wait for long.
    fn came_too_late(&self, node: NodeId) -> bool {
        self.restarts.has_died(node)
            && self.verdict.get().is_some_and(|verdict| verdict.absent.contains(&node))
    }

    fn has_workers(&self) -> bool {
        self.running.values().any(|node| node.role == Role::Worker)
    }

    /// Whether a worker is running, or has ended well.
    fn has_hope(&self) -> bool {
        let ended_well = |(node, status): (&NodeId, &WaitStatus)| {
            node.role == Role::Worker && status.exit_status() == Some(0)
        };
        self.has_workers() || self.exited.iter().any(ended_well)
    }

    fn workers_are_done(&self) -> bool {
        let mut exited = self.exited.iter().filter(|(node, _)| node.role == Role::Worker);
        !self.has_workers() && exited.all(|(_, status)| status.exit_status() == Some(0))
    }

    /// The exit code that a node's failure gives the launcher, and that failure in words.
    fn fate(&self, node: NodeId) -> (i32, String) {
        match self
            .exited
            .get(&node)
            .map(|status| (status.exit_status(), status.terminating_signal()))
        {
            Some((Some(code @ 1..), _)) => (code, format!("exited with status {code}")),
            Some((_, Some(signal))) => (128 + signal, format!("was killed by signal {signal}")),
            _ => (1, "failed the job".into()),
        }
    }

    /// When a job fails, all its nodes exit, and the cause is seldom the first of them.
    async fn fail(&mut self, first: NodeId) -> i32 {
        self.await_until(EXPLAIN_WAIT, |this| this.running.is_empty()).await;
        self.await_until(POLL, |this| this.verdict.get().is_some()).await;
        let culprit = match self.verdict.get().and_then(|verdict| verdict.failure.clone()) {
            Some(Failure::Aborted { node, .. }) => {
                self.await_until(CULPRIT_WAIT, |this| this.exited.contains_key(&node)).await;
                node
            }
            Some(Failure::Lost { node, .. }) => node,
            Some(stall) => {
                self.say(format!("{stall}; stopping the job"));
                return 1;
            }
            None => first,
        };
        let (code, how) = self.fate(culprit);
        self.say(format!("{culprit} {how}; stopping the job"));
        code
    }

    /// Returns when `done` holds, the time is up, or the user insists.
    async fn await_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) && start.elapsed() < limit {
            if let Ok(Happening::Signalled(_)) = timeout(POLL, self.next()).await {
                return;
            }
        }
    }

    async fn next(&mut self) -> Happening {
        poll_fn(|context| {
            // Signals first: Ctrl-C reaches the nodes too, and their exits are not the news.
            if let Poll::Ready(signal) = self.poll_signals(context) {
                return Poll::Ready(Happening::Signalled(signal));
            }
            while self.exits.poll_recv(context).is_ready() {}
            // Adopted orphans are reaped here too.
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some(node) = self.running.remove(&pid) {
                    self.exited.insert(node, status);
                    return Poll::Ready(Happening::Exited(node));
                }
            }
            Poll::Pending
        })
        .await
    }

    fn poll_signals(&mut self, context: &mut Context<'_>) -> Poll<Signal> {
        for (signal, stream) in &mut self.stop_signals {
            if stream.poll_recv(context).is_ready() {
                self.interrupted = true;
                return Poll::Ready(*signal);
            }
        }
        Poll::Pending
    }

    pub(super) fn say(&mut self, message: String) {
        let line = match self.log.is_json {
            true => self.log.line(tracing::Level::WARN, &message),
            false => format!("[launch] {message}\n"),
        };
        let write = move || drop(io::stderr().write_all(line.as_bytes()));
        self.writers.extend(std::thread::Builder::new().spawn(write));
    }
}

/// The scheduler may not be listening yet.
async fn await_verdict(scheduler: Dialer, place: Arc<OnceLock<Verdict>>) {
    loop {
        match scheduler.verdict().await {
            Ok(verdict) => return drop(place.set(verdict)),
            Err(_) => sleep(Duration::from_millis(2)).await,
        }
    }
}

async fn sleep_then<T>(future: impl Future<Output = T>) -> T {
    sleep(5 * POLL).await;
    future.await
}
