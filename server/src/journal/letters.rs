//! Relays letters between newcomers and their donors.
//!
//! A newcomer *asks* for a letter, the shard tells the donor what is wanted, and the donor *posts*
//! the letter, which answers the request. An empty answer means that no letter will come.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::data::Attendance;
use gradmill_proto::job::Presence;
use gradmill_proto::journal::{ReplyKind, SETUP, Stage, Want};

use super::Scope;

#[derive(Debug, Default)]
pub(super) struct Letters {
    /// The unanswered requests, by the newcomer's rank.
    requests: BTreeMap<u32, LetterRequest>,
    /// The unanswered posts, by the newcomer's rank and then the donor's. Only a letter that lets a
    /// newcomer join stays here after `advance`, until the job waits for that newcomer.
    posts: BTreeMap<(u32, u32), Post>,
}

/// A newcomer's request for a letter.
#[derive(Debug)]
struct LetterRequest {
    ticket: u64,
    /// What the newcomer wants. `want.rank` is the donor's rank.
    want: Want,
}

/// A donor's request to deliver a letter.
#[derive(Debug)]
struct Post {
    ticket: u64,
    /// The want that the letter answers. `want.rank` is the newcomer's rank.
    want: Want,
    letter: Bytes,
}

impl Letters {
    /// Records a newcomer's request and tells the donor, unless a later request has arrived
    /// already.
    pub(super) fn ask(&mut self, rank: u32, ticket: u64, want: Want, scope: &mut Scope<'_>) {
        if self.requests.get(&rank).is_none_or(|earlier| earlier.ticket <= ticket) {
            self.requests.insert(rank, LetterRequest { ticket, want });
            notify_donor(rank, want, scope);
        }
    }

    /// Records a donor's letter, unless a later one for the same newcomer has arrived already.
    pub(super) fn post(&mut self, donor: u32, ticket: u64, want: Want, letter: Bytes) {
        if self.posts.get(&(want.rank, donor)).is_none_or(|earlier| earlier.ticket <= ticket) {
            self.posts.insert((want.rank, donor), Post { ticket, want, letter });
        }
    }

    /// Tells a donor that has just connected which letters are wanted of it.
    pub(super) fn remind(&self, donor: u32, scope: &mut Scope<'_>) {
        for (&rank, request) in
            self.requests.iter().filter(|(_, request)| request.want.rank == donor)
        {
            notify_donor(rank, request.want, scope);
        }
    }

    /// Drops the request and the letters of a lost process, and tells the newcomers that have asked
    /// it that no letter will come.
    pub(super) fn vacate(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.requests.remove(&rank);
        self.posts.retain(|&(_, donor), _| donor != rank);
        for (newcomer, request) in
            self.requests.extract_if(.., |_, request| request.want.rank == rank)
        {
            scope.done(newcomer, request.ticket, Bytes::new());
        }
    }

    /// Answers each request whose letter has arrived or whose donor is gone, and then each post
    /// that need not wait.
    pub(super) fn advance(&mut self, scope: &mut Scope<'_>) {
        self.requests.retain(|&rank, LetterRequest { ticket, want }| {
            let answers = |post: &&Post| {
                (post.want.incarnation, post.want.stage, post.want.number)
                    == (want.incarnation, want.stage, want.number)
            };
            let letter = self.posts.get(&(rank, want.rank)).filter(answers);
            let is_over = letter.is_some() || !scope.has_worker(want.rank);
            if is_over {
                scope.done(
                    rank,
                    *ticket,
                    letter.map(|post| post.letter.clone()).unwrap_or_default(),
                );
            }
            !is_over
        });
        // The answer to a letter that lets a newcomer join is held back until the job waits for
        // that newcomer, so that the donor cannot go on without it.
        self.posts.retain(|&(rank, donor), Post { ticket, want, letter }| {
            let holder = scope.job.workers.get(rank as usize);
            let is_there = holder.is_some_and(|holder| {
                (holder.incarnation, holder.presence) == (want.incarnation, Presence::Present)
            });
            let is_coming = match scope.attendance.get(rank as usize) {
                Some(Attendance::From { position, .. }) => [SETUP, u64::MAX].contains(position),
                attendance => attendance == Some(&Attendance::Absent),
            };
            let waits = want.stage() == Stage::Join && !letter.is_empty() && is_there && is_coming;
            if !waits {
                scope.done(donor, *ticket, Bytes::new());
            }
            waits
        });
    }
}

/// Tells the donor what a newcomer wants. The message answers no request, so its ticket is 0.
fn notify_donor(newcomer: u32, want: Want, scope: &mut Scope<'_>) {
    scope.reply(want.rank, 0, ReplyKind::Wanted(Want { rank: newcomer, ..want }), Bytes::new());
}
