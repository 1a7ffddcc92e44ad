//! A queue of requests for each slice.
//!
//! Only the head of a lane is on the wire, until its commit. That keeps a worker's calls on a key
//! in order, makes a resend unambiguous, and never lets one key hold up another.

mod replies;
mod rows;
mod tensors;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::key::KeySpec;
use gradmill_common::protocol::control::Placement;
use gradmill_common::protocol::data::{KeyId, Request, RowVerb, SliceId, SliceOp, Turn};
use gradmill_common::{Error, Result};

use super::groups::Groups;
use super::{Action, CallId, Contribution, NewKey, protocol_error};

/// A call's part on one slice is over.
#[derive(Debug)]
pub(super) struct Settled {
    pub(super) call: CallId,
    pub(super) spec: Arc<KeySpec>,
    pub(super) trouble: Trouble,
    /// The answer to a survey.
    pub(super) turn: Option<(KeyId, Turn)>,
}

#[derive(Debug, Default)]
pub(super) struct Trouble {
    pub(super) error: Option<Error>,
    pub(super) dropped: bool,
}

#[derive(Debug)]
struct Queued {
    call: CallId,
    item: usize,
    /// The bytes of its piece, in a pull of rows.
    piece: Option<Range<usize>>,
    priority: i32,
    /// `None` only marks a place in the queue, for a call that waits for what is ahead of it.
    op: Option<SliceOp>,
    /// The records of a push of rows that go ahead of it, as they do not fit its message.
    staged: Vec<Bytes>,
    /// Whether its caller waits for it, and so is told of the lane's trouble.
    reports: bool,
    group: Option<u64>,
    error: Option<Error>,
}

impl Queued {
    fn plain(call: CallId, op: Option<SliceOp>, reports: bool) -> Self {
        Self {
            call,
            item: 0,
            piece: None,
            priority: 0,
            op,
            staged: Vec::new(),
            reports,
            group: None,
            error: None,
        }
    }
}

#[derive(Debug)]
struct Lane {
    server: u32,
    /// Numbers the head's request, so that a late reply to an earlier one is ignored.
    ticket: u64,
    /// How many of the head's staged pieces the server has.
    staged: usize,
    queue: VecDeque<Queued>,
    /// Of pushes that nobody waited for. The next call that waits here takes it.
    unreported: Trouble,
}

impl Lane {
    fn head(&self, slice: SliceId) -> Option<Action> {
        let Queued { priority, op, staged, .. } = self.queue.front()?;
        let verb = RowVerb::Stage { is_first: self.staged == 0 };
        let op = staged
            .get(self.staged)
            .map(|piece| SliceOp::Rows { verb, payload: piece.clone() })
            .or_else(|| op.clone())?;
        let request = Request::Slice { slice, ticket: self.ticket, priority: *priority, op };
        Some(Action::Send(self.server, request))
    }
}

#[derive(Debug)]
struct KeyLanes {
    spec: Arc<KeySpec>,
    pushes: u64,
    /// From a newcomer's start on the key until its first push: some slices may be a round ahead.
    is_rewound: bool,
    lanes: Vec<Lane>,
}

impl KeyLanes {
    fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.queue.is_empty())
    }
}

#[derive(Debug, Default)]
pub(super) struct Lanes {
    keys: BTreeMap<KeyId, KeyLanes>,
    groups: Groups,
    first_ticket: u64,
    /// In a newcomer, until `resume_round`.
    pub(super) repeats_setup: bool,
    /// If the job waits for replacements: the keys that `resume_round` has named, or that have been
    /// warned of since.
    pub(super) named: Option<BTreeSet<KeyId>>,
    pub(super) settled: VecDeque<Settled>,
}

impl Lanes {
    pub(super) fn new(first_ticket: u64) -> Self {
        Self { first_ticket, ..Self::default() }
    }

