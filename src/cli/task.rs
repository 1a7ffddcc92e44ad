//! The built-in tasks that a worker can run: `train` and `bench`.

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
    /// Train a small classifier. If no role or scheduler is given, this starts 2 workers and 2
    /// servers
    Train {
        #[command(flatten)]
        options: train::Options,
        /// Print the result as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Measure the time of a step, or of the kernels. If no role or scheduler is given, a step
    /// benchmark starts 2 workers and 1 server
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
    /// Time each kernel on one device, and compare it with a plain copy on that device. This needs
    /// no job
    Kernels(kernels::Options),
}

impl Task {
    /// Runs the task in the role that `config` names, so that every node of a job can have the same
    /// command line. If there is no job to join, starts a new one.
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
                // Check the options and the data before any process starts or joins, so that a
                // broken file is reported only once.
                options.check()?;
                let data = train::Dataset::load(options.data.as_deref(), options.model)?;
                if has_job {
                    return run_node(Role::Worker, config, || {
                        run_as_worker(config, *json, |kv| train::run(kv, &data, options))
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
                    run_as_worker(config, *json, |kv| bench::run(kv, *workload))
                })
            }
            Self::Bench { benchmark: Benchmark::Step(workload), json } => {
                start_job(config, program, 1, "bench", workload.to_arguments(), *json)
            }
        }
    }
}

/// Joins the job as a worker, runs `task`, and prints the report on one worker.
fn run_as_worker<R: Serialize + Display>(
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
    // The lowest rank that has not been lost prints the report.
    let prints_report = (0..kv.rank()).all(is_lost);
    kv.close()?;
    if prints_report {
        print(&report, json)?;
    }
    Ok(SUCCESS)
}

/// Runs a task as each worker of a new job. The nodes get the settings through environment
/// variables, so `arguments` has only the task's own flags.
fn start_job(
    config: &Config,
    program: &Program,
    default_servers: u32,
    task: &str,
    arguments: Vec<OsString>,
    json: bool,
) -> Outcome {
    let mut command = [&program.0[..], &["worker".into(), task.into()]].concat();
    command.extend(arguments);
    if json {
        command.push("--json".into());
    }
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
