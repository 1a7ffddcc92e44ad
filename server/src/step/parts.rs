//! Which parts of a step a shard has whole.

use std::collections::BTreeMap;

use gradmill_common::table::mix;

#[derive(Debug, Default)]
pub(crate) struct Arrived {
    /// `None` until a worker has said that the step has parts.
    total: Option<u32>,
    /// By part, the process that has sent it.
    senders: BTreeMap<u32, u64>,
}

impl Arrived {
    pub(crate) fn total(&self) -> Option<u32> {
        self.total
    }

    pub(crate) fn expect(&mut self, total: u32) {
        self.total.get_or_insert(total);
    }

    /// A part that has come before stays as it is.
    pub(crate) fn add(&mut self, parts: &[u32], incarnation: u64) {
        for &part in parts.iter().filter(|&&part| Some(part) < self.total) {
            self.senders.entry(part).or_insert(incarnation);
        }
    }

    pub(crate) fn has(&self, part: u32) -> bool {
        self.senders.contains_key(&part)
    }

    /// Whether the step has parts, and they are all here.
    pub(crate) fn is_complete(&self) -> bool {
        self.total == Some(self.senders.len() as u32)
    }

    /// It differs between two shards that have one part from different processes.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.senders
            .iter()
            .fold(2, |hash, (&part, &sender)| mix(mix(hash ^ u64::from(part)) ^ sender))
    }
}