    pub(super) fn add_key(
        &mut self,
        spec: &Arc<KeySpec>,
        placement: &Placement,
        num_servers: usize,
    ) -> Result<()> {
        let Placement { id, servers, .. } = placement;
        if servers.len() != spec.slices()
            || servers.iter().any(|&server| server as usize >= num_servers)
        {
            return Err(protocol_error(format_args!(
                "key {} is not placed on this job's servers",
                spec.key
            )));
        }
        let lane = |&server| Lane {
            server,
            ticket: self.first_ticket,
            staged: 0,
            queue: VecDeque::new(),
            unreported: Trouble::default(),
        };
        let new = || KeyLanes {
            spec: spec.clone(),
            pushes: 0,
            is_rewound: false,
            lanes: servers.iter().map(lane).collect(),
        };
        if self.keys.entry(*id).or_insert_with(new).spec != *spec {
            return Err(protocol_error(format_args!("key {} has the id of another", spec.key)));
        }
        Ok(())
    }

    pub(super) fn key_ids(&self, wanted: impl Fn(&KeySpec) -> bool) -> Vec<KeyId> {
        self.keys.iter().filter(|(_, key)| wanted(&key.spec)).map(|(id, _)| *id).collect()
    }

    /// For each key with requests outstanding, the pushes that it has had in all.
    pub(super) fn unfinished(&self) -> BTreeMap<KeyId, u64> {
        let busy = self.keys.iter().filter(|(_, key)| key.is_busy());
        busy.map(|(id, key)| (*id, key.pushes)).collect()
    }

    /// The requests that are on the wire or at a server.
    pub(super) fn unanswered(&self) -> usize {
        self.keys.values().flat_map(|key| &key.lanes).filter(|lane| !lane.queue.is_empty()).count()
    }

    /// The key and the server of each slice on which `call` is queued.
    pub(super) fn holding(&self, call: CallId) -> impl Iterator<Item = (&KeySpec, u32)> {
        self.keys.values().flat_map(move |key| {
            let holding = key
                .lanes
                .iter()
                .filter(move |lane| lane.queue.iter().any(|queued| queued.call == call));
            holding.map(|lane| (&*key.spec, lane.server))
        })
    }

    /// Drops a key that was withdrawn, unless another thread's `init` of it is still under way.
    pub(super) fn forget(&mut self, id: KeyId) {
        if self.keys.get(&id).is_some_and(|key| !key.is_busy()) {
            self.keys.remove(&id);
        }
    }

    pub(super) fn spec(&self, id: KeyId) -> Option<&KeySpec> {
        self.keys.get(&id).map(|key| &*key.spec)
    }

    /// Makes `round` the key's next, and returns whether the key has rounds.
    pub(super) fn resume(&mut self, id: KeyId, round: u64, rewinds: bool) -> bool {
        let Some(key) = self.keys.get_mut(&id) else { return false };
        (key.pushes, key.is_rewound) = (round, rewinds);
        key.spec.mode.has_rounds()
    }

    /// Queues a key's first value. This and the next three return the number of slices.
    pub(super) fn init(
        &mut self,
        call: CallId,
        id: KeyId,
        key: &NewKey,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.enqueue(id, actions, |spec, index| {
            let value = key.value.slice(spec.slice_bytes(index));
            let op = SliceOp::Init { spec: spec.clone(), value, state_slots: key.state_slots };
            Queued::plain(call, Some(op), true)
        })
    }

    pub(super) fn remove(&mut self, call: CallId, key: KeyId, actions: &mut Vec<Action>) -> usize {
        self.enqueue(key, actions, |_, _| Queued::plain(call, Some(SliceOp::Remove), true))
    }

    /// Asks each slice where it stands, once it has come to the round `reach`.
    pub(super) fn survey(
        &mut self,
        call: CallId,
        key: KeyId,
        reach: u64,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.enqueue(key, actions, |_, _| {
            Queued::plain(call, Some(SliceOp::Survey { reach }), false)
        })
    }

