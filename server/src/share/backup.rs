//! A backup repeats its primary's log.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_common::protocol::data::{Reply, Request, Sender, SliceId};
use gradmill_common::protocol::log::{Entry, EntryKind, Payload};

use super::duty::Duty;
use super::{Action, Share};
use crate::store::Computed;

/// An entry is confirmed on arrival, so that no round waits for the backup's arithmetic too, unless
/// that is more than this many jobs behind.
const MAX_LAG: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// How many entries of this term it has taken.
    next: u64,
    confirmed: u64,
    early: BTreeMap<u64, Entry>,
    /// The start of the next entry's payload.
    pieces: Vec<Payload>,
}

impl Inbox {
    pub(super) fn confirm_again(&mut self) {
        self.confirmed = 0;
    }

    fn assemble(&mut self, last: Payload) -> Payload {
        if self.pieces.is_empty() {
            return last;
        }
        let pieces = std::mem::take(&mut self.pieces).into_iter().chain([last]);
        let (places, values): (Vec<Bytes>, Vec<Bytes>) =
            pieces.map(|piece| (piece.places, piece.values)).unzip();
        Payload { places: places.concat().into(), values: values.concat().into() }
    }
}

impl Share {
    pub(super) fn receive_log(&mut self, request: Request) {
        let Request::Log { term, sequence, entry } = request else { return };
        if !self.is_backup_in(term) || sequence < self.inbox.next {
            return;
        }
        self.inbox.early.insert(sequence, *entry);
        while let Some(entry) = self.inbox.early.remove(&self.inbox.next) {
            let slice = entry.slice;
            match self.follow(entry) {
                Ok(()) => self.inbox.next += 1,
                Err(reason) => return self.cannot_follow(slice, reason),
            }
        }
    }

    pub(super) fn is_backup_in(&self, term: u64) -> bool {
        let hosts = self.hosts();
        self.duty == Duty::Following && (hosts.backup, hosts.term) == (Some(self.job.rank), term)
    }

    pub(super) fn confirm(&mut self) {
        let Inbox { next, confirmed, .. } = self.inbox;
        if confirmed < next && self.around.running <= MAX_LAG {
            self.inbox.confirmed = next;
            self.act(Action::Reply(
                Sender::PRIMARY,
                Reply::Logged { term: self.hosts().term, next },
            ));
        }
    }

    pub(super) fn followed(&mut self, id: SliceId, computed: Computed) {
        if let Some(Err(reason)) =
            self.slices.get_mut(&id).map(|slice| slice.followed(computed, &self.around))
        {
            self.cannot_follow(id, reason);
        }
    }

    fn follow(&mut self, Entry { slice: id, kind, payload }: Entry) -> Result<(), String> {
        if kind == EntryKind::More {
            self.inbox.pieces.push(payload);
            return Ok(());
        }
        let payload = self.inbox.assemble(payload);
        match kind {
            EntryKind::Remove => drop(self.slices.remove(&id)),
            EntryKind::Create { spec, state_slots, counters } => {
                let mut slice = self.create(id, spec, payload.values, state_slots)?;
                slice.catch_up(counters);
                self.slices.insert(id, slice);
            }
            kind => self.slices.get_mut(&id).ok_or("it was never created")?.follow(
                kind,
                payload,
                &mut self.around,
            )?,
        }
        Ok(())
    }

    /// A copy that has missed an entry must never serve.
    fn cannot_follow(&mut self, id: SliceId, reason: String) {
        let key = self
            .slices
            .get(&id)
            .map_or(String::new(), |slice| format!(" of key {}", slice.spec.key));
        self.duty = Duty::Spoilt;
        self.give_up(format!("it cannot keep the backup of slice {}{key}: {reason}", id.index));
    }
}
