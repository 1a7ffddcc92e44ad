//! Drives the [`Client`] from calls, the servers' streams and a clock, on a thread of its own.

use std::collections::HashMap;
use std::thread::JoinHandle;
use std::time::Instant;

use gradmill_common::config::NodeConfig;
use gradmill_common::member::{Health, Notice, Session};
use gradmill_common::net::{LinkEvent, MAX_DATA_BYTES, Outbox, Peer, wire};
use gradmill_common::protocol::control::Job;
use gradmill_common::protocol::data::{Reply, Request, Sender};
use gradmill_common::runtime::{self, Clock};
use gradmill_common::{Error, Result};
use gradmill_proto::cluster as pb;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;

use crate::client::{Action, Call, CallId, Client, Event};
use crate::store::Caller;

enum Input {
    Call(Call, Caller),
    Link(u32, LinkEvent<Outbox<Request>, (u64, Vec<Reply>)>),
    Event(Event),
    Stop,
}

/// The way to the driver.
#[derive(Debug, Clone)]
pub(crate) struct Calls(UnboundedSender<Input>);

impl Calls {
    /// If the driver has stopped, dropping `caller` tells it so.
    pub(crate) fn send(&self, call: Call, caller: Caller) {
        let _stopped = self.0.send(Input::Call(call, caller));
    }
}

/// A running driver. Dropping it hangs up on everyone.
#[derive(Debug)]
pub(crate) struct Running {
    pub(crate) job: Job,
    pub(crate) health: Health,
    pub(crate) calls: Calls,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// Joins the job, and returns once all of its nodes have.
    pub(crate) fn join(config: &NodeConfig) -> Result<Self> {
        let (inputs, mut receiver) = mpsc::unbounded_channel();
        let notices = inputs.clone();
        let notify = move |notice| drop(notices.send(Input::Event(Event::Notice(notice))));
        let health = Health::default();
        let session = Session::start(config, String::new(), health.clone(), notify)?;
        let job = match runtime::wait(receiver.recv())? {
            Some(Input::Event(Event::Notice(Notice::Started(job)))) => job,
            Some(Input::Event(Event::Notice(Notice::Ended(Err(error))))) => return Err(error),
            _ => return Err(Error::Closed),
        };
        let task = run(config.clone(), job.clone(), session, inputs.clone(), receiver);
        let thread = Some(runtime::spawn("gm-worker", config.verbosity, task)?);
        Ok(Self { job, health, calls: Calls(inputs), thread })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _stopped = self.calls.0.send(Input::Stop);
        let _reported_by_the_panic_hook = self.thread.take().map(JoinHandle::join);
    }
}

async fn run(
    config: NodeConfig,
    job: Job,
    session: Session,
    inputs: UnboundedSender<Input>,
    mut receiver: UnboundedReceiver<Input>,
) {
    let Some(sender) = Sender::of(&job, job.rank) else { return };
    let mut links = JoinSet::new();
    for (rank, address) in (0..).zip(&job.servers) {
        let server = Peer {
            address: address.clone(),
            token: config.access.token.clone(),
            patience: job.heartbeats.timeout,
        };
        let open = move || {
            let (outbox, batches) = Outbox::new();
            (outbox, batches.map(move |batch| wire::encode_requests(batch, sender)))
        };
        let inputs = inputs.clone();
        let report = move |event| drop(inputs.send(Input::Link(rank, event)));
        links.spawn(server.maintain(
            pb::EXCHANGE_PATH,
            MAX_DATA_BYTES,
            open,
            wire::decode_replies,
            report,
        ));
    }

    let mut clock = Clock::start();
    let mut driver = Driver {
        client: Client::new(&config, &job, clock.now()),
        session,
        links,
        streams: job.servers.iter().map(|_| Stream::Down).collect(),
        callers: HashMap::new(),
        calls_made: 0,
    };
    loop {
        let input = tokio::select! {
            () = clock.tick() => Input::Event(Event::Tick),
            Some(input) = receiver.recv() => input,
        };
        let now = clock.now();
        match input {
            Input::Call(call, caller) => {
                driver.calls_made += 1;
                driver.callers.insert(driver.calls_made, caller);
                driver.step(now, Event::Call(driver.calls_made, call));
            }
            Input::Link(server, event) => driver.link(now, server, event),
            Input::Event(event) => driver.step(now, event),
            Input::Stop => return,
        }
    }
}

enum Stream {
    Down,
    /// The server has yet to accept this worker.
    Opening(Outbox<Request>),
    Up(Outbox<Request>),
}

struct Driver {
    client: Client,
    session: Session,
    links: JoinSet<()>,
    /// By server.
    streams: Vec<Stream>,
    callers: HashMap<CallId, Caller>,
    calls_made: CallId,
}

impl Driver {
    fn link(
        &mut self,
        now: Instant,
        server: u32,
        event: LinkEvent<Outbox<Request>, (u64, Vec<Reply>)>,
    ) {
        let stream = &mut self.streams[server as usize];
        match (event, std::mem::replace(stream, Stream::Down)) {
            (LinkEvent::Opened(outbox), _) => *stream = Stream::Opening(outbox),
            (LinkEvent::Closed(outage), _) => self.step(now, Event::Disconnected(server, outage)),
            (LinkEvent::Received(_), Stream::Down) => {}
            (received @ LinkEvent::Received(_), Stream::Opening(outbox)) => {
                *stream = Stream::Up(outbox);
                self.step(now, Event::Connected(server));
                self.link(now, server, received);
            }
            (LinkEvent::Received((received_bytes, replies)), Stream::Up(outbox)) => {
                outbox.acknowledge(received_bytes);
                *stream = Stream::Up(outbox);
                replies.into_iter().for_each(|reply| self.step(now, Event::Reply(server, reply)));
            }
        }
    }

    fn step(&mut self, now: Instant, event: Event) {
        for action in self.client.step(now, event) {
            match action {
                Action::Send(server, request) => {
                    if let Stream::Up(outbox) = &self.streams[server as usize] {
                        outbox.push(request);
                    }
                }
                Action::Deliver { call, item, range, value } => {
                    if let Some(caller) = self.callers.get(&call) {
                        caller.deliver(item, range.start, value);
                    }
                }
                Action::Finish(call, result) => {
                    if let Some(caller) = self.callers.remove(&call) {
                        caller.finish(result);
                    }
                }
                Action::Member(event) => self.session.send(event),
                Action::HangUp => {
                    self.links.abort_all();
                    self.streams.fill_with(|| Stream::Down);
                }
            }
        }
    }
}
