//! Runs a server: its threads, its port and its session with the scheduler.
//!
//! The thread that [`start`] creates is the supervisor. It only accepts connections, and relays
//! events between the scheduler and the shards' threads. No push or pull goes through it, because
//! each connection moves to the thread of its shard.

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
use self::inputs::{Input, Inputs, SupervisorInput};
use self::thread::Setup;
use crate::hooks::Hooks;
use crate::machine::{self, Server};
use crate::resources::Pools;

/// How many of its largest tables a server reports. This is more than the status page lists,
/// because servers may differ on which are the largest.
const REPORTED_TABLES: usize = 32;

/// Opens the device, and starts a server on it.
pub fn start(config: &NodeConfig, hooks: Hooks) -> Result<Running> {
    let health = Health::default();
    // Open the device before joining the job, because that can take longer than a worker waits for
    // a silent server.
    let rank = config.rank.or(config.preferred_rank).unwrap_or(0);
    let chosen = config.device.open(rank, config.reserved_gpus)?;
    let task = serve(config.clone(), chosen, hooks, health.clone());
    Ok(Running { health, thread: runtime::spawn("gm-server", &config.log, task)? })
}

/// Joins the job, starts the threads, and supervises them until they exit.
async fn serve(config: NodeConfig, chosen: Chosen, hooks: Hooks, health: Health) -> Result<()> {
    if config.device != Choice::Exactly(Context::Cpu) {
        tracing::info!("{chosen}");
    }
    let listener = Listener::for_server(&config)?;
    let (supervisor, mut receiver) = mpsc::unbounded_channel();
    let notices = supervisor.clone();
    let notify = move |notice| drop(notices.send(SupervisorInput::Notice(notice)));
    let session = Session::start(&config, listener.advertised.to_string(), health.clone(), notify)?;
    let job = match receiver.recv().await {
        Some(SupervisorInput::Notice(Notice::Started(job))) => job,
        Some(SupervisorInput::Notice(Notice::Ended(result))) => return result,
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
        supervisor,
    };
    let mut threads = Vec::new();
    let mut routes = BTreeMap::new();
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

/// What the supervisor knows of one of the shards' threads.
struct ThreadState {
    inputs: Inputs,
    activity: Activity,
    figures: Figures,
    exit: Option<Result<()>>,
}

/// Relays events between the scheduler and the threads, until all threads have exited.
async fn supervise(
    mut threads: Vec<ThreadState>,
    mut receiver: UnboundedReceiver<SupervisorInput>,
    session: Session,
    config: &NodeConfig,
    device: &dyn Device,
) -> Result<()> {
    let mut clock = Clock::start();
    while threads.iter().any(|thread| thread.exit.is_none()) {
        let input = tokio::select! {
            Some(input) = receiver.recv() => input,
            () = clock.tick() => {
                session.monitor.refresh(|| figures(&threads, config, device));
                continue;
            }
        };
        match input {
            SupervisorInput::Notice(notice) => {
                for thread in &threads {
                    thread.inputs.send(Input::Notice(notice.clone()));
                }
            }
            SupervisorInput::Member(thread, member::Event::Activity(activity)) => {
                threads[thread].activity = activity;
                let all =
                    machine::merge_activities(threads.iter().map(|thread| thread.activity.clone()));
                session.send(member::Event::Activity(all));
            }
            SupervisorInput::Member(_, event) => session.send(event),
            SupervisorInput::Figures(thread, figures) => threads[thread].figures = *figures,
            // A thread has panicked. Exit, or the others would serve on with some shards missing.
            SupervisorInput::Exited(_, None) => {
                return Err(Error::Operation {
                    name: "server",
                    problem: "has lost one of its threads".into(),
                });
            }
            SupervisorInput::Exited(thread, result) => threads[thread].exit = result,
        }
    }
    threads.into_iter().filter_map(|thread| thread.exit).collect()
}

/// Adds up the latest figures of all threads.
fn figures(threads: &[ThreadState], config: &NodeConfig, device: &dyn Device) -> Figures {
    let mut all = Figures { limit_bytes: config.memory_limit as u64, ..Figures::default() };
    let mut tables = BTreeMap::<_, TableFigures>::new();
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
