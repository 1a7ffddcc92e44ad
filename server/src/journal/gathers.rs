//! The gathers that are still waiting for some workers.
//!
//! Each worker sends an offer that names its gather by position and index. Once every member that
//! can still come has offered, the result is logged, kept in [`Results`] and sent to the workers.
//! Under `resume_round` a replacement does not know the index, so its offer *seeks* the gather that
//! was called from the same site in the script.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::NodeId;
use gradmill_proto::collective::{Reduction, Scalar};
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::job::Presence;
use gradmill_proto::journal::{Empty, EntryKind, GatherEntry, Gathered, Offer, ReplyKind};

use super::results::{GatherName, Results, StoredResult};
use super::{JournalAction, Scope};
use crate::collective::reduce::reduce;

#[derive(Debug, Default)]
pub(super) struct Gathers {
    open: BTreeMap<GatherName, OpenGather>,
    /// By rank, the offers that have not been added to a gather yet. Only an offer that is still
    /// seeking its gather stays here after `advance`.
    unplaced: BTreeMap<u32, PendingOffer>,
    /// By rank: the position at which a replacement has begun its first round.
    passed: BTreeMap<u32, u64>,
}

/// A gather that has some offers and waits for more.
#[derive(Debug)]
struct OpenGather {
    /// When the first offer arrived.
    since: Instant,
    /// The offers so far, by rank. An offer from a worker that is not a member does not count in
    /// the result, but is answered all the same.
    offers: BTreeMap<u32, PendingOffer>,
    /// The members that were lost during the gather, which its result lists as absent.
    lost: BTreeSet<u32>,
}

/// A worker's offer that has not been answered yet.
#[derive(Debug)]
struct PendingOffer {
    ticket: u64,
    offer: Offer,
    payload: Bytes,
}

impl Gathers {
    /// Takes a worker's offer, unless a later one from the same worker is still unplaced. `advance`
    /// then adds it to its gather.
    pub(super) fn offer(&mut self, rank: u32, ticket: u64, offer: Offer, payload: Bytes) {
        if self.unplaced.get(&rank).is_none_or(|seeking| seeking.ticket <= ticket) {
            self.unplaced.insert(rank, PendingOffer { ticket, offer, payload });
        }
    }

    /// Records that a replacement has begun its first round at `position`, so that earlier gathers
    /// stop waiting for it.
    pub(super) fn pass(&mut self, rank: u32, position: u64) {
        self.passed.insert(rank, position);
    }

    /// Withdraws the offers of a lost process. If the job continues without it, each gather that
    /// another member has begun remembers the rank as lost.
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

    /// Places the offers that can be placed, and completes every gather that waits for nobody.
    /// Completing one gather may let a seeking offer find its place, hence the loop.
    pub(super) fn advance(&mut self, results: &mut Results, scope: &mut Scope<'_>) {
        loop {
            for rank in Vec::from_iter(self.unplaced.keys().copied()) {
                self.place(rank, results, scope);
            }
            let ready = self
                .open
                .iter()
                .find(|&(&name, open)| self.awaited(name, open, scope).next().is_none())
                .map(|(&name, _)| name);
            let Some((name, open)) = ready.and_then(|name| self.open.remove_entry(&name)) else {
                return;
            };
            complete(name, open, results, scope);
        }
    }

    /// Adds a worker's unplaced offer to its gather, or answers it if that gather is over. An offer
    /// that seeks a gather which nobody has called yet stays unplaced.
    fn place(&mut self, rank: u32, results: &Results, scope: &mut Scope<'_>) {
        let Some(PendingOffer { offer, .. }) = self.unplaced.get(&rank) else { return };
        let index = if offer.seeks {
            self.seek(rank, offer, results, scope)
        } else if offer.starts_over {
            Some(first_index_of_live_workers(offer.position, results, scope))
        } else {
            Some(offer.index)
        };
        let Some(name) = index.map(|index| (offer.position, index)) else { return };
        let Some(pending) = self.unplaced.remove(&rank) else { return };
        if results.is_over(name) && !self.open.contains_key(&name) {
            return answer(rank, pending.ticket, results.get(name), scope);
        }
        let fresh =
            || OpenGather { since: scope.now, offers: BTreeMap::new(), lost: BTreeSet::new() };
        self.open.entry(name).or_insert_with(fresh).offers.insert(rank, pending);
    }

    /// Returns the index of the first gather at the offer's position that was called from the same
    /// site with the same signature, or `None` while there is no such gather.
    fn seek(&self, rank: u32, offer: &Offer, results: &Results, scope: &Scope<'_>) -> Option<u64> {
        let position = offer.position;
        let call = (offer.site, offer.signature);
        let was_called = |gathered: &&Gathered| {
            gathered.entries.iter().any(|entry| (entry.site, entry.signature) == call)
        };
        let is_called = |open: &OpenGather| {
            open.offers.values().any(|other| (other.offer.site, other.offer.signature) == call)
        };
        if let Some(completed) = results.at(position).map(|kept| &kept.gathered).find(was_called) {
            return Some(completed.index);
        }
        let mut open_here = self.open.range((position, 0)..=(position, u64::MAX));
        if let Some((&(_, index), _)) = open_here.find(|(_, open)| is_called(open)) {
            return Some(index);
        }
        // If all workers have been replaced, none of them knows the index, so they start the next
        // gather at this position.
        let are_all_seeking = members(position, scope)
            .all(|other| other == rank || self.unplaced.contains_key(&other));
        if are_all_seeking { Some(results.next_index(position)) } else { None }
    }

