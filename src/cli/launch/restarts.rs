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
    /// Stop every node, and start a new job.
    RestartJob,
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
    waits_for_workers: bool,
    /// Once a worker of this job has died: whether the first did by an error.
    first_loss: Option<bool>,
    /// As `deaths`, for the earlier jobs.
    lost_jobs: Vec<(Instant, bool)>,
}

impl Restarts {
    pub(super) fn new(config: &NodeConfig, is_enabled: bool) -> Self {
        Self {
            is_enabled,
            spares_workers: config.on_worker_loss.unwrap_or_default() != OnWorkerLoss::Fail,
            spares_servers: config.replicas == Some(2),
            deaths: HashMap::new(),
            waits_for_workers: config.on_worker_loss == Some(OnWorkerLoss::Wait),
            first_loss: None,
            lost_jobs: Vec::new(),
        }
    }

    /// Whether a worker's error may mean that the script cannot go on with a replacement.
    pub(super) fn is_replacing(&self) -> bool {
        self.is_enabled && self.waits_for_workers && self.first_loss.is_some()
    }

    /// For a job whose script cannot.
    pub(super) fn give_up_job(&mut self, now: Instant) -> Response {
        self.deaths.clear();
        let is_error = self.first_loss.take() == Some(true);
        if count(&mut self.lost_jobs, now, is_error) {
            Response::RestartJob
        } else {
            Response::Stop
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
        if node.role == Role::Worker {
            self.first_loss.get_or_insert(is_error);
        }
        let is_rare = count(self.deaths.entry(node).or_default(), now, is_error);
        match (can_be_spared, self.is_enabled) {
            (true, false) => Response::Tolerate,
            (true, true) if is_rare => Response::Restart,
            _ => Response::Stop,
        }
    }
}

/// Adds a death, and returns whether there have been few enough to try again.
fn count(deaths: &mut Vec<(Instant, bool)>, now: Instant, is_error: bool) -> bool {
    deaths.retain(|(at, _)| now - *at < WINDOW);
    deaths.push((now, is_error));
    deaths.len() <= MOST_DEATHS
        && deaths.iter().filter(|(_, is_error)| *is_error).count() <= MOST_ERRORS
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
            waits_for_workers: true,
            first_loss: None,
            lost_jobs: Vec::new(),
        };
        let (start, worker) = (Instant::now(), NodeId::worker(0));
        let responses = [0, 30, 50, 70, 75]
            .map(|minutes| restarts.respond(start + Duration::from_mins(minutes), worker, true));
        assert!(responses[..4].iter().all(|response| *response == Response::Restart));
        assert_eq!(responses[4], Response::Stop);
        assert_eq!(restarts.respond(start, NodeId::server(0), false), Response::Stop);
    }
}
