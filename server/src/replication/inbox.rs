//! A backup's end of the log. It puts the entries in order, and reassembles those that were sent in
//! pieces.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::log::{Entry, EntryKind, Payload};

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// The sequence number of the next entry to take. It starts at 0 in each term.
    next: u64,
    /// The value of `next` that the primary was last told.
    confirmed: u64,
    /// The entries that have arrived and have not been taken, by sequence number.
    early: BTreeMap<u64, Entry>,
    /// The pieces of the next entry's payload that have been taken so far.
    pieces: Vec<Payload>,
}

impl Inbox {
    pub(crate) fn receive(&mut self, sequence: u64, entry: Entry) {
        if sequence >= self.next {
            self.early.insert(sequence, entry);
        }
    }

    /// Returns the next entry, if all of its pieces have arrived.
    pub(crate) fn take(&mut self) -> Option<Entry> {
        loop {
            let mut entry = self.early.remove(&self.next)?;
            self.next += 1;
            if entry.kind == EntryKind::More {
                self.pieces.push(entry.payload);
                continue;
            }
            if !self.pieces.is_empty() {
                let pieces = std::mem::take(&mut self.pieces).into_iter().chain([entry.payload]);
                let (places, values): (Vec<Bytes>, Vec<Bytes>) =
                    pieces.map(|piece| (piece.places, piece.values)).unzip();
                entry.payload =
                    Payload { places: places.concat().into(), values: values.concat().into() };
            }
            return Some(entry);
        }
    }

    /// Returns the number of entries taken so far, unless the primary has already been told.
    pub(crate) fn confirm(&mut self) -> Option<u64> {
        let is_news = self.confirmed < self.next;
        self.confirmed = self.next;
        is_news.then_some(self.next)
    }

    /// Makes the next confirmation go out in any case. Call this when the primary opens a new
    /// stream.
    pub(crate) fn confirm_again(&mut self) {
        self.confirmed = 0;
    }
}
