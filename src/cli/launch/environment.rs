//! The command and the variables with which each node starts.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use gradmill_net::config::var;

use super::{Plan, Variables};
use crate::{Config, NodeId, Role};

/// Where worker 0 may listen for `torch.distributed`.
pub(super) struct Rendezvous {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Plan<'_> {
    /// As in MXNet, the servers take the hosts in turn, and then the workers.
    pub(super) fn turn_of(&self, node: NodeId) -> usize {
        (node.rank + if node.role == Role::Worker { self.servers } else { 0 }) as usize
    }

    /// `None` if worker 0 runs on this host.
    pub(super) fn host_of_first_worker(&self) -> Option<&str> {
        let host = self.remote.as_ref()?.host(self.turn_of(NodeId::worker(0)));
        (!host.route().is_ok_and(|own| own.is_loopback())).then(|| host.name())
    }

    pub(super) fn command_of(
        &self,
        node: NodeId,
        config: &Config,
        rendezvous: &Rendezvous,
    ) -> Command {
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

        let Variables { env, env_server, env_worker } = self.variables;
        match node.role {
            Role::Scheduler => {}
            Role::Server => {
                command.env(var::SERVER_ID.name, node.rank.to_string());
                if config.get(var::RESERVED_GPUS).is_none() {
                    command.env(var::RESERVED_GPUS.name, self.reserved_gpus(node));
                }
                command.envs(env.iter().chain(env_server).cloned());
            }
            Role::Worker => {
                command.env(var::WORKER_ID.name, node.rank.to_string());
                // Python would otherwise hold its output back, since it goes to a pipe.
                command.env("PYTHONUNBUFFERED", "1");
                self.set_torchrun_variables(&mut command, node, rendezvous);
                // With this, Lightning takes its rank from `RANK`.
                command.envs(config.get(var::JOB).map(|job| ("TORCHELASTIC_RUN_ID", job)));
                command.envs(env.iter().chain(env_worker).cloned());
            }
        }
        command
    }

    fn set_torchrun_variables(
        &self,
        command: &mut Command,
        worker: NodeId,
        rendezvous: &Rendezvous,
    ) {
        let neighbours = Vec::from_iter(self.workers_beside(worker));
        let local_rank = neighbours.iter().take_while(|&&other| other != worker).count();
        // Hosts are numbered in the order of their first workers.
        let is_first_of_host = |&each: &NodeId| self.workers_beside(each).next() == Some(each);
        let host_rank =
            (0..neighbours[0].rank).map(NodeId::worker).filter(is_first_of_host).count();
        let ours_or =
            |name, default: String| (name, std::env::var_os(name).unwrap_or(default.into()));
        command
            .env("RANK", worker.rank.to_string())
            .env("WORLD_SIZE", self.workers.to_string())
            .env("LOCAL_RANK", local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", neighbours.len().to_string())
            .env("GROUP_RANK", host_rank.to_string())
            .envs([
                ours_or("MASTER_ADDR", rendezvous.host.clone()),
                ours_or("MASTER_PORT", rendezvous.port.to_string()),
            ]);
        // Each worker would otherwise start a thread for every core of the host.
        if neighbours.len() > 1 {
            command.envs([ours_or("OMP_NUM_THREADS", "1".into())]);
        }
    }

    /// How many GPUs a server must leave to the workers of its host. Each takes that of its
    /// `LOCAL_RANK`, unless the user has given the two roles different views of the GPUs.
    fn reserved_gpus(&self, server: NodeId) -> String {
        let chooses_gpus = |variables: &[(String, OsString)]| {
            variables.iter().any(|(name, _)| name == "CUDA_VISIBLE_DEVICES")
        };
        match self.workers_beside(server).count() {
            _ if !self.workers_use_gpus || chooses_gpus(&self.variables.env_server) => "0".into(),
            1.. if chooses_gpus(&self.variables.env_worker) => "all".into(),
            count => count.to_string(),
        }
    }

    /// The workers on the host of `node`, by rank.
    fn workers_beside(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let host = |node| self.remote.as_ref().map(|remote| remote.host(self.turn_of(node)).name());
        (0..self.workers).map(NodeId::worker).filter(move |&worker| host(worker) == host(node))
    }
}
