//! Queues the pieces of a call on rows, each on the lane of its slice or partition.

use gradmill_common::protocol::data::{Form, KeyId, Push, RowVerb, SliceOp};

use super::{Lanes, Queued, Settled, Trouble};
use crate::client::{Action, CallId, Contribution, Piece, RowItem, RowWork};

impl Lanes {
    /// Returns the number of requests.
    pub(in crate::client) fn rows(
        &mut self,
        call: CallId,
        position: usize,
        RowItem { key, work }: RowItem,
        priority: i32,
        actions: &mut Vec<Action>,
    ) -> usize {
        let queued = |op, reports| Queued {
            item: position,
            priority,
            ..Queued::plain(call, Some(op), reports)
        };
        let alone = |verb, Piece { slice, bytes, payload }| {
            (slice, Queued { piece: Some(bytes), ..queued(SliceOp::Rows { verb, payload }, true) })
        };
        let requests: Vec<_> = match work {
            RowWork::Pull(pieces) => {
                pieces.into_iter().map(|piece| alone(RowVerb::Pull, piece)).collect()
            }
            RowWork::Set(Ok(pieces)) => {
                let verb = if self.repeats_setup { RowVerb::Seed } else { RowVerb::Set };
                pieces.into_iter().map(|piece| alone(verb, piece)).collect()
            }
            RowWork::Set(Err(error)) => return self.refuse(call, key, error),
            RowWork::Push(push, pieces) => {
                let (round, group) = self.take_turn(key, &push);
                let Contribution { weight, step, update, .. } = push;
                let (pieces, error) = match pieces.transpose() {
                    Ok(pieces) => (pieces, None),
                    Err(error) => (None, Some(error)),
                };
                // Every slice has a round, so each gets a push. Its last piece rides in that.
                let slices = self.keys.get(&key).map_or(0, |key| key.lanes.len());
                let mut payloads = vec![Vec::new(); slices];
                let abstains = pieces.is_none();
                for piece in pieces.unwrap_or_default() {
                    payloads[piece.slice].push(piece.payload);
                }
                Vec::from_iter(payloads.into_iter().enumerate().map(|(slice, mut staged)| {
                    let gradient = (!abstains).then(|| staged.pop().unwrap_or_default());
                    let push = Push {
                        round,
                        step,
                        position: None,
                        gradient,
                        form: Form::Rows,
                        weight,
                        update: update.clone(),
                        pull: false,
                        pull_codec: None,
                    };
                    (
                        slice,
                        Queued {
                            staged,
                            group,
                            error: error.clone(),
                            ..queued(SliceOp::Push(push), false)
                        },
                    )
                }))
            }
        };
        self.enqueue_each(key, actions, |_| requests)
    }

    fn refuse(&mut self, call: CallId, key: KeyId, error: gradmill_common::Error) -> usize {
        let Some(lanes) = self.keys.get(&key) else { return 0 };
        let trouble = Trouble { error: Some(error), dropped: false };
        self.settled.push_back(Settled { call, spec: lanes.spec.clone(), trouble, turn: None });
        1
    }
}
