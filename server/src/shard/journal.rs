//! Connects the journal to its shard's workers and backups.

use bytes::Bytes;
use gradmill_proto::data::{Peer, Reply};
use gradmill_proto::journal;
use gradmill_proto::log::{Entry, EntryKind};

use super::Shard;
use crate::journal::{Journal, JournalAction, Scope};
use crate::replication::DeferredOutput;

impl Shard {
    /// Calls `act` on the journal, and then logs its entries and sends its replies. It does nothing
    /// unless this is the serving primary of the journal's shard.
    pub(super) fn with_journal(&mut self, act: impl FnOnce(&mut Journal, &mut Scope<'_>)) {
        if self.number != journal::SHARD || !self.is_serving() {
            return;
        }
        let now = self.context.now;
        let attendance = &self.context.attendance[..];
        let mut scope = Scope { now, job: &self.job, attendance, actions: Vec::new() };
        act(&mut self.journal, &mut scope);
        for action in scope.actions {
            match action {
                JournalAction::Log(kind, payload) => {
                    self.progress += 1;
                    self.logs.append(&journal_entry((kind, payload)), &mut self.context.actions)
                }
                JournalAction::Reply(rank, reply) => self.defer(DeferredOutput::Reply(
                    Peer::Worker(rank),
                    Reply::Journal(Box::new(reply)),
                )),
            }
        }
    }
}

/// Wraps an entry of the journal for the replication log.
pub(super) fn journal_entry((kind, values): (journal::EntryKind, Bytes)) -> Entry {
    Entry::of_shard(EntryKind::Journal(kind), values)
}
