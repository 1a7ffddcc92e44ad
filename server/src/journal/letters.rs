//! Passes a newcomer's wants to its donor, and the donor's letters back.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::data::Attendance;
use gradmill_proto::job::Presence;
use gradmill_proto::journal::{ReplyKind, SETUP, Stage, Want};

use super::Scope;

#[derive(Debug, Default)]
pub(super) struct Letters {
    /// By the newcomer's rank.
    asks: BTreeMap<u32, Ask>,
    /// By that and the donor's. Only the letter that lets a newcomer join stays here, until the job waits for it.
    posts: BTreeMap<(u32, u32), Post>,
}

#[derive(Debug)]
struct Ask {
    ticket: u64,
    /// Its rank is the donor's.
    want: Want,
}

#[derive(Debug)]
struct Post {
    ticket: u64,
    want: Want,
    letter: Bytes,
}

impl Letters {
    pub(super) fn ask(&mut self, rank: u32, ticket: u64, want: Want, scope: &mut Scope<'_>) {
        if self.asks.get(&rank).is_none_or(|earlier| earlier.ticket <= ticket) {
            self.asks.insert(rank, Ask { ticket, want });
            summon(rank, want, scope);
        }
    }

    pub(super) fn post(&mut self, donor: u32, ticket: u64, want: Want, letter: Bytes) {
        if self.posts.get(&(want.rank, donor)).is_none_or(|earlier| earlier.ticket <= ticket) {
            self.posts.insert((want.rank, donor), Post { ticket, want, letter });
        }
    }

    /// Tells a donor that has connected what is wanted of it.
    pub(super) fn remind(&self, donor: u32, scope: &mut Scope<'_>) {
        for (&rank, ask) in self.asks.iter().filter(|(_, ask)| ask.want.rank == donor) {
            summon(rank, ask.want, scope);
        }
    }

    pub(super) fn vacate(&mut self, rank: u32, scope: &mut Scope<'_>) {
        self.asks.remove(&rank);
        self.posts.retain(|&(_, donor), _| donor != rank);
        for (newcomer, ask) in self.asks.extract_if(.., |_, ask| ask.want.rank == rank) {
            scope.done(newcomer, ask.ticket, Bytes::new());
        }
    }

    pub(super) fn advance(&mut self, scope: &mut Scope<'_>) {
        self.asks.retain(|&rank, Ask { ticket, want }| {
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

fn summon(newcomer: u32, want: Want, scope: &mut Scope<'_>) {
    scope.reply(want.rank, 0, ReplyKind::Wanted(Want { rank: newcomer, ..want }), Bytes::new());
}
