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
use gradmill_proto::status::{JobStatus, MemberState, Phase, Verdict};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::output::{self, Label};
use super::process_tree::{self, ProcessTree};
use super::restarts::{Response, Restarts};
use crate::cli::{Outcome, Program};
use crate::{Failure, NodeId, Role};

/// How long the other nodes have, after a failure, to report what they saw and exit by themselves.
/// It also limits the wait for a status from the scheduler.
const EXPLAIN_WAIT: Duration = Duration::from_millis(500);

/// How long a node that has aborted the job has to clean up and print its own error.
const CULPRIT_WAIT: Duration = Duration::from_secs(10);

/// How long a process has between SIGTERM and SIGKILL.
const TERMINATE_WAIT: Duration = Duration::from_secs(3);

/// How many ssh logins may be under way at once. By default, sshd starts to drop logins at 10.
const MAX_LOGINS: usize = 8;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Starts and watches the processes of one job. Dropping it kills any that are left.
pub(super) struct Supervisor<'r> {
    process_tree: ProcessTree,
    running: HashMap<Pid, NodeId>,
    exited: HashMap<NodeId, WaitStatus>,
    /// All output goes through these threads, so a reader that stalls cannot stall the supervisor.
    writers: Vec<JoinHandle<()>>,
    /// The stream of SIGCHLD.
    child_exits: unix::Signal,
    stop_signals: Vec<(Signal, unix::Signal)>,
    interrupted: bool,
    /// The standard input of each remote node. Closing the pipe ends the node, so it stays open for
    /// as long as the node should run.
    inputs: HashMap<NodeId, Arc<PipeWriter>>,
    /// The threads that write to `inputs`. Each ends once its process has begun to read, which
    /// `ssh` does after logging in.
    input_writers: Vec<JoinHandle<io::Result<()>>>,
    restarts: &'r mut Restarts,
    log: Log,
    /// The scheduler's report of how the job ended, once it has arrived.
    verdict: Arc<OnceLock<Verdict>>,
    /// The exit code of a worker that failed after it had left the job, or 0. The other nodes still
    /// finish, and the launcher then exits with this code.
    late_exit_code: i32,
}

/// Something that the supervisor must react to.
enum Event {
    Exited(NodeId),
    /// The launcher itself has received a signal to stop.
    Signalled(Signal),
}

impl<'r> Supervisor<'r> {
    pub(super) fn new(restarts: &'r mut Restarts, log: Log, program: &Program) -> io::Result<Self> {
        // Under `nohup`, SIGHUP stays ignored.
        let signals = [Signal::INT, Signal::TERM, Signal::QUIT, Signal::HUP];
        let wanted = signals
            .into_iter()
            .filter(|&signal| signal != Signal::HUP || !process_tree::ignores(signal));
        let listen =
            |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        let stop_signals = wanted.map(listen).collect::<io::Result<_>>()?;
        Ok(Self {
            process_tree: ProcessTree::new(program)?,
            running: HashMap::new(),
            exited: HashMap::new(),
            writers: Vec::new(),
            child_exits: unix::signal(SignalKind::child())?,
            stop_signals,
            interrupted: false,
            restarts,
            log,
            inputs: HashMap::new(),
            input_writers: Vec::new(),
            verdict: Arc::default(),
            late_exit_code: 0,
        })
    }

    /// Starts a node, and writes `input` and some blank lines to its standard input, which then
    /// stays open.
    pub(super) fn start_with_input(
        &mut self,
        node: NodeId,
        mut command: Command,
        mut input: Vec<u8>,
    ) -> Outcome<()> {
        let (reader, writer) = io::pipe()?;
        // Pad the input to more than the pipe holds, so that the write ends only once the process
        // reads.
        input.resize(input.len() + rustix::pipe::fcntl_setpipe_size(&writer, 1)?, b'\n');
        command.stdin(reader);
        self.start(node, command, false)?;
        let writer = self.inputs.entry(node).insert_entry(Arc::new(writer)).get().clone();
        // If the write fails, the process has exited and reports the reason itself.
        self.input_writers
            .push(std::thread::Builder::new().spawn(move || (&*writer).write_all(&input))?);
        Ok(())
    }

