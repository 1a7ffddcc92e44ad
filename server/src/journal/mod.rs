//! Shard 0's side of the protocol in `journal.proto`.

mod gathers;
mod letters;
mod results;

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use gradmill_proto::control::Activity;
use gradmill_proto::data::Attendance;
use gradmill_proto::job::{Job, Presence};
use gradmill_proto::journal::{
    Empty, EntryKind, JournalReply, JournalRequest, ReplyKind, RequestKind,
};

use self::gathers::Gathers;
use self::letters::Letters;
use self::results::Results;

#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// The backups have these two.
    results: Results,
    bookmarks: BTreeMap<u32, Bytes>,
    /// By rank, the ticket of the latest bookmark.
    bookmark_tickets: BTreeMap<u32, u64>,
    gathers: Gathers,
    letters: Letters,
}

/// What the journal wants done. A reply waits until the backups have the entries before it.
#[derive(Debug)]
pub(crate) enum Effect {
    Log(EntryKind, Bytes),
    Reply(u32, JournalReply),
}

/// What the journal is told of its job, and where its effects go.
pub(crate) struct Scope<'a> {
    pub(crate) now: Instant,
    pub(crate) job: &'a Job,
    /// By rank.
    pub(crate) attendance: &'a [Attendance],
    pub(crate) effects: Vec<Effect>,
}

impl Scope<'_> {
    fn reply(&mut self, rank: u32, ticket: u64, kind: ReplyKind, payload: Bytes) {
        self.effects.push(Effect::Reply(rank, JournalReply { ticket, payload, kind: Some(kind) }));
    }

    fn done(&mut self, rank: u32, ticket: u64, payload: Bytes) {
        self.reply(rank, ticket, ReplyKind::Done(Empty {}), payload);
    }

    /// Whether a process has this rank, and takes part in the job.
    fn has_worker(&self, rank: u32) -> bool {
        let holder = self.job.workers.get(rank as usize);
        holder.is_some_and(|holder| holder.presence == Presence::Present)
            && self.first_position(rank).is_some()
    }

    /// The first position at which gathers wait for a worker, if they do at any.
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
                    // A copy, since the payload may be a slice of a much larger message.
                    self.bookmarks.insert(rank, Bytes::copy_from_slice(&payload));
                    scope.effects.push(Effect::Log(EntryKind::BookmarkOf(rank), payload));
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

    /// Answers all that can be answered by now.
    pub(crate) fn advance(&mut self, scope: &mut Scope<'_>) {
        self.gathers.advance(&mut self.results, scope);
        self.letters.advance(scope);
    }

    pub(crate) fn connected(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.letters.remind(rank, scope);
    }

    /// Forgets a process that has lost its rank. The attendance is still that process's.
    pub(crate) fn vacate(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.bookmark_tickets.remove(&rank);
        self.gathers.vacate(rank, scope);
        self.letters.vacate(rank, scope);
    }

    /// For a shard that another server takes over. The workers send that all their open requests.
    pub(crate) fn abandon(&mut self) {
        self.gathers = Gathers::default();
        self.letters = Letters::default();
        self.bookmark_tickets.clear();
    }

    /// The entries that give a backup all that it lacks.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (EntryKind, Bytes)> {
        let bookmarks = self.bookmarks.iter();
        let bookmarks = bookmarks.map(|(&rank, note)| (EntryKind::BookmarkOf(rank), note.clone()));
        self.results.entries().chain(bookmarks)
    }

    pub(crate) fn follow(&mut self, kind: EntryKind, payload: &[u8], job: &Job) {
        let payload = Bytes::copy_from_slice(payload);
        match kind {
            EntryKind::Result(gathered) => self.results.keep(gathered, payload, job),
            EntryKind::BookmarkOf(rank) => drop(self.bookmarks.insert(rank, payload)),
        }
    }

    /// Adds who waits for whom, as far as that has gone on since before `cutoff`.
    pub(crate) fn add_activity(&self, cutoff: Instant, scope: &Scope<'_>, activity: &mut Activity) {
        self.gathers.add_activity(cutoff, scope, activity);
    }
}
