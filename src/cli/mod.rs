//! The `gradmill` command.

mod bench;
mod checkpoint;
mod compression_flags;
mod doctor;
mod drain;
mod health;
mod heap;
mod help;
mod kernels;
mod launch;
mod node;
mod serve;
mod status;
mod task;
pub mod train;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gradmill_gateway::Purpose;
use gradmill_net::config::var;

use self::node::run_node;
use self::task::Task;
use crate::{Config, Hooks, KVStore, Role};

/// The result of a command, which by default is its exit code. Errors are only printed, so their
/// type does not matter.
type Outcome<T = u8> = Result<T, Box<dyn Error>>;

const SUCCESS: u8 = 0;

/// The command line that starts `gradmill` again, as a node of a job. It is either the path of the
/// binary, or Python and a module.
pub struct Program(pub Vec<OsString>);

/// A parameter server. With no command, this process takes the role that DMLC_ROLE names.
#[derive(Parser)]
#[command(name = "gradmill", bin_name = "gradmill", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    config: Config,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Task(Task),
    /// Run a job on this host or through ssh: a scheduler, servers, and COMMAND as each worker
    Launch(launch::Options),
    /// Kill what a killed launcher has left running. The launcher's watchdog runs this
    #[command(hide = true)]
    Reap { mark: String },
    /// Show the members of a running job, and who waits for whom
    Status(status::Options),
    /// Move a server's shards to the other servers, and wait until it has exited
    Drain(drain::Options),
    /// Exit with 0 if the node at this address is serving
    Health(health::Options),
    /// List checkpoints, or export one
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Serve reads of a checkpoint over gRPC, without a job
    Serve(serve::Options),
    /// List this machine's devices, and check each against the CPU. --device picks one
    Doctor,
    /// Run the scheduler of a job
    Scheduler,
    /// Run one server of a job
    Server,
    /// Run one worker of a job. With no task, it is a gateway that a gRPC client drives
    Worker {
        #[command(subcommand)]
        task: Option<Task>,
        /// Read a running job: take no rank, and serve only pulls
        #[arg(long)]
        read_only: bool,
        /// With --read-only: if the job fails, wait for another job at the same address
        #[arg(long, requires = "read_only")]
        reconnect: bool,
    },
}

/// Runs the command line of this process. If `role` is given, it is the implied subcommand.
pub fn main(role: Option<Role>) -> ExitCode {
    let subcommand = role.map(|role| OsString::from(role.to_string()));
    let arguments = subcommand.into_iter().chain(std::env::args_os().skip(1));
    let program = std::env::current_exe().map_or_else(|_| "gradmill".into(), OsString::from);
    ExitCode::from(main_as(&Program(vec![program]), arguments))
}

/// Runs a command line, given without the program's name, and returns the exit code.
pub fn main_as(program: &Program, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = std::iter::once("gradmill".into()).chain(arguments);
    let command = help::hide_unused_settings(Cli::command().propagate_version(true));
    let cli = clap::FromArgMatches::from_arg_matches(&command.get_matches_from(arguments));
    let cli: Cli = cli.unwrap_or_else(|error| error.exit());
    let role = cli.config.get(var::ROLE).and(cli.config.role().ok());
    let log = cli.config.log(role.map_or("", Role::name)).unwrap_or_default();
    run(cli, program).unwrap_or_else(|error| {
        let line = if log.is_json {
            log.line(tracing::Level::ERROR, &error.to_string())
        } else {
            format!("error: {error}\n")
        };
        // If stderr is closed, there is nowhere left to report the error.
        let _ = io::stderr().write_all(line.as_bytes());
        1
    })
}

fn run(Cli { command, config }: Cli, program: &Program) -> Outcome {
    match command {
        Some(Command::Task(task)) => task.run(&config, program),
        Some(Command::Worker { task: Some(_), read_only: true, .. }) => {
            Err("--read-only is for the gateway, and takes no task".into())
        }
        Some(Command::Worker { task: Some(task), .. }) => {
            task.run(&config.with(var::ROLE, Role::Worker), program)
        }
        Some(Command::Worker { task: None, read_only, reconnect }) => {
            run_gateway(config.with(var::ROLE, Role::Worker), read_only, reconnect)
        }
        Some(Command::Launch(options)) => launch::run(&options, &config, program),
        Some(Command::Reap { mark }) => {
            launch::kill_marked(&mark);
            Ok(SUCCESS)
        }
        Some(Command::Status(options)) => status::run(&options, &config),
        Some(Command::Drain(options)) => drain::run(&options, &config),
        Some(Command::Health(options)) => health::run(options),
        Some(Command::Checkpoint(command)) => checkpoint::run(command, &config),
        Some(Command::Serve(options)) => serve::run(options, &config),
        Some(Command::Doctor) => doctor::run(&config),
        Some(Command::Scheduler) => run_role(&config.with(var::ROLE, Role::Scheduler)),
        Some(Command::Server) => run_role(&config.with(var::ROLE, Role::Server)),
        None if config.get(var::ROLE).is_none() => {
            Err(format!("give a command, or set DMLC_ROLE\n\n{}", Cli::command().render_help())
                .into())
        }
        None if config.role()? == Role::Worker => run_gateway(config, false, false),
        None => run_role(&config),
    }
}

/// Runs a worker, or a reader if `read_only` is set, that a gRPC client drives.
fn run_gateway(config: Config, read_only: bool, reconnects: bool) -> Outcome {
    run_node(Role::Worker, &config.clone(), || {
        let settings = config.for_gateway()?;
        let mut reader: Option<KVStore> = None;
        let open = move |store_type: &str| {
            if !read_only {
                return KVStore::create_with(store_type, &config);
            }
            // A reconnecting gateway calls this again to get the next job.
            let next = match reader.take() {
                Some(previous) => previous.connect_to_next_job()?,
                None => KVStore::read_only(&config)?,
            };
            Ok(reader.insert(next).share_reader())
        };
        gradmill_gateway::run(settings, Purpose::Job { reconnects }, open)?;
        Ok(SUCCESS)
    })
}

/// Runs the server or the scheduler, whichever `config` names.
fn run_role(config: &Config) -> Outcome {
    run_node(config.role()?, config, || {
        if config.role()? == Role::Server {
            heap::trim_regularly()?;
        }
        crate::run_server(config, Hooks::new())?;
        Ok(SUCCESS)
    })
}

/// Prints a command's result, as one JSON object or as readable text.
fn print(report: &(impl serde::Serialize + std::fmt::Display), json: bool) -> Outcome<()> {
    let text = if json { serde_json::to_string(report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}
