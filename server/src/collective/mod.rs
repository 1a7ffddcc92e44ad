//! A shard's side of collectives, whose protocol `collective.proto` describes.
//!
//! Each member of a segment sends one request. Once all have come, the shard reduces their payloads
//! in rank order and answers every member. Nothing here is logged to a backup: the workers keep
//! their requests until the shard releases them, and resend them to a new primary.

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
use gradmill_proto::job::{JobView, Presence};

use crate::bucket::Context;
use crate::events::Action;

/// The segments of collectives that one shard holds. A segment stays from its first request until
/// each of its members has finished the call or is gone.
#[derive(Debug)]
pub(crate) struct Collectives {
    segments: BTreeMap<SegmentId, Segment>,
    /// By group and rank, a sequence number. The worker has finished all of the group's calls below
    /// that number.
    finished: BTreeMap<(u64, u32), u64>,
    /// The ranks that have been lost. Their replacements know nothing of the groups' earlier calls.
    lost: Vec<u32>,
}

#[derive(Debug)]
struct Segment {
    /// What all members must agree on, taken from the first request.
    terms: Arc<Terms>,
    /// The requests that have arrived, by rank. Their payloads are freed once there is an outcome.
    requests: BTreeMap<u32, MemberRequest>,
    /// The result or the reason for failure, or `None` while the segment waits for members.
    outcome: Option<Result<Bytes, String>>,
    /// When the first request arrived.
    since: Instant,
}

/// One member's request for a segment.
#[derive(Debug)]
struct MemberRequest {
    payload: Bytes,
    /// The worker already has its answer, and has resent the request only in case other members
    /// have not.
    is_answered: bool,
}

impl Collectives {
    pub(crate) fn new(job: &JobView) -> Self {
        let lost = (0..)
            .zip(&job.workers)
            .filter(|(_, holder)| holder.is_newcomer || holder.presence == Presence::Lost);
        Self {
            segments: BTreeMap::new(),
            finished: BTreeMap::new(),
            lost: lost.map(|(rank, _)| rank).collect(),
        }
    }

    /// Takes one worker's request for a segment, and answers the members if it is the last to
    /// arrive. The result is allocated in `storage`. An `Err` says how the request contradicts
    /// itself or another member's request.
    pub(crate) fn request(
        &mut self,
        rank: u32,
        request: SegmentRequest,
        storage: &Storage,
        context: &mut Context,
    ) -> Result<(), String> {
        let SegmentRequest { id, terms, payload, is_answered } = request;
        let size = if terms.gives(rank) { terms.slice_bytes(id.slice).len() } else { 0 };
        let has_unknown_rank =
            terms.members.last().is_some_and(|&last| last >= context.num_workers());
        let is_member = terms.members.binary_search(&rank).is_ok();
        if has_unknown_rank || !is_member || payload.len() != size {
            return Err(format!("its {} does not suit the job", terms.call));
        }
        let fresh = || Segment {
            terms: terms.clone(),
            requests: BTreeMap::new(),
            outcome: None,
            since: context.now,
        };
        let segment = self.segments.entry(id).or_insert_with(fresh);
        if segment.terms != terms
            && let Some((&other, _)) = segment.requests.first_key_value()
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
        segment.requests.insert(rank, MemberRequest { payload, is_answered });
        match segment.outcome {
            Some(_) => segment.answer(id, rank, context),
            None => self.advance(id, storage, context),
        }
        self.release([id], context);
        Ok(())
    }

    /// Records that the worker has finished the group's calls before `below`, and releases the
    /// segments that no member needs any more.
    pub(crate) fn finish(&mut self, rank: u32, group: u64, below: u64, context: &mut Context) {
        let known = self.finished.entry((group, rank)).or_default();
        *known = below.max(*known);
        let ids =
            Vec::from_iter(self.segments.range(SegmentId::below(group, below)).map(|(&id, _)| id));
        self.release(ids, context);
    }

    /// Records that the process of `rank` has been lost. Call this before `reconsider`.
    pub(crate) fn vacate(&mut self, rank: u32) {
        if !self.lost.contains(&rank) {
            self.lost.push(rank);
        }
    }

    /// Fails or releases the segments that are affected by a change in which workers are present.
    pub(crate) fn reconsider(&mut self, storage: &Storage, context: &mut Context) {
        let ids = Vec::from_iter(self.segments.keys().copied());
        for &id in &ids {
            self.advance(id, storage, context);
        }
        self.release(ids, context);
    }

    /// Drops all segments when another server takes over the shard. The workers resend the requests
    /// that they have kept to that server.
    pub(crate) fn abandon(&mut self) {
        self.segments.clear();
    }

