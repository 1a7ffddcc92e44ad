//! A shard's side of the protocol in `collective.proto`.

pub(crate) mod reduce;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::node::NodeId;
use gradmill_common::storage::Storage;
use gradmill_proto::collective::{SegmentId, SegmentReply, SegmentRequest, Terms};
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::data::{Attendance, Peer, Reply};
use gradmill_proto::job::{Job, Presence};

use crate::bucket::Context;
use crate::events::Action;

/// A segment stays from its first request until each of its members has finished its call, or is gone.
#[derive(Debug)]
pub(crate) struct Collectives {
    segments: BTreeMap<SegmentId, Segment>,
    /// By group and rank: the worker has finished the calls below this one.
    finished: BTreeMap<(u64, u32), u64>,
    /// The ranks that have been lost. Their replacements know nothing of the groups' earlier calls.
    lost: Vec<u32>,
}

#[derive(Debug)]
struct Segment {
    terms: Arc<Terms>,
    /// By rank, of those that have asked. The payloads are let go once there is an outcome.
    requests: BTreeMap<u32, Asked>,
    outcome: Option<Result<Bytes, String>>,
    since: Instant,
}

#[derive(Debug)]
struct Asked {
    payload: Bytes,
    is_answered: bool,
}

impl Collectives {
    pub(crate) fn new(job: &Job) -> Self {
        let lost = (0..)
            .zip(&job.workers)
            .filter(|(_, holder)| holder.is_newcomer || holder.presence == Presence::Lost);
        Self {
            segments: BTreeMap::new(),
            finished: BTreeMap::new(),
            lost: lost.map(|(rank, _)| rank).collect(),
        }
    }

    /// Results go into `storage`. `Err` says how the request contradicts another, or itself.
    pub(crate) fn request(
        &mut self,
        rank: u32,
        request: SegmentRequest,
        storage: &Storage,
        context: &mut Context,
    ) -> Result<(), String> {
        let SegmentRequest { id, terms, payload, is_answered } = request;
        let size = if terms.gives(rank) { terms.slice_bytes(id.slice).len() } else { 0 };
        let has_strangers = terms.members.last().is_some_and(|&last| last >= context.num_workers());
        if has_strangers || terms.members.binary_search(&rank).is_err() || payload.len() != size {
            return Err(format!("its {} does not suit the job", terms.call));
        }
        let fresh = || Segment {
            terms: terms.clone(),
            requests: BTreeMap::new(),
            outcome: None,
            since: context.now,
        };
        let segment = self.segments.entry(id).or_insert_with(fresh);
        if let Some((&other, _)) =
            segment.requests.first_key_value().filter(|_| segment.terms != terms)
        {
            return Err(format!(
                "it calls {}, but {} calls {}; all ranks of a group must make the same calls",
                terms.call,
                NodeId::worker(other),
                segment.terms.call
            ));
        }
        context.meter.awaited(rank, segment.since, context.now);
        let payload = if segment.outcome.is_some() { Bytes::new() } else { payload };
        segment.requests.insert(rank, Asked { payload, is_answered });
        match segment.outcome {
            Some(_) => segment.answer(id, rank, context),
            None => self.advance(id, storage, context),
        }
        self.release([id], context);
        Ok(())
    }

    pub(crate) fn finish(&mut self, rank: u32, group: u64, below: u64, context: &mut Context) {
        let known = self.finished.entry((group, rank)).or_default();
        *known = below.max(*known);
        let ids =
            Vec::from_iter(self.segments.range(SegmentId::below(group, below)).map(|(&id, _)| id));
        self.release(ids, context);
    }

    /// Call before `reconsider`, when the process of `rank` has been lost.
    pub(crate) fn vacate(&mut self, rank: u32) {
        if !self.lost.contains(&rank) {
            self.lost.push(rank);
        }
    }

    /// Goes on after a change in which workers are there.
    pub(crate) fn reconsider(&mut self, storage: &Storage, context: &mut Context) {
        let ids = Vec::from_iter(self.segments.keys().copied());
        ids.iter().for_each(|&id| self.advance(id, storage, context));
        self.release(ids, context);
    }

    /// For a shard that another server takes over. The workers send that all they have kept.
    pub(crate) fn abandon(&mut self) {
        self.segments.clear();
    }

