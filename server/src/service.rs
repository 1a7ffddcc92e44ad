//! Drives the [`Server`] from the workers' streams, the engine and a clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gradmill_common::config::NodeConfig;
use gradmill_common::device::{Choice, Chosen, Context};
use gradmill_common::member::{Health, Notice, Session};
use gradmill_common::net::{Listener, Outbox};
use gradmill_common::protocol::data::{Reply, Request};
use gradmill_common::runtime::{self, Clock, Running};
use gradmill_common::{Error, Result};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::compute::Compute;
use crate::exchange::Exchange;
use crate::{Action, Event, Hooks, Server};

/// How long the news of a failure has to reach the workers.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// One call of `Exchange`. A worker that reconnects has a new one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Stream {
    /// A reader has none, and so gets a number past the last rank.
    pub(crate) rank: u32,
    pub(crate) number: u64,
}

pub(crate) enum Input {
    Opened(Stream, Outbox<Reply>),
    Requests(Stream, Vec<Request>),
    Closed(Stream),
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
        streams: HashMap::new(),
        exit: None,
        inputs: inputs.clone(),
        session,
    };
    // Workers that dialled sooner have waited in the listener's backlog.
    listener.serve(Exchange::new(job, inputs), true).await?;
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
    session: Session,
    inputs: Inputs,
    /// By rank.
    streams: HashMap<u32, (Stream, Outbox<Reply>)>,
    exit: Option<Result<()>>,
}

impl Driver {
    fn take(&mut self, now: Instant, input: Input) {
        match input {
            Input::Opened(stream, outbox) => {
                self.streams.insert(stream.rank, (stream, outbox));
                self.step(now, Event::Connected(stream.rank));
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
                self.streams.remove(&stream.rank);
                self.step(now, Event::Disconnected(stream.rank));
            }
            Input::Closed(_) => {}
            Input::Event(event) => self.step(now, event),
        }
    }

    /// `None` for a stream that has been replaced.
    fn outbox(&self, stream: Stream) -> Option<&Outbox<Reply>> {
        self.streams
            .get(&stream.rank)
            .filter(|(current, _)| *current == stream)
            .map(|(_, outbox)| outbox)
    }

    fn step(&mut self, now: Instant, event: Event) {
        for action in self.server.step(now, event) {
            match action {
                Action::Reply(rank, reply) => {
                    if let Some((_, outbox)) = self.streams.get(&rank) {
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
                Action::Member(event) => self.session.send(event),
                Action::Exit(result) => self.exit = Some(result),
            }
        }
    }

    /// Ends every stream after its last replies, and waits for the workers to hang up too.
    async fn hang_up(mut self, mut receiver: UnboundedReceiver<Input>) {
        let mut open: Vec<_> = self.streams.drain().map(|(_, (stream, _))| stream).collect();
        while !open.is_empty() {
            if let Some(Input::Closed(closed)) = receiver.recv().await {
                open.retain(|&stream| stream != closed);
            }
        }
    }
}