    /// The members that a gather still waits for. It does not wait for a replacement that seeks a
    /// later gather, or that has begun the round which follows this gather, because that
    /// replacement will never come.
    fn awaited(
        &self,
        name: GatherName,
        open: &OpenGather,
        scope: &Scope<'_>,
    ) -> impl Iterator<Item = u32> {
        let (position, _) = name;
        let is_mid_round = open.offers.values().any(|pending| pending.offer.is_mid_round);
        let never_comes = move |rank: &u32| {
            let seeks_later =
                self.unplaced.get(rank).is_some_and(|seeking| seeking.offer.position >= position);
            let has_passed =
                |&first: &u64| first > position || (first == position && !is_mid_round);
            seeks_later || self.passed.get(rank).is_some_and(has_passed)
        };
        members(position, scope)
            .filter(move |rank| !open.offers.contains_key(rank) && !never_comes(rank))
    }

    pub(super) fn add_activity(&self, cutoff: Instant, scope: &Scope<'_>, activity: &mut Activity) {
        for (&name, open) in self.open.iter().filter(|(_, open)| open.since <= cutoff) {
            for &rank in open.offers.keys() {
                *activity.parked.entry(rank).or_default() += 1;
            }
            activity.waits.push(Wait {
                waiting: open.offers.keys().copied().map(NodeId::worker).collect(),
                awaited: self.awaited(name, open, scope).map(NodeId::worker).collect(),
                what: Wait::COLLECTIVE.into(),
                duration: scope.now - open.since,
            });
        }
    }
}

/// Returns the index of the first gather at `position` in which a worker that is still present has
/// taken part or, if there is none, of the next gather.
fn first_index_of_live_workers(position: u64, results: &Results, scope: &Scope<'_>) -> u64 {
    let is_live = |entry: &GatherEntry| {
        scope.job.workers.get(entry.rank as usize).is_some_and(|holder| {
            holder.incarnation == entry.incarnation && holder.presence == Presence::Present
        })
    };
    let mut completed = results.at(position).map(|kept| &kept.gathered);
    let first = completed.find(|gathered| gathered.entries.iter().any(is_live));
    first.map_or_else(|| results.next_index(position), |gathered| gathered.index)
}

/// Whether the gathers at `position` include this worker. In a job that continues after a loss, a
/// newcomer is a member only from its first position on. A job that waits for replacements includes
/// them wherever they are in their script.
fn is_member(rank: u32, position: u64, scope: &Scope<'_>) -> bool {
    let goes_on = scope.job.on_worker_loss == OnWorkerLoss::Continue;
    scope.first_position(rank).is_some_and(|first| first <= position || !goes_on)
}

fn members(position: u64, scope: &Scope<'_>) -> impl Iterator<Item = u32> {
    (0..scope.job.max_workers()).filter(move |&rank| is_member(rank, position, scope))
}

/// Computes a gather's result from its members' offers, logs and keeps that result, and answers
/// every worker that has offered.
fn complete(name: GatherName, open: OpenGather, results: &mut Results, scope: &mut Scope<'_>) {
    let (position, index) = name;
    let counted = open.offers.iter().filter(|(rank, _)| is_member(**rank, position, scope));
    let counted = Vec::from_iter(counted);
    if let Some((_, PendingOffer { offer: first, .. })) = counted.first() {
        let entry =
            |&(&rank, PendingOffer { offer, payload, .. }): &(&u32, &PendingOffer)| GatherEntry {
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
        let payload = combine(first, &Vec::from_iter(counted.iter().map(|(_, pending)| *pending)));
        scope
            .actions
            .push(JournalAction::Log(EntryKind::Result(gathered.clone()), payload.clone()));
        results.keep(gathered, payload, scope.job);
    }
    for (rank, pending) in open.offers {
        answer(rank, pending.ticket, results.get(name), scope);
    }
}

/// Returns the payload of a gather's result: the offers' payloads one after the other or, if the
/// `first` offer names a scalar type, their sum or mean. If they cannot be reduced the payload is
/// empty, and the workers see why by comparing the signatures.
fn combine(first: &Offer, all: &[&PendingOffer]) -> Bytes {
    let payloads = Vec::from_iter(all.iter().map(|pending| &pending.payload[..]));
    let scalar = first.scalar();
    let reduction = first.reduction();
    let size = payloads[0].len();
    if scalar == Scalar::Unspecified {
        return payloads.concat().into();
    }
    let is_reducible = matches!(reduction, Reduction::Sum | Reduction::Mean)
        && size.is_multiple_of(scalar.size())
        && all
            .iter()
            .all(|other| other.offer.signature == first.signature && other.payload.len() == size);
    if !is_reducible {
        return Bytes::new();
    }
    let mut result = vec![0; size];
    reduce(scalar, reduction, &payloads, &mut result);
    result.into()
}

/// Sends a worker the result of a gather that is over, or `Forgotten` if the result is not kept.
fn answer(rank: u32, ticket: u64, kept: Option<&StoredResult>, scope: &mut Scope<'_>) {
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
