//! Decides what the launcher does about a node that has died.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_net::NodeConfig;

use crate::{NodeId, Role};

/// The launcher gives up on a node that dies too often within this time.
const WINDOW: Duration = Duration::from_secs(3600);
/// How many deaths of any kind are allowed within [`WINDOW`].
const MAX_DEATHS: usize = 30;
/// How many of those deaths may be errors. The limit is lower because an error is more likely to
/// recur than a signal.
const MAX_ERRORS: usize = 3;

/// What the launcher does about a death.
#[derive(Debug, PartialEq)]
pub(super) enum Response {
    /// Start the node again.
    Restart,
    /// Stop every node, and start a new job.
    RestartJob,
    /// Do nothing, because the job can probably continue without the node. If it cannot, the
    /// scheduler fails it.
    Tolerate,
    /// Stop every node, and exit.
    Stop,
}

/// The restart policy, and the history of deaths on which it depends.
pub(super) struct Restarts {
    is_enabled: bool,
    survives_worker_loss: bool,
    survives_server_loss: bool,
    /// For each node, the times at which it died, and whether each death was an error.
    deaths: HashMap<NodeId, Vec<(Instant, bool)>>,
    /// Whether the job waits for a lost worker's replacement.
    waits_for_workers: bool,
    /// Whether the first worker to die in this job died of an error. It is `None` until a worker
    /// has died.
    first_loss_was_error: Option<bool>,
    /// Like `deaths`, for the earlier jobs that were restarted as a whole.
    lost_jobs: Vec<(Instant, bool)>,
}

impl Restarts {
    pub(super) fn new(config: &NodeConfig, is_enabled: bool) -> Self {
        Self {
            is_enabled,
            survives_worker_loss: config.on_worker_loss.unwrap_or_default() != OnWorkerLoss::Fail,
            survives_server_loss: config.replicas == Some(2),
            deaths: HashMap::new(),
            waits_for_workers: config.on_worker_loss == Some(OnWorkerLoss::Wait),
            first_loss_was_error: None,
            lost_jobs: Vec::new(),
        }
    }

    /// Returns whether this job has lost a worker that the launcher replaces. A worker's error may
    /// then mean that the script cannot continue with a replacement.
    pub(super) fn is_replacing(&self) -> bool {
        self.is_enabled && self.waits_for_workers && self.first_loss_was_error.is_some()
    }

    /// Decides whether to restart the whole job, when its script cannot continue with a
    /// replacement.
    pub(super) fn respond_to_lost_job(&mut self, now: Instant) -> Response {
        self.deaths.clear();
        let is_error = self.first_loss_was_error.take() == Some(true);
        if record_death(&mut self.lost_jobs, now, is_error) {
            Response::RestartJob
        } else {
            Response::Stop
        }
    }

    pub(super) fn has_died(&self, node: NodeId) -> bool {
        self.deaths.contains_key(&node)
    }

    /// Records the death of `node`, and decides what to do about it. `is_error` is true if the node
    /// exited with an error status, and false if a signal killed it.
    pub(super) fn respond(&mut self, now: Instant, node: NodeId, is_error: bool) -> Response {
        let job_survives = match node.role {
            Role::Worker => self.survives_worker_loss,
            Role::Server => self.survives_server_loss,
            // A scheduler exits with an error when its job has failed, so a restart would not help.
            Role::Scheduler => self.is_enabled && !is_error,
        };
        if node.role == Role::Worker {
            self.first_loss_was_error.get_or_insert(is_error);
        }
        let may_retry = record_death(self.deaths.entry(node).or_default(), now, is_error);
        match (job_survives, self.is_enabled) {
            (true, false) => Response::Tolerate,
            (true, true) if may_retry => Response::Restart,
            _ => Response::Stop,
        }
    }
}

/// Records a death, and returns whether there have been few enough recent deaths to try again.
fn record_death(deaths: &mut Vec<(Instant, bool)>, now: Instant, is_error: bool) -> bool {
    deaths.retain(|(at, _)| now - *at < WINDOW);
    deaths.push((now, is_error));
    deaths.len() <= MAX_DEATHS
        && deaths.iter().filter(|(_, is_error)| *is_error).count() <= MAX_ERRORS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_within_the_hour_add_up() {
        let mut restarts = Restarts {
            is_enabled: true,
            survives_worker_loss: true,
            survives_server_loss: false,
            deaths: HashMap::new(),
            waits_for_workers: true,
            first_loss_was_error: None,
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
