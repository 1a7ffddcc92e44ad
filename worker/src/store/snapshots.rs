//! A reader's snapshots. Each snapshot is a store of its own that shares the reader's connections,
//! and all its pulls read from one hold.

use std::time::{Duration, Instant};

use gradmill_common::{Error, Result, blocking, invalid};

use super::Worker;
use crate::client::{Call, VersionCall, VersionOutput};

/// A wait for a new version polls at this interval at first, and then doubles the interval.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Worker {
    /// Returns a store that reads the job as it is now, whatever training does later. A snapshot of
    /// a snapshot reads the same version.
    #[doc(hidden)]
    pub fn snapshot(&self) -> Result<Self> {
        if !self.is_reader() {
            invalid!(
                "only a reader takes snapshots; a worker's pulls in a step are from one version"
            );
        }
        let (driver, step) = match self.step {
            Some(step) => (self.driver.clone(), step),
            None => {
                let VersionOutput { hold, step, .. } = self.version_call(VersionCall::Hold)?;
                (self.driver.holding(hold), step)
            }
        };
        Ok(Self::with_driver(driver, self.catalog.clone(), self.default_mode, false).at_step(step))
    }

    /// Returns another handle on the same reader.
    #[doc(hidden)]
    pub fn share_reader(&self) -> Self {
        Self::with_driver(self.driver.clone(), self.catalog.clone(), self.default_mode, false)
    }

    /// Sets the step that this snapshot reports.
    #[doc(hidden)]
    pub fn at_step(mut self, step: u64) -> Self {
        self.step = Some(step);
        self
    }

    /// Returns the step of this store's version, or `None` if the store is not a snapshot.
    #[doc(hidden)]
    pub fn snapshot_step(&self) -> Option<u64> {
        self.step
    }

    /// Returns the step that a snapshot would have if it were taken now.
    #[doc(hidden)]
    pub fn latest_step(&self) -> Result<u64> {
        match self.step {
            Some(step) => Ok(step),
            None => Ok(self.version_call(VersionCall::Peek)?.step),
        }
    }

    /// Waits until the job is past step `after`. The reader polls, so the servers keep no state for
    /// the wait, and it costs training nothing.
    #[doc(hidden)]
    pub fn await_step(&self, after: u64, timeout: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        let mut interval = FIRST_POLL_INTERVAL;
        while let step = self.latest_step()?
            && step <= after
        {
            if self.step.is_some() {
                invalid!(
                    "this reader stays at step {step}, and so has no version after step {after}"
                );
            }
            if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Err(Error::NoNewVersion { after });
            }
            blocking::sleep(interval)?;
            interval = MAX_POLL_INTERVAL.min(2 * interval);
        }
        Ok(())
    }

    pub(super) fn version_call(&self, call: VersionCall) -> Result<VersionOutput> {
        let version = self.call(Call::Version(call), []).output()?.version;
        Ok(version.map(|output| *output).unwrap_or_default())
    }
}
