//! The built-in work for workers: `train` and `bench`.

use std::ffi::OsString;
use std::fmt::Display;
use std::time::Duration;

use gradmill_net::config::var;
use serde::Serialize;

use super::launch::{self, Plan};
use super::node::run_node;
use super::{Outcome, Program, SUCCESS, bench, kernels, print, run_role, train};
use crate::{Config, KVStore, NodeId, Role, Worker};

#[derive(clap::Subcommand)]
pub(super) enum Task {
    /// Train a small classifier. With no role or scheduler given, this starts 2 workers and 2 servers
    Train {
        #[command(flatten)]
        options: train::Options,
        /// Print the result as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Measure the time of a step, or of the kernels. With no role or scheduler given, a step
    /// starts 2 workers and 1 server
    Bench {
        #[command(subcommand)]
        benchmark: Benchmark,
        /// Print the result as one JSON object
        #[arg(long, global = true)]
        json: bool,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum Benchmark {
    #[command(flatten)]
    Step(bench::Workload),
    /// Each kernel on one device, beside the device's own copy. It needs no job
    Kernels(kernels::Options),
}

impl Task {
    /// One command line serves every role. With no job to join, it starts one of its own.
    pub(super) fn run(&self, config: &Config, program: &Program) -> Outcome {
        let needs_job = !matches!(self, Self::Bench { benchmark: Benchmark::Kernels(_), .. });
        if needs_job && config.role()? != Role::Worker {
            return run_role(config);
        }
        let has_job = [var::ROLE, var::ROOT_URI, var::ROOT_PORT]
            .iter()
            .any(|&setting| config.get(setting).is_some());
        if let Self::Bench { benchmark: Benchmark::Step(workload), .. } = self {
            workload.check()?;
        }
        match self {
            Self::Train { options, json } => {
                // Before any process starts or joins, so that a broken file is reported once.
                options.check()?;
                let data = train::Dataset::load(options.data.as_deref(), options.model)?;
                if has_job {
                    return run_node(Role::Worker, config, || {
                        work(config, *json, |kv| train::run(kv, &data, options))
                    });
                }
                drop(data);
                start_job(config, program, 2, "train", options.to_arguments(), *json)
            }
            Self::Bench { benchmark: Benchmark::Kernels(options), json } => {
                kernels::run(options, config, *json)
            }
            Self::Bench { benchmark: Benchmark::Step(workload), json } if has_job => {
                run_node(Role::Worker, config, || {
                    work(config, *json, |kv| bench::run(kv, *workload))
                })
            }
            Self::Bench { benchmark: Benchmark::Step(workload), json } => {
                start_job(config, program, 1, "bench", workload.to_arguments(), *json)
            }
        }
    }
}

fn work<R: Serialize + Display>(
    config: &Config,
    json: bool,
    task: impl FnOnce(&Worker) -> crate::Result<R>,
) -> Outcome {
    let kv = KVStore::create_with("dist_sync", config)?;
    let report = match task(&kv) {
        Ok(report) => report,
        Err(error) => {
            kv.abort(&error);
            return Err(error.into());
        }
    };
    kv.leave()?;
    let is_lost =
        |rank| kv.num_dead_nodes(NodeId::worker(rank), Duration::MAX).is_ok_and(|dead| dead == 1);
    let speaks = (0..kv.rank()).all(is_lost);
    kv.close()?;
    if speaks {
        print(&report, json)?;
    }
    Ok(SUCCESS)
}

/// Runs a task as each worker of a new job. The settings go by variables, not by our own flags.
fn start_job(
    config: &Config,
    program: &Program,
    default_servers: u32,
    task: &str,
    arguments: Vec<OsString>,
    json: bool,
) -> Outcome {
    let mut command = [&program.0[..], &["worker".into(), task.into()]].concat();
    command.extend(arguments.into_iter().chain(json.then(|| "--json".into())));
    let plan = Plan {
        program,
        workers: config.count(var::NUM_WORKERS)?.unwrap_or(2),
        servers: config.count(var::NUM_SERVERS)?.unwrap_or(default_servers),
        command: &command,
        command_on_servers: false,
        workers_use_gpus: false,
        restarts: false,
        variables: &Default::default(),
        remote: None,
        first_worker_is_direct: true,
    };
    launch::run_plan(&plan, config)
}