    /// Adds who waits for whom, as far as that has gone on since before `cutoff`.
    pub(crate) fn add_activity(&self, now: Instant, cutoff: Instant, activity: &mut Activity) {
        let mut waits = BTreeMap::new();
        for segment in
            self.segments.values().filter(|each| each.outcome.is_none() && each.since <= cutoff)
        {
            let unanswered = segment.requests.iter().filter(|(_, asked)| !asked.is_answered);
            let waiting = Vec::from_iter(unanswered.map(|(&rank, _)| rank));
            waiting.iter().for_each(|&rank| *activity.parked.entry(rank).or_default() += 1);
            if !waiting.is_empty() {
                waits.entry((waiting, Vec::from_iter(segment.missing()))).or_insert(segment);
            }
        }
        for ((waiting, awaited), Segment { terms, since, .. }) in waits {
            let [waiting, awaited] =
                [waiting, awaited].map(|ranks| ranks.into_iter().map(NodeId::worker).collect());
            activity.waits.push(Wait {
                waiting,
                awaited,
                what: terms.call.clone(),
                duration: now - *since,
            });
        }
    }

    /// Gives a segment its outcome, once all have asked or one never will.
    fn advance(&mut self, id: SegmentId, storage: &Storage, context: &mut Context) {
        let Some(segment) = self.segments.get(&id).filter(|each| each.outcome.is_none()) else {
            return;
        };
        let outcome = match segment.missing().find_map(|rank| self.why_gone(rank, context)) {
            Some(reason) => Err(reason),
            None if segment.missing().next().is_some() => return,
            None => segment.reduce(id, storage).map_err(|error| error.to_string()),
        };
        let Some(segment) = self.segments.get_mut(&id) else { return };
        context.meter.committed(&mut id.sequence.min(u64::MAX / 2), true);
        segment.outcome = Some(outcome);
        segment.requests.values_mut().for_each(|asked| asked.payload = Bytes::new());
        segment.requests.keys().for_each(|&rank| segment.answer(id, rank, context));
    }

    fn release(&mut self, ids: impl IntoIterator<Item = SegmentId>, context: &mut Context) {
        for id in ids {
            let is_done = |&rank: &u32| {
                self.finished.get(&(id.group, rank)).is_some_and(|&below| id.sequence < below)
                    || self.why_gone(rank, context).is_some()
            };
            if self
                .segments
                .get(&id)
                .is_some_and(|segment| segment.terms.members.iter().all(is_done))
                && let Some(segment) = self.segments.remove(&id)
            {
                segment
                    .requests
                    .into_keys()
                    .for_each(|rank| tell(rank, id, SegmentReply::Released, context));
            }
        }
    }

    fn why_gone(&self, rank: u32, context: &Context) -> Option<String> {
        let has_left = !matches!(context.attendance[rank as usize], Attendance::From { .. });
        match self.lost.contains(&rank) {
            true => Some(format!("{} was lost", NodeId::worker(rank))),
            false => has_left.then(|| format!("{} has left the job", NodeId::worker(rank))),
        }
    }
}

impl Segment {
    fn missing(&self) -> impl Iterator<Item = u32> {
        self.terms.members.iter().copied().filter(|rank| !self.requests.contains_key(rank))
    }

    fn reduce(&self, id: SegmentId, storage: &Storage) -> Result<Bytes> {
        let Terms { scalar, reduction, .. } = *self.terms;
        let given = self.requests.iter().filter(|(rank, _)| self.terms.gives(**rank));
        let terms = Vec::from_iter(given.map(|(_, asked)| &asked.payload[..]));
        let mut result = storage.alloc(self.terms.slice_bytes(id.slice).len())?;
        reduce::reduce(scalar, reduction, &terms, result.bytes_mut()?);
        Arc::new(result).lend()
    }

    fn answer(&self, id: SegmentId, rank: u32, context: &mut Context) {
        let reply = match &self.outcome {
            _ if self.requests[&rank].is_answered => return,
            Some(Ok(result)) if self.terms.takes(rank) => SegmentReply::Result(result.clone()),
            Some(Ok(_)) => SegmentReply::Result(Bytes::new()),
            Some(Err(reason)) => SegmentReply::Failed(reason.clone()),
            None => return,
        };
        tell(rank, id, reply, context);
    }
}

fn tell(rank: u32, id: SegmentId, reply: SegmentReply, context: &mut Context) {
    context.actions.push(Action::Reply(Peer::Worker(rank), Reply::Segment(id, reply)));
}
