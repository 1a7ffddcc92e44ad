//! A worker's side of the protocol in `collective.proto`.
//!
//! Each call is cut into segments, which are spread over the shards. Servers keep no backup of a
//! collective, so the worker keeps its requests and sends them again on each new connection.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Error;
use gradmill_proto::collective::{SegmentId, SegmentReply, SegmentRequest, Terms};
use gradmill_proto::data::Request;

use super::{Action, Arrival, CallId, protocol_error};

/// One leg of a collective, as this worker takes part in it.
#[derive(Debug, Clone)]
pub struct CollectiveLeg {
    /// The leg's number within the call, on which all members agree.
    pub number: u32,
    /// What all members of the leg must agree on.
    pub terms: Arc<Terms>,
    /// This worker's payload for each slice. Empty if it contributes none.
    pub payloads: Vec<Bytes>,
}

/// The collectives of this worker.
///
/// Invariant: a request is kept until its shard has released it, which is after its call has
/// finished.
#[derive(Debug)]
pub(super) struct Collectives {
    rank: u32,
    num_shards: u32,
    groups: BTreeMap<u64, Group>,
    kept: BTreeMap<SegmentId, KeptRequest>,
}

/// The calls of one process group.
#[derive(Debug, Default)]
struct Group {
    /// How many calls the group has made, which is the sequence number of the next.
    calls: u64,
    /// The calls from the first unfinished one on, by sequence number.
    open: BTreeMap<u64, OpenCall>,
}

#[derive(Debug)]
struct OpenCall {
    /// How many of the call's segments have no answer yet.
    unanswered: usize,
    /// The shards that have a segment of the call, and must be told when it has finished.
    shards: BTreeSet<u32>,
}

/// A request that may have to be sent again.
#[derive(Debug)]
struct KeptRequest {
    call: CallId,
    /// The index of the segment's leg among the call's legs.
    place: usize,
    request: SegmentRequest,
}

impl Collectives {
    pub(super) fn new(rank: u32, num_shards: u32) -> Self {
        Self { rank, num_shards, groups: BTreeMap::new(), kept: BTreeMap::new() }
    }

    /// Sends the segments of a group's next call, and returns how many answers the call must wait
    /// for. The call uses up a sequence number even if this worker has no part in it.
    pub(super) fn begin(
        &mut self,
        call: CallId,
        group: u64,
        legs: Vec<CollectiveLeg>,
        actions: &mut Vec<Action>,
    ) -> usize {
        let state = self.groups.entry(group).or_default();
        let sequence = state.calls;
        let mut open = OpenCall { unanswered: 0, shards: BTreeSet::new() };
        for (place, CollectiveLeg { number, terms, payloads }) in legs.into_iter().enumerate() {
            for slice in 0..terms.slices() {
                let id = SegmentId { group, sequence, leg: number, slice: slice as u32 };
                let payload = payloads.get(slice).cloned().unwrap_or_default();
                let request =
                    SegmentRequest { id, terms: terms.clone(), payload, is_answered: false };
                actions.push(Action::Send(
                    id.shard(self.num_shards),
                    Request::Segment(request.clone()),
                ));
                self.kept.insert(id, KeptRequest { call, place, request });
                open.shards.insert(id.shard(self.num_shards));
                open.unanswered += 1;
            }
        }
        let awaited = open.unanswered;
        state.calls += 1;
        if awaited > 0 {
            state.open.insert(sequence, open);
        }
        awaited
    }

    /// Handles a shard's reply about a segment. If it is an answer that a call waits for, returns
    /// that call and the segment's error, if any.
    pub(super) fn reply(
        &mut self,
        id: SegmentId,
        reply: SegmentReply,
        actions: &mut Vec<Action>,
    ) -> Option<(CallId, Option<Error>)> {
        let KeptRequest { call, place, request } = self.kept.get_mut(&id)?;
        let call = *call;
        let terms = &request.terms;
        let bytes = terms.slice_bytes(id.slice);
        let error = match reply {
            SegmentReply::Released if request.is_answered => {
                self.kept.remove(&id);
                return None;
            }
            _ if request.is_answered => return None,
            SegmentReply::Released => return None,
            SegmentReply::Failed(reason) => {
                Some(Error::Collective { call: terms.call.clone(), reason })
            }
            SegmentReply::Result(_) if !terms.takes(self.rank) => None,
            SegmentReply::Result(value) if value.len() == bytes.len() => {
                actions.push(Action::Deliver(
                    call,
                    Arrival { keys: *place..*place + 1, bytes, value, codec: None },
                ));
                None
            }
            SegmentReply::Result(_) => {
                Some(protocol_error("the result of a collective has another size"))
            }
        };
        request.is_answered = true;
        self.count_answer(id, actions);
        Some((call, error))
    }

    /// Sends `shard` all that it may have missed.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        let finished = self.groups.iter().map(|(&group, state)| state.finished(group));
        let kept =
            self.kept.values().filter(|kept| kept.request.id.shard(self.num_shards) == shard);
        let requests = finished.chain(kept.map(|kept| Request::Segment(kept.request.clone())));
        actions.extend(requests.map(|request| Action::Send(shard, request)));
    }

    /// Returns the call and the shard of each segment that has no answer yet.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let unanswered = self.kept.values().filter(|kept| !kept.request.is_answered);
        unanswered.map(|kept| (kept.call, kept.request.id.shard(self.num_shards)))
    }

    /// Whether every member has finished all of this worker's calls.
    pub(super) fn is_idle(&self) -> bool {
        self.kept.is_empty()
    }

    /// Counts a segment's answer. If that completes the group's oldest calls, tells their shards,
    /// so that they can release the requests.
    fn count_answer(&mut self, id: SegmentId, actions: &mut Vec<Action>) {
        let state = self.groups.entry(id.group).or_default();
        state.open.entry(id.sequence).and_modify(|call| call.unanswered -= 1);
        let mut shards = BTreeSet::new();
        while let Some(first) = state.open.first_entry().filter(|first| first.get().unanswered == 0)
        {
            shards.extend(first.remove().shards);
        }
        actions
            .extend(shards.into_iter().map(|shard| Action::Send(shard, state.finished(id.group))));
    }
}

impl Group {
    /// Returns the request that says below which sequence number this worker has all answers.
    fn finished(&self, group: u64) -> Request {
        Request::Finished { group, below: self.open.keys().next().copied().unwrap_or(self.calls) }
    }
}
