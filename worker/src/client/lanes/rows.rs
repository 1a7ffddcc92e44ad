//! Queues the pieces of a call on rows, each on the lane of its bucket.

use bytes::Bytes;
use gradmill_common::Error;
use gradmill_proto::data::{BucketId, Form, KeyId, Operation, Push, RowVerb, Update, When};

use super::lane::Queued;
use super::{LaneFailure, Lanes, Settled};
use crate::client::{Action, CallId, Contribution, Piece, RowItem, RowWork};

impl Lanes {
    /// Queues one key's work on rows, and returns the number of parts. `place` is the item's index
    /// in its call.
    pub(in crate::client) fn rows(
        &mut self,
        call: CallId,
        place: usize,
        RowItem { key, priority, work }: RowItem,
        when: When,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.isolate(key);
        let queued =
            |op, reports| Queued { place, priority, ..Queued::plain(call, Some(op), reports) };
        let mut magnitude = 0.0;
        let (verb, pieces) = match work {
            RowWork::Plain(RowVerb::Delete, pieces) if self.repeats_setup => {
                (RowVerb::DeleteInSetup, pieces)
            }
            RowWork::Plain(verb, pieces) => (verb, pieces),
            RowWork::Set(Ok(mut pieces)) => {
                let payloads = || pieces.iter().map(|piece| piece.payload.clone()).collect();
                // If the buckets share a bound on the rows, each must hear the magnitude, so those
                // without rows get an empty piece.
                if let Some(largest) = self.magnitude(key, &Update::Replace, Form::Rows, payloads) {
                    magnitude = largest.get();
                    let buckets = self.spec(key).map_or(0, |spec| spec.buckets(self.num_shards));
                    let others = (0..buckets)
                        .filter(|&bucket| pieces.iter().all(|piece| piece.bucket != bucket));
                    let empty = |bucket| Piece { bucket, bytes: 0..0, payload: Bytes::new() };
                    pieces.extend(Vec::from_iter(others.map(empty)));
                }
                (if self.repeats_setup { RowVerb::SetInSetup } else { RowVerb::Set }, pieces)
            }
            RowWork::Set(Err(error)) => return self.refuse(call, key, error),
            RowWork::Push(push, pieces) => {
                let (round, ballot) = self.take_turn(key, &push);
                let Contribution { weight, step, update, .. } = push;
                let error =
                    pieces.as_ref().and_then(|pieces| pieces.as_ref().err()).cloned().map(Box::new);
                let pieces = pieces.and_then(Result::ok);
                let payloads =
                    || pieces.iter().flatten().map(|piece| piece.payload.clone()).collect();
                let magnitude = self.magnitude(key, &update, Form::Rows, payloads);
                // Every bucket takes part in the round, so each gets a push, with rows or without.
                let mut pieces = pieces.map(|pieces| pieces.into_iter().peekable());
                return self.enqueue(key, actions, |index, _| {
                    let piece =
                        pieces.as_mut().map(|pieces| pieces.next_if(|piece| piece.bucket == index));
                    let push = Push {
                        round,
                        step,
                        position: None,
                        gradient: piece
                            .map(|piece| piece.map(|piece| piece.payload).unwrap_or_default()),
                        form: Form::Rows,
                        magnitude: magnitude.clone(),
                        weight,
                        update: update.clone(),
                        pull: false,
                        pull_codec: None,
                    };
                    Queued { ballot, error: error.clone(), ..queued(Operation::Push(push), false) }
                });
            }
        };
        let when = self.when_repeating(when);
        let mut parts = 0;
        for Piece { bucket, bytes, payload } in pieces {
            let bucket = BucketId { key, index: bucket as u32 };
            if let Some(lane) = self.lanes.get_mut(&bucket) {
                let when = if verb.reads() { lane.when_rewound(&when) } else { When::Now };
                let queued = Queued {
                    piece: Some(bytes),
                    ..queued(Operation::Rows { verb, payload, magnitude, when }, true)
                };
                lane.push(bucket, queued, &mut self.ticket, &mut self.settled, actions);
                parts += 1;
            }
        }
        parts
    }

    /// Settles an item at once with `error`, without sending anything. Returns the number of parts.
    fn refuse(&mut self, call: CallId, key: KeyId, error: Error) -> usize {
        let Some(spec) = self.specs.get(&key).cloned() else { return 0 };
        let failure = LaneFailure { error: Some(error), dropped: false };
        self.settled.push_back(Settled { call, spec, keys: 1, failure, survey_reply: None });
        1
    }
}
