//! A training loop that runs for as long as a test needs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::eventually;

/// Numbers the rounds of workers that are threads, and lets the test choose the last round while
/// they run. A test can therefore inject all its faults before the workers stop.
#[derive(Clone)]
pub struct RoundLoop {
    /// The highest round that any worker has reached.
    latest: Arc<AtomicU64>,
    /// The first round that is not run.
    end: Arc<AtomicU64>,
}

impl RoundLoop {
    /// Creates a loop of `end` rounds. Pass `u64::MAX` to run until [`Self::finish`] is called.
    pub fn until(end: u64) -> Self {
        Self { latest: Arc::default(), end: Arc::new(AtomicU64::new(end)) }
    }

    /// Returns the round numbers for one worker to iterate over.
    pub fn rounds(&self) -> impl Iterator<Item = u64> {
        let announce = |round: &u64| {
            self.latest.fetch_max(*round, Ordering::SeqCst);
        };
        (0..).inspect(announce).take_while(|&round| round < self.end.load(Ordering::SeqCst))
    }

    /// Waits until the workers have advanced by at least two rounds, and returns the latest round.
    pub fn await_rounds(&self) -> u64 {
        let latest = || self.latest.load(Ordering::SeqCst);
        let start = latest();
        eventually("some rounds", || Some(latest()).filter(|&now| now > start + 1))
    }

    /// Ends the loop 20 rounds from now, and returns the total number of rounds. The workers wait
    /// for each other, so none can be past that round.
    pub fn finish(&self) -> u64 {
        let end = self.await_rounds() + 20;
        self.end.store(end, Ordering::SeqCst);
        end
    }
}
