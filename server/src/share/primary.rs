//! What a primary does for its backup: it logs each result, and copies what the backup lacks.
//!
//! A slice is copied between two of its rounds, and followed from then on, so training never stops
//! for it. A table's partition goes in pieces, with rounds in between.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::net::Reach;
use gradmill_common::protocol::control::Ask;
use gradmill_common::protocol::data::{Outcome, Reply, Sender, SliceId};
use gradmill_common::protocol::log::{Entry, EntryKind, Payload};

use super::log::{Deferred, Log};
use super::{Action, Share};
use crate::slice::Asked;
use crate::store::{Computed, Job, Report};

/// Enough to keep a link busy, and few enough that a round does not wait long behind them.
const COPIES_AT_ONCE: usize = 4;

/// A worker, the number of its command, and the result.
type Commanded = (u32, u64, Result<Bytes, String>);

const ALL_ROWS: Range<usize> = 0..usize::MAX;

#[derive(Debug, Default)]
pub(super) struct Copying {
    /// The slices of which the backup knows nothing yet. Their rounds commit here alone.
    unknown: BTreeSet<SliceId>,
    queue: VecDeque<(SliceId, Range<usize>)>,
    under_way: usize,
    /// While a loaded checkpoint is being copied: the results of commands, which wait for that.
    after_load: Option<Vec<Commanded>>,
    /// Whether the scheduler has yet to hear that the backup is whole.
    is_owed: bool,
}

impl Copying {
    fn is_done(&self) -> bool {
        self.queue.is_empty() && self.under_way == 0
    }
}

impl Share {
    pub(super) fn open_log(&mut self) {
        let hosts = self.hosts();
        let Some(backup) = hosts.backup else { return };
        let lacking = self.slices.iter().filter(|(_, slice)| !hosts.is_protected && slice.exists());
        let unknown = BTreeSet::from_iter(lacking.map(|(id, _)| *id));
        let queue = unknown.iter().map(|&id| (id, ALL_ROWS)).collect();
        let copying =
            Copying { unknown, queue, is_owed: !hosts.is_protected, ..Copying::default() };

        let backup = Reach::new(&self.job, backup, self.around.now).twice_as_patient();
        let sender = Sender {
            job: self.job.id,
            term: hosts.term,
            share: self.number,
            rank: Sender::PRIMARY,
            incarnation: self.job.servers[self.job.rank as usize].incarnation,
        };
        self.act(Action::DialBackup(Some((backup.address.clone(), sender))));
        self.log = Some(Log::new(hosts.term, backup, copying));
    }

    /// The scheduler has dropped the backup, or it has all: what waited for it is committed.
    pub(super) fn close_log(&mut self) {
        let Some(mut log) = self.log.take() else { return };
        self.act(Action::DialBackup(None));
        let commands = log.copying.after_load.take();
        log.into_deferred().for_each(|deferred| self.release(deferred));
        self.answer_commands(commands);
    }

    pub(super) fn replicate(&mut self, id: SliceId, mut report: Report) {
        let Some(log) = &mut self.log else { return self.commit(id, report.computed) };
        let (slice, actions) = (self.slices.get_mut(&id), &mut self.around.actions);
        match report.computed {
            Computed::Copied { term, .. } if term != log.term => return,
            // All its earlier results are committed, so its counters are those of this copy.
            Computed::Copied { .. } if log.copying.unknown.remove(&id) => {
                slice
                    .as_ref()
                    .and_then(|slice| slice.creation(None))
                    .into_iter()
                    .for_each(|entry| log.append(entry, actions));
            }
            Computed::Loaded(_) => {
                log.copying.queue.push_back((id, ALL_ROWS));
                log.copying.after_load.get_or_insert_default();
            }
            _ => {}
        }
        if log.copying.unknown.contains(&id) {
            return self.commit(id, report.computed);
        }
        if let Some(entry) = slice.and_then(|slice| slice.record(&mut report)) {
            log.append(entry, actions);
        }
        self.defer(Deferred::Computed(id, report.computed));
    }

    pub(super) fn remove(
        &mut self,
        slice: SliceId,
        rank: u32,
        Asked { ticket, priority, .. }: Asked,
    ) {
        self.slices.remove(&slice);
        if let Some(log) = &mut self.log {
            log.append(
                Entry { slice, kind: EntryKind::Remove, payload: Payload::default() },
                &mut self.around.actions,
            );
        }
        self.defer(Deferred::Reply(
            rank,
            Reply::Slice { slice, ticket, priority, outcome: Outcome::Done, value: None },
        ));
    }

    pub(super) fn commanded(&mut self, worker: u32, sequence: u64, result: Result<Bytes, String>) {
        match self.log.as_mut().and_then(|log| log.copying.after_load.as_mut()) {
            Some(waiting) => waiting.push((worker, sequence, result)),
            None => self.answer_command(worker, sequence, result),
        }
    }

    pub(super) fn logged(&mut self, term: u64, next: u64) {
        if let Some(log) = self.log.as_mut().filter(|log| log.term == term) {
            log.confirm(next);
            self.release_ready();
        }
    }

    /// Starts what copies it may. Returns whether the backup has just become whole.
    pub(super) fn copy_on(&mut self) -> bool {
        let Some(Log { copying, term, .. }) = &mut self.log else { return false };
        while copying.under_way < COPIES_AT_ONCE
            && let Some((id, rows)) = copying.queue.pop_front()
        {
            if let Some(slice) = self.slices.get(&id) {
                copying.under_way += 1;
                slice.compute(Job::Copy { term: *term, rows }, &mut self.around);
            }
        }
        if !copying.is_done() {
            return false;
        }
        let commands = copying.after_load.take();
        self.answer_commands(commands);
        // An order that is being carried out could still change the stores.
        self.commands == 0
            && self.log.as_mut().is_some_and(|log| std::mem::take(&mut log.copying.is_owed))
    }

    pub(crate) fn watch_backup(&mut self, now: Instant) {
        let node = self.node();
        if let Some(Log { backup, .. }) = &mut self.log
            && let Some(cause) = backup.give_up(now, node)
        {
            let incarnation = backup.incarnation;
            self.ask(Ask::Suspect { incarnation, cause });
        }
    }

    fn answer_commands(&mut self, commands: Option<Vec<Commanded>>) {
        for (worker, sequence, result) in commands.into_iter().flatten() {
            self.answer_command(worker, sequence, result);
        }
    }

    fn defer(&mut self, deferred: Deferred) {
        match &mut self.log {
            Some(log) => log.defer(self.around.now, deferred),
            None => self.release(deferred),
        }
        self.release_ready();
    }

    fn release_ready(&mut self) {
        while let Some(deferred) = self.log.as_mut().and_then(Log::take_ready) {
            self.release(deferred);
        }
    }

    fn release(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Computed(id, Computed::Copied { rest, .. }) => {
                if let Some(Log { copying, .. }) = &mut self.log {
                    copying.under_way -= 1;
                    copying.queue.extend((!rest.is_empty()).then_some((id, rest)));
                }
            }
            Deferred::Computed(id, computed) => self.commit(id, computed),
            Deferred::Reply(rank, reply) => self.act(Action::Reply(rank, reply)),
        }
    }
}
