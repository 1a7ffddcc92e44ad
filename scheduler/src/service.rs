//! Drives the [`Scheduler`] from gRPC streams and a clock.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use gradmill_common::Result;
use gradmill_net::config::var;
use gradmill_net::member::{Health, Notice, Running};
use gradmill_net::runtime::Clock;
use gradmill_net::{Address, Listener, MAX_CONTROL_BYTES, NodeConfig, Resource, runtime};
use gradmill_proto::cluster::{self as pb, scheduler_server};
use gradmill_proto::control::{Pulse, ToNode};
use gradmill_proto::status::{JobStatus, Verdict};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::dashboard::NEXT_PATH;
use crate::{Action, Event, Link, Scheduler};

/// How long a page's request for the next state is held.
const PAGE_INTERVAL: Duration = Duration::from_secs(1);

/// How long the scheduler stays after the job, if a page is open.
const PAGE_LINGER: Duration = Duration::from_millis(400);

type Outgoing = UnboundedSender<ToNode>;

enum Input {
    Opened(Link, Outgoing),
    Event(Event),
    Status(oneshot::Sender<JobStatus>),
    AwaitVerdict(oneshot::Sender<Verdict>),
    Drain(u32, oneshot::Sender<Result<(), String>>),
    Get(String, oneshot::Sender<Option<Resource>>),
}

/// Starts a scheduler, and says where it listens. If its port is 0, it takes a free one.
pub fn start(config: &NodeConfig) -> Result<(Running, Address)> {
    let listener = Listener::for_scheduler(config)?;
    let (address, health) = (listener.advertised.clone(), Health::default());
    let http =
        config.http.as_ref().map(|address| Listener::at(address, &config.access)).transpose();
    let http = http.map_err(|error| var::HTTP.error(error.to_string()))?;
    let task = serve(config.clone(), listener, http, health.clone());
    Ok((Running { health, thread: runtime::spawn("gm-scheduler", &config.log, task)? }, address))
}

async fn serve(
    config: NodeConfig,
    listener: Listener,
    http: Option<Listener>,
    health: Health,
) -> Result<()> {
    let mut clock = Clock::start();
    let mut scheduler = Scheduler::new(&config, rand::random(), clock.now())?;
    let (inputs, mut receiver) = mpsc::unbounded_channel();
    if let Some(http) = http {
        tracing::info!("the status page is at {}", http.url());
        let inputs = inputs.clone();
        http.serve_http(move |path| {
            let (reply, resource) = oneshot::channel();
            let _exiting = inputs.send(Input::Get(path.into(), reply));
            async { resource.await.ok().flatten() }
        })?;
    }
    let service =
        scheduler_server::SchedulerServer::new(Service { inputs, links: AtomicU64::new(0) });
    listener.serve(service.max_decoding_message_size(MAX_CONTROL_BYTES), true).await?;

    let (mut links, mut watchers) = (HashMap::new(), Vec::<oneshot::Sender<_>>::new());
    let (mut pages, mut is_shown) = (VecDeque::new(), false);
    loop {
        let event = tokio::select! {
            () = clock.tick() => {
                let silent = scheduler.silent(clock.now());
                health.observe(&Notice::Pulse(Pulse { silent, ..Pulse::default() }));
                Event::Tick
            }
            Some(input) = receiver.recv() => match input {
                Input::Event(event) => event,
                Input::Opened(link, outgoing) => {
                    links.insert(link, outgoing);
                    continue;
                }
                Input::AwaitVerdict(reply) => {
                    watchers.retain(|watcher| !watcher.is_closed());
                    watchers.push(reply);
                    Event::Tick
                }
                Input::Get(path, reply) if path == NEXT_PATH => {
                    pages.push_back((clock.now() + PAGE_INTERVAL, reply));
                    is_shown = true;
                    Event::Tick
                }
                Input::Get(path, reply) => {
                    let _asker_left = reply.send(scheduler.resource(clock.now(), &path));
                    continue;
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
            watchers.drain(..).for_each(|watcher| drop(watcher.send(verdict.clone())));
        }
        let (now, has_ended) = (clock.now(), scheduler.verdict().is_some());
        while let Some((_, reply)) = pages.pop_front_if(|(due, _)| has_ended || *due <= now) {
            let _page_closed = reply.send(scheduler.resource(now, NEXT_PATH));
        }
        for action in actions {
            match action {
                Action::Send(link, message) => {
                    links.get(&link).and_then(|to| to.send(message).ok());
                }
                Action::Close(link) => drop(links.remove(&link)),
                Action::Exit(result) => {
                    let result = result.map_err(Into::into);
                    health.observe(&Notice::Ended(result.clone()));
                    if is_shown {
                        let _over =
                            tokio::time::timeout(PAGE_LINGER, show_end(&scheduler, now, receiver))
                                .await;
                    }
                    return result;
                }
            }
        }
    }
}

/// For a page that was between two requests.
async fn show_end(scheduler: &Scheduler, now: Instant, mut receiver: UnboundedReceiver<Input>) {
    while let Some(input) = receiver.recv().await {
        if let Input::Get(path, reply) = input {
            let _page_closed = reply.send(scheduler.resource(now, &path));
        }
    }
}

struct Service {
    inputs: UnboundedSender<Input>,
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
        // Weak, so that the stream ends as soon as the scheduler closes the link.
        let complaints = outgoing.downgrade();
        self.inputs.send(Input::Opened(link, outgoing)).map_err(exiting)?;

        let (inputs, mut incoming) = (self.inputs.clone(), request.into_inner());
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
                complaints.upgrade().and_then(|to| to.send(refusal).ok());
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

fn exiting<E>(_: E) -> Status {
    Status::unavailable("the scheduler is exiting")
}
