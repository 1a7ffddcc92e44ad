//! The worker's driver, which runs the [`Client`] on a thread of its own.
//!
//! The driver feeds the client the store's calls, the servers' replies, the scheduler's notices and
//! clock ticks, and carries out the actions that the client returns. Everything but the ticks
//! arrives through one channel, so the client needs no lock.

mod links;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use foldhash::HashMap;
use gradmill_common::device::Context;
use gradmill_common::storage::Storage;
use gradmill_common::{Error, Result};
use gradmill_net::member::{Health, Notice, Session};
use gradmill_net::runtime::Clock;
use gradmill_net::{NodeConfig, runtime};
use gradmill_proto::data::Reply;
use gradmill_proto::figures::{Figures, Times};
use gradmill_proto::job::JobView;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use self::links::{Links, Sharing, StreamEvent};
use crate::client::{Action, Arrival, Call, CallId, Client, Event, Output, StepCall, VersionCall};
use crate::threads::Threads;

/// Receives the values that arrive for a call, and then the call's result.
pub(crate) trait Receiver: Send {
    fn deliver(&self, arrival: Arrival);
    fn finish(&self, result: Result<Output>);
}

/// A message to the driver's thread.
enum Input {
    Call(Call, Box<dyn Receiver>),
    Link(StreamEvent),
    Event(Event),
    Stop,
}

/// A handle through which the store sends calls to the driver.
#[derive(Debug, Clone)]
pub(crate) struct Calls {
    inputs: UnboundedSender<Input>,
    /// Set for a snapshot: the hold that all of its pulls read from.
    hold: Option<Arc<Hold>>,
}

/// A hold on the servers. Dropping this makes them release it.
#[derive(Debug)]
struct Hold {
    id: u64,
    inputs: UnboundedSender<Input>,
}

/// Wraps a receiver, and keeps a hold alive until the receiver's call is over.
struct ReceiverWithHold<R> {
    caller: R,
    _hold: Arc<Hold>,
}

/// The receiver of a call whose result does not matter.
struct IgnoreResult;

