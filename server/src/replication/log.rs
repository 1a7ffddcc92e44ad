//! A primary's stream of entries to its backup, and what waits for them to arrive.

use std::collections::VecDeque;
use std::time::Instant;

use gradmill_common::key::SLICE_BYTES;
use gradmill_net::Reach;
use gradmill_proto::data::{BucketId, Peer, Reply, Request};
use gradmill_proto::log::{Entry, EntryKind, Payload};

use super::Copying;
use crate::events::Action;
use crate::work::Computed;

/// Something that must not be seen before the backup has all that came before it.
#[derive(Debug)]
pub(crate) enum Deferred {
    Computed(BucketId, Computed),
    Reply(Peer, Reply),
}

#[derive(Debug)]
pub(crate) struct Log {
    pub(crate) term: u64,
    pub(crate) backup: Reach,
    pub(crate) copying: Copying,
    /// How many entries the backup has.
    confirmed: u64,
    unconfirmed: VecDeque<Entry>,
    /// Each with the number of entries that it waits for, and since when.
    deferred: VecDeque<(u64, Instant, Deferred)>,
}

impl Log {
    pub(crate) fn new(term: u64, backup: Reach, copying: Copying) -> Self {
        Self {
            term,
            backup,
            copying,
            confirmed: 0,
            unconfirmed: VecDeque::new(),
            deferred: VecDeque::new(),
        }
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

    pub(crate) fn connected(&mut self, actions: &mut Vec<Action>) {
        self.backup.connected();
        let resend = |(sequence, entry)| self.send(sequence, entry);
        actions.extend((self.confirmed..).zip(&self.unconfirmed).map(resend));
    }

    pub(crate) fn defer(&mut self, now: Instant, deferred: Deferred) {
        self.deferred.push_back((self.end(), now, deferred));
    }

    pub(crate) fn confirm(&mut self, next: u64) {
        let next = next.clamp(self.confirmed, self.end());
        self.unconfirmed.drain(..(next - self.confirmed) as usize);
        self.confirmed = next;
    }

    /// The oldest thing that need not wait any more.
    pub(crate) fn take_ready(&mut self) -> Option<Deferred> {
        self.deferred
            .pop_front_if(|(needed, ..)| *needed <= self.confirmed)
            .map(|(.., deferred)| deferred)
    }

    pub(crate) fn into_deferred(self) -> impl Iterator<Item = Deferred> {
        self.deferred.into_iter().map(|(.., deferred)| deferred)
    }

    /// Whether the backup has every entry.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    /// Since when something has been waiting for the backup, if anything is.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        self.deferred.front().map(|(_, since, _)| *since)
    }

    fn end(&self) -> u64 {
        self.confirmed + self.unconfirmed.len() as u64
    }

    fn push(&mut self, entry: Entry, actions: &mut Vec<Action>) {
        actions.push(self.send(self.end(), &entry));
        self.unconfirmed.push_back(entry);
    }

    fn send(&self, sequence: u64, entry: &Entry) -> Action {
        Action::Log(Request::Log { term: self.term, sequence, entry: Box::new(entry.clone()) })
    }
}
