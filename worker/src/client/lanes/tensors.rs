//! Queues a push or pull of a whole tensor, with a request on the lane of each slice.

use gradmill_common::protocol::data::{Form, Push, SliceOp};

use super::{Lanes, Queued, coded};
use crate::client::{Action, CallId, Contribution, Item};

impl Lanes {
    /// Returns the number of slices.
    pub(in crate::client) fn exchange(
        &mut self,
        call: CallId,
        place: usize,
        item: Item,
        priority: i32,
        actions: &mut Vec<Action>,
    ) -> usize {
        let queued = |op, group, error| Queued {
            item: place,
            priority,
            group,
            error,
            ..Queued::plain(call, Some(op), item.pull)
        };
        let Some(push) = item.push else {
            let before =
                self.keys.get(&item.key).filter(|key| key.is_rewound).map(|key| key.pushes);
            return self.enqueue(item.key, actions, |_, _| {
                queued(SliceOp::Pull { codec: item.pull_codec, before }, None, None)
            });
        };
        let (round, group) = self.take_turn(item.key, &push);
        let Contribution { gradient, codec, weight, step, position, update, .. } = push;
        self.enqueue(item.key, actions, |spec, index| {
            let slice = gradient
                .as_ref()
                .ok()
                .and_then(Option::as_ref)
                .map(|all| all.slice(coded(spec.slice_bytes(index), spec, codec)));
            let push = Push {
                round,
                step,
                position,
                gradient: slice,
                form: Form::dense(codec),
                weight,
                update: update.clone(),
                pull: item.pull,
                pull_codec: item.pull_codec,
            };
            queued(SliceOp::Push(push), group, gradient.as_ref().err().cloned())
        })
    }
}