impl Calls {
    /// Sends a call to the driver. If the driver has stopped, `caller` is dropped without a result,
    /// which is how it finds out.
    pub(crate) fn send(&self, call: Call, caller: impl Receiver + 'static) {
        let _stopped = self.inputs.send(match (&self.hold, call) {
            (Some(hold), pull @ (Call::Exchange(_) | Call::Rows(_))) => {
                let caller = ReceiverWithHold { caller, _hold: hold.clone() };
                Input::Call(Call::Held(hold.id, Box::new(pull)), Box::new(caller))
            }
            (_, call) => Input::Call(call, Box::new(caller)),
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let release = Call::Version(VersionCall::Release(self.id));
        let _stopped = self.inputs.send(Input::Call(release, Box::new(IgnoreResult)));
    }
}

impl<R: Receiver> Receiver for ReceiverWithHold<R> {
    fn deliver(&self, arrival: Arrival) {
        self.caller.deliver(arrival);
    }

    fn finish(&self, result: Result<Output>) {
        self.caller.finish(result);
    }
}

impl Receiver for IgnoreResult {
    fn deliver(&self, _: Arrival) {}

    fn finish(&self, _: Result<Output>) {}
}

/// A handle to a running driver. Dropping the last clone stops the driver and closes all of its
/// connections.
#[derive(Debug, Clone)]
pub(crate) struct Running {
    pub(crate) job: JobView,
    pub(crate) health: Health,
    pub(crate) calls: Calls,
    pub(crate) sharing: Sharing,
    pub(crate) threads: Threads,
    /// The store's log, for messages that are written on a caller's thread.
    pub(crate) log: tracing::Dispatch,
    _thread: Arc<DriverThread>,
}

/// Stops and joins the driver's thread when dropped.
#[derive(Debug)]
struct DriverThread {
    inputs: UnboundedSender<Input>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// Joins the job and starts the driver. Returns once all of the job's nodes have joined.
    pub(crate) fn join(config: &NodeConfig) -> Result<Self> {
        let (inputs, mut receiver) = mpsc::unbounded_channel();
        let notices = inputs.clone();
        let notify = move |notice| drop(notices.send(Input::Event(Event::Notice(notice))));
        let health = Health::default();
        let session = Session::start(config, String::new(), health.clone(), notify)?;
        let job = match gradmill_common::blocking::wait(receiver.recv())? {
            Some(Input::Event(Event::Notice(Notice::Started(job)))) => job,
            Some(Input::Event(Event::Notice(Notice::Ended(Err(error))))) => return Err(error),
            _ => return Err(Error::Closed),
        };
        let sharing = Sharing {
            shards: job.shards.iter().map(|_| AtomicBool::new(false)).collect(),
            gradients: Storage::new(Context::Cpu),
            wanted: Arc::default(),
            parts: Arc::default(),
        };
        let threads = Threads::default();
        threads.add_current();
        let task = run(
            config.clone(),
            job.clone(),
            session,
            sharing.clone(),
            threads.clone(),
            inputs.clone(),
            receiver,
        );
        let thread = Some(runtime::spawn("gm-worker", &config.log, task)?);
        Ok(Self {
            job,
            health,
            calls: Calls { inputs: inputs.clone(), hold: None },
            sharing,
            threads,
            log: config.log.dispatch(),
            _thread: Arc::new(DriverThread { inputs, thread }),
        })
    }

    /// Returns a handle to the same driver whose pulls read the version that `hold` keeps. The hold
    /// is released once all clones of that handle are dropped and their pulls are over.
    pub(crate) fn holding(&self, hold: u64) -> Self {
        let inputs = self.calls.inputs.clone();
        let hold = Some(Arc::new(Hold { id: hold, inputs: inputs.clone() }));
        Self { calls: Calls { inputs, hold }, ..self.clone() }
    }
}

impl Drop for DriverThread {
    fn drop(&mut self) {
        let _stopped = self.inputs.send(Input::Stop);
        let _reported_by_the_panic_hook = self.thread.take().map(JoinHandle::join);
    }
}

/// The driver's event loop, which runs until it receives `Input::Stop`.
async fn run(
    config: NodeConfig,
    job: JobView,
    session: Session,
    sharing: Sharing,
    threads: Threads,
    inputs: UnboundedSender<Input>,
    mut receiver: UnboundedReceiver<Input>,
) {
    let mut clock = Clock::start();
    let mut driver = Driver {
        client: Client::new(&config, &job, clock.now()).with_holds_from(rand::random()),
        links: Links::new(&config, &job, session.credential, sharing, inputs),
        session,
        callers: HashMap::default(),
        calls_made: 0,
        call_time: Times::default(),
    };
    driver.step(clock.now(), Event::Tick);
    loop {
        let input = tokio::select! {
            () = clock.tick() => {
                driver.session.monitor.refresh(|| driver.figures());
                driver.step(clock.now(), Event::Callers(threads.observe()));
                Input::Event(Event::Tick)
            }
            Some(input) = receiver.recv() => input,
        };
        let now = clock.now();
        match input {
            Input::Call(call, caller) => {
                driver.calls_made += 1;
                let is_timed = matches!(
                    call,
                    Call::Exchange(_)
                        | Call::Rows(_)
                        | Call::Step { call: StepCall::End { .. }, .. }
                );
                driver.callers.insert(driver.calls_made, (caller, is_timed.then_some(now)));
                driver.step(now, Event::Call(driver.calls_made, call));
            }
            Input::Link(stream_event) => {
                for event in driver.links.handle_event(now, stream_event) {
                    driver.step(now, event);
                }
            }
            Input::Event(event) => driver.step(now, event),
            Input::Stop => return,
        }
    }
}

struct Driver {
    client: Client,
    session: Session,
    links: Links,
    /// The receiver of each unfinished call, with the start time of the calls that are timed:
    /// pushes, pulls and the ends of steps.
    callers: HashMap<CallId, (Box<dyn Receiver>, Option<Instant>)>,
    calls_made: CallId,
    call_time: Times,
}

impl Driver {
    /// Returns the metrics that ride on this worker's heartbeats.
    fn figures(&self) -> Figures {
        Figures {
            traffic: self.links.traffic,
            call_time: self.call_time.clone(),
            servers_awaited: self.links.awaited.clone(),
            parts: self.links.sharing.parts.load(Ordering::Relaxed),
            ..Figures::default()
        }
    }

    /// Hands one event to the client, and carries out the resulting actions.
    fn step(&mut self, now: Instant, event: Event) {
        // A server may report the job's failure before the scheduler does. Record it first, because
        // a caller that gets the error may at once ask which nodes are dead.
        if let Event::Reply(_, Reply::Failed(failure)) = &event {
            self.session.health.observe(&Notice::Ended(Err(failure.clone().into())));
        }
        if let Event::Notice(Notice::Changed(job)) = &event {
            self.links.update_primaries(job);
        }
        for action in self.client.step(now, event) {
            match action {
                Action::Send(shard, request) => self.links.send(shard, request),
                Action::Dial(shard, address) => self.links.redirect(shard, address),
                Action::Deliver(call, arrival) => {
                    if let Some((caller, _)) = self.callers.get(&call) {
                        caller.deliver(arrival);
                    }
                }
                Action::Finish(call, result) => {
                    if let Some((caller, start)) = self.callers.remove(&call) {
                        caller.finish(result);
                        if let Some(start) = start {
                            self.call_time.add_time(now - start);
                        }
                    }
                }
                Action::Member(event) => self.session.send(event),
                Action::Wanted(want) => {
                    self.links.sharing.wanted.lock().insert(want.rank, want);
                }
                Action::HangUp => self.links.hang_up(),
            }
        }
    }
}
