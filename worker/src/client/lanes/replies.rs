//! Handles the servers' replies for buckets: ends the request at the head of a lane, and starts the
//! next.

use bytes::Bytes;
use gradmill_common::Error;
use gradmill_common::codec::Codec;
use gradmill_common::key::Key;
use gradmill_proto::data::{BucketId, Operation, Outcome, RowVerb, SurveyReply, Vote};

use super::lane::Queued;
use super::tensors::compressed_range;
use super::{LaneFailure, Lanes, Settled};
use crate::client::ballots::Voter;
use crate::client::{Action, Arrival, protocol_error};

impl Lanes {
    /// Handles a reply about `keys` keys from `first` on. A reply that is not for the head of a
    /// lane is a duplicate, and is ignored.
    pub(in crate::client) fn reply(
        &mut self,
        first: BucketId,
        keys: u32,
        ticket: u64,
        outcome: Outcome,
        value: Option<Bytes>,
        actions: &mut Vec<Action>,
    ) {
        // A run can take the reply as a whole only if there is no failure to report.
        let suits_one_lane = keys == 1 || matches!(outcome, Outcome::Done | Outcome::Unchanged);
        if let Some(lane) = self.lanes.get(&first)
            && lane.keys == keys
            && suits_one_lane
        {
            if lane.awaits(ticket) {
                self.end_head(first, outcome, value, actions);
            }
            return;
        }
        // The server has grouped the keys differently, or each key must keep a failure of its own.
        // So split the reply by key.
        let mut start = 0;
        for key in first.key..first.key.saturating_add(keys) {
            let Some(spec) = self.spec(key).filter(|spec| spec.is_small()) else { return };
            let bytes = start..start + spec.layout.bytes();
            start = bytes.end;
            if self.lane_of(key).is_some_and(|(_, lane)| lane.awaits(ticket)) {
                self.isolate(key);
                let part = value
                    .as_ref()
                    .filter(|value| bytes.end <= value.len())
                    .map(|value| value.slice(bytes));
                self.end_head(BucketId::of_key(key), outcome.clone(), part, actions);
            }
        }
    }

    /// Handles the vote of a bucket that has prepared the round of the push at the head of its
    /// lane.
    pub(in crate::client) fn voted(
        &mut self,
        bucket: BucketId,
        ticket: u64,
        vote: Vote,
        actions: &mut Vec<Action>,
    ) {
        if self.lane_of(bucket.key).is_some_and(|(_, lane)| lane.awaits(ticket)) {
            self.isolate(bucket.key);
        }
        if let Some(lane) = self.lanes.get(&bucket).filter(|lane| lane.awaits(ticket))
            && let Some(Queued { op: Some(Operation::Push(push)), ballot, .. }) = lane.queue.front()
        {
            let voter = Voter { shard: lane.shard, bucket, round: push.round };
            self.ballots.voted(*ballot, &lane.spec.key, voter, vote, actions);
        }
    }

    /// Ends the request at the head of a lane: delivers its value, records its failure, and starts
    /// the next request.
    fn end_head(
        &mut self,
        bucket: BucketId,
        outcome: Outcome,
        value: Option<Bytes>,
        actions: &mut Vec<Action>,
    ) {
        let Some(lane) = self.lanes.get_mut(&bucket) else { return };
        let Some(Queued { call, place, piece, op: Some(op), reports, ballot, error, .. }) =
            lane.queue.pop_front()
        else {
            return;
        };
        let spec = lane.spec.clone();
        let bytes = piece.unwrap_or(lane.bytes.clone());
        let (round, wants_value, codec) = match &op {
            Operation::Push(push) => (push.round, push.pull, push.pull_codec),
            Operation::Pull { codec, .. } => (0, outcome != Outcome::Unchanged, *codec),
            Operation::Rows { verb, .. } => (0, verb.reads(), None),
            Operation::Init { .. } | Operation::Remove | Operation::Survey { .. } => {
                (0, false, None)
            }
        };
        if let Some(ballot) = ballot {
            self.ballots.ended(ballot, &spec.key, bucket, &outcome, actions);
        }

        lane.unreported.dropped |= outcome == Outcome::Dropped;
        let mut error =
            error.map(|error| *error).or_else(|| error_of(outcome, &op, &spec.key, round, codec));
        let survey_reply = match (&op, &value) {
            (Operation::Survey { .. }, Some(answer)) => {
                SurveyReply::decode(answer).map(|survey_reply| (bucket.key, survey_reply))
            }
            _ => None,
        };
        let is_scan = matches!(op, Operation::Rows { verb: RowVerb::Scan, .. });
        // Drop the request first, as its gradient may borrow the very memory that the value is
        // about to overwrite.
        drop(op);
        let has_right_size = |value: &Bytes| {
            is_scan || value.len() == compressed_range(bytes.clone(), &spec, codec).len()
        };
        match value.filter(has_right_size) {
            _ if !wants_value => {}
            Some(value) => actions.push(Action::Deliver(
                call,
                Arrival { keys: place..place + lane.keys as usize, bytes, value, codec },
            )),
            None => {
                error = error.or(Some(protocol_error(format_args!(
                    "key {}: a value of the wrong size",
                    spec.key
                ))))
            }
        }
        lane.unreported.error =
            crate::client::merge_errors(lane.unreported.error.take(), error.clone());
        let failure = if reports {
            std::mem::take(&mut lane.unreported)
        } else {
            LaneFailure { error, dropped: false }
        };
        self.settled.push_back(Settled { call, spec, keys: lane.keys, failure, survey_reply });
        lane.start(bucket, &mut self.ticket, &mut self.settled, actions);
    }
}

/// Returns the error, if any, that the caller of `op` gets for `outcome`. `round` is only used for
/// a push, and `codec` is that of the pulled value.
fn error_of(
    outcome: Outcome,
    op: &Operation,
    key: &Key,
    round: u64,
    codec: Option<Codec>,
) -> Option<Error> {
    Some(match (outcome, op) {
        (Outcome::Done | Outcome::Committed(_) | Outcome::Dropped | Outcome::Unchanged, _) => {
            return None;
        }
        (Outcome::NotFinite { worker }, _) => Error::NotFinite { key: key.clone(), round, worker },
        (Outcome::Full { rows, .. }, _) => Error::TableFull { key: key.clone(), rows },
        (Outcome::OutOfRange, _) => Error::OutOfRange { key: key.clone(), codec: codec? },
        (Outcome::Skipped(reason), Operation::Rows { .. }) => {
            Error::Rows { key: key.clone(), reason }
        }
        (Outcome::Skipped(reason), Operation::Init { .. }) => {
            Error::NotCreated { key: key.clone(), reason }
        }
        (Outcome::Skipped(reason), _) => Error::Skipped { key: key.clone(), round, reason },
        (Outcome::Expired(reason), _) => Error::SnapshotGone { reason },
        (Outcome::Rejected(reason), _) => protocol_error(format_args!("key {key}: {reason}")),
    })
}
