//! Chooses the settings that the help of each command shows.
//!
//! Every command accepts every setting, so that one list of flags can serve all roles.

use clap::Command;
use gradmill_net::config::Setting;
use gradmill_net::config::var::*;

/// The settings that are needed to reach the scheduler.
const DIAL: &[Setting] =
    &[ROOT_URI, ROOT_PORT, TOKEN, TOKEN_FILE, TLS_CERT, TLS_KEY, TLS_CA, TLS_NAME];

/// The settings that every node of a job reads, in addition to [`DIAL`].
const NODE: &[Setting] = &[
    NUM_WORKERS,
    NUM_SERVERS,
    MAX_WORKERS,
    MAX_SERVERS,
    JOB,
    HEARTBEAT_INTERVAL,
    HEARTBEAT_TIMEOUT,
    TIMEOUT,
    ALLOW_ANONYMOUS,
    TLS_MUTUAL,
    REPLICAS,
    ON_WORKER_LOSS,
    HTTP,
    LOG_FORMAT,
    VERBOSE,
];

/// The settings that all servers of a job share.
const SERVERS: &[Setting] = &[
    DETERMINISTIC,
    THREADS,
    DEVICE,
    RESERVED_GPUS,
    MEMORY_LIMIT,
    CHECKPOINT_DIR,
    CHECKPOINT_KEEP,
    TRANSPORT,
];

/// The settings that differ from server to server.
const ONE_SERVER: &[Setting] = &[SERVER_ID, NODE_HOST, INTERFACE, PORT];

/// The settings that all workers of a job share.
const WORKERS: &[Setting] = &[TRANSPORT, CONNECTIONS];

/// Hides the settings that each subcommand does not use.
pub(super) fn hide_unused_settings(mut command: Command) -> Command {
    // Building the command copies the global flags into the subcommands.
    command.build();
    command.mut_subcommands(|subcommand| hide_in(subcommand, &[]))
}

/// Hides the unused settings of `command` and its subcommands. `parents` names the subcommands that
/// lead to it.
fn hide_in(command: Command, parents: &[&str]) -> Command {
    let name = command.get_name().to_owned();
    let path = [parents, &[&name]].concat();
    let used = settings_of(&path);
    let is_unused = |id: &str| ALL.iter().any(|each| each.name == id && !used.contains(each));
    command
        .mut_args(|arg| if is_unused(arg.get_id().as_str()) { arg.hide(true) } else { arg })
        .mut_subcommands(|subcommand| hide_in(subcommand, &path))
}

/// Returns the settings that the subcommand at `path` uses.
fn settings_of(path: &[&str]) -> Vec<Setting> {
    match path {
        ["doctor"] | [.., "bench", "kernels"] => vec![DEVICE],
        ["checkpoint", ..] => vec![CHECKPOINT_DIR],
        ["serve"] => vec![
            CHECKPOINT_DIR,
            LISTEN,
            TOKEN,
            TOKEN_FILE,
            ALLOW_ANONYMOUS,
            TLS_CERT,
            TLS_KEY,
            TLS_CA,
            TLS_MUTUAL,
            MEMORY_LIMIT,
            THREADS,
            LOG_FORMAT,
            VERBOSE,
        ],
        ["status"] => DIAL.into(),
        ["drain"] => [DIAL, &[TIMEOUT]].concat(),
        ["scheduler"] => [DIAL, NODE].concat(),
        ["server"] => [DIAL, NODE, SERVERS, ONE_SERVER].concat(),
        ["worker"] => [DIAL, NODE, WORKERS, &[WORKER_ID, LISTEN, KVSTORE]].concat(),
        ["worker", ..] => [DIAL, NODE, WORKERS, &[WORKER_ID]].concat(),
        ["launch"] => [DIAL, NODE, SERVERS, WORKERS].concat(),
        // These commands start a whole job, or take any role in an existing job.
        ["train" | "bench", ..] => {
            [DIAL, NODE, SERVERS, ONE_SERVER, WORKERS, &[ROLE, WORKER_ID]].concat()
        }
        _ => Vec::new(),
    }
}
