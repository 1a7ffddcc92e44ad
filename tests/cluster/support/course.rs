//! The rounds of a job that runs for as long as a test needs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::eventually;

/// Lets a test harm a job whose workers are threads, until it tells them at which round to stop.
#[derive(Clone)]
pub struct Course(Arc<[AtomicU64; 2]>);

impl Course {
    pub fn until(end: u64) -> Self {
        Self(Arc::new([0, end].map(AtomicU64::new)))
    }

    pub fn rounds(&self) -> impl Iterator<Item = u64> {
        let [latest, end] = &*self.0;
        let announce = |round: &u64| {
            latest.fetch_max(*round, Ordering::SeqCst);
        };
        (0..).inspect(announce).take_while(|&round| round < end.load(Ordering::SeqCst))
    }

    pub fn await_rounds(&self) -> u64 {
        let latest = || self.0[0].load(Ordering::SeqCst);
        let start = latest();
        eventually("some rounds", || Some(latest()).filter(|&now| now > start + 1))
    }

    /// Returns the number of rounds. The workers wait for each other, so none can be past it.
    pub fn finish(&self) -> u64 {
        let end = self.await_rounds() + 20;
        self.0[1].store(end, Ordering::SeqCst);
        end
    }
}
