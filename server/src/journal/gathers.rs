//! The gathers that wait for some workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::NodeId;
use gradmill_proto::collective::{Reduction, Scalar};
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::journal::{Empty, EntryKind, GatherEntry, Gathered, Offer, ReplyKind};

use super::results::{Kept, Name, Results};
use super::{Effect, Scope};
use crate::collective::reduce::reduce;

#[derive(Debug, Default)]
pub(super) struct Gathers {
    open: BTreeMap<Name, Open>,
    /// By rank: the offers that belong to no open gather yet. Only one that seeks its gather stays here.
    unplaced: BTreeMap<u32, Given>,
    /// By rank: the position at which a replacement has begun its first round.
    passed: BTreeMap<u32, u64>,
}

#[derive(Debug)]
struct Open {
    since: Instant,
    /// By rank. That of a worker which the gather does not wait for does not count, but is answered.
    offers: BTreeMap<u32, Given>,
    lost: BTreeSet<u32>,
}

#[derive(Debug)]
struct Given {
    ticket: u64,
    offer: Offer,
    payload: Bytes,
}

impl Gathers {
    pub(super) fn offer(&mut self, rank: u32, ticket: u64, offer: Offer, payload: Bytes) {
        if self.unplaced.get(&rank).is_none_or(|seeking| seeking.ticket <= ticket) {
            self.unplaced.insert(rank, Given { ticket, offer, payload });
        }
    }

    pub(super) fn pass(&mut self, rank: u32, position: u64) {
        self.passed.insert(rank, position);
    }

    pub(super) fn vacate(&mut self, rank: u32, scope: &Scope<'_>) {
        self.unplaced.remove(&rank);
        self.passed.remove(&rank);
        let goes_on = scope.job.on_worker_loss == OnWorkerLoss::Continue;
        for (&(position, _), open) in &mut self.open {
            open.offers.remove(&rank);
            let has_begun = open.offers.keys().any(|&other| is_member(other, position, scope));
            if goes_on && has_begun && is_member(rank, position, scope) {
                open.lost.insert(rank);
            }
        }
        self.open.retain(|_, open| !open.offers.is_empty());
    }

    pub(super) fn advance(&mut self, results: &mut Results, scope: &mut Scope<'_>) {
        loop {
            for rank in Vec::from_iter(self.unplaced.keys().copied()) {
                self.place(rank, results, scope);
            }
            let is_ready = |(&name, open): (&Name, &Open)| {
                self.awaited(name, open, scope).next().is_none().then_some(name)
            };
            let ready = self.open.iter().find_map(is_ready);
            let Some((name, open)) = ready.and_then(|name| self.open.remove_entry(&name)) else {
                return;
            };
            complete(name, open, results, scope);
        }
    }

    /// Adds an offer to its gather, or answers it if that is over.
    fn place(&mut self, rank: u32, results: &Results, scope: &mut Scope<'_>) {
        let Some(Given { offer, .. }) = self.unplaced.get(&rank) else { return };
        let index =
            if offer.seeks { self.seek(rank, offer, results, scope) } else { Some(offer.index) };
        let Some(name) = index.map(|index| (offer.position, index)) else { return };
        let Some(given) = self.unplaced.remove(&rank) else { return };
        if results.is_over(name) && !self.open.contains_key(&name) {
            return answer(rank, given.ticket, results.get(name), scope);
        }
        let fresh = || Open { since: scope.now, offers: BTreeMap::new(), lost: BTreeSet::new() };
        self.open.entry(name).or_insert_with(fresh).offers.insert(rank, given);
    }

    /// The index of the first gather at the offer's position that was called from its site, once there is one.
    fn seek(&self, rank: u32, offer: &Offer, results: &Results, scope: &Scope<'_>) -> Option<u64> {
        let (position, call) = (offer.position, (offer.site, offer.signature));
        let was_called = |gathered: &&Gathered| {
            gathered.entries.iter().any(|entry| (entry.site, entry.signature) == call)
        };
        let is_called = |open: &Open| {
            open.offers.values().any(|each| (each.offer.site, each.offer.signature) == call)
        };
        let mut open = self.open.range((position, 0)..=(position, u64::MAX));
        // If all workers have been replaced, nobody else will make it.
        let are_all_seeking = || {
            members(position, scope)
                .all(|other| other == rank || self.unplaced.contains_key(&other))
        };
        (results.at(position).map(|kept| &kept.gathered).find(was_called).map(|over| over.index))
            .or_else(|| open.find(|(_, open)| is_called(open)).map(|((_, index), _)| *index))
            .or_else(|| are_all_seeking().then(|| results.next_index(position)))
    }

