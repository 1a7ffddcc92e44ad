//! Checks and parses the text of a [`Config`] into the settings of one node.

use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::Duration;

use gradmill_checkpoint::Location;
use gradmill_common::Result;
use gradmill_common::blocking::cores;
use gradmill_common::device::Choice;
use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::Role;
use gradmill_proto::data::MAX_STREAMS;

use crate::config::{Config, Setting, var};
use crate::log::Log;
use crate::{Access, Address, Tls, Token, memory};

/// The most workers, and the most servers, in a job.
const MAX_NODES: u32 = 4096;

/// The most threads of a server. A table has only this many partitions to spread over them.
const MAX_THREADS: u32 = 64;

const MAX_JOB_NAME_BYTES: usize = 256;

const MAX_TOKEN_FILE_BYTES: u64 = 4096;

/// With a shorter timeout, an ordinary pause of a thread would be mistaken for a node's death.
const SHORTEST_HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(500);

/// A [`Config`] that has been checked and parsed for one role. The settings in [`var`] explain the
/// fields.
#[derive(Debug, Clone)]
pub struct NodeConfig {
    /// What the process is. A reader has the role of a worker.
    pub role: Role,
    /// Whether the process only reads, without being a member of the job.
    pub is_reader: bool,
    /// The scheduler's address.
    pub scheduler: Address,
    /// The name that tells this job from others at the same address.
    pub job: Option<String>,
    /// The number of workers that the job starts with.
    pub num_workers: Option<u32>,
    /// The number of servers that the job starts with.
    pub num_servers: Option<u32>,
    /// The most workers that the job may grow to.
    pub max_workers: Option<u32>,
    /// The most servers that the job may grow to.
    pub max_servers: Option<u32>,
    /// The number of copies of each shard: 1 or 2.
    pub replicas: Option<u32>,
    /// What the loss of a worker does to the job.
    pub on_worker_loss: Option<OnWorkerLoss>,
    /// The rank that a worker or server must take.
    pub rank: Option<u32>,
    /// The rank to take if `rank` is unset, unless another node has it.
    pub preferred_rank: Option<u32>,
    /// The address that a server advertises. Its port is 0 unless the user gave one.
    pub node_host: Option<Address>,
    /// The network interface whose address a server advertises.
    pub interface: Option<String>,
    /// The port on which a server listens, or 0 for a free one.
    pub port: u16,
    /// The time between heartbeats, and the silence after which a node is lost.
    pub heartbeats: Heartbeats,
    /// How long a wait may last while the job makes no progress.
    pub timeout: Duration,
    /// The job's token and TLS settings.
    pub access: Access,
    /// Whether tensors may travel through shared memory between processes of one host.
    pub shares_memory: bool,
    /// The number of connections from a worker to each server.
    pub connections: usize,
    /// Whether a server adds pushes in a fixed order, rather than as they arrive.
    pub deterministic: bool,
    /// The number of a server's threads. By default it gets its share of the host's cores.
    pub threads: Option<u32>,
    /// Where a server keeps and updates weights.
    pub device: Choice,
    /// How many of its host's first GPUs a server leaves to workers when it chooses a device.
    pub reserved_gpus: usize,
    /// The most bytes of host memory that a server's weights, tables and optimizer state may take.
    pub memory_limit: usize,
    /// Where servers keep checkpoints.
    pub checkpoints: Location,
    /// How many of this run's checkpoints remain after a save. `None` keeps them all.
    pub kept_checkpoints: Option<NonZeroUsize>,
    /// Where the node serves its metrics, and the scheduler also the status page.
    pub http: Option<Address>,
    /// How the node writes its log.
    pub log: Log,
}

impl NodeConfig {
    /// Returns how often a waiting node logs whom it waits for: every 30 s, or often enough to log
    /// twice before a shorter timeout.
    pub fn log_interval(&self) -> Duration {
        Duration::from_secs(30).min(self.timeout / 3)
    }
}

