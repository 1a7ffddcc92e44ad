//! `gradmill launch`, which runs a whole job on this host, or on other hosts through ssh.

mod environment;
mod output;
mod process_tree;
mod restarts;
mod ssh;
mod supervise;

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use gradmill_net::Token;
use gradmill_net::config::var;
use tempfile::NamedTempFile;
use tokio::net::TcpSocket;

use self::environment::Rendezvous;
pub(super) use self::process_tree::kill_marked;
use self::restarts::Restarts;
use self::ssh::Remote;
use self::supervise::Supervisor;
use super::{Outcome, Program};
use crate::{Config, NodeId, Role};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Where servers and workers run. The scheduler always runs on this host [default: local, or
    /// ssh with -H]
    #[arg(long, value_parser = ["local", "ssh"], requires_if("ssh", "hostfile"))]
    launcher: Option<String>,
    /// For ssh: a file with one [USER@]HOST[:PORT] on each line
    #[arg(short = 'H', long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// For ssh: copy the working folder to this path on each host, and run in the copy
    #[arg(long, value_name = "PATH", requires = "hostfile")]
    sync_dst_dir: Option<PathBuf>,
    #[command(flatten)]
    variables: Variables,
    /// Run COMMAND as the servers too, for a program with its own updater or controller
    #[arg(long)]
    command_on_servers: bool,
    /// Restart any node that dies. GRADMILL_ON_WORKER_LOSS then defaults to wait, and restarting a
    /// server needs GRADMILL_REPLICAS=2. If the script cannot replace a worker, restart the whole
    /// job
    #[arg(long)]
    restart: bool,
    /// The program of each worker, with its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args, Default)]
pub(super) struct Variables {
    /// Set an environment variable for servers and workers. With no value, pass on the launcher's
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = ssh::parse_variable)]
    env: Vec<(String, OsString)>,
    /// Like --env, for servers only
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = ssh::parse_variable)]
    env_server: Vec<(String, OsString)>,
    /// Like --env, for workers only
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = ssh::parse_variable)]
    env_worker: Vec<(String, OsString)>,
}

/// Describes the processes of a job, and how to start them.
pub(super) struct Plan<'a> {
    pub(super) program: &'a Program,
    pub(super) workers: u32,
    pub(super) servers: u32,
    /// The command line of each worker. It is never empty.
    pub(super) command: &'a [OsString],
    pub(super) command_on_servers: bool,
    /// Whether each worker may take a GPU of its host.
    pub(super) workers_use_gpus: bool,
    /// Whether nodes that die are restarted.
    pub(super) restarts: bool,
    pub(super) variables: &'a Variables,
    /// The hosts of the servers and workers, or `None` to run them on this host.
    pub(super) remote: Option<Remote>,
    /// Whether worker 0 writes directly to the launcher's output, which its progress bar needs.
    pub(super) first_worker_is_direct: bool,
}

pub(super) fn run(options: &Options, config: &Config, program: &Program) -> Outcome {
    let workers = config.count(var::NUM_WORKERS)?.ok_or_else(|| var::NUM_WORKERS.missing())?;
    if options.launcher.as_deref() == Some("local") && options.hostfile.is_some() {
        return Err("--hostfile is for --launcher ssh".into());
    }
    let prepare = |hostfile| Remote::prepare(hostfile, options.sync_dst_dir.as_deref());
    let plan = Plan {
        variables: &options.variables,
        remote: options.hostfile.as_deref().map(prepare).transpose()?,
        program,
        workers,
        servers: config.count(var::NUM_SERVERS)?.unwrap_or(workers),
        command: &options.command,
        command_on_servers: options.command_on_servers,
        workers_use_gpus: true,
        restarts: options.restart,
        first_worker_is_direct: false,
    };
    run_plan(&plan, config)
}

/// Runs a job, restarts it as often as the supervisor asks, and returns the exit code.
pub(super) fn run_plan(plan: &Plan<'_>, config: &Config) -> Outcome {
    let mut restarts = None;
    loop {
        if let Some(code) = run_job(plan, config, &mut restarts)? {
            return Ok(code);
        }
    }
}