    /// Waits until another ssh login may start. Returns the launcher's exit code if a signal
    /// arrives first.
    pub(super) async fn await_logins(&mut self) -> Option<u8> {
        loop {
            self.input_writers.retain(|writer| !writer.is_finished());
            if self.input_writers.len() < MAX_LOGINS {
                return None;
            }
            if let Ok(signal) =
                timeout(POLL_INTERVAL, poll_fn(|context| self.poll_signals(context))).await
            {
                return Some(128 + signal.as_raw() as u8);
            }
        }
    }

    /// Starts a node. A `direct` node writes to the launcher's own output, with no prefix.
    pub(super) fn start(
        &mut self,
        node: NodeId,
        mut command: Command,
        direct: bool,
    ) -> Outcome<()> {
        if !direct {
            let stderr_label =
                if self.log.is_json { Label::Json(self.log.of(node)) } else { Label::prefix(node) };
            let (stdout, out_copier) = output::labelled(Label::prefix(node), io::stdout())?;
            let (stderr, err_copier) = output::labelled(stderr_label, io::stderr())?;
            command.stdout(stdout).stderr(stderr);
            self.writers.extend([out_copier, err_copier]);
        }
        let pid = self.process_tree.spawn(&mut command).map_err(|error| {
            format!("cannot start {:?} as {node}: {error}", command.get_program())
        })?;
        self.running.insert(pid, node);
        self.exited.remove(&node);
        self.writers.retain(|writer| !writer.is_finished());
        Ok(())
    }

    /// Supervises the job until it ends, and then ends any remaining processes. Returns the
    /// launcher's exit code, which after a failure is that of the node that caused it. Returns
    /// `None` if the whole job should be restarted.
    pub(super) async fn run(
        mut self,
        config: &NodeConfig,
        start: impl Fn(&mut Self, NodeId) -> Outcome<()>,
    ) -> Option<u8> {
        let code = self.watch(config, start).await;
        self.process_tree.terminate_all();
        self.await_until(TERMINATE_WAIT, |this| this.process_tree.is_empty()).await;
        self.process_tree.kill_all();
        // Every node is dead, so each writer reaches the end of its pipe, unless whoever reads the
        // launcher's output has stalled. After a signal, do not wait long for that reader.
        let limit = if self.interrupted { EXPLAIN_WAIT } else { Duration::MAX };
        self.await_until(limit, |this| this.writers.iter().all(JoinHandle::is_finished)).await;
        code.or(self.interrupted.then_some(1)).map(|code| code as u8)
    }

    /// Reacts to exits and signals until the job has ended or must stop. Returns the exit code, or
    /// `None` if the whole job should be restarted.
    async fn watch(
        &mut self,
        config: &NodeConfig,
        start: impl Fn(&mut Self, NodeId) -> Outcome<()>,
    ) -> Option<i32> {
        let scheduler = Dialer::scheduler(config);
        tokio::spawn(await_verdict(scheduler.clone(), self.verdict.clone()));
        let mut formed = false;
        let mut next_log = None;
        while self.running.values().any(|&node| !self.restarted_too_late(node)) {
            let has_workers = self.has_workers();
            let exited_node = self.exited.keys().copied().min();
            tokio::select! {
                event = self.next_event() => match event {
                    Event::Exited(node) if self.exited[&node].exit_status() == Some(0) => {}
                    Event::Exited(node) => match self.respond(node, &scheduler).await {
                        Response::Stop => return Some(self.report_failure(node).await),
                        Response::RestartJob => return None,
                        Response::Tolerate => {}
                        Response::Restart => {
                            if let Err(error) = start(self, node) {
                                self.report(format!("{error}; stopping the job"));
                                return Some(1);
                            }
                            // A restarted scheduler may find no job left to recover.
                            formed &= node.role != Role::Scheduler;
                        }
                    },
                    Event::Signalled(signal) => {
                        self.report("interrupted; stopping the job".into());
                        return Some(128 + signal.as_raw());
                    }
                },
                // A node that ends without ever joining leaves the others waiting for it.
                job = after_pause(scheduler.status()), if exited_node.is_some() && !formed => {
                    match (job, exited_node) {
                        (Ok(job), _) if job.phase != Phase::Forming => formed = true,
                        (Ok(_), _) if !has_workers => break,
                        (Ok(job), Some(node)) if live_workers(&job).next().is_some() => {
                            self.report(format!(
                                "{node} exited without joining, so the job cannot start; stopping it"
                            ));
                            return Some(1);
                        }
                        _ => {}
                    }
                }
                // Once the workers are gone, say periodically which nodes are still running.
                () = sleep_until(next_log.unwrap_or(Instant::now())), if !has_workers => {
                    if next_log.replace(Instant::now() + config.log_interval()).is_some() {
                        let running = Vec::from_iter(self.running.values().copied());
                        self.report(format!("waiting for {} to exit", name_all(&running)));
                    }
                }
            }
        }
        Some(self.late_exit_code)
    }

