//! The driver of the [`Scheduler`]. It serves the gRPC service and the status page, and feeds their
//! requests and the clock's ticks to the state machine in one event loop.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use gradmill_common::Result;
use gradmill_net::config::var;
use gradmill_net::member::{Health, Notice, Running};
use gradmill_net::runtime::Clock;
use gradmill_net::{Address, Listener, MAX_CONTROL_BYTES, NodeConfig, runtime};
use gradmill_proto::cluster::{self as pb, scheduler_server};
use gradmill_proto::control::{HeartbeatReply, ToNode};
use gradmill_proto::status::{JobStatus, Verdict};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::dashboard::routes::{Query, routes};
use crate::{Action, Event, Link, Scheduler};

/// How long the status page's long poll for the next state is held before it is answered.
const PAGE_INTERVAL: Duration = Duration::from_secs(1);

/// How long the scheduler stays up after the job has ended, if a status page has been polling it.
const PAGE_LINGER: Duration = Duration::from_millis(400);

type Outgoing = UnboundedSender<ToNode>;

/// What the gRPC handlers send to the event loop. A request carries the channel for its
/// reply.
enum Input {
    Opened(Link, Outgoing),
    Event(Event),
    Status(oneshot::Sender<JobStatus>),
    AwaitVerdict(oneshot::Sender<Verdict>),
    Drain(u32, oneshot::Sender<Result<(), String>>),
}

/// Starts a scheduler on a thread of its own, and returns it with the address that it listens on.
/// If the configured port is 0, it takes a free one.
pub fn start(config: &NodeConfig) -> Result<(Running, Address)> {
    let listener = Listener::for_scheduler(config)?;
    let address = listener.advertised.clone();
    let health = Health::default();
    let http =
        config.http.as_ref().map(|address| Listener::at(address, &config.access)).transpose();
    let http = http.map_err(|error| var::HTTP.error(error.to_string()))?;
    let task = serve(config.clone(), listener, http, health.clone());
    Ok((Running { health, thread: runtime::spawn("gm-scheduler", &config.log, task)? }, address))
}

/// Runs the event loop until the job is over, and returns how the job ended.
async fn serve(
    config: NodeConfig,
    listener: Listener,
    http: Option<Listener>,
    health: Health,
) -> Result<()> {
    let mut clock = Clock::start();
    let mut scheduler = Scheduler::new(&config, rand::random(), clock.now())?;
    let (inputs, mut receiver) = mpsc::unbounded_channel();
    let (query_sender, mut queries) = mpsc::unbounded_channel();
    if let Some(http) = http {
        tracing::info!("the status page is at {}", http.url());
        http.serve_http(routes(query_sender))?;
    }
    let service =
        scheduler_server::SchedulerServer::new(Service { inputs, links: AtomicU64::new(0) });
    listener.serve(service.max_decoding_message_size(MAX_CONTROL_BYTES), true).await?;

    let mut links = HashMap::new();
    let mut verdict_waiters = Vec::<oneshot::Sender<_>>::new();
    let mut page_requests = VecDeque::new();
    let mut has_served_page = false;
    loop {
        let event = tokio::select! {
            () = clock.tick() => {
                let silent = scheduler.silent(clock.now());
                let reply = HeartbeatReply { silent, ..HeartbeatReply::default() };
                health.observe(&Notice::HeartbeatReply(reply));
                Event::Tick
            }
            Some(query) = queries.recv() => match query {
                Query::NextOverview(reply) => {
                    page_requests.push_back((clock.now() + PAGE_INTERVAL, reply));
                    has_served_page = true;
                    Event::Tick
                }
                query => {
                    answer(&scheduler, clock.now(), query);
                    continue;
                }
            },
            Some(input) = receiver.recv() => match input {
                Input::Event(event) => event,
                Input::Opened(link, outgoing) => {
                    links.insert(link, outgoing);
                    continue;
                }
                Input::AwaitVerdict(reply) => {
                    verdict_waiters.retain(|waiter| !waiter.is_closed());
                    verdict_waiters.push(reply);
                    Event::Tick
                }
                Input::Drain(server, reply) => {
                    let _asker_left = reply.send(scheduler.drain(server));
                    Event::Tick
                }
                Input::Status(reply) => {
                    let _asker_left = reply.send(scheduler.status(clock.now()));
                    continue;
                }
            },
        };
        if let Event::Disconnected(link) = &event {
            links.remove(link);
        }
        let actions = scheduler.step(clock.now(), event);
        if let Some(verdict) = scheduler.verdict() {
            for waiter in verdict_waiters.drain(..) {
                let _asker_left = waiter.send(verdict.clone());
            }
        }
        let now = clock.now();
        let has_ended = scheduler.verdict().is_some();
        while let Some((_, reply)) = page_requests.pop_front_if(|(due, _)| has_ended || *due <= now)
        {
            let _page_closed = reply.send(scheduler.overview(now));
        }
        for action in actions {
            match action {
                Action::Send(link, message) => {
                    if let Some(outgoing) = links.get(&link) {
                        let _disconnected = outgoing.send(message);
                    }
                }
                Action::Close(link) => {
                    // Dropping the sender ends the stream, after the messages that are queued.
                    links.remove(&link);
                }
                Action::Exit(result) => {
                    let result = result.map_err(Into::into);
                    health.observe(&Notice::Ended(result.clone()));
                    if has_served_page {
                        let _over = tokio::time::timeout(
                            PAGE_LINGER,
                            serve_final_state(&scheduler, now, queries),
                        )
                        .await;
                    }
                    return result;
                }
            }
        }
    }
}

