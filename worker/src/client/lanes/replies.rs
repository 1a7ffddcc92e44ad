//! Ends the request at the head of a lane, and starts the next.

use gradmill_common::Error;
use gradmill_common::key::Key;
use gradmill_common::protocol::data::{Outcome, Reply, RowVerb, SliceOp, Turn};

use super::{KeyLanes, Lanes, Queued, Settled, Trouble, coded, start};
use crate::client::{Action, protocol_error};

impl Lanes {
    /// Takes a reply about a slice. One that is not for the head of its lane is a duplicate.
    pub(in crate::client) fn reply(&mut self, reply: Reply, actions: &mut Vec<Action>) {
        let (Reply::Slice { slice, ticket, .. } | Reply::Held { slice, ticket, .. }) = reply else {
            return;
        };
        let Some(KeyLanes { spec, lanes, .. }) = self.keys.get_mut(&slice.key) else { return };
        let Some(lane) = lanes.get_mut(slice.index as usize).filter(|lane| lane.ticket == ticket)
        else {
            return;
        };
        let Some(Queued { call, item, piece, op: Some(op), staged, reports, group, error, .. }) =
            lane.queue.front_mut()
        else {
            return;
        };
        // The server has one more piece of a push of rows, but not yet the push.
        if lane.staged < staged.len()
            && matches!(reply, Reply::Slice { outcome: Outcome::Done, .. })
        {
            (lane.staged, lane.ticket) = (lane.staged + 1, lane.ticket + 1);
            return actions.extend(lane.head(slice));
        }
        let (call, item, reports, group) = (*call, *item, *reports, *group);
        let range = piece.clone().unwrap_or_else(|| spec.slice_bytes(slice.index as usize));
        let (round, wants_value, codec) = match op {
            SliceOp::Push(push) => (push.round, push.pull, push.pull_codec),
            SliceOp::Pull { codec, .. } => (0, true, *codec),
            SliceOp::Rows { verb, .. } => (0, *verb == RowVerb::Pull, None),
            SliceOp::Init { .. } | SliceOp::Remove | SliceOp::Survey { .. } => (0, false, None),
        };
        let (outcome, value) = match (reply, group) {
            (Reply::Slice { outcome, value, .. }, _) => (outcome, value),
            (Reply::Held { squared_norm, .. }, Some(group)) => {
                return self.groups.held(
                    group,
                    &spec.key,
                    (lane.server, slice, round),
                    squared_norm,
                    actions,
                );
            }
            _ => return,
        };
        if let Some(group) = group {
            self.groups.committed(group, &spec.key, slice.index, &outcome, actions);
        }

        lane.unreported.dropped |= outcome == Outcome::Dropped;
        let mut error = error.take().or_else(|| error_of(outcome, op, &spec.key, round));
        let turn = value
            .as_ref()
            .filter(|_| matches!(op, SliceOp::Survey { .. }))
            .and_then(|bytes| Some((slice.key, Turn::decode(bytes)?)));
        match value.filter(|value| value.len() == coded(range.clone(), spec, codec).len()) {
            _ if !wants_value => {}
            Some(value) => actions.push(Action::Deliver { call, item, range, value, codec }),
            None => {
                error = error.or(Some(protocol_error(format_args!(
                    "key {}: a value of the wrong size",
                    spec.key
                ))))
            }
        }
        lane.unreported.error = lane.unreported.error.take().or(error.clone());
        let trouble = if reports {
            std::mem::take(&mut lane.unreported)
        } else {
            Trouble { error, dropped: false }
        };
        self.settled.push_back(Settled { call, spec: spec.clone(), trouble, turn });

        lane.queue.pop_front();
        (lane.staged, lane.ticket) = (0, lane.ticket + 1);
        start(slice, spec, lane, &mut self.settled, actions);
    }
}

/// What the caller of `op` is told of its outcome. `round` is that of a push.
fn error_of(outcome: Outcome, op: &SliceOp, key: &Key, round: u64) -> Option<Error> {
    Some(match (outcome, op) {
        (Outcome::Done | Outcome::Clipped { .. } | Outcome::Dropped, _) => return None,
        (Outcome::NotFinite { worker }, _) => Error::NotFinite { key: key.clone(), round, worker },
        (Outcome::Skipped(reason), SliceOp::Rows { .. }) => {
            Error::Rows { key: key.clone(), reason }
        }
        (Outcome::Skipped(reason), SliceOp::Init { .. }) => {
            Error::NotCreated { key: key.clone(), reason }
        }
        (Outcome::Skipped(reason), _) => Error::Skipped { key: key.clone(), round, reason },
        (Outcome::Rejected(reason), _) => protocol_error(format_args!("key {key}: {reason}")),
    })
}
