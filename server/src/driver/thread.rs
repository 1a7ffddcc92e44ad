//! One of a server's threads. It drives a [`Server`] from its shards' streams and a clock, and does
//! the arithmetic itself, while the received bytes are still in its cache.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::device::Device;
use gradmill_common::{Error, Result};
use gradmill_net::runtime::Clock;
use gradmill_net::{NodeConfig, Thread, runtime};
use gradmill_proto::Credential;
use gradmill_proto::figures::Figures;
use gradmill_proto::job::JobView;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use super::checkpoints::Checkpoints;
use super::compute::{Compute, HookThread};
use super::inputs::{Input, Inputs, SupervisorInput};
use super::streams::Streams;
use crate::events::{Action, Event, ShardEvent};
use crate::machine::Server;

/// How long a failing thread waits for its last replies, which give the cause, to reach the
/// workers.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(1);

const FIGURES_INTERVAL: Duration = Duration::from_millis(200);

/// After working on this many bytes, the thread yields so that its connections can send replies and
/// read more requests.
const YIELD_BYTES: usize = 256 << 10;

/// What all threads of a server are given.
#[derive(Clone)]
pub(super) struct Setup {
    pub(super) config: NodeConfig,
    pub(super) job: JobView,
    pub(super) threads: usize,
    pub(super) device: &'static dyn Device,
    pub(super) credential: Credential,
    pub(super) hooks: HookThread,
    pub(super) checkpoints: Checkpoints,
    pub(super) supervisor: UnboundedSender<SupervisorInput>,
}

struct Driver {
    number: usize,
    server: Server,
    /// By shard.
    streams: BTreeMap<u32, Streams>,
    compute: Compute,
    inputs: Inputs,
    setup: Setup,
    exit: Option<Result<()>>,
}

/// Starts a thread that drives `server`, and returns once it can take connections.
pub(super) async fn start(number: usize, server: Server, setup: Setup) -> Result<(Thread, Inputs)> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let inputs = Inputs::new(sender);
    let log = setup.config.log.clone();
    let streams = |shard| {
        (shard, Streams::new(&setup.config, &setup.job, setup.credential, inputs.of_shard(shard)))
    };
    let driver = Driver {
        number,
        streams: server.shards().map(streams).collect(),
        compute: Compute::new(setup.device, setup.threads, setup.hooks.clone(), inputs.clone()),
        inputs: inputs.clone(),
        exit: None,
        server,
        setup,
    };
    let (ready, started) = oneshot::channel();
    runtime::spawn(&format!("gm-shards-{number}"), &log, async move {
        let _abandoned = ready.send(Thread::current());
        driver.run(receiver).await
    })?;
    Ok((started.await.map_err(|_| Error::Closed)?, inputs))
}

impl Driver {
    async fn run(mut self, mut receiver: UnboundedReceiver<(u32, Input)>) {
        let mut clock = Clock::start();
        let mut next_figures = Instant::now();
        let mut bytes_since_yield = 0;
        self.step(clock.now(), Event::Tick);
        while self.exit.is_none() && !self.setup.supervisor.is_closed() {
            tokio::select! {
                () = clock.tick() => {
                    self.step(clock.now(), Event::Tick);
                    if Instant::now() >= next_figures {
                        next_figures = Instant::now() + FIGURES_INTERVAL;
                        let figures = Box::new(self.figures());
                        self.notify_supervisor(SupervisorInput::Figures(self.number, figures));
                    }
                }
                Some((shard, input)) = receiver.recv() => {
                    self.handle_input(clock.now(), shard, input)
                }
            }
            if self.compute.wants_more() && !receiver.is_empty() {
                continue;
            }
            while let Some((results, bytes)) = self.compute.run_next() {
                let now = clock.now();
                for (shard, bucket, report) in results {
                    self.step(now, Event::Shard(shard, ShardEvent::Computed(bucket, report)));
                }
                bytes_since_yield += bytes;
                if bytes_since_yield >= YIELD_BYTES {
                    bytes_since_yield = 0;
                    tokio::task::yield_now().await;
                }
            }
        }
        if let Some(Err(_)) = self.exit {
            let _late = tokio::time::timeout(HANG_UP_TIMEOUT, self.hang_up(receiver)).await;
        }
    }

