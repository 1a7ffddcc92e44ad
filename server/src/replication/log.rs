//! A primary's stream of entries to one backup.

use std::collections::VecDeque;

use gradmill_common::key::SLICE_BYTES;
use gradmill_net::Reachability;
use gradmill_proto::data::Request;
use gradmill_proto::job::LogId;
use gradmill_proto::log::{Entry, EntryKind, Payload};

use super::CopyProgress;
use crate::events::Action;

/// The log to one backup. It keeps each entry until the backup confirms it, to resend it on a new
/// stream.
///
/// The unconfirmed entries are bounded: a worker sends a bucket nothing more until it has its
/// result, which waits for the confirmation, and only a few copies are in flight at a time.
#[derive(Debug)]
pub(crate) struct Log {
    pub(crate) id: LogId,
    pub(crate) backup: Reachability,
    pub(crate) copying: CopyProgress,
    /// How many entries the backup has confirmed.
    pub(super) confirmed: u64,
    unconfirmed: VecDeque<Entry>,
    /// How many entries at the start of the log carry the shard's earlier state other than its
    /// buckets: the progress and the parts of each series, and the journal.
    preamble: u64,
}

impl Log {
    pub(crate) fn new(id: LogId, backup: Reachability, copying: CopyProgress) -> Self {
        Self { id, backup, copying, confirmed: 0, unconfirmed: VecDeque::new(), preamble: 0 }
    }

    /// Marks the entries so far as the preamble, without which the backup is not whole.
    pub(crate) fn end_preamble(&mut self) {
        self.preamble = self.end();
    }

    /// Whether the backup has confirmed the preamble.
    pub(crate) fn has_preamble(&self) -> bool {
        self.confirmed >= self.preamble
    }

    /// Sends an entry, in pieces that each fit a message.
    pub(crate) fn append(&mut self, mut entry: Entry, actions: &mut Vec<Action>) {
        let Payload { places, values } = &mut entry.payload;
        while places.len() + values.len() > SLICE_BYTES {
            let places = places.split_to(places.len().min(SLICE_BYTES));
            let payload = Payload { values: values.split_to(SLICE_BYTES - places.len()), places };
            self.push(
                Entry { bucket: entry.bucket, keys: entry.keys, kind: EntryKind::More, payload },
                actions,
            );
        }
        self.push(entry, actions);
    }

    /// Resends the unconfirmed entries on a new stream.
    pub(crate) fn connected(&mut self, actions: &mut Vec<Action>) {
        self.backup.connected();
        let resend = |(sequence, entry)| self.send(sequence, entry);
        actions.extend((self.confirmed..).zip(&self.unconfirmed).map(resend));
    }

    /// Drops the entries before `next`, which the backup has confirmed.
    pub(crate) fn confirm(&mut self, next: u64) {
        let next = next.clamp(self.confirmed, self.end());
        self.unconfirmed.drain(..(next - self.confirmed) as usize);
        self.confirmed = next;
    }

    /// Whether the backup has every entry.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    /// The sequence number that the next entry will get.
    pub(super) fn end(&self) -> u64 {
        self.confirmed + self.unconfirmed.len() as u64
    }

    fn push(&mut self, entry: Entry, actions: &mut Vec<Action>) {
        actions.push(self.send(self.end(), &entry));
        self.unconfirmed.push_back(entry);
    }

    fn send(&self, sequence: u64, entry: &Entry) -> Action {
        let LogId { backup, term } = self.id;
        let entry = Box::new(entry.clone());
        Action::Log(backup, Request::Log { term, sequence, entry })
    }
}