    /// Sends nothing, and settles once all that is ahead of it has.
    pub(super) fn mark(
        &mut self,
        call: CallId,
        key: KeyId,
        reports: bool,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.enqueue(key, actions, |_, _| Queued::plain(call, None, reports))
    }

    /// Returns the round of a push, and that of its `clip_norm` group.
    fn take_turn(&mut self, id: KeyId, push: &Contribution) -> (u64, Option<u64>) {
        let Some(key) = self.keys.get_mut(&id) else { return (0, None) };
        (key.pushes, key.is_rewound) = (key.pushes + 1, false);
        if push.position.is_none() && self.named.as_mut().is_some_and(|named| named.insert(id)) {
            tracing::warn!(
                "key {} is pushed, but resume_round did not name it, so a replacement could repeat or \
                 skip a push of it; name it, and abstain in the steps that have nothing for it",
                key.spec.key
            );
        }
        let clipping = push.group.zip(push.update.norm_clipping());
        (key.pushes - 1, clipping.map(|(group, settings)| self.groups.open(group, settings)))
    }

    /// Queues one request on every lane of a key.
    fn enqueue(
        &mut self,
        id: KeyId,
        actions: &mut Vec<Action>,
        make: impl Fn(&Arc<KeySpec>, usize) -> Queued,
    ) -> usize {
        self.enqueue_each(id, actions, |spec| {
            (0..spec.slices()).map(move |index| (index, make(&spec, index)))
        })
    }

    /// Queues requests, each on the lane of its index.
    fn enqueue_each<I: IntoIterator<Item = (usize, Queued)>>(
        &mut self,
        id: KeyId,
        actions: &mut Vec<Action>,
        requests: impl FnOnce(Arc<KeySpec>) -> I,
    ) -> usize {
        let Some(KeyLanes { spec, lanes, .. }) = self.keys.get_mut(&id) else { return 0 };
        let mut count = 0;
        for (index, queued) in requests(spec.clone()) {
            let lane = &mut lanes[index];
            // Most lanes never hold more than one, and a model may have very many.
            lane.queue.reserve_exact(usize::from(lane.queue.capacity() == 0));
            lane.queue.push_back(queued);
            if lane.queue.len() == 1 {
                start(
                    SliceId { key: id, index: index as u32 },
                    spec,
                    lane,
                    &mut self.settled,
                    actions,
                );
            }
            count += 1;
        }
        count
    }

    /// Sends again all that `server` has not committed. If it `may_be_another` process than before,
    /// that includes what was staged for a push.
    pub(super) fn resend(&mut self, server: u32, may_be_another: bool, actions: &mut Vec<Action>) {
        for (&key, lanes) in &mut self.keys {
            for (index, lane) in
                (0..).zip(&mut lanes.lanes).filter(|(_, lane)| lane.server == server)
            {
                if may_be_another && std::mem::take(&mut lane.staged) > 0 {
                    lane.ticket += 1;
                }
                actions.extend(lane.head(SliceId { key, index }));
            }
        }
    }
}

/// Where a slice's bytes lie once the key is compressed.
fn coded(bytes: Range<usize>, spec: &KeySpec, codec: Option<Codec>) -> Range<usize> {
    let size = spec.layout.dtype().size();
    codec.map_or(bytes.clone(), |codec| {
        codec.bytes(bytes.start / size)..codec.bytes(bytes.end / size)
    })
}

/// Passes the marks at the head of a lane, and sends the request behind them.
fn start(
    slice: SliceId,
    spec: &Arc<KeySpec>,
    lane: &mut Lane,
    settled: &mut VecDeque<Settled>,
    actions: &mut Vec<Action>,
) {
    while let Some(mark) = lane.queue.pop_front_if(|head| head.op.is_none()) {
        let trouble =
            if mark.reports { std::mem::take(&mut lane.unreported) } else { Trouble::default() };
        settled.push_back(Settled { call: mark.call, spec: spec.clone(), trouble, turn: None });
    }
    actions.extend(lane.head(slice));
}