/// A [`Config`] that has been checked and parsed for the gateway.
#[derive(Debug, Clone)]
pub struct GatewayConfig {
    /// The address on which the gateway listens.
    pub listen: Address,
    /// The type of the gateway's store, such as `dist_sync`.
    pub store_type: String,
    /// The job's token and TLS settings.
    pub access: Access,
    /// How the gateway writes its log.
    pub log: Log,
}

const NO_JOB: &str = "not set. Give the scheduler's host name or IP address, or start a job with \
    `gradmill launch -n WORKERS -- PROGRAM`";

impl Config {
    /// Checks the settings that `role` uses.
    #[doc(hidden)]
    pub fn for_role(&self, role: Role) -> Result<NodeConfig> {
        self.check_names()?;
        let host = self.parse(var::ROOT_URI, Address::parse_host)?;
        let host = host.ok_or_else(|| var::ROOT_URI.error(NO_JOB))?;
        let root_port = self.parse(var::ROOT_PORT, |text| match text.parse() {
            Ok(port @ 1..) => Ok(port),
            _ => Err("a port number from 1 to 65535"),
        })?;
        self.expect_one_of(var::TRANSPORT, &["auto", "grpc"])?;
        let replicas = self.parse(var::REPLICAS, |text| match text.parse() {
            Ok(count @ (1 | 2)) => Ok(count),
            _ => Err("1 or 2"),
        })?;
        let num_servers = self.count(var::NUM_SERVERS)?;
        if (replicas, num_servers) == (Some(2), Some(1)) {
            return Err(var::REPLICAS.error("2 copies need at least 2 servers, but the job has 1"));
        }
        let on_worker_loss = self.parse(var::ON_WORKER_LOSS, |text| {
            let all = [OnWorkerLoss::Fail, OnWorkerLoss::Wait, OnWorkerLoss::Continue];
            let named = |policy: &OnWorkerLoss| text.eq_ignore_ascii_case(&policy.to_string());
            all.into_iter().find(named).ok_or("fail, wait or continue")
        })?;
        let num_workers = self.count(var::NUM_WORKERS)?;
        let max_workers = self.max_count(var::MAX_WORKERS, num_workers)?;
        let may_gain_workers = num_workers.is_some() && max_workers > num_workers;
        let on_worker_loss = match on_worker_loss {
            None | Some(OnWorkerLoss::Continue) if may_gain_workers => Some(OnWorkerLoss::Continue),
            Some(policy) if may_gain_workers => {
                return Err(var::ON_WORKER_LOSS.error(format!(
                    "a job that may gain workers continues without a lost one, so this cannot be {policy}"
                )));
            }
            policy => policy,
        };

        let connections = self.parse(var::CONNECTIONS, |text| match text.parse() {
            Ok(count @ 1..=MAX_STREAMS) => Ok(count),
            _ => Err("a number from 1 to 16"),
        })?;
        let rank = |text: &str| text.parse().or(Err("a rank, counted from 0"));
        let mut node = NodeConfig {
            role,
            is_reader: false,
            scheduler: Address { host, port: root_port.ok_or_else(|| var::ROOT_PORT.missing())? },
            job: self.job()?,
            num_workers,
            num_servers,
            max_workers,
            max_servers: self.max_count(var::MAX_SERVERS, num_servers)?,
            replicas,
            on_worker_loss,
            rank: None,
            preferred_rank: self.preferred_rank(role),
            node_host: None,
            interface: None,
            port: 0,
            heartbeats: self.heartbeats()?,
            timeout: self.seconds(var::TIMEOUT)?.unwrap_or(Duration::from_secs(1800)),
            access: self.access()?,
            shares_memory: self.get(var::TRANSPORT) != Some("grpc"),
            connections: connections.unwrap_or_else(|| (cores() / 4).clamp(1, 4)),
            deterministic: self.switch(var::DETERMINISTIC)?.unwrap_or(true),
            threads: None,
            device: Choice::Auto,
            reserved_gpus: 0,
            memory_limit: usize::MAX,
            checkpoints: self.checkpoints()?,
            kept_checkpoints: self
                .parse(var::CHECKPOINT_KEEP, |text| text.parse().or(Err("a number from 1")))?,
            http: self.parse(var::HTTP, Address::parse_with_port)?,
            log: self.log(role.name())?,
        };
        node.access.tls.check(role != Role::Worker, role != Role::Scheduler)?;
        match role {
            Role::Scheduler => {}
            Role::Worker => node.rank = self.parse(var::WORKER_ID, rank)?,
            Role::Server => {
                node.rank = self.parse(var::SERVER_ID, rank)?;
                node.node_host = self.parse(var::NODE_HOST, Address::parse)?;
                node.interface = self.get(var::INTERFACE).map(String::from);
                node.port = self
                    .parse(var::PORT, |text| text.parse().or(Err("a port number")))?
                    .unwrap_or(0);
                node.threads = self.parse(var::THREADS, |text| match text.parse() {
                    Ok(count @ 1..=MAX_THREADS) => Ok(count),
                    _ => Err("a number from 1 to 64"),
                })?;
                node.device = self.device()?;
                node.reserved_gpus = self.reserved_gpus()?;
                node.memory_limit = self
                    .parse(var::MEMORY_LIMIT, |text| match parse_size::parse_size(text) {
                        Ok(bytes @ 1..) => Ok(bytes as usize),
                        _ => Err("a size such as 500MB or 16GiB"),
                    })?
                    .unwrap_or_else(|| memory::usable_bytes() / 10 * 9);
            }
        }
        Ok(node)
    }