    /// Turns one input into events for the state machine.
    fn handle_input(&mut self, now: Instant, shard: u32, input: Input) {
        let mut events = Vec::new();
        match (input, self.streams.get_mut(&shard)) {
            (Input::Notice(notice), _) => self.step(now, Event::Notice(notice)),
            (_, None) => {}
            (Input::Opened { sender, stream, outbox, admission }, Some(streams)) => {
                let admitted = self.server.admits(&sender);
                if admitted.is_ok() {
                    events.extend(streams.open(stream, outbox));
                }
                let _hung_up = admission.send(admitted);
            }
            (Input::Requests { stream, requests, credit }, Some(streams)) => {
                if streams.receive(stream, credit) {
                    for request in requests {
                        self.step(
                            now,
                            Event::Shard(shard, ShardEvent::Request(stream.peer, request)),
                        );
                    }
                }
            }
            (Input::Closed(stream), Some(streams)) => events.extend(streams.close(stream)),
            (Input::Backup(log, event), Some(streams)) => events = streams.backup_event(log, event),
            (Input::Updated(bucket, report), _) => {
                self.compute.resume(shard, bucket);
                events.extend(report.map(|report| ShardEvent::Computed(bucket, report)));
            }
            (Input::Shard(event), _) => events.push(event),
        }
        for event in events {
            self.step(now, Event::Shard(shard, event));
        }
    }

    /// Gives the state machine one event, and carries out the resulting actions.
    fn step(&mut self, now: Instant, event: Event) {
        for (shard, action) in self.server.step(now, event) {
            let Some(streams) = self.streams.get_mut(&shard) else { continue };
            match action {
                Action::Reply(peer, reply) => streams.reply(peer, reply),
                Action::HangUp(peer) => streams.hang_up(peer),
                Action::DialBackup(backup, target) => streams.dial_backup(backup, target),
                Action::Log(backup, request) => streams.log(backup, request),
                Action::Compute { bucket, store, work } => {
                    self.compute.add(shard, bucket, store, work)
                }
                Action::StartGrace(timer, grace) => {
                    let inputs = self.inputs.of_shard(shard);
                    tokio::spawn(async move {
                        tokio::time::sleep(grace).await;
                        inputs.event(ShardEvent::GraceOver(timer));
                    });
                }
                Action::Command { worker, sequence, id, body } => {
                    let server = self.setup.job.rank;
                    let inputs = self.inputs.of_shard(shard);
                    self.setup.hooks.command(inputs, server, worker, sequence, id, body)
                }
                Action::LoadOrder { worker, sequence, body, stores } => {
                    let inputs = self.inputs.of_shard(shard);
                    self.setup.checkpoints.order(shard, inputs, worker, sequence, body, stores)
                }
                Action::Save(draft, task) => {
                    self.setup.checkpoints.save(shard, self.inputs.of_shard(shard), draft, task)
                }
                Action::Member(event) => {
                    let _exited =
                        self.setup.supervisor.send(SupervisorInput::Member(self.number, event));
                }
                Action::Exit(result) => self.exit = Some(result),
            }
        }
    }

    fn notify_supervisor(&self, input: SupervisorInput) {
        let _exited = self.setup.supervisor.send(input);
    }

    fn figures(&self) -> Figures {
        let mut figures = self.server.figures();
        for streams in self.streams.values() {
            figures.traffic += streams.traffic;
        }
        figures
    }

    /// Ends every stream after its last replies, and waits for the workers to hang up too.
    async fn hang_up(&mut self, mut receiver: UnboundedReceiver<(u32, Input)>) {
        let mut open = Vec::from_iter(self.streams.values_mut().flat_map(Streams::end_all));
        while !open.is_empty() {
            if let Some((_, Input::Closed(closed))) = receiver.recv().await {
                open.retain(|&stream| stream != closed);
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let exit = self.exit.take();
        self.notify_supervisor(SupervisorInput::Exited(self.number, exit));
    }
}
