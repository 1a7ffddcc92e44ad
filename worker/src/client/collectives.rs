//! A worker's side of the protocol in `collective.proto`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Error;
use gradmill_proto::collective::{SegmentId, SegmentReply, SegmentRequest, Terms};
use gradmill_proto::data::Request;

use super::{Action, Arrival, CallId, protocol_error};

/// One part of a collective, as this worker takes part in it.
#[derive(Debug, Clone)]
pub struct CollectivePart {
    /// All members give it the same.
    pub number: u32,
    #[allow(missing_docs)]
    pub terms: Arc<Terms>,
    /// One for each slice, if this worker gives any.
    pub payloads: Vec<Bytes>,
}

/// Invariant: a request is kept until its shard has released it, which is after its call has finished.
#[derive(Debug)]
pub(super) struct Collectives {
    rank: u32,
    num_shards: u32,
    groups: BTreeMap<u64, Group>,
    kept: BTreeMap<SegmentId, Kept>,
}

#[derive(Debug, Default)]
struct Group {
    /// The number of its calls so far.
    calls: u64,
    /// The calls from the first that is unfinished on, by their sequence.
    open: BTreeMap<u64, OpenCall>,
}

#[derive(Debug)]
struct OpenCall {
    unanswered: usize,
    shards: BTreeSet<u32>,
}

#[derive(Debug)]
struct Kept {
    call: CallId,
    /// That of its part among the call's.
    place: usize,
    request: SegmentRequest,
}

impl Collectives {
    pub(super) fn new(rank: u32, num_shards: u32) -> Self {
        Self { rank, num_shards, groups: BTreeMap::new(), kept: BTreeMap::new() }
    }

    /// Returns how many answers the call must wait for. A worker with no part still uses its turn.
    pub(super) fn begin(
        &mut self,
        call: CallId,
        group: u64,
        parts: Vec<CollectivePart>,
        actions: &mut Vec<Action>,
    ) -> usize {
        let state = self.groups.entry(group).or_default();
        let (sequence, mut open) =
            (state.calls, OpenCall { unanswered: 0, shards: BTreeSet::new() });
        for (place, CollectivePart { number, terms, payloads }) in parts.into_iter().enumerate() {
            for slice in 0..terms.slices() {
                let id = SegmentId { group, sequence, part: number, slice: slice as u32 };
                let payload = payloads.get(slice).cloned().unwrap_or_default();
                let request =
                    SegmentRequest { id, terms: terms.clone(), payload, is_answered: false };
                actions.push(Action::Send(
                    id.shard(self.num_shards),
                    Request::Segment(request.clone()),
                ));
                self.kept.insert(id, Kept { call, place, request });
                open.shards.insert(id.shard(self.num_shards));
                open.unanswered += 1;
            }
        }
        let awaited = open.unanswered;
        state.calls += 1;
        state.open.extend((awaited > 0).then_some((sequence, open)));
        awaited
    }

    /// Returns the call, if this is one of the answers that it waits for, and any error.
    pub(super) fn reply(
        &mut self,
        id: SegmentId,
        reply: SegmentReply,
        actions: &mut Vec<Action>,
    ) -> Option<(CallId, Option<Error>)> {
        let Kept { call, place, request } = self.kept.get_mut(&id)?;
        let (call, terms, bytes) = (*call, &request.terms, request.terms.slice_bytes(id.slice));
        let error = match reply {
            SegmentReply::Released if request.is_answered => {
                return self.kept.remove(&id).and(None);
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

    /// For each segment that has no answer yet, its call and its shard.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let unanswered = self.kept.values().filter(|kept| !kept.request.is_answered);
        unanswered.map(|kept| (kept.call, kept.request.id.shard(self.num_shards)))
    }

    /// Whether every member has finished all of this worker's calls.
    pub(super) fn is_idle(&self) -> bool {
        self.kept.is_empty()
    }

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
    fn finished(&self, group: u64) -> Request {
        Request::Finished { group, below: self.open.keys().next().copied().unwrap_or(self.calls) }
    }
}