    /// Adds to `activity` which workers wait for which, in the segments that have been waiting
    /// since `cutoff` or earlier.
    pub(crate) fn add_activity(&self, now: Instant, cutoff: Instant, activity: &mut Activity) {
        // Segments with the same waiting and awaited ranks are reported as one wait.
        let mut waits = BTreeMap::new();
        let is_stalled = |segment: &&Segment| segment.outcome.is_none() && segment.since <= cutoff;
        for segment in self.segments.values().filter(is_stalled) {
            let unanswered = segment.requests.iter().filter(|(_, request)| !request.is_answered);
            let waiting = Vec::from_iter(unanswered.map(|(&rank, _)| rank));
            for &rank in &waiting {
                *activity.parked.entry(rank).or_default() += 1;
            }
            if !waiting.is_empty() {
                waits.entry((waiting, Vec::from_iter(segment.missing()))).or_insert(segment);
            }
        }
        for ((waiting, awaited), Segment { terms, since, .. }) in waits {
            activity.waits.push(Wait {
                waiting: waiting.into_iter().map(NodeId::worker).collect(),
                awaited: awaited.into_iter().map(NodeId::worker).collect(),
                what: terms.call.clone(),
                duration: now - *since,
            });
        }
    }

    /// Gives a segment its outcome and answers its members, once all requests have arrived or a
    /// missing member is gone.
    fn advance(&mut self, id: SegmentId, storage: &Storage, context: &mut Context) {
        let Some(segment) = self.segments.get(&id).filter(|segment| segment.outcome.is_none())
        else {
            return;
        };
        let outcome = match segment.missing().find_map(|rank| self.why_gone(rank, context)) {
            Some(reason) => Err(reason),
            None if segment.missing().next().is_some() => return,
            None => segment.reduce(id, storage).map_err(|error| error.to_string()),
        };
        let Some(segment) = self.segments.get_mut(&id) else { return };
        // The meter counts each call as a round. The cap keeps a wild sequence number from
        // overflowing that count.
        context.meter.committed(&mut id.sequence.min(u64::MAX / 2), true);
        segment.outcome = Some(outcome);
        for request in segment.requests.values_mut() {
            request.payload = Bytes::new();
        }
        for &rank in segment.requests.keys() {
            segment.answer(id, rank, context);
        }
    }

    /// Drops each of these segments whose members have all finished the call or are gone, and tells
    /// the workers that they need not keep their requests.
    fn release(&mut self, ids: impl IntoIterator<Item = SegmentId>, context: &mut Context) {
        for id in ids {
            let is_done = |&rank: &u32| {
                self.finished.get(&(id.group, rank)).is_some_and(|&below| id.sequence < below)
                    || self.why_gone(rank, context).is_some()
            };
            let are_all_done = self
                .segments
                .get(&id)
                .is_some_and(|segment| segment.terms.members.iter().all(is_done));
            if are_all_done && let Some(segment) = self.segments.remove(&id) {
                for rank in segment.requests.into_keys() {
                    send_reply(rank, id, SegmentReply::Released, context);
                }
            }
        }
    }

    /// Returns why the worker will send no more requests, or `None` if it is still in the job.
    fn why_gone(&self, rank: u32, context: &Context) -> Option<String> {
        let has_left = !matches!(context.attendance[rank as usize], Attendance::From { .. });
        if self.lost.contains(&rank) {
            Some(format!("{} was lost", NodeId::worker(rank)))
        } else if has_left {
            Some(format!("{} has left the job", NodeId::worker(rank)))
        } else {
            None
        }
    }
}

impl Segment {
    /// The members whose requests have not arrived.
    fn missing(&self) -> impl Iterator<Item = u32> {
        self.terms.members.iter().copied().filter(|rank| !self.requests.contains_key(rank))
    }

    fn reduce(&self, id: SegmentId, storage: &Storage) -> Result<Bytes> {
        let Terms { scalar, reduction, .. } = *self.terms;
        let sources = self.requests.iter().filter(|(rank, _)| self.terms.gives(**rank));
        let payloads = Vec::from_iter(sources.map(|(_, request)| &request.payload[..]));
        let mut result = storage.alloc(self.terms.slice_bytes(id.slice).len())?;
        reduce::reduce(scalar, reduction, &payloads, result.bytes_mut()?);
        Arc::new(result).lend()
    }

    /// Sends the outcome to one member, unless there is none yet or the member already has it.
    fn answer(&self, id: SegmentId, rank: u32, context: &mut Context) {
        if self.requests[&rank].is_answered {
            return;
        }
        let reply = match &self.outcome {
            Some(Ok(result)) if self.terms.takes(rank) => SegmentReply::Result(result.clone()),
            Some(Ok(_)) => SegmentReply::Result(Bytes::new()),
            Some(Err(reason)) => SegmentReply::Failed(reason.clone()),
            None => return,
        };
        send_reply(rank, id, reply, context);
    }
}

fn send_reply(rank: u32, id: SegmentId, reply: SegmentReply, context: &mut Context) {
    context.actions.push(Action::Reply(Peer::Worker(rank), Reply::Segment(id, reply)));
}
