//! The cluster behind a `local` or `device` store. It runs the usual scheduler and server on
//! threads of this process, so that every feature has only one implementation.

use gradmill_common::device::Choice;
use gradmill_net::config::{Config, var};
use gradmill_net::member::Running;
use gradmill_net::{NodeConfig, Token};

use crate::{Hooks, Result, Role};

/// A running embedded cluster.
#[derive(Debug)]
pub(crate) struct Embedded {
    pub(crate) hooks: Hooks,
    /// The settings with which a reader connects to this cluster.
    pub(crate) reader_config: NodeConfig,
    scheduler: Running,
    server: Running,
}

impl Embedded {
    /// Starts the cluster, and returns it with the settings for its one worker. This process may
    /// also be part of another job, so the settings in `config` that describe a job are ignored.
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
        let mut config = config.clone();
        for setting in unused {
            config = config.with(setting, "");
        }
        let config = config
            .for_one_host(1, 1, 1)
            .with(var::TOKEN, Token::generate())
            .with(var::DEVICE, device);
        let mut scheduler_config = config.for_role(Role::Scheduler)?;
        let mut server_config = config.for_role(Role::Server)?;
        let mut worker_config = config.for_role(Role::Worker)?;
        // Open the device first, so that a missing device does not leave a scheduler behind that
        // waits for its server.
        if server_config.device != Choice::Auto {
            server_config.device.open(0, 0)?;
        }
        scheduler_config.scheduler.port = 0;
        let (scheduler, address) = gradmill_scheduler::start(&scheduler_config)?;
        server_config.scheduler = address.clone();
        worker_config.scheduler = address;

        let hooks = Hooks::new();
        let server = gradmill_server::start(&server_config, hooks.share())?;
        let reader_config = NodeConfig { is_reader: true, ..worker_config.clone() };
        Ok((Self { hooks, reader_config, scheduler, server }, worker_config))
    }

    /// Waits for the threads, which end once the worker has left.
    pub(crate) fn wait(self) -> Result<()> {
        self.server.wait().and(self.scheduler.wait())
    }
}
