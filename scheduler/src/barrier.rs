//! The barriers at which workers wait for each other.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{BarrierId, Wait};

/// Tracks each worker's progress through the job's barriers. Each barrier is named by a
/// [`BarrierId`], so a repeated or late arrival cannot count towards the next barrier.
#[derive(Debug, Default)]
pub(crate) struct Barrier {
    /// By rank, the first barrier that the worker has not reached yet.
    reached: BTreeMap<u32, BarrierId>,
    /// The unanswered arrivals, by barrier and rank. Each has the id of its request, and its time.
    waiting: BTreeMap<(BarrierId, u32), (u64, Instant)>,
}

impl Barrier {
    pub(crate) fn arrive(&mut self, now: Instant, rank: u32, request_id: u64, barrier: BarrierId) {
        self.pass(rank, barrier.next());
        self.waiting.entry((barrier, rank)).or_insert((request_id, now));
    }

    /// Counts a worker as having reached every barrier before `barrier`, without waiting at any.
    pub(crate) fn pass(&mut self, rank: u32, barrier: BarrierId) {
        self.reached.insert(rank, self.reached(rank).max(barrier));
    }

    /// Drops the requests of a worker that is lost.
    pub(crate) fn forget(&mut self, rank: u32) {
        self.waiting.retain(|&(_, waiter), _| waiter != rank);
    }

    /// Removes the arrivals at barriers that every `present` worker has reached, and returns their
    /// ranks and request ids.
    pub(crate) fn release(&mut self, present: &[u32]) -> Vec<(u32, u64)> {
        let unreleased = self.first_unreleased(present).unwrap_or(BarrierId::first_at(u64::MAX));
        let released = self.waiting.extract_if(..(unreleased, 0), |_, _| true);
        released.map(|((_, rank), (request_id, _))| (rank, request_id)).collect()
    }

    /// Returns the first barrier that some `present` worker has not reached, or `None` if no worker
    /// is present.
    pub(crate) fn first_unreleased(&self, present: &[u32]) -> Option<BarrierId> {
        present.iter().map(|&rank| self.reached(rank)).min()
    }

    /// Returns the rank of each unanswered request.
    pub(crate) fn waiting_ranks(&self) -> impl Iterator<Item = u32> {
        self.waiting.keys().map(|&(_, rank)| rank)
    }

    /// Describes who waits for whom at the earliest barrier that has a waiting worker.
    pub(crate) fn wait(&self, now: Instant, present: &[u32]) -> Option<Wait> {
        let (&(barrier, _), _) = self.waiting.first_key_value()?;
        let arrivals = self.waiting.range((barrier, 0)..=(barrier, u32::MAX));
        let absent = present.iter().filter(|&&rank| self.reached(rank) <= barrier);
        Some(Wait {
            waiting: arrivals.clone().map(|(&(_, rank), _)| NodeId::worker(rank)).collect(),
            awaited: absent.map(|&rank| NodeId::worker(rank)).collect(),
            what: barrier.to_string(),
            duration: now - arrivals.map(|(_, &(_, since))| since).min()?,
        })
    }

    /// Returns whether any worker has finished its script's setup, by calling `steps` or
    /// `resume_round`.
    pub(crate) fn has_left_setup(&self) -> bool {
        self.reached.values().any(|&barrier| barrier > BarrierId::END_OF_SETUP)
    }

    /// Returns the first barrier that `rank` has not reached yet.
    pub(crate) fn reached(&self, rank: u32) -> BarrierId {
        self.reached.get(&rank).copied().unwrap_or_default()
    }
}