    /// The members that have yet to come. A replacement never will if it seeks a later gather, or has begun the
    /// round that follows this one.
    fn awaited(&self, name: Name, open: &Open, scope: &Scope<'_>) -> impl Iterator<Item = u32> {
        let is_mid_round = open.offers.values().any(|given| given.offer.is_mid_round);
        let never_comes = move |rank: &u32| {
            let seeks_later = self.unplaced.get(rank).is_some_and(|at| at.offer.position >= name.0);
            let has_passed = |&first: &u64| first > name.0 || (first == name.0 && !is_mid_round);
            seeks_later || self.passed.get(rank).is_some_and(has_passed)
        };
        members(name.0, scope)
            .filter(move |rank| !open.offers.contains_key(rank) && !never_comes(rank))
    }

    pub(super) fn add_activity(&self, cutoff: Instant, scope: &Scope<'_>, activity: &mut Activity) {
        for (&name, open) in self.open.iter().filter(|(_, open)| open.since <= cutoff) {
            open.offers.keys().for_each(|&rank| *activity.parked.entry(rank).or_default() += 1);
            activity.waits.push(Wait {
                waiting: open.offers.keys().copied().map(NodeId::worker).collect(),
                awaited: self.awaited(name, open, scope).map(NodeId::worker).collect(),
                what: Wait::COLLECTIVE.into(),
                duration: scope.now - open.since,
            });
        }
    }
}

/// A job that waits for replacements does so wherever they are in their script.
fn is_member(rank: u32, position: u64, scope: &Scope<'_>) -> bool {
    let goes_on = scope.job.on_worker_loss == OnWorkerLoss::Continue;
    scope.first_position(rank).is_some_and(|first| first <= position || !goes_on)
}

fn members(position: u64, scope: &Scope<'_>) -> impl Iterator<Item = u32> {
    (0..scope.job.max_workers()).filter(move |&rank| is_member(rank, position, scope))
}

fn complete(
    name @ (position, index): Name,
    open: Open,
    results: &mut Results,
    scope: &mut Scope<'_>,
) {
    let counted = open.offers.iter().filter(|(rank, _)| is_member(**rank, position, scope));
    let counted = Vec::from_iter(counted);
    if let Some((_, Given { offer: first, .. })) = counted.first() {
        let entry = |&(&rank, Given { offer, payload, .. }): &(&u32, &Given)| GatherEntry {
            rank,
            incarnation: scope.job.workers[rank as usize].incarnation,
            signature: offer.signature,
            word: offer.word,
            site: offer.site,
            size: payload.len() as u64,
        };
        let expected = open.lost.iter().copied().chain(members(position, scope));
        let absent = expected.filter(|rank| counted.iter().all(|(other, _)| *other != rank));
        let gathered = Gathered {
            position,
            index,
            entries: counted.iter().map(entry).collect(),
            absent: BTreeSet::from_iter(absent).into_iter().collect(),
            is_private: first.is_private,
            lasts: first.lasts,
        };
        let payload = combine(first, &Vec::from_iter(counted.iter().map(|(_, given)| *given)));
        scope.effects.push(Effect::Log(EntryKind::Result(gathered.clone()), payload.clone()));
        results.keep(gathered, payload, scope.job);
    }
    for (rank, given) in open.offers {
        answer(rank, given.ticket, results.get(name), scope);
    }
}

/// Offers that cannot be reduced give nothing. The workers see from the signatures why.
fn combine(first: &Offer, all: &[&Given]) -> Bytes {
    let payloads = Vec::from_iter(all.iter().map(|given| &given.payload[..]));
    let (scalar, reduction, size) = (first.scalar(), first.reduction(), payloads[0].len());
    if scalar == Scalar::Unspecified {
        return payloads.concat().into();
    }
    let is_sound = matches!(reduction, Reduction::Sum | Reduction::Mean)
        && size.is_multiple_of(scalar.size())
        && all
            .iter()
            .all(|each| (each.offer.signature, each.payload.len()) == (first.signature, size));
    let mut result = vec![0; if is_sound { size } else { 0 }];
    if is_sound {
        reduce(scalar, reduction, &payloads, &mut result);
    }
    result.into()
}

fn answer(rank: u32, ticket: u64, kept: Option<&Kept>, scope: &mut Scope<'_>) {
    match kept {
        Some(kept) => scope.reply(
            rank,
            ticket,
            ReplyKind::Gathered(kept.gathered.clone()),
            kept.payload_for(rank),
        ),
        None => scope.reply(rank, ticket, ReplyKind::Forgotten(Empty {}), Bytes::new()),
    }
}
