//! Shard 0's side of the protocol in `journal.proto`: gathers, bookmarks and letters, which let a
//! newcomer catch up with the other workers.
//!
//! The journal does no I/O. It adds [`JournalAction`]s to a [`Scope`], and the shard carries them
//! out. Results and bookmarks are on the backups before any worker hears of them. The workers
//! resend everything else to a new primary.

mod gathers;
mod letters;
mod results;

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use gradmill_proto::control::Activity;
use gradmill_proto::data::Attendance;
use gradmill_proto::job::{JobView, Presence};
use gradmill_proto::journal::{
    Empty, EntryKind, JournalReply, JournalRequest, ReplyKind, RequestKind,
};

use self::gathers::Gathers;
use self::letters::Letters;
use self::results::Results;

#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// The results of completed gathers. The backups have a copy.
    results: Results,
    /// Each worker's latest bookmark, by rank. The backups have a copy.
    bookmarks: BTreeMap<u32, Bytes>,
    /// By rank, the ticket of the latest bookmark, so that a resent older bookmark does not replace
    /// it.
    bookmark_tickets: BTreeMap<u32, u64>,
    gathers: Gathers,
    letters: Letters,
}

/// An action that the shard carries out for the journal. The shard holds a reply back until the
/// backups have all entries that were logged before it.
#[derive(Debug)]
pub(crate) enum JournalAction {
    /// Send this entry and its payload to the backups.
    Log(EntryKind, Bytes),
    /// Send this reply to the worker of this rank.
    Reply(u32, JournalReply),
}

/// The context of one call into the journal: the time, the state of the job, and the effects that
/// the call has produced.
pub(crate) struct Scope<'a> {
    pub(crate) now: Instant,
    pub(crate) job: &'a JobView,
    /// By rank, from which position on the job waits for each worker.
    pub(crate) attendance: &'a [Attendance],
    pub(crate) actions: Vec<JournalAction>,
}

impl Scope<'_> {
    fn reply(&mut self, rank: u32, ticket: u64, kind: ReplyKind, payload: Bytes) {
        self.actions
            .push(JournalAction::Reply(rank, JournalReply { ticket, payload, kind: Some(kind) }));
    }

    fn done(&mut self, rank: u32, ticket: u64, payload: Bytes) {
        self.reply(rank, ticket, ReplyKind::Done(Empty {}), payload);
    }

    /// Whether a process holds this rank and takes part in the job.
    fn has_worker(&self, rank: u32) -> bool {
        let holder = self.job.workers.get(rank as usize);
        holder.is_some_and(|holder| holder.presence == Presence::Present)
            && self.first_position(rank).is_some()
    }

    /// The first position at which gathers wait for a worker, or `None` if they wait for it
    /// nowhere.
    fn first_position(&self, rank: u32) -> Option<u64> {
        match self.attendance.get(rank as usize)? {
            Attendance::From { position, .. } => Some(*position),
            _ => None,
        }
    }
}

impl Journal {
    pub(crate) fn request(&mut self, rank: u32, request: JournalRequest, scope: &mut Scope<'_>) {
        let JournalRequest { ticket, payload, kind: Some(kind) } = request else { return };
        match kind {
            RequestKind::Offer(offer) => self.gathers.offer(rank, ticket, offer, payload),
            RequestKind::Pass(position) => self.gathers.pass(rank, position),
            RequestKind::SetBookmark(_) => {
                let latest = self.bookmark_tickets.entry(rank).or_default();
                if ticket > *latest {
                    *latest = ticket;
                    // The payload is copied, since it may be a slice that keeps a much larger
                    // message alive.
                    self.bookmarks.insert(rank, Bytes::copy_from_slice(&payload));
                    scope.actions.push(JournalAction::Log(EntryKind::BookmarkOf(rank), payload));
                }
                scope.done(rank, ticket, Bytes::new());
            }
            RequestKind::GetBookmark(_) => {
                scope.done(rank, ticket, self.bookmarks.get(&rank).cloned().unwrap_or_default())
            }
            RequestKind::Ask(want) => self.letters.ask(rank, ticket, want, scope),
            RequestKind::Post(want) => self.letters.post(rank, ticket, want, payload),
        }
        self.advance(scope);
    }

    /// Answers every waiting request that can be answered.
    pub(crate) fn advance(&mut self, scope: &mut Scope<'_>) {
        self.gathers.advance(&mut self.results, scope);
        self.letters.advance(scope);
    }

    /// Call when a worker has connected, to repeat which letters are wanted of it.
    pub(crate) fn connected(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.letters.remind(rank, scope);
    }

    /// Forgets a process that has lost its rank. `scope.attendance` must still describe that
    /// process, and not its replacement.
    pub(crate) fn vacate(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.bookmark_tickets.remove(&rank);
        self.gathers.vacate(rank, scope);
        self.letters.vacate(rank, scope);
    }

    /// Drops all open requests when another server takes over the shard. The workers resend them to
    /// that server.
    pub(crate) fn abandon(&mut self) {
        self.gathers = Gathers::default();
        self.letters = Letters::default();
        self.bookmark_tickets.clear();
    }

    /// Returns the log entries that give a new backup all results and bookmarks.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (EntryKind, Bytes)> {
        let bookmarks = self.bookmarks.iter();
        let bookmarks = bookmarks.map(|(&rank, note)| (EntryKind::BookmarkOf(rank), note.clone()));
        self.results.entries().chain(bookmarks)
    }

    /// On a backup: applies an entry that the primary has logged.
    pub(crate) fn follow(&mut self, kind: EntryKind, payload: &[u8], job: &JobView) {
        let payload = Bytes::copy_from_slice(payload);
        match kind {
            EntryKind::Result(gathered) => self.results.keep(gathered, payload, job),
            EntryKind::BookmarkOf(rank) => {
                self.bookmarks.insert(rank, payload);
            }
        }
    }

    /// Adds to `activity` which workers wait for which, in the gathers that have been waiting since
    /// `cutoff` or earlier.
    pub(crate) fn add_activity(&self, cutoff: Instant, scope: &Scope<'_>, activity: &mut Activity) {
        self.gathers.add_activity(cutoff, scope, activity);
    }
}
