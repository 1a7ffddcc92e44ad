//! The workers' barrier.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{Mark, Wait};

/// Barriers are named, so an arrival that is repeated or late cannot count for the next one.
#[derive(Debug, Default)]
pub(crate) struct Barrier {
    /// The first that each worker has not reached.
    reached: BTreeMap<u32, Mark>,
    /// By barrier and rank: the id of the ask, and when it came.
    waiting: BTreeMap<(Mark, u32), (u64, Instant)>,
}

impl Barrier {
    pub(crate) fn arrive(&mut self, now: Instant, rank: u32, ask: u64, mark: Mark) {
        self.pass(rank, mark.next());
        self.waiting.entry((mark, rank)).or_insert((ask, now));
    }

    /// Counts a worker as having reached all before `mark`.
    pub(crate) fn pass(&mut self, rank: u32, mark: Mark) {
        self.reached.insert(rank, self.reached(rank).max(mark));
    }

    /// Drops the asks of a worker that is lost.
    pub(crate) fn forget(&mut self, rank: u32) {
        self.waiting.retain(|&(_, waiter), _| waiter != rank);
    }

    /// Takes the ranks and asks whose barrier every `present` worker has reached.
    pub(crate) fn release(&mut self, present: &[u32]) -> Vec<(u32, u64)> {
        let closed = self.first_closed(present).unwrap_or(Mark::first_at(u64::MAX));
        let released = self.waiting.extract_if(..(closed, 0), |_, _| true);
        released.map(|((_, rank), (ask, _))| (rank, ask)).collect()
    }

    pub(crate) fn first_closed(&self, present: &[u32]) -> Option<Mark> {
        present.iter().map(|&rank| self.reached(rank)).min()
    }

    /// The rank of each ask that has no answer yet.
    pub(crate) fn waiting_ranks(&self) -> impl Iterator<Item = u32> {
        self.waiting.keys().map(|&(_, rank)| rank)
    }

    pub(crate) fn wait(&self, now: Instant, present: &[u32]) -> Option<Wait> {
        let (&(mark, _), _) = self.waiting.first_key_value()?;
        let here = self.waiting.range((mark, 0)..=(mark, u32::MAX));
        let absent = present.iter().filter(|&&rank| self.reached(rank) <= mark);
        Some(Wait {
            waiting: here.clone().map(|(&(_, rank), _)| NodeId::worker(rank)).collect(),
            awaited: absent.map(|&rank| NodeId::worker(rank)).collect(),
            what: mark.to_string(),
            duration: now - here.map(|(_, &(_, since))| since).min()?,
        })
    }

    /// Whether any worker has called `steps` or `resume_round`.
    pub(crate) fn has_left_setup(&self) -> bool {
        self.reached.values().any(|&mark| mark > Mark::END_OF_SETUP)
    }

    pub(crate) fn reached(&self, rank: u32) -> Mark {
        self.reached.get(&rank).copied().unwrap_or_default()
    }
}
