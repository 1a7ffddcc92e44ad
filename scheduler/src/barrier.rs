//! The barriers at which workers wait for each other.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{Mark, Wait};

/// Tracks each worker's progress through the job's barriers. Each barrier is named by a [`Mark`],
/// so a repeated or late arrival cannot count towards the next barrier.
#[derive(Debug, Default)]
pub(crate) struct Barrier {
    /// By rank, the first barrier that the worker has not reached yet.
    reached: BTreeMap<u32, Mark>,
    /// The unanswered arrivals, by barrier and rank. Each has the id of its ask, and its time.
    waiting: BTreeMap<(Mark, u32), (u64, Instant)>,
}

impl Barrier {
    pub(crate) fn arrive(&mut self, now: Instant, rank: u32, ask: u64, mark: Mark) {
        self.pass(rank, mark.next());
        self.waiting.entry((mark, rank)).or_insert((ask, now));
    }

    /// Counts a worker as having reached every barrier before `mark`, without waiting at any.
    pub(crate) fn pass(&mut self, rank: u32, mark: Mark) {
        self.reached.insert(rank, self.reached(rank).max(mark));
    }

    /// Drops the asks of a worker that is lost.
    pub(crate) fn forget(&mut self, rank: u32) {
        self.waiting.retain(|&(_, waiter), _| waiter != rank);
    }

    /// Removes the arrivals at barriers that every `present` worker has reached, and returns their
    /// ranks and ask ids.
    pub(crate) fn release(&mut self, present: &[u32]) -> Vec<(u32, u64)> {
        let unreleased = self.first_unreleased(present).unwrap_or(Mark::first_at(u64::MAX));
        let released = self.waiting.extract_if(..(unreleased, 0), |_, _| true);
        released.map(|((_, rank), (ask, _))| (rank, ask)).collect()
    }

    /// Returns the first barrier that some `present` worker has not reached, or `None` if no worker
    /// is present.
    pub(crate) fn first_unreleased(&self, present: &[u32]) -> Option<Mark> {
        present.iter().map(|&rank| self.reached(rank)).min()
    }

    /// Returns the rank of each unanswered ask.
    pub(crate) fn waiting_ranks(&self) -> impl Iterator<Item = u32> {
        self.waiting.keys().map(|&(_, rank)| rank)
    }

    /// Describes who waits for whom at the earliest barrier that has a waiting worker.
    pub(crate) fn wait(&self, now: Instant, present: &[u32]) -> Option<Wait> {
        let (&(mark, _), _) = self.waiting.first_key_value()?;
        let arrivals = self.waiting.range((mark, 0)..=(mark, u32::MAX));
        let absent = present.iter().filter(|&&rank| self.reached(rank) <= mark);
        Some(Wait {
            waiting: arrivals.clone().map(|(&(_, rank), _)| NodeId::worker(rank)).collect(),
            awaited: absent.map(|&rank| NodeId::worker(rank)).collect(),
            what: mark.to_string(),
            duration: now - arrivals.map(|(_, &(_, since))| since).min()?,
        })
    }

    /// Returns whether any worker has finished its script's setup, by calling `steps` or
    /// `resume_round`.
    pub(crate) fn has_left_setup(&self) -> bool {
        self.reached.values().any(|&mark| mark > Mark::END_OF_SETUP)
    }

    /// Returns the first barrier that `rank` has not reached yet.
    pub(crate) fn reached(&self, rank: u32) -> Mark {
        self.reached.get(&rank).copied().unwrap_or_default()
    }
}
