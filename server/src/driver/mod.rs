//! Runs a server: its threads, its port and its session with the scheduler.
//!
//! The thread that [`start`] creates only takes connections and passes news on. No push or pull goes
//! through it: each connection moves to the thread of its shard.

mod checkpoints;
mod compute;
mod exchange;
mod inputs;
mod streams;
mod thread;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::device::{Choice, Chosen, Context, Device};
use gradmill_common::{Error, Result};
use gradmill_net::member::{self, Health, Notice, Running, Session};
use gradmill_net::runtime::Clock;
use gradmill_net::{Listener, NodeConfig, runtime};
use gradmill_proto::control::Activity;
use gradmill_proto::figures::{Figures, TableFigures};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use self::checkpoints::Checkpoints;
use self::compute::HookThread;
use self::exchange::{Exchange, Route};
use self::inputs::{Input, Inputs, News};
use self::thread::Setup;
use crate::hooks::Hooks;
use crate::machine::{self, Server};
use crate::resources::Pools;

/// More than the status page lists, as servers may differ on which are the largest.
const REPORTED_TABLES: usize = 32;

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
    let (news, mut receiver) = mpsc::unbounded_channel();
    let notices = news.clone();
    let notify = move |notice| drop(notices.send(News::Notice(notice)));
    let session = Session::start(&config, listener.advertised.to_string(), health.clone(), notify)?;
    let job = match receiver.recv().await {
        Some(News::Notice(Notice::Started(job))) => job,
        Some(News::Notice(Notice::Ended(result))) => return result,
        _ => return Err(Error::Closed),
    };

    let count =
        config.threads.map_or_else(gradmill_common::blocking::cores, |threads| threads as usize);
    let pools =
        Vec::from_iter((0..count.min(job.shards_per_server() as usize)).map(|_| Pools::default()));
    let servers = Server::for_threads(&config, &job, chosen.device, &pools, Instant::now());
    let setup = Setup {
        threads: servers.len(),
        hooks: HookThread::start(hooks, health)?,
        checkpoints: Checkpoints::start(&config, &job, servers.len(), &servers[0].budget)?,
        credential: session.credential,
        device: chosen.device,
        config: config.clone(),
        job: job.clone(),
        news,
    };
    let (mut threads, mut routes) = (Vec::new(), BTreeMap::new());
    for (number, server) in servers.into_iter().enumerate() {
        let shards = Vec::from_iter(server.shards());
        let (thread, inputs) = thread::start(number, server, setup.clone()).await?;
        let values = &pools[number].values;
        let route = |shard| Route {
            thread: thread.clone(),
            inputs: inputs.of_shard(shard),
            values: values.clone(),
        };
        routes.extend(shards.into_iter().map(|shard| (shard, route(shard))));
        threads.push(ThreadState {
            inputs,
            activity: Activity::default(),
            figures: Figures::default(),
            exit: None,
        });
    }
    // Workers that dialled sooner have waited in the listener's backlog.
    listener.serve(Exchange::new(routes, config.shares_memory), true).await?;
    supervise(threads, receiver, session, &config, chosen.device).await
}

/// What the server knows of one of its threads.
struct ThreadState {
    inputs: Inputs,
    activity: Activity,
    figures: Figures,
    exit: Option<Result<()>>,
}

/// Passes news between the scheduler and the threads, until they have all exited.
async fn supervise(
    mut threads: Vec<ThreadState>,
    mut receiver: UnboundedReceiver<News>,
    session: Session,
    config: &NodeConfig,
    device: &dyn Device,
) -> Result<()> {
    let mut clock = Clock::start();
    while threads.iter().any(|thread| thread.exit.is_none()) {
        let news = tokio::select! {
            Some(news) = receiver.recv() => news,
            () = clock.tick() => {
                session.monitor.refresh(|| figures(&threads, config, device));
                continue;
            }
        };
        match news {
            News::Notice(notice) => {
                threads.iter().for_each(|thread| thread.inputs.send(Input::Notice(notice.clone())))
            }
            News::Member(thread, member::Event::Activity(activity)) => {
                threads[thread].activity = activity;
                let all = machine::merged(threads.iter().map(|thread| thread.activity.clone()));
                session.send(member::Event::Activity(all));
            }
            News::Member(_, event) => session.send(event),
            News::Figures(thread, figures) => threads[thread].figures = *figures,
            // The other threads would serve on, with some of the shards gone.
            News::Exited(_, None) => {
                return Err(Error::Operation {
                    name: "server",
                    problem: "has lost one of its threads".into(),
                });
            }
            News::Exited(thread, result) => threads[thread].exit = result,
        }
    }
    threads.into_iter().filter_map(|thread| thread.exit).collect()
}

fn figures(threads: &[ThreadState], config: &NodeConfig, device: &dyn Device) -> Figures {
    let (mut all, mut tables) = (
        Figures { limit_bytes: config.memory_limit as u64, ..Figures::default() },
        BTreeMap::<_, TableFigures>::new(),
    );
    for ThreadState { figures, .. } in threads {
        all.rounds.merge(&figures.rounds);
        all.stored_bytes += figures.stored_bytes;
        all.traffic += figures.traffic;
        for &(table, part) in &figures.largest_tables {
            *tables.entry(table).or_default() += part;
            all.table_bytes += part.bytes;
            all.rows += part.rows;
        }
    }
    all.largest_tables.extend(tables);
    all.largest_tables.sort_by_key(|(_, table)| Reverse(table.bytes));
    all.largest_tables.truncate(REPORTED_TABLES);
    if !device.context().is_host() {
        all.device_bytes = device.storage().stats().used_bytes as u64;
    }
    all
}
