//! A reader's snapshots. Each is a store of its own that shares the reader's connections, and whose pulls all name
//! one hold.

use std::time::{Duration, Instant};

use gradmill_common::{Error, Result, blocking, invalid};

use super::Worker;
use crate::client::{Call, VersionCall, VersionOutput};

/// A wait for a version asks after this time, and then ever more rarely until it asks at the second.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(20)];

impl Worker {
    /// A store that reads the job as it is now, whatever training does later. That of a snapshot is the same version.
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
        Ok(Self::on(driver, self.catalog.clone(), self.default_mode, false).at_step(step))
    }

    /// Another handle on the same reader.
    #[doc(hidden)]
    pub fn share_reader(&self) -> Self {
        Self::on(self.driver.clone(), self.catalog.clone(), self.default_mode, false)
    }

    /// Gives a snapshot another number.
    #[doc(hidden)]
    pub fn at_step(mut self, step: u64) -> Self {
        self.step = Some(step);
        self
    }

    /// That of its version, if it is a snapshot.
    #[doc(hidden)]
    pub fn snapshot_step(&self) -> Option<u64> {
        self.step
    }

    /// The step that a snapshot would have now.
    #[doc(hidden)]
    pub fn latest_step(&self) -> Result<u64> {
        self.step.map_or_else(|| Ok(self.version_call(VersionCall::Peek)?.step), Ok)
    }

    /// Waits until the job is past step `after`. The servers keep nothing of the wait, so it costs training nothing.
    #[doc(hidden)]
    pub fn await_step(&self, after: u64, timeout: Option<Duration>) -> Result<()> {
        let (start, [mut interval, longest]) = (Instant::now(), POLL_INTERVALS);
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
            interval = longest.min(2 * interval);
        }
        Ok(())
    }

    pub(super) fn version_call(&self, call: VersionCall) -> Result<VersionOutput> {
        Ok(self
            .call(Call::Version(call), [])
            .output()?
            .version
            .map(|output| *output)
            .unwrap_or_default())
    }
}
