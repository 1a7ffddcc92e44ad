//! What the launcher does about a node that has died.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::NodeConfig;

use crate::{NodeId, Role};

/// A node that keeps dying is given up. An error is the likelier to come back, and so counts more.
const WINDOW: Duration = Duration::from_secs(3600);
const MOST_DEATHS: usize = 30;
const MOST_ERRORS: usize = 3;

#[derive(Debug, PartialEq)]
pub(super) enum Response {
    Restart,
    /// The job may well go on without it. If not, the scheduler says so.
    Tolerate,
    Stop,
}

pub(super) struct Restarts {
    is_enabled: bool,
    spares_workers: bool,
    spares_servers: bool,
    /// When each has died, and whether by an error.
    deaths: HashMap<NodeId, Vec<(Instant, bool)>>,
}

impl Restarts {
    pub(super) fn new(config: &NodeConfig, is_enabled: bool) -> Self {
        Self {
            is_enabled,
            spares_workers: config.on_worker_loss.unwrap_or_default() != OnWorkerLoss::Fail,
            spares_servers: config.replicas == Some(2),
            deaths: HashMap::new(),
        }
    }

    pub(super) fn has_died(&self, node: NodeId) -> bool {
        self.deaths.contains_key(&node)
    }

    /// `is_error` tells an exit status from a signal.
    pub(super) fn respond(&mut self, now: Instant, node: NodeId, is_error: bool) -> Response {
        let can_be_spared = match node.role {
            Role::Worker => self.spares_workers,
            Role::Server => self.spares_servers,
            // Its error is the job's.
            Role::Scheduler => self.is_enabled && !is_error,
        };
        let deaths = self.deaths.entry(node).or_default();
        deaths.retain(|(at, _)| now - *at < WINDOW);
        deaths.push((now, is_error));
        let errors = deaths.iter().filter(|(_, is_error)| *is_error).count();
        match (can_be_spared, self.is_enabled) {
            (true, false) => Response::Tolerate,
            (true, true) if deaths.len() <= MOST_DEATHS && errors <= MOST_ERRORS => {
                Response::Restart
            }
            _ => Response::Stop,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_within_the_hour_add_up() {
        let mut restarts = Restarts {
            is_enabled: true,
            spares_workers: true,
            spares_servers: false,
            deaths: HashMap::new(),
        };
        let (start, worker) = (Instant::now(), NodeId::worker(0));
        let responses = [0, 30, 50, 70, 75]
            .map(|minutes| restarts.respond(start + Duration::from_mins(minutes), worker, true));
        assert!(responses[..4].iter().all(|response| *response == Response::Restart));
        assert_eq!(responses[4], Response::Stop);
        assert_eq!(restarts.respond(start, NodeId::server(0), false), Response::Stop);
    }
}