    /// Decides what to do about a node that has died, and reports the death unless the job is to
    /// stop.
    async fn respond(&mut self, node: NodeId, scheduler: &Dialer) -> Response {
        let (code, description) = self.describe_exit(node);
        let is_error = self.exited[&node].exit_status().is_some();
        if is_error && node.role == Role::Worker && self.cannot_replace(node, scheduler).await {
            let response = self.restarts.respond_to_lost_job(Instant::now().into_std());
            if response == Response::RestartJob {
                self.report(format!(
                    "{node} {description}, as the script cannot replace a lost worker; restarting the whole job"
                ));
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
            self.late_exit_code = code;
            self.report(format!("{node} {description}, after it had left the job"));
        } else if response == Response::Restart && !is_over {
            self.report(format!("{node} {description}; restarting it"));
            return response;
        } else if self.may_still_succeed() || has_other_worker(node, scheduler).await {
            self.report(format!("{node} {description}"));
        } else {
            return Response::Stop;
        }
        Response::Tolerate
    }

    /// Returns whether the error of `worker` shows that the script cannot replace a lost worker.
    /// That is so if a worker has been lost before, and the running job has called neither `steps`
    /// nor `resume_round`.
    async fn cannot_replace(&self, worker: NodeId, scheduler: &Dialer) -> bool {
        if !self.restarts.is_replacing()
            || self.verdict.get().is_some()
            || self.has_left(worker, scheduler).await
        {
            return false;
        }
        let job = status_of(scheduler).await;
        job.is_some_and(|job| job.phase == Phase::Running && !job.expects_replacements)
    }

    /// Returns whether `worker` left the job in an orderly way, according to the scheduler.
    async fn has_left(&self, worker: NodeId, scheduler: &Dialer) -> bool {
        let status = status_of(scheduler).await;
        match (self.verdict.get(), status) {
            (Some(verdict), _) => !verdict.absent.contains(&worker),
            (None, Some(job)) => job
                .members
                .iter()
                .any(|each| each.node == worker && each.state == MemberState::Left),
            _ => false,
        }
    }

    /// Returns whether `node` was restarted, but the job ended before it could join. Such a node
    /// would wait a long time for the scheduler, so the launcher does not wait for it.
    fn restarted_too_late(&self, node: NodeId) -> bool {
        self.restarts.has_died(node)
            && self.verdict.get().is_some_and(|verdict| verdict.absent.contains(&node))
    }

    fn has_workers(&self) -> bool {
        self.running.values().any(|node| node.role == Role::Worker)
    }

    /// Returns whether any of the launcher's workers is still running, or has exited successfully.
    fn may_still_succeed(&self) -> bool {
        let ended_well = |(node, status): (&NodeId, &WaitStatus)| {
            node.role == Role::Worker && status.exit_status() == Some(0)
        };
        self.has_workers() || self.exited.iter().any(ended_well)
    }

    /// Returns whether every worker has exited successfully.
    fn workers_are_done(&self) -> bool {
        let mut exited = self.exited.iter().filter(|(node, _)| node.role == Role::Worker);
        !self.has_workers() && exited.all(|(_, status)| status.exit_status() == Some(0))
    }

    /// Returns the launcher's exit code for the failure of `node`, and a description of that
    /// failure.
    fn describe_exit(&self, node: NodeId) -> (i32, String) {
        let status = self.exited.get(&node);
        match status.map(|status| (status.exit_status(), status.terminating_signal())) {
            Some((Some(code @ 1..), _)) => (code, format!("exited with status {code}")),
            Some((_, Some(signal))) => (128 + signal, format!("was killed by signal {signal}")),
            _ => (1, "failed the job".into()),
        }
    }

    /// Reports the cause of the job's failure, and returns the exit code. All nodes of a failed job
    /// exit, and the `first` to do so is seldom the cause, so the scheduler's verdict takes
    /// precedence.
    async fn report_failure(&mut self, first: NodeId) -> i32 {
        self.await_until(EXPLAIN_WAIT, |this| this.running.is_empty()).await;
        self.await_until(POLL_INTERVAL, |this| this.verdict.get().is_some()).await;
        let culprit = match self.verdict.get().and_then(|verdict| verdict.failure.clone()) {
            Some(Failure::Aborted { node, .. }) => {
                self.await_until(CULPRIT_WAIT, |this| this.exited.contains_key(&node)).await;
                node
            }
            Some(Failure::Lost { node, .. }) => node,
            Some(stall) => {
                self.report(format!("{stall}; stopping the job"));
                return 1;
            }
            None => first,
        };
        let (code, description) = self.describe_exit(culprit);
        self.report(format!("{culprit} {description}; stopping the job"));
        code
    }

    /// Waits until `done` holds, `limit` has passed, or the launcher receives a signal to stop.
    async fn await_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) && start.elapsed() < limit {
            if let Ok(Event::Signalled(_)) = timeout(POLL_INTERVAL, self.next_event()).await {
                return;
            }
        }
    }

    /// Waits for a node to exit, or for a signal to stop.
    async fn next_event(&mut self) -> Event {
        poll_fn(|context| {
            // Check signals first. Ctrl-C reaches the nodes too, and their exits must not be
            // reported as the cause.
            if let Poll::Ready(signal) = self.poll_signals(context) {
                return Poll::Ready(Event::Signalled(signal));
            }
            while self.child_exits.poll_recv(context).is_ready() {}
            // Adopted orphans are reaped here too.
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some(node) = self.running.remove(&pid) {
                    self.exited.insert(node, status);
                    return Poll::Ready(Event::Exited(node));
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

    /// Prints a message of the launcher. A thread does the writing, so a full pipe cannot block the
    /// supervisor.
    pub(super) fn report(&mut self, message: String) {
        let line = if self.log.is_json {
            self.log.line(tracing::Level::WARN, &message)
        } else {
            format!("[launch] {message}\n")
        };
        let write = move || drop(io::stderr().write_all(line.as_bytes()));
        self.writers.extend(std::thread::Builder::new().spawn(write));
    }
}

fn live_workers(job: &JobStatus) -> impl Iterator<Item = NodeId> {
    let alive = job.members.iter().filter(|member| member.state == MemberState::Alive);
    alive.map(|member| member.node).filter(|node| node.role == Role::Worker)
}

/// Returns whether the scheduler knows of a live worker besides `node`. A job that may grow can
/// have workers that the launcher has not started.
async fn has_other_worker(node: NodeId, scheduler: &Dialer) -> bool {
    let job = status_of(scheduler).await;
    job.is_some_and(|job| live_workers(&job).any(|worker| worker != node))
}

/// Returns the job's status, or `None` if the scheduler does not answer in time.
async fn status_of(scheduler: &Dialer) -> Option<JobStatus> {
    timeout(EXPLAIN_WAIT, scheduler.status()).await.ok()?.ok()
}

/// Waits for the scheduler's verdict, and stores it in `slot`. Retries after an error, because the
/// scheduler may not be listening yet.
async fn await_verdict(scheduler: Dialer, slot: Arc<OnceLock<Verdict>>) {
    loop {
        match scheduler.verdict().await {
            Ok(verdict) => return drop(slot.set(verdict)),
            Err(_) => sleep(Duration::from_millis(2)).await,
        }
    }
}

/// Pauses before it awaits `future`, to limit how often a loop polls.
async fn after_pause<T>(future: impl Future<Output = T>) -> T {
    sleep(5 * POLL_INTERVAL).await;
    future.await
}
