//! Drives the [`Server`] from the workers' streams, the engine and a clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::config::NodeConfig;
use gradmill_common::device::{Choice, Chosen, Context, Device};
use gradmill_common::member::{Health, Notice, Session};
use gradmill_common::metrics::Figures;
use gradmill_common::net::{ExchangeEvent, Listener, Outage, Outbox};
use gradmill_common::protocol::data::{Reply, Request, Sender, SliceId};
use gradmill_common::runtime::{self, Clock, Running};
use gradmill_common::{Error, Result};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use crate::checkpoint::Checkpoints;
use crate::compute::Compute;
use crate::exchange::Exchange;
use crate::station::Station;
use crate::{Action, Event, Hooks, Report, Server, ShareEvent};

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
    Opened {
        sender: Sender,
        stream: Stream,
        outbox: Outbox<Reply>,
        verdict: oneshot::Sender<Result<(), Outage>>,
    },
    Requests(Stream, Vec<Request>),
    Closed(Stream),
    /// On the stream to the backup of this term.
    Backup(u64, ExchangeEvent),
    Computed(Vec<(SliceId, Report)>),
    Share(ShareEvent),
    Notice(Notice),
}

/// The way into the driver, for news of one share. What is sent after the server has exited is
/// dropped.
#[derive(Clone)]
pub(crate) struct Inputs(u32, UnboundedSender<(u32, Input)>);

impl Inputs {
    pub(crate) fn of_share(&self, share: u32) -> Self {
        Self(share, self.1.clone())
    }

    pub(crate) fn send(&self, input: Input) {
        let _exited = self.1.send((self.0, input));
    }

    pub(crate) fn event(&self, event: ShareEvent) {
        self.send(Input::Share(event));
    }

    /// Called while the operation still holds its stores, so that their results keep their order.
    pub(crate) fn computed(&self, results: impl IntoIterator<Item = (SliceId, Report)>) {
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
    let rank = config.rank.or(config.preferred_rank).unwrap_or(0);
    let chosen = config.device.open(rank, config.reserved_gpus)?;
    let task = serve(config.clone(), chosen, hooks, health.clone());
    Ok(Running { health, thread: runtime::spawn("gm-server", &config.log, task)? })
}

async fn serve(config: NodeConfig, chosen: Chosen, hooks: Hooks, health: Health) -> Result<()> {
    if config.device != Choice::Exactly(Context::Cpu) {
        tracing::info!("{chosen}");
    }
    let listener = Listener::for_server(&config)?;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let inputs = Inputs(0, sender);
    let notices = inputs.clone();
    let notify = move |notice| notices.send(Input::Notice(notice));
    let session = Session::start(&config, listener.advertised.to_string(), health.clone(), notify)?;
    let job = match receiver.recv().await {
        Some((_, Input::Notice(Notice::Started(job)))) => job,
        Some((_, Input::Notice(Notice::Ended(result)))) => return result,
        _ => return Err(Error::Closed),
    };

    let mut clock = Clock::start();
    let station = |share| {
        let inputs = inputs.of_share(share);
        let compute =
            Compute::new(share, chosen.device, hooks.share(), health.clone(), inputs.clone())?;
        let checkpoints = Checkpoints::start(&config, &job, share, inputs.clone())?;
        Ok((share, Station::new(&config, &job, session.credential, compute, checkpoints, inputs)))
    };
    let mut driver = Driver {
        server: Server::new(&config, &job, chosen.device, clock.now()),
        stations: job.own_shares().map(station).collect::<Result<_>>()?,
        exit: None,
        session,
    };
    driver.step(clock.now(), Event::Tick);
    // Workers that dialled sooner have waited in the listener's backlog.
    // Each dials its further connections only once it has its first.
    let listener = listener.spreading_past(job.workers.len() + usize::from(job.is_replicated));
    listener.serve(Exchange::new(job.num_workers(), config.shares_memory, inputs), true).await?;
    loop {
        tokio::select! {
            () = clock.tick() => {
                driver.step(clock.now(), Event::Tick);
                driver.session.monitor.refresh(|| driver.figures(&config, chosen.device));
            }
            Some((share, input)) = receiver.recv() => driver.take(clock.now(), share, input),
        }
        driver.stations.values_mut().for_each(Station::flush);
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
    /// By share.
    stations: BTreeMap<u32, Station>,
    session: Session,
    exit: Option<Result<()>>,
}

impl Driver {
    fn take(&mut self, now: Instant, share: u32, input: Input) {
        let mut events = Vec::new();
        match (input, self.stations.get_mut(&share)) {
            (Input::Notice(notice), _) => self.step(now, Event::Notice(notice)),
            (Input::Opened { sender, stream, outbox, verdict }, station) => {
                let admitted = self.server.admits(&sender);
                events.extend(
                    station
                        .filter(|_| admitted.is_ok())
                        .and_then(|station| station.open(stream, outbox)),
                );
                let _hung_up = verdict.send(admitted);
            }
            (_, None) => {}
            (Input::Requests(stream, requests), Some(station)) => {
                for request in station.receive(stream, requests) {
                    self.step(now, Event::Share(share, ShareEvent::Request(stream.rank, request)));
                }
            }
            (Input::Closed(stream), Some(station)) => events.extend(station.close(stream)),
            (Input::Backup(term, event), Some(station)) => {
                events = station.hear_backup(term, event)
            }
            (Input::Computed(results), _) => {
                for (slice, report) in results {
                    self.step(now, Event::Share(share, ShareEvent::Computed(slice, report)));
                }
            }
            (Input::Share(event), _) => events.push(event),
        }
        events.into_iter().for_each(|event| self.step(now, Event::Share(share, event)));
    }

    fn step(&mut self, now: Instant, event: Event) {
        for (share, action) in self.server.step(now, event) {
            match (action, self.stations.get_mut(&share)) {
                (Action::Member(event), _) => self.session.send(event),
                (Action::Exit(result), _) => self.exit = Some(result),
                (action, Some(station)) => station.act(action),
                (_, None) => {}
            }
        }
    }

    fn figures(&self, config: &NodeConfig, device: &dyn Device) -> Figures {
        let mut figures =
            Figures { limit_bytes: config.memory_limit as u64, ..self.server.figures() };
        if !device.context().is_host() {
            figures.device_bytes = device.storage().stats().used_bytes as u64;
        }
        for Station { traffic, .. } in self.stations.values() {
            figures.traffic.sent += traffic.sent;
            figures.traffic.received += traffic.received;
        }
        figures
    }

    /// Ends every stream after its last replies, and waits for the workers to hang up too.
    async fn hang_up(mut self, mut receiver: UnboundedReceiver<(u32, Input)>) {
        let mut open = Vec::from_iter(self.stations.values_mut().flat_map(Station::end_streams));
        while !open.is_empty() {
            if let Some((_, Input::Closed(closed))) = receiver.recv().await {
                open.retain(|&stream| stream != closed);
            }
        }
    }
}
