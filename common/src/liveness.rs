//! How a job detects a lost node, and what it does about a lost worker.

use std::time::Duration;

/// The timing of a job's heartbeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heartbeats {
    /// How often a node sends a heartbeat.
    pub interval: Duration,
    /// How long a node may be silent before it counts as lost.
    pub timeout: Duration,
}

impl Heartbeats {
    /// The time that a node has to reconnect after its connection has closed.
    pub const RECONNECT_GRACE: Duration = Duration::from_secs(3);

    /// The time to reconnect for a worker that the job can go on without, once its connections to
    /// the scheduler and to a server have both closed. An elastic job waits less, because there a
    /// worker that is wrongly declared lost only has to restart.
    pub const fn grace_for_worker(is_elastic: bool) -> Duration {
        Duration::from_millis(if is_elastic { 50 } else { 500 })
    }
}

impl Default for Heartbeats {
    fn default() -> Self {
        Self { interval: Duration::from_secs(1), timeout: Duration::from_secs(10) }
    }
}

/// What the loss of a worker does to its job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum OnWorkerLoss {
    /// The job fails.
    #[default]
    Fail,
    /// Rounds wait for a replacement with the same rank.
    Wait,
    /// Rounds go on without the worker, and its rank becomes free.
    Continue,
}