    /// Checks the settings of a reader. A reader is not a member of the job, so the settings for
    /// members are ignored even if they are set.
    #[doc(hidden)]
    pub fn for_reader(&self) -> Result<NodeConfig> {
        let unused = [
            var::WORKER_ID,
            var::NUM_WORKERS,
            var::NUM_SERVERS,
            var::MAX_WORKERS,
            var::MAX_SERVERS,
            var::REPLICAS,
            var::ON_WORKER_LOSS,
            var::HTTP,
        ];
        let config = unused.iter().fold(self.clone(), |config, setting| config.with(setting, ""));
        Ok(NodeConfig { is_reader: true, ..config.for_role(Role::Worker)? })
    }

    /// Checks the settings of the gateway itself. The gateway's store checks the rest.
    #[doc(hidden)]
    pub fn for_gateway(&self) -> Result<GatewayConfig> {
        let default = || SocketAddr::from((Ipv4Addr::LOCALHOST, 9092)).into();
        Ok(GatewayConfig {
            listen: self.parse(var::LISTEN, Address::parse_with_port)?.unwrap_or_else(default),
            store_type: self.get(var::KVSTORE).unwrap_or("dist_sync").into(),
            access: self.access()?,
            log: self.log(Role::Worker.name())?,
        })
    }

    /// Parses the most workers or servers that the job may grow to, which must be at least `first`,
    /// the number that it starts with.
    fn max_count(&self, setting: Setting, first: Option<u32>) -> Result<Option<u32>> {
        match (self.count(setting)?, first) {
            (Some(most), Some(first)) if most < first => {
                Err(setting.error(format!("it is {most}, but the job starts with {first}")))
            }
            (most, _) => Ok(most),
        }
    }

    /// Parses a number of workers or of servers, if it is set.
    #[doc(hidden)]
    pub fn count(&self, setting: Setting) -> Result<Option<u32>> {
        self.parse(setting, |text| match text.parse() {
            Ok(count @ 1..=MAX_NODES) => Ok(count),
            _ => Err("a number from 1 to 4096"),
        })
    }

    /// Returns the requested device. Whether it exists is only known once it is opened.
    #[doc(hidden)]
    pub fn device(&self) -> Result<Choice> {
        Ok(self.parse(var::DEVICE, str::parse)?.unwrap_or_default())
    }

    /// Returns where checkpoints are kept.
    #[doc(hidden)]
    pub fn checkpoints(&self) -> Result<Location> {
        let given = self.parse(var::CHECKPOINT_DIR, Location::parse)?;
        Ok(given.unwrap_or_else(|| Location::Local("checkpoints".into())))
    }

