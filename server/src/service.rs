//! Drives the [`Server`] from the workers' streams, the engine and a clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::config::NodeConfig;
use gradmill_common::device::{Choice, Chosen, Context};
use gradmill_common::member::{Health, Notice, Session};
use gradmill_common::net::{Listener, Outbox, Parcel};
use gradmill_common::protocol::data::{Reply, Request, SliceId};
use gradmill_common::runtime::{self, Clock, Running};
use gradmill_common::{Error, Result};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::checkpoint::Checkpoints;
use crate::compute::Compute;
use crate::exchange::Exchange;
use crate::store::Computed;
use crate::{Action, Event, Hooks, Server};

/// How long the news of a failure has to reach the workers.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// One call of `Exchange`. A worker that reconnects has a new one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Stream {
    /// A reader has none, and so gets a number past the last rank.
    pub(crate) rank: u32,
    /// Among the streams that its worker has at once.
    pub(crate) index: usize,
    pub(crate) of: usize,
    pub(crate) number: u64,
}

pub(crate) enum Input {
    Opened(Stream, Outbox<Reply>),
    Requests(Stream, Vec<Request>),
    Closed(Stream),
    Computed(Vec<(SliceId, Computed)>),
    Event(Event),
}

/// The way into the driver. What is sent after the server has exited is dropped.
#[derive(Clone)]
pub(crate) struct Inputs(UnboundedSender<Input>);

impl Inputs {
    pub(crate) fn send(&self, input: Input) {
        let _exited = self.0.send(input);
    }

    pub(crate) fn event(&self, event: Event) {
        self.send(Input::Event(event));
    }

    /// Called while the operation still holds its stores, so that their results keep their order.
    pub(crate) fn computed(&self, results: impl IntoIterator<Item = (SliceId, Computed)>) {
        let results = Vec::from_iter(results);
        if !results.is_empty() {
            self.send(Input::Computed(results));
        }
    }
}

/// Opens the device, and starts a server on it.
pub fn start(config: &NodeConfig, hooks: Hooks) -> Result<Running> {
    let health = Health::default();
    // Before joining: a device can take longer to open than a worker waits for a silent server.
    let chosen = config.device.open(config.rank.unwrap_or(0))?;
    let task = serve(config.clone(), chosen, hooks, health.clone());
    Ok(Running { health, thread: runtime::spawn("gm-server", config.verbosity, task)? })
}

async fn serve(config: NodeConfig, chosen: Chosen, hooks: Hooks, health: Health) -> Result<()> {
    if config.device != Choice::Exactly(Context::Cpu) {
        tracing::info!("{chosen}");
    }
    let listener = Listener::for_server(&config)?;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let inputs = Inputs(sender);
    let notices = inputs.clone();
    let notify = move |notice| notices.event(Event::Notice(notice));
    let session = Session::start(&config, listener.advertised.to_string(), health.clone(), notify)?;
    let job = match receiver.recv().await {
        Some(Input::Event(Event::Notice(Notice::Started(job)))) => job,
        Some(Input::Event(Event::Notice(Notice::Ended(result)))) => return result,
        _ => return Err(Error::Closed),
    };

    let mut clock = Clock::start();
    let mut driver = Driver {
        server: Server::new(&config, &job, chosen.device, clock.now()),
        compute: Compute::new(job.rank, chosen.device, hooks, health, inputs.clone())?,
        checkpoints: Checkpoints::start(&config, &job, inputs.clone())?,
        streams: BTreeMap::new(),
        exit: None,
        inputs: inputs.clone(),
        session,
    };
    // Workers that dialled sooner have waited in the listener's backlog.
    // Each dials its further connections only once it has its first.
    let listener = listener.spreading_past(job.workers.len());
    listener.serve(Exchange::new(job, config.shares_memory, inputs), true).await?;
    loop {
        let input = tokio::select! {
            () = clock.tick() => Input::Event(Event::Tick),
            Some(input) = receiver.recv() => input,
        };
        driver.take(clock.now(), input);
        if let Some(result) = driver.exit.take() {
            if result.is_err() {
                let _late = tokio::time::timeout(FAREWELL_WAIT, driver.hang_up(receiver)).await;
            }
            return result;
        }
    }
}

struct Driver {
    server: Server,
    compute: Compute,
    checkpoints: Checkpoints,
    session: Session,
    inputs: Inputs,
    /// By rank and index.
    streams: BTreeMap<(u32, usize), (Stream, Outbox<Reply>)>,
    exit: Option<Result<()>>,
}

impl Driver {
    fn take(&mut self, now: Instant, input: Input) {
        match input {
            Input::Opened(stream, outbox) => {
                self.streams.insert((stream.rank, stream.index), (stream, outbox));
                if stream.index == 0 {
                    self.step(now, Event::Connected(stream.rank));
                }
            }
            Input::Requests(stream, requests) => {
                if let Some(outbox) = self.outbox(stream) {
                    outbox.note_received(&requests);
                }
                requests
                    .into_iter()
                    .for_each(|request| self.step(now, Event::Request(stream.rank, request)));
            }
            Input::Closed(stream) if self.outbox(stream).is_some() => {
                self.streams.remove(&(stream.rank, stream.index));
                if stream.index == 0 {
                    self.step(now, Event::Disconnected(stream.rank));
                }
            }
            Input::Closed(_) => {}
            Input::Computed(results) => results
                .into_iter()
                .for_each(|(slice, computed)| self.step(now, Event::Computed(slice, computed))),
            Input::Event(event) => self.step(now, event),
        }
        self.compute.flush();
    }

    /// `None` for a stream that has been replaced.
    fn outbox(&self, stream: Stream) -> Option<&Outbox<Reply>> {
        self.streams
            .get(&(stream.rank, stream.index))
            .filter(|(current, _)| *current == stream)
            .map(|(_, outbox)| outbox)
    }

    fn step(&mut self, now: Instant, event: Event) {
        for action in self.server.step(now, event) {
            match action {
                Action::Reply(rank, reply) => {
                    // While any of its streams is down, a worker expects to ask again.
                    let count = self.streams.get(&(rank, 0)).map_or(1, |(first, _)| first.of);
                    if let Some((_, outbox)) = self.streams.get(&(rank, reply.stream(count))) {
                        outbox.push(reply);
                    }
                }
                Action::Compute { slice, store, priority, job } => {
                    self.compute.job(slice, store, priority, job)
                }
                Action::StartGrace { slice, round, grace } => {
                    let inputs = self.inputs.clone();
                    tokio::spawn(async move {
                        tokio::time::sleep(grace).await;
                        inputs.event(Event::GraceOver { slice, round });
                    });
                }
                Action::Command { worker, sequence, id, body } => {
                    self.compute.command(worker, sequence, id, body)
                }
                Action::Checkpoint { worker, sequence, body, stores } => {
                    self.checkpoints.order(worker, sequence, body, stores)
                }
                Action::Member(event) => self.session.send(event),
                Action::Exit(result) => self.exit = Some(result),
            }
        }
    }

    /// Ends every stream after its last replies, and waits for the workers to hang up too.
    async fn hang_up(mut self, mut receiver: UnboundedReceiver<Input>) {
        let mut open: Vec<_> =
            std::mem::take(&mut self.streams).into_values().map(|(stream, _)| stream).collect();
        while !open.is_empty() {
            if let Some(Input::Closed(closed)) = receiver.recv().await {
                open.retain(|&stream| stream != closed);
            }
        }
    }
}