/// Keeps answering HTTP requests, so that a status page that was between two polls when the job
/// ended still shows the result.
async fn serve_final_state(
    scheduler: &Scheduler,
    now: Instant,
    mut queries: UnboundedReceiver<Query>,
) {
    while let Some(query) = queries.recv().await {
        answer(scheduler, now, query);
    }
}

/// Answers an HTTP request at once. Its client may have gone by now, which is no error.
fn answer(scheduler: &Scheduler, now: Instant, query: Query) {
    match query {
        Query::Metrics(reply) => drop(reply.send(scheduler.metrics(now))),
        Query::Overview(reply) | Query::NextOverview(reply) => {
            drop(reply.send(scheduler.overview(now)))
        }
    }
}

struct Service {
    inputs: UnboundedSender<Input>,
    /// The number of the next link.
    links: AtomicU64,
}

#[tonic::async_trait]
impl scheduler_server::Scheduler for Service {
    type SessionStream = BoxStream<pb::ToNode>;

    async fn session(
        &self,
        request: Request<Streaming<pb::ToScheduler>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let link = self.links.fetch_add(1, Ordering::Relaxed);
        let (outgoing, stream) = mpsc::unbounded_channel();
        // The reading task holds only a weak sender, so that the stream ends as soon as the
        // scheduler closes the link.
        let weak_outgoing = outgoing.downgrade();
        self.inputs.send(Input::Opened(link, outgoing)).map_err(exiting)?;

        let inputs = self.inputs.clone();
        let mut incoming = request.into_inner();
        tokio::spawn(async move {
            let forward = async {
                while let Some(message) = incoming.message().await? {
                    let _exiting =
                        inputs.send(Input::Event(Event::Received(link, message.try_into()?)));
                }
                Ok::<_, Status>(())
            };
            if let Err(status) = forward.await {
                let refusal = ToNode::Refusal(status.message().into());
                if let Some(outgoing) = weak_outgoing.upgrade() {
                    let _disconnected = outgoing.send(refusal);
                }
            }
            let _exiting = inputs.send(Input::Event(Event::Disconnected(link)));
        });
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(stream).map(Into::into).map(Ok))))
    }

    async fn await_verdict(&self, _: Request<pb::Empty>) -> Result<Response<pb::Verdict>, Status> {
        let (reply, verdict) = oneshot::channel();
        self.inputs.send(Input::AwaitVerdict(reply)).map_err(exiting)?;
        Ok(Response::new(verdict.await.map_err(exiting)?.into()))
    }

    async fn drain(
        &self,
        request: Request<pb::DrainRequest>,
    ) -> Result<Response<pb::Empty>, Status> {
        let (reply, answer) = oneshot::channel();
        self.inputs.send(Input::Drain(request.into_inner().server, reply)).map_err(exiting)?;
        answer.await.map_err(exiting)?.map_err(Status::failed_precondition)?;
        Ok(Response::new(pb::Empty {}))
    }

    async fn status(&self, _: Request<pb::Empty>) -> Result<Response<pb::JobStatus>, Status> {
        let (reply, status) = oneshot::channel();
        self.inputs.send(Input::Status(reply)).map_err(exiting)?;
        Ok(Response::new(status.await.map_err(exiting)?.into()))
    }
}

/// Maps the error of a channel to or from the event loop, which closes only when the loop ends.
fn exiting<E>(_: E) -> Status {
    Status::unavailable("the scheduler is exiting")
}
