//! Queues the pieces of a call on a table, each on the lane of its partition.

use bytes::Bytes;
use gradmill_common::protocol::data::{KeyId, Push, RowVerb, SliceOp};
use gradmill_common::table::PARTITIONS;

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
        let alone = |verb, Piece { partition, first_row, payload }| {
            (
                partition,
                Queued {
                    first_row,
                    ..queued(SliceOp::Rows { verb, payload }, verb != RowVerb::Stage)
                },
            )
        };
        let requests: Vec<_> = match work {
            RowWork::Pull(pieces) => {
                pieces.into_iter().map(|piece| alone(RowVerb::Pull, piece)).collect()
            }
            RowWork::Set(Ok(pieces)) => {
                pieces.into_iter().map(|piece| alone(RowVerb::Set, piece)).collect()
            }
            RowWork::Set(Err(error)) => return self.refuse(call, key, error),
            RowWork::Push(push, pieces) => {
                let (round, group) = self.take_turn(key, &push);
                let Contribution { weight, update, .. } = push;
                let (pieces, error) = match pieces.transpose() {
                    Ok(pieces) => (pieces, None),
                    Err(error) => (None, Some(error)),
                };
                // Every partition has a round, so each gets a push. Its last piece rides in that.
                let mut last = vec![pieces.as_ref().map(|_| Bytes::new()); PARTITIONS];
                let mut requests = Vec::new();
                for pieces in pieces.unwrap_or_default().chunk_by(|a, b| a.partition == b.partition)
                {
                    if let [staged @ .., final_piece] = pieces {
                        requests.extend(
                            staged.iter().map(|piece| alone(RowVerb::Stage, piece.clone())),
                        );
                        last[final_piece.partition] = Some(final_piece.payload.clone());
                    }
                }
                requests.extend(last.into_iter().enumerate().map(|(partition, gradient)| {
                    let push =
                        Push { round, gradient, weight, update: update.clone(), pull: false };
                    (
                        partition,
                        Queued {
                            group,
                            error: error.clone(),
                            ..queued(SliceOp::Push(push), false)
                        },
                    )
                }));
                requests
            }
        };
        self.enqueue_each(key, actions, |_| requests)
    }

    fn refuse(&mut self, call: CallId, key: KeyId, error: gradmill_common::Error) -> usize {
        let Some(lanes) = self.keys.get(&key) else { return 0 };
        let trouble = Trouble { error: Some(error), dropped: false };
        self.settled.push_back(Settled { call, spec: lanes.spec.clone(), trouble });
        1
    }
}
