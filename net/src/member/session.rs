//! Drives a [`Member`] on a thread and a connection of its own, so that the node's heartbeats keep
//! going out however busy the node is.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use gradmill_common::Result;
use gradmill_common::node::NodeId;
use gradmill_proto::control::{ToNode, ToScheduler, encode_to_scheduler};
use gradmill_proto::{Credential, cluster as pb};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{Action, Event, Health, Member, Monitor, Notice};
use crate::runtime::Clock;
use crate::{Dialer, LinkEvent, MAX_CONTROL_BYTES, NodeConfig, runtime};

/// How long an ending session waits for its `Bye` to reach the scheduler.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

static TERMINATED: AtomicBool = AtomicBool::new(false);
static DRAINING: AtomicBool = AtomicBool::new(false);

/// A node's session with the scheduler. Dropping it hangs up.
#[derive(Debug)]
pub struct Session {
    /// The secret by which the node identifies itself to the servers that it dials.
    pub credential: Credential,
    /// Where the node publishes its figures.
    pub monitor: Monitor,
    /// What the scheduler has said about the other nodes.
    pub health: Health,
    inputs: UnboundedSender<Input>,
    thread: Option<JoinHandle<()>>,
}

enum Input {
    Event(Event),
    Link(LinkEvent<UnboundedSender<pb::ToScheduler>, ToNode>),
    Stop,
}

impl Session {
    /// Starts to join the job. `address` is where workers reach this node, if it is a server.
    /// `notify` is called on the session's thread for each notice.
    pub fn start(
        config: &NodeConfig,
        address: String,
        health: Health,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> Result<Self> {
        let (inputs, receiver) = mpsc::unbounded_channel();
        let observer = health.clone();
        let notify = move |notice| {
            observer.observe(&notice);
            notify(notice);
        };
        let credential = Credential(rand::random());
        let monitor = Monitor::new();
        let task = run(
            config.clone(),
            credential,
            monitor.clone(),
            address,
            inputs.clone(),
            receiver,
            notify,
        );
        Ok(Self {
            credential,
            monitor,
            health,
            inputs,
            thread: Some(runtime::spawn("gm-session", &config.log, task)?),
        })
    }

    /// Makes every node of this process tell its scheduler that it is ending.
    pub fn terminate_all() {
        TERMINATED.store(true, Ordering::Relaxed);
    }

    /// Whether [`terminate_all`](Self::terminate_all) has been called.
    pub fn is_terminated() -> bool {
        TERMINATED.load(Ordering::Relaxed)
    }

    /// Returns whether a server of this process, after [`terminate_all`](Self::terminate_all), has
    /// been told to stay until its shards have moved.
    pub fn is_draining() -> bool {
        DRAINING.load(Ordering::Relaxed)
    }

    /// Hands an event to the [`Member`]. Events after [`Notice::Ended`] are ignored.
    pub fn send(&self, event: Event) {
        let _ended = self.inputs.send(Input::Event(event));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ended = self.inputs.send(Input::Stop);
        let _reported_by_the_panic_hook = self.thread.take().map(JoinHandle::join);
    }
}

/// The session's event loop, which runs until the member ends or the [`Session`] is dropped.
async fn run(
    config: NodeConfig,
    credential: Credential,
    monitor: Monitor,
    address: String,
    inputs: UnboundedSender<Input>,
    mut receiver: UnboundedReceiver<Input>,
    notify: impl Fn(Notice),
) {
    let scheduler = Dialer::scheduler(&config);
    let open = || {
        let (sender, messages) = mpsc::unbounded_channel();
        (sender, UnboundedReceiverStream::new(messages), <pb::ToNode as TryInto<ToNode>>::try_into)
    };
    let dial = |pause| {
        let scheduler = scheduler.clone();
        let inputs = inputs.clone();
        let report = move |event| drop(inputs.send(Input::Link(event)));
        tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            scheduler.maintain(pb::SESSION_PATH, MAX_CONTROL_BYTES, open, report).await
        })
    };
    let mut link = dial(Duration::ZERO);

    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let process = format!("pid {} on {host}", std::process::id());
    let mut clock = Clock::start();
    let mut member = Member::new(&config, credential.incarnation(), address, process, clock.now());
    let mut connection = None;
    let mut actions = Vec::new();
    let mut ended = false;
    let mut is_terminating = false;
    while !ended {
        let input = tokio::select! {
            () = clock.tick() => Some(Input::Event(Event::Tick)),
            input = receiver.recv() => input,
        };
        let event = match input {
            None | Some(Input::Stop) => return,
            Some(Input::Event(Event::Tick)) if !is_terminating && Session::is_terminated() => {
                is_terminating = true;
                Event::Terminate
            }
            Some(Input::Event(event)) => event,
            Some(Input::Link(LinkEvent::Opened(sender))) => {
                connection = Some(sender);
                Event::Connected
            }
            Some(Input::Link(LinkEvent::Received(message))) => {
                tracing::trace!("from the scheduler: {message:?}");
                Event::Received(message)
            }
            Some(Input::Link(LinkEvent::Closed(outage))) => {
                connection = None;
                Event::Disconnected(outage)
            }
        };
        member.step(clock.now(), event, &mut actions);
        DRAINING.fetch_or(member.is_draining(), Ordering::Relaxed);
        for action in actions.drain(..) {
            match action {
                Action::Send(message) => {
                    // Each heartbeat is followed by the node's figures, except a reader's.
                    let sends_figures =
                        matches!(message, ToScheduler::Heartbeat(_)) && !config.is_reader;
                    let figures =
                        sends_figures.then(|| ToScheduler::Figures(Box::new(monitor.latest())));
                    for message in [message].into_iter().chain(figures) {
                        let message = encode_to_scheduler(message, credential);
                        if let Some(sender) = &connection {
                            let _disconnected = sender.send(message);
                        }
                    }
                }
                Action::Pause(pause) => {
                    connection = None;
                    std::mem::replace(&mut link, dial(pause)).abort();
                }
                Action::Notify(notice) => {
                    if let Notice::Started(job) = &notice
                        && !config.is_reader
                    {
                        config.log.note_rank(job.rank);
                        let node = NodeId { role: config.role, rank: job.rank };
                        tokio::spawn(monitor.clone().serve(config.clone(), node));
                    }
                    ended |= matches!(notice, Notice::Ended(_));
                    notify(notice);
                }
            }
        }
    }

    // The scheduler closes the stream once it has read the `Bye`.
    let closed = async {
        while !matches!(receiver.recv().await, None | Some(Input::Link(LinkEvent::Closed(_)))) {}
    };
    if connection.is_some() {
        let _late = tokio::time::timeout(FAREWELL_WAIT, closed).await;
    }
}
