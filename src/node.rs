//! Runs a server or the scheduler inside a user's own program.

use std::time::Duration;

use gradmill_net::config::var;
use gradmill_net::member::Running;
use gradmill_net::raise_descriptor_limit;

use crate::{Config, Hooks, Nodes, Result, Role};

/// Runs the server or the scheduler, whichever role `config` names, until the job ends.
///
/// Returns `Ok` if every worker of the job closed its store. A scheduler ignores `hooks`. The call
/// raises the process's limit on open files as far as the system allows.
///
/// ```no_run
/// use gradmill::{Config, Hooks};
///
/// let hooks = Hooks::new().updater(|call| Ok(call.weights.add_scaled(-0.1, call.gradient)?));
/// gradmill::run_server(&Config::from_env(), hooks)?;
/// # Ok::<(), gradmill::Error>(())
/// ```
pub fn run_server(config: &Config, hooks: Hooks) -> Result<()> {
    Node::start(config, hooks)?.wait()
}

/// A server or scheduler that runs on threads of its own until its job ends.
#[derive(Debug)]
#[must_use = "the node dies with the process unless it is waited for"]
pub struct Node(Running);

impl Node {
    /// Like [`run_server`], but returns once the node has started.
    pub fn start(config: &Config, hooks: Hooks) -> Result<Self> {
        raise_descriptor_limit();
        Ok(Self(match config.role()? {
            Role::Scheduler => gradmill_scheduler::start(&config.for_role(Role::Scheduler)?)?.0,
            Role::Server => gradmill_server::start(&config.for_role(Role::Server)?, hooks)?,
            Role::Worker => {
                return Err(
                    var::ROLE.error("expected server or scheduler; a worker opens a KVStore")
                );
            }
        }))
    }

    /// See [`Health::num_dead_nodes`](crate::Health::num_dead_nodes).
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        self.0.health.num_dead_nodes(nodes, timeout)
    }

    /// Waits for the job to end, and returns its error if it failed.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}
