//! The workers' barrier.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::Wait;

/// Barriers are numbered, so an arrival that is repeated or late cannot count for the next one.
#[derive(Debug, Default)]
pub(crate) struct Barrier {
    /// How many barriers each worker has reached.
    reached: BTreeMap<u32, u64>,
    /// By barrier and rank: the id of the ask, and when it came.
    waiting: BTreeMap<(u64, u32), (u64, Instant)>,
}

impl Barrier {
    pub(crate) fn arrive(&mut self, now: Instant, rank: u32, ask: u64, number: u64) {
        self.reached.insert(rank, self.reached(rank).max(number.saturating_add(1)));
        self.waiting.entry((number, rank)).or_insert((ask, now));
    }

    /// Takes the ranks and asks whose barrier every `present` worker has reached.
    pub(crate) fn release(&mut self, present: &[u32]) -> Vec<(u32, u64)> {
        let passed = present.iter().map(|&rank| self.reached(rank)).min().unwrap_or(u64::MAX);
        let released = self.waiting.extract_if(..(passed, 0), |_, _| true);
        released.map(|((_, rank), (ask, _))| (rank, ask)).collect()
    }

    pub(crate) fn wait(&self, now: Instant, present: &[u32]) -> Option<Wait> {
        let (&(number, _), _) = self.waiting.first_key_value()?;
        let here = self.waiting.range((number, 0)..=(number, u32::MAX));
        let absent = present.iter().filter(|&&rank| self.reached(rank) <= number);
        Some(Wait {
            waiting: here.clone().map(|(&(_, rank), _)| NodeId::worker(rank)).collect(),
            awaited: absent.map(|&rank| NodeId::worker(rank)).collect(),
            what: format!("barrier {number}"),
            duration: now - here.map(|(_, &(_, since))| since).min()?,
        })
    }

    fn reached(&self, rank: u32) -> u64 {
        self.reached.get(&rank).copied().unwrap_or(0)
    }
}
