//! The table of settings, and the command-line flag that goes with each.

use clap::{Arg, ArgMatches, Command};

use super::Config;

/// One setting, which has an environment variable and a command-line flag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Setting {
    /// The name of the variable.
    pub name: &'static str,
    pub(super) flag: &'static str,
    /// The placeholder for the flag's value in `--help`.
    value: &'static str,
    pub(super) help: &'static str,
}

impl AsRef<str> for Setting {
    fn as_ref(&self) -> &str {
        self.name
    }
}

macro_rules! settings {
    ($($constant:ident = $name:literal, $flag:literal, $value:literal, $help:literal;)*) => {
        /// Every setting.
        pub mod var {
            use super::Setting;
            $(
                #[doc = $help]
                pub const $constant: Setting =
                    Setting { name: $name, flag: $flag, value: $value, help: $help };
            )*
            /// All settings, in the order in which `--help` lists them.
            pub const ALL: &[Setting] = &[$($constant),*];
        }
    };
}

settings! {
    NUM_WORKERS = "DMLC_NUM_WORKER", "num-workers", "W", "The number of workers that the job starts with";
    NUM_SERVERS = "DMLC_NUM_SERVER", "num-servers", "S", "The number of servers that the job starts with";
    MAX_WORKERS = "GRADMILL_MAX_WORKERS", "max-workers", "W", "The most workers that the job may grow to; by default those it starts with. More implies that it continues without a lost one";
    MAX_SERVERS = "GRADMILL_MAX_SERVERS", "max-servers", "S", "The most servers that the job may grow to; by default those it starts with";
    ROLE = "DMLC_ROLE", "role", "ROLE", "What this process is: scheduler, server or worker";
    ROOT_URI = "DMLC_PS_ROOT_URI", "root-uri", "HOST", "The scheduler's host name or IP address";
    ROOT_PORT = "DMLC_PS_ROOT_PORT", "root-port", "PORT", "The scheduler's port";
    JOB = "GRADMILL_JOB", "job", "NAME", "Tells this job from others at the same address, so it must be new for each";
    WORKER_ID = "DMLC_WORKER_ID", "worker-id", "RANK", "The rank for a worker to take; by default the lowest free one";
    SERVER_ID = "DMLC_SERVER_ID", "server-id", "RANK", "The rank for a server to take; by default the lowest free one";
    NODE_HOST = "DMLC_NODE_HOST", "node-host", "HOST[:PORT]", "The address that a server advertises; by default the one that reaches the scheduler";
    INTERFACE = "DMLC_INTERFACE", "interface", "NAME", "The network interface whose address a server advertises";
    PORT = "PORT", "port", "PORT", "The port on which a server listens; by default a free one";
    HEARTBEAT_INTERVAL = "PS_HEARTBEAT_INTERVAL", "heartbeat-interval", "SECONDS", "The time between heartbeats; by default 1";
    HEARTBEAT_TIMEOUT = "PS_HEARTBEAT_TIMEOUT", "heartbeat-timeout", "SECONDS", "The silence after which a node is lost; by default 10";
    TIMEOUT = "GRADMILL_TIMEOUT", "timeout", "SECONDS", "How long a wait may last while the job makes no progress; by default 1800";
    TOKEN = "GRADMILL_TOKEN", "token", "TOKEN", "The secret that all nodes of the job share. Other users can see a flag, so prefer the variable";
    TOKEN_FILE = "GRADMILL_TOKEN_FILE", "token-file", "PATH", "A file that holds the token, unless GRADMILL_TOKEN is set";
    ALLOW_ANONYMOUS = "GRADMILL_ALLOW_ANONYMOUS", "allow-anonymous", "0|1", "Listen beyond loopback without a token";
    TLS_CERT = "GRADMILL_TLS_CERT", "tls-cert", "PATH", "This node's certificate chain, as PEM. With it, its port takes TLS";
    TLS_KEY = "GRADMILL_TLS_KEY", "tls-key", "PATH", "That certificate's private key, as PEM";
    TLS_CA = "GRADMILL_TLS_CA", "tls-ca", "PATH", "The authorities that this node trusts, as PEM. With them, it dials by TLS";
    TLS_NAME = "GRADMILL_TLS_NAME", "tls-name", "NAME", "The name that other nodes' certificates must have; by default the address dialled";
    TLS_MUTUAL = "GRADMILL_TLS_MUTUAL", "tls-mutual", "0|1", "1 lets in only those with a certificate from GRADMILL_TLS_CA";
    DETERMINISTIC = "GRADMILL_DETERMINISTIC", "deterministic", "0|1", "0 lets a server add pushes as they arrive, which needs less memory; by default 1";
    THREADS = "GRADMILL_THREADS", "threads", "N", "A server's threads; by default its share of the host's cores, up to 16";
    DEVICE = "GRADMILL_DEVICE", "device", "DEVICE", "Where a server keeps and updates weights: auto (the default), cpu, cuda, cuda:N, opencl or opencl:N";
    RESERVED_GPUS = "GRADMILL_RESERVED_GPUS", "reserved-gpus", "N|all", "How many of its host's first GPUs a server leaves to workers under auto; by default 0";
    MEMORY_LIMIT = "GRADMILL_MEMORY_LIMIT", "memory-limit", "SIZE", "The most host memory that a server's weights, tables and optimizer state may take, such as 16GiB; by default 90% of the host's or the container's";
    CHECKPOINT_DIR = "GRADMILL_CHECKPOINT_DIR", "checkpoint-dir", "PATH", "Where servers keep checkpoints: a folder, by default checkpoints, or an s3:// URL";
    CHECKPOINT_KEEP = "GRADMILL_CHECKPOINT_KEEP", "checkpoint-keep", "N", "After a save, remove all but the last N checkpoints of this run; by default none is removed";
    TRANSPORT = "GRADMILL_TRANSPORT", "transport", "TRANSPORT", "How tensors travel: auto, which takes shared memory on one host, or grpc";
    CONNECTIONS = "GRADMILL_CONNECTIONS", "connections", "N", "The connections of a worker to each server; by default one for every 4 cores, up to 4";
    REPLICAS = "GRADMILL_REPLICAS", "replicas", "N", "The copies of each shard: 1 (the default), or 2 to survive the loss of a server";
    ON_WORKER_LOSS = "GRADMILL_ON_WORKER_LOSS", "on-worker-loss", "POLICY", "What the loss of a worker does to the job: fail (the default), wait for a replacement, or continue";
    LISTEN = "GRADMILL_LISTEN", "listen", "HOST:PORT", "Where a worker's gateway listens; by default 127.0.0.1:9092";
    KVSTORE = "GRADMILL_KVSTORE", "kvstore", "TYPE", "The type of the gateway's store; by default dist_sync";
    HTTP = "GRADMILL_HTTP", "http", "HOST:PORT", "Where the scheduler serves the status page, and each node its metrics";
    LOG_FORMAT = "GRADMILL_LOG_FORMAT", "log-format", "FORMAT", "The format of log lines: text (the default) or json";
    VERBOSE = "PS_VERBOSE", "verbose", "LEVEL", "1 also logs connections, and 2 every control message";
}

/// Gives a command one flag for each setting. Flags win over the environment.
impl clap::Args for Config {
    fn augment_args(command: Command) -> Command {
        command.args(var::ALL.iter().map(|&setting| {
            let arg = Arg::new(setting.name)
                .long(setting.flag)
                .value_name(setting.value)
                .help(format!("{} [env: {}]", setting.help, setting.name))
                .help_heading("Cluster")
                .allow_negative_numbers(true)
                .global(true);
            match setting {
                var::NUM_WORKERS => arg.short('n'),
                var::NUM_SERVERS => arg.short('s'),
                var::ALLOW_ANONYMOUS | var::TLS_MUTUAL => {
                    arg.num_args(0..=1).require_equals(true).default_missing_value("1")
                }
                _ => arg,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Config {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut config = Self::from_env();
        config.update_from_arg_matches(matches)?;
        Ok(config)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for setting in var::ALL {
            if let Some(value) = matches.get_one::<String>(setting.name) {
                *self = std::mem::take(self).with(setting, value);
            }
        }
        Ok(())
    }
}
