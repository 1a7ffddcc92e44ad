//! How a job notices a loss, and what it does then.

use std::fmt;
use std::time::Duration;

/// How often a node is heard from, and how long it may be silent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Heartbeats {
    pub interval: Duration,
    pub timeout: Duration,
}

impl Heartbeats {
    /// How long a node whose connection has closed has to make a new one.
    pub const RECONNECT_GRACE: Duration = Duration::from_secs(3);

    /// The same for a worker that the job can go on without, if its connections to the scheduler and to a
    /// server have both closed. In a job that is built to change size, a wrong guess costs only a restart.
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnWorkerLoss {
    /// It ends the job.
    #[default]
    Fail,
    /// Rounds wait for another of that rank.
    Wait,
    /// Rounds go on without it, and its rank is free.
    Continue,
}

impl fmt::Display for OnWorkerLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