    /// Returns the job's secret, from `GRADMILL_TOKEN` or else from the token file.
    #[doc(hidden)]
    pub fn token(&self) -> Result<Option<String>> {
        let (None, Some(path)) = (self.get(var::TOKEN), self.get(var::TOKEN_FILE)) else {
            return Ok(self.get(var::TOKEN).map(String::from));
        };
        let refuse = |problem| var::TOKEN_FILE.error(format!("{path:?} {problem}"));
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_TOKEN_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| refuse(format!("cannot be read: {error}")))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        if token.is_empty()
            || token.contains(char::is_control)
            || text.len() as u64 > MAX_TOKEN_FILE_BYTES
        {
            return Err(refuse(format!(
                "must hold one line, of at most {MAX_TOKEN_FILE_BYTES} bytes"
            )));
        }
        Ok(Some(token.into()))
    }

    fn job(&self) -> Result<Option<String>> {
        self.parse(var::JOB, |text| match text.len() {
            ..=MAX_JOB_NAME_BYTES => Ok(text.into()),
            _ => Err("a name of at most 256 bytes"),
        })
    }

    fn reserved_gpus(&self) -> Result<usize> {
        let count = self.parse(var::RESERVED_GPUS, |text| match text {
            "all" => Ok(usize::MAX),
            _ => text.parse().or(Err("a number, or all")),
        })?;
        Ok(count.unwrap_or(0))
    }

    fn access(&self) -> Result<Access> {
        Ok(Access {
            token: self.token()?.as_deref().map(Token::new).transpose()?,
            allow_anonymous: self.switch(var::ALLOW_ANONYMOUS)?.unwrap_or(false),
            tls: Tls::load(self)?,
            timeout: self.heartbeats()?.timeout,
        })
    }

    /// Returns the log settings for a process of this role.
    #[doc(hidden)]
    pub fn log(&self, role: &'static str) -> Result<Log> {
        self.expect_one_of(var::LOG_FORMAT, &["text", "json"])?;
        let verbosity = self.parse(var::VERBOSE, |text| text.parse().or(Err("0, 1 or 2")))?;
        Ok(Log::new(role, verbosity.unwrap_or(0), self.get(var::LOG_FORMAT) == Some("json")))
    }

    fn heartbeats(&self) -> Result<Heartbeats> {
        let default = Heartbeats::default();
        // Zero counts as unset, because it is ps-lite's default for both settings, and scripts that
        // were written for ps-lite pass it on.
        let unless_zero = |setting| match self.get(setting).map(str::parse) {
            Some(Ok(0.0_f64)) => Ok(None),
            _ => self.seconds(setting),
        };
        let timeout = unless_zero(var::HEARTBEAT_TIMEOUT)?;
        let interval = unless_zero(var::HEARTBEAT_INTERVAL)?;
        // If only one of the two is set, the other's default is adjusted so that the timeout spans
        // at least four intervals.
        let interval =
            interval.unwrap_or(default.interval.min(timeout.unwrap_or(Duration::MAX) / 4));
        let timeout = timeout.unwrap_or(default.timeout.max(4 * interval));
        if timeout < SHORTEST_HEARTBEAT_TIMEOUT.max(2 * interval) {
            let problem = format!(
                "{timeout:?} is under {SHORTEST_HEARTBEAT_TIMEOUT:?}, or under two intervals of {interval:?}"
            );
            return Err(var::HEARTBEAT_TIMEOUT.error(problem));
        }
        Ok(Heartbeats { interval, timeout })
    }

    fn seconds(&self, setting: Setting) -> Result<Option<Duration>> {
        self.parse(setting, |text| match text.parse() {
            Ok(seconds @ 0.01..=1e9) => Ok(Duration::from_secs_f64(seconds)),
            _ => Err("a number of seconds from 0.01 to 1e9"),
        })
    }

    /// Parses a setting that is either on or off.
    pub(crate) fn switch(&self, setting: Setting) -> Result<Option<bool>> {
        self.parse(setting, |text| match text.to_lowercase().as_str() {
            "1" | "true" | "yes" => Ok(true),
            "0" | "false" | "no" => Ok(false),
            _ => Err("0 or 1"),
        })
    }

    /// Fails if the setting has a value other than the `supported` ones. Ignoring such a value
    /// would let the user rely on something that does not happen.
    fn expect_one_of(&self, setting: Setting, supported: &[&str]) -> Result<()> {
        match self.get(setting) {
            Some(text) if !supported.contains(&text) => {
                Err(setting
                    .error(format!("{text:?} is not supported; use {}", supported.join(" or "))))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn valid() -> Config {
        Config::from_vars([("DMLC_PS_ROOT_URI", "::1"), ("DMLC_PS_ROOT_PORT", " 9091\r")])
    }

    #[test]
    fn values_are_trimmed_and_defaults_filled_in() {
        let node = valid().with("GRADMILL_TIMEOUT", "").for_role(Role::Worker).unwrap();
        assert_eq!(node.scheduler.to_string(), "[::1]:9091");
        assert_eq!((node.heartbeats, node.timeout.as_secs()), (Heartbeats::default(), 1800));
        assert_eq!(valid().role().unwrap(), Role::Worker);
    }

    #[test]
    fn heartbeats_of_zero_mean_the_default() {
        let config = valid().with("PS_HEARTBEAT_INTERVAL", 0).with("PS_HEARTBEAT_TIMEOUT", "0.0");
        assert_eq!(config.for_role(Role::Scheduler).unwrap().heartbeats, Heartbeats::default());
    }

    #[test]
    fn every_bad_value_is_named() {
        for (name, value) in [
            ("DMLC_PS_ROOT_URI", ""),
            ("DMLC_PS_ROOT_URI", "http://host"),
            ("DMLC_PS_ROOT_URI", "host:9091"),
            ("DMLC_PS_ROOT_PORT", ""),
            ("DMLC_PS_ROOT_PORT", "65536"),
            ("DMLC_NUM_WORKER", "0"),
            ("DMLC_NUM_SERVER", "99999999"),
            ("DMLC_SERVER_ID", "-1"),
            ("DMLC_NODE_HOST", "a b"),
            ("PORT", "http"),
            ("PS_HEARTBEAT_INTERVAL", "-1"),
            ("PS_HEARTBEAT_TIMEOUT", "nan"),
            ("PS_HEARTBEAT_TIMEOUT", "0.04"),
            ("PS_VERBOSE", "loud"),
            ("GRADMILL_TIMEOUT", "1e99"),
            ("GRADMILL_TOKEN", "two\nlines"),
            ("GRADMILL_DETERMINISTIC", "maybe"),
            ("GRADMILL_THREADS", "0"),
            ("GRADMILL_DEVICE", "gpu"),
            ("GRADMILL_DEVICE", "cuda:-1"),
            ("GRADMILL_DEVICE", "pinned"),
            ("GRADMILL_RESERVED_GPUS", "some"),
            ("GRADMILL_MEMORY_LIMIT", "lots"),
            ("GRADMILL_CHECKPOINT_DIR", "gs://bucket"),
            ("GRADMILL_CHECKPOINT_DIR", "s3:///prefix"),
            ("GRADMILL_CHECKPOINT_KEEP", "0"),
            ("GRADMILL_TRANSPORT", "rdma"),
            ("GRADMILL_CONNECTIONS", "17"),
            ("GRADMILL_REPLICAS", "3"),
            ("GRADMILL_ON_WORKER_LOSS", "shrug"),
            ("GRADMILL_HTTP", "8080"),
            ("GRADMILL_LOG_FORMAT", "xml"),
        ] {
            let error = valid().with(name, value).for_role(Role::Server).unwrap_err();
            assert!(error.to_string().starts_with(name), "{name}={value}: {error}");
        }
    }

    #[test]
    fn the_token_is_never_shown() {
        let config = valid().with("GRADMILL_TOKEN", "hunter2");
        assert!(!format!("{config:?} {:?}", config.for_role(Role::Worker)).contains("hunter2"));
    }
}
