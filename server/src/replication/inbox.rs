//! A backup's end of the log: it puts the entries in order, and their pieces together.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::log::{Entry, EntryKind, Payload};

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// How many entries of this term it has taken.
    next: u64,
    confirmed: u64,
    early: BTreeMap<u64, Entry>,
    /// The start of the next entry's payload.
    pieces: Vec<Payload>,
}

impl Inbox {
    pub(crate) fn receive(&mut self, sequence: u64, entry: Entry) {
        if sequence >= self.next {
            self.early.insert(sequence, entry);
        }
    }

    /// The next entry, if all of it has come.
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

    /// The number of entries that it has taken, if the primary has not been told that yet.
    pub(crate) fn confirm(&mut self) -> Option<u64> {
        (std::mem::replace(&mut self.confirmed, self.next) < self.next).then_some(self.next)
    }

    /// On a new stream, the primary must be told again.
    pub(crate) fn confirm_again(&mut self) {
        self.confirmed = 0;
    }
}