/// Runs the job once. Returns the exit code, or `None` if the whole job should be restarted.
/// `restarts` carries the history of failures from one run to the next.
fn run_job(
    plan: &Plan<'_>,
    config: &Config,
    restarts: &mut Option<Restarts>,
) -> Outcome<Option<u8>> {
    let scheduler_reservation = reserve_port()?;
    let master_reservation = reserve_port()?;
    let port = config
        .get(var::ROOT_PORT)
        .map_or(scheduler_reservation.local_addr()?.port().to_string(), String::from);
    let given_token = config.token()?;
    let token = given_token.clone().unwrap_or_else(Token::generate);
    // A generated token must not be logged, but whoever opens the status page needs it, so it goes
    // into a file.
    let token_file = (given_token.is_none() && config.get(var::HTTP).is_some())
        .then(|| write_token_file(&token))
        .transpose()?;
    let root = plan.remote.as_ref().map(|remote| scheduler_host(remote, config)).transpose()?;
    let mut config = config.for_one_host(port, plan.workers, plan.servers).with(var::TOKEN, token);
    if let Some(root) = root {
        config = config.with(var::ROOT_URI, root);
    }
    let count_of = |setting| config.get(setting).and_then(|count| count.parse::<u32>().ok());
    let may_grow = count_of(var::MAX_WORKERS) > count_of(var::NUM_WORKERS);
    let policy = config
        .get(var::ON_WORKER_LOSS)
        .or((plan.restarts && !may_grow).then_some("wait"))
        .map(String::from);
    let config = config.with(var::ON_WORKER_LOSS, policy.unwrap_or_default());
    let job = config.get(var::JOB).map_or_else(Token::generate, String::from);
    let config = config.with(var::JOB, job);
    // A bad setting is reported once, here, rather than by every node.
    let checked = config.for_role(Role::Server)?;
    let rendezvous = Rendezvous {
        host: plan.host_of_first_worker().unwrap_or(&checked.scheduler.host).into(),
        port: master_reservation.local_addr()?.port(),
    };

    // Supervise on this thread, because a node gets its parent-death signal when the thread that
    // started it ends.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let restarts = restarts.get_or_insert_with(|| Restarts::new(&checked, plan.restarts));
        let mut supervisor = Supervisor::new(restarts, config.log("launcher")?, plan.program)?;
        if let Some(file) = &token_file {
            supervisor
                .report(format!("the status page's password is in {}", file.path().display()));
        }
        let start = |supervisor: &mut Supervisor<'_>, node| {
            let direct = plan.first_worker_is_direct && node == NodeId::worker(0);
            let local = plan.command_of(node, &config, &rendezvous);
            match plan.remote.as_ref().filter(|_| node != NodeId::SCHEDULER) {
                Some(remote) => {
                    let (command, script) = remote.wrap(plan.host_index_of(node), &local);
                    supervisor.start_with_input(node, command, script)
                }
                None => supervisor.start(node, local, direct),
            }
        };
        let servers = (0..plan.servers).map(NodeId::server);
        let workers = (0..plan.workers).map(NodeId::worker);
        for node in std::iter::once(NodeId::SCHEDULER).chain(servers).chain(workers) {
            if let Some(code) = supervisor.await_logins().await {
                return Ok(Some(code));
            }
            start(&mut supervisor, node)?;
        }
        Ok(supervisor.run(&checked, start).await)
    })
}

/// Reserves a port with a socket that is bound but not listening. The system does not hand the port
/// out as a free one, but a program that asks for it by number can still bind it.
fn reserve_port() -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).map(|()| socket)
}

/// Writes the token to a file that only this user can read. Dropping the result deletes the file.
fn write_token_file(token: &str) -> std::io::Result<NamedTempFile> {
    let file = NamedTempFile::with_prefix("gradmill-token-")?;
    std::fs::write(&file, token).map(|()| file)
}

/// Returns the address at which the other hosts reach the scheduler. Unless `config` sets it, it is
/// this host's own address on the route to the first host that is not this one.
fn scheduler_host(remote: &Remote, config: &Config) -> Outcome<String> {
    if let Some(given) = config.get(var::ROOT_URI) {
        return Ok(given.into());
    }
    // The host file may list this host too. The route to it is loopback, which other hosts cannot
    // use.
    let mut root = Ok(IpAddr::from(Ipv4Addr::LOCALHOST));
    for host in remote.hosts() {
        match host.local_address() {
            Ok(own) if own.is_loopback() => {}
            Ok(own) => return Ok(own.to_string()),
            Err(error) => root = root.and(Err((host.name(), error))),
        }
    }
    let root = root.map_err(|(host, error)| {
        var::ROOT_URI.error(format!("not set, and {host} cannot be found to work it out: {error}"))
    })?;
    Ok(root.to_string())
}
