//! `gradmill launch`: a whole job on this host.

mod family;
mod output;
mod restarts;
mod supervise;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use gradmill_common::config::var;
use gradmill_common::net::Token;
use tokio::net::TcpSocket;

use self::restarts::Restarts;
use self::supervise::Supervisor;
use super::{Outcome, Program};
use crate::{Config, NodeId, Role};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Where the processes run
    #[arg(long, default_value = "local", value_parser = ["local"])]
    launcher: String,
    /// Run COMMAND as the servers too, for a program with its own updater or controller
    #[arg(long)]
    command_on_servers: bool,
    /// Start again whatever dies. GRADMILL_ON_WORKER_LOSS then defaults to wait, and a server needs
    /// GRADMILL_REPLICAS=2
    #[arg(long)]
    restart: bool,
    /// The program of each worker, with its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The processes of a job.
pub(super) struct Plan<'a> {
    pub(super) program: &'a Program,
    pub(super) workers: u32,
    pub(super) servers: u32,
    /// Not empty.
    pub(super) command: &'a [OsString],
    pub(super) command_on_servers: bool,
    pub(super) restarts: bool,
    /// Whether worker 0 writes straight to our own output, as its progress bar needs.
    pub(super) first_worker_is_direct: bool,
}

pub(super) fn run(options: &Options, config: &Config, program: &Program) -> Outcome {
    let workers = config.count(var::NUM_WORKERS)?.ok_or_else(|| var::NUM_WORKERS.missing())?;
    let plan = Plan {
        program,
        workers,
        servers: config.count(var::NUM_SERVERS)?.unwrap_or(workers),
        command: &options.command,
        command_on_servers: options.command_on_servers,
        restarts: options.restart,
        first_worker_is_direct: false,
    };
    run_plan(&plan, config)
}

pub(super) fn run_plan(plan: &Plan<'_>, config: &Config) -> Outcome {
    // Bound but not listening: the system gives this port to nobody else, yet the scheduler may
    // bind it.
    let reservation = TcpSocket::new_v4()?;
    reservation.set_reuseaddr(true)?;
    reservation.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let port = config
        .get(var::ROOT_PORT)
        .map_or(reservation.local_addr()?.port().to_string(), String::from);
    let token = config.get(var::TOKEN).map_or_else(Token::generate, String::from);
    let config = config.for_one_host(port, plan.workers, plan.servers).with(var::TOKEN, token);
    let policy =
        config.get(var::ON_WORKER_LOSS).or(plan.restarts.then_some("wait")).map(String::from);
    let config = config.with(var::ON_WORKER_LOSS, policy.unwrap_or_default());
    // A bad setting is reported once, here, rather than by every node.
    let checked = config.for_role(Role::Server)?;

    // On this thread, because the nodes die with the thread that starts them.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut supervisor = Supervisor::new(Restarts::new(&checked, plan.restarts))?;
        let start = |supervisor: &mut Supervisor, node| {
            let direct = plan.first_worker_is_direct && node == NodeId::worker(0);
            supervisor.start(node, plan.command_of(node, &config), direct)
        };
        let (servers, workers) =
            ((0..plan.servers).map(NodeId::server), (0..plan.workers).map(NodeId::worker));
        for node in std::iter::once(NodeId::SCHEDULER).chain(servers).chain(workers) {
            start(&mut supervisor, node)?;
        }
        Ok(supervisor.run(&checked, start).await)
    })
}

impl Plan<'_> {
    fn command_of(&self, node: NodeId, config: &Config) -> Command {
        let is_users =
            node.role == Role::Worker || (node.role == Role::Server && self.command_on_servers);
        let words = if is_users { self.command } else { &self.program.0 };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args((!is_users).then(|| node.role.to_string()));
        // A worker never reads `PORT`, which may mean something else to its program.
        for setting in
            var::ALL.iter().filter(|&&setting| setting != var::PORT || node.role != Role::Worker)
        {
            command.env_remove(setting.name);
        }
        command.envs(config.vars()).env(var::ROLE.name, node.role.to_string()).stdin(Stdio::null());

        let rank = node.rank.to_string();
        match node.role {
            Role::Scheduler => &mut command,
            Role::Server => command.env(var::SERVER_ID.name, rank),
            Role::Worker => command
                .envs([var::WORKER_ID.name, "RANK", "LOCAL_RANK"].map(|name| (name, &rank)))
                .envs(
                    ["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, self.workers.to_string())),
                )
                // Python would otherwise hold its output back, since it goes to a pipe.
                .env("PYTHONUNBUFFERED", "1"),
        };
        command
    }
}
