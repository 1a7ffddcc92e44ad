//! Builds the command line and the environment with which each node starts.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use gradmill_net::config::var;

use super::{Plan, Variables};
use crate::{Config, NodeId, Role};

/// The address at which worker 0 may listen for the rendezvous of `torch.distributed`.
pub(super) struct Rendezvous {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Plan<'_> {
    /// Returns the index that [`Remote::host`](super::Remote::host) takes for `node`. As in MXNet,
    /// the servers and then the workers are placed on the hosts round-robin.
    pub(super) fn host_index_of(&self, node: NodeId) -> usize {
        let offset = if node.role == Role::Worker { self.servers } else { 0 };
        (node.rank + offset) as usize
    }

    /// Returns the name of worker 0's host, or `None` if worker 0 runs on this host.
    pub(super) fn host_of_first_worker(&self) -> Option<&str> {
        let host = self.remote.as_ref()?.host(self.host_index_of(NodeId::worker(0)));
        (!host.local_address().is_ok_and(|own| own.is_loopback())).then(|| host.name())
    }

    /// Returns the command that starts `node`, with all its environment variables.
    pub(super) fn command_of(
        &self,
        node: NodeId,
        config: &Config,
        rendezvous: &Rendezvous,
    ) -> Command {
        let runs_user_command =
            node.role == Role::Worker || (node.role == Role::Server && self.command_on_servers);
        let words = if runs_user_command { self.command } else { &self.program.0 };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if !runs_user_command {
            command.arg(node.role.to_string());
        }
        // The node must not inherit settings from the launcher's environment. The exception is a
        // worker's `PORT`, which gradmill never reads there, and which may mean something else to
        // the worker's program.
        for &setting in var::ALL {
            if setting != var::PORT || node.role != Role::Worker {
                command.env_remove(setting.name);
            }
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
                // Python would otherwise buffer its output, because the output goes to a pipe.
                command.env("PYTHONUNBUFFERED", "1");
                self.set_torchrun_variables(&mut command, node, rendezvous);
                // This variable makes Lightning take its rank from `RANK`.
                if let Some(job) = config.get(var::JOB) {
                    command.env("TORCHELASTIC_RUN_ID", job);
                }
                command.envs(env.iter().chain(env_worker).cloned());
            }
        }
        command
    }

    /// Sets the variables that `torchrun` would give to `worker`.
    fn set_torchrun_variables(
        &self,
        command: &mut Command,
        worker: NodeId,
        rendezvous: &Rendezvous,
    ) {
        let local_workers = Vec::from_iter(self.workers_on_host_of(worker));
        let local_rank = local_workers.iter().take_while(|&&other| other != worker).count();
        // Hosts are numbered in the order of their first workers.
        let is_first_of_host = |&each: &NodeId| self.workers_on_host_of(each).next() == Some(each);
        let host_rank =
            (0..local_workers[0].rank).map(NodeId::worker).filter(is_first_of_host).count();
        let inherited_or =
            |name, default: String| (name, std::env::var_os(name).unwrap_or(default.into()));
        command
            .env("RANK", worker.rank.to_string())
            .env("WORLD_SIZE", self.workers.to_string())
            .env("LOCAL_RANK", local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", local_workers.len().to_string())
            .env("GROUP_RANK", host_rank.to_string())
            .envs([
                inherited_or("MASTER_ADDR", rendezvous.host.clone()),
                inherited_or("MASTER_PORT", rendezvous.port.to_string()),
            ]);
        // Each worker would otherwise start a thread for every core of the host.
        if local_workers.len() > 1 {
            command.envs([inherited_or("OMP_NUM_THREADS", "1".into())]);
        }
    }

    /// Returns how many GPUs a server must leave to the workers on its host. Each worker takes the
    /// GPU of its `LOCAL_RANK`, unless the user has given one of the roles its own
    /// `CUDA_VISIBLE_DEVICES`.
    fn reserved_gpus(&self, server: NodeId) -> String {
        let chooses_gpus = |variables: &[(String, OsString)]| {
            variables.iter().any(|(name, _)| name == "CUDA_VISIBLE_DEVICES")
        };
        match self.workers_on_host_of(server).count() {
            _ if !self.workers_use_gpus || chooses_gpus(&self.variables.env_server) => "0".into(),
            1.. if chooses_gpus(&self.variables.env_worker) => "all".into(),
            count => count.to_string(),
        }
    }

    /// Returns the workers that run on the same host as `node`, in order of rank.
    fn workers_on_host_of(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let host =
            |node| self.remote.as_ref().map(|remote| remote.host(self.host_index_of(node)).name());
        (0..self.workers).map(NodeId::worker).filter(move |&worker| host(worker) == host(node))
    }
}
