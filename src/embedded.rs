//! The cluster behind a `local` or `device` store: the usual scheduler and server, on threads of
//! this process, so that every feature has one implementation.

use gradmill_common::device::Choice;
use gradmill_net::config::{Config, var};
use gradmill_net::member::Running;
use gradmill_net::{NodeConfig, Token};

use crate::{Hooks, Result, Role};

#[derive(Debug)]
pub(crate) struct Embedded {
    pub(crate) hooks: Hooks,
    /// The settings for a reader of it.
    pub(crate) reader: NodeConfig,
    scheduler: Running,
    server: Running,
}

impl Embedded {
    /// Starts the cluster, and returns the settings for its one worker. What `config` says of any
    /// other job, which this process may also be part of, is ignored.
    pub(crate) fn start(config: &Config, on_device: bool) -> Result<(Self, NodeConfig)> {
        let device = config.get(var::DEVICE).unwrap_or(if on_device { "auto" } else { "cpu" });
        let unused = [
            var::REPLICAS,
            var::ON_WORKER_LOSS,
            var::HTTP,
            var::TLS_CERT,
            var::TLS_KEY,
            var::TLS_CA,
            var::TLS_NAME,
            var::TLS_MUTUAL,
        ];
        let config = unused
            .into_iter()
            .fold(config.clone(), |config, setting| config.with(setting, ""))
            .for_one_host(1, 1, 1)
            .with(var::TOKEN, Token::generate())
            .with(var::DEVICE, device);
        let [mut scheduler, mut server, mut worker] = [
            config.for_role(Role::Scheduler)?,
            config.for_role(Role::Server)?,
            config.for_role(Role::Worker)?,
        ];
        // A missing device must not leave a scheduler behind that waits for its server.
        if server.device != Choice::Auto {
            server.device.open(0, 0)?;
        }
        scheduler.scheduler.port = 0;
        let (scheduler, address) = gradmill_scheduler::start(&scheduler)?;
        (server.scheduler, worker.scheduler) = (address.clone(), address);

        let hooks = Hooks::new();
        let server = gradmill_server::start(&server, hooks.share())?;
        let reader = NodeConfig { is_reader: true, ..worker.clone() };
        Ok((Self { hooks, reader, scheduler, server }, worker))
    }

    /// Waits for the threads, which end once the worker has left.
    pub(crate) fn wait(self) -> Result<()> {
        self.server.wait().and(self.scheduler.wait())
    }
}
