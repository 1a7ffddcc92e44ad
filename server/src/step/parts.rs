//! Tracks which parts of a step have fully arrived at a shard.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_common::table::mix;

#[derive(Debug, Default)]
pub(crate) struct ArrivedParts {
    /// The step's number of parts, or `None` until a worker has said that it has parts.
    total: Option<u32>,
    /// By part, the incarnation of the process that has sent it.
    senders: BTreeMap<u32, u64>,
}

impl ArrivedParts {
    pub(crate) fn total(&self) -> Option<u32> {
        self.total
    }

    /// Records the step's number of parts. The first number that is reported stands.
    pub(crate) fn expect(&mut self, total: u32) {
        self.total.get_or_insert(total);
    }

    /// Records that a process has sent these parts in full. A part that has arrived before keeps
    /// its first sender, and a number beyond the total is ignored.
    pub(crate) fn add(&mut self, parts: &[u32], incarnation: u64) {
        let Some(total) = self.total else { return };
        for &part in parts.iter().filter(|&&part| part < total) {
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

    /// Encodes who has sent each part, for a backup. All parts must be here.
    pub(crate) fn encode(&self) -> Bytes {
        self.senders.values().flat_map(|sender| sender.to_le_bytes()).collect()
    }

    /// Undoes [`encode`](Self::encode).
    pub(crate) fn decode(senders: &[u8]) -> Self {
        let senders = senders.as_chunks().0.iter().map(|&sender| u64::from_le_bytes(sender));
        let senders = BTreeMap::from_iter((0..).zip(senders));
        Self { total: Some(senders.len() as u32), senders }
    }

    /// A hash of who has sent each part. It differs between two shards that have the same part from
    /// different processes, so that their votes disagree.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.senders
            .iter()
            .fold(2, |hash, (&part, &sender)| mix(mix(hash ^ u64::from(part)) ^ sender))
    }
}
