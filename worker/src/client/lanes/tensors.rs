//! Queues a push or pull of whole tensors, with a request on the lane of each of their buckets.

use std::ops::Range;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::key::KeySpec;
use gradmill_proto::data::{Form, KeyId, Operation, Push, Update, When};
use gradmill_proto::magnitude::Magnitude;

use super::Lanes;
use super::lane::Queued;
use crate::client::{Action, CallId, Contribution, Item};

impl Lanes {
    /// Queues one item of an exchange, and returns the number of parts. `place` is the index of the
    /// item's first key among the keys of the call. `when` applies only to a pull without a push.
    pub(in crate::client) fn exchange(
        &mut self,
        call: CallId,
        place: usize,
        item: Item,
        when: When,
        actions: &mut Vec<Action>,
    ) -> usize {
        let has_error = item.push.as_ref().is_some_and(|push| push.gradient.is_err());
        if item.keys > 1 && (has_error || !self.join(item.key, item.keys)) {
            return self.exchange_each(call, place, item, when, actions);
        }
        if item.keys == 1 {
            self.isolate(item.key);
        }
        let Item { key, priority, push, pull, pull_codec, .. } = item;
        let queued = |op| Queued { place, priority, ..Queued::plain(call, Some(op), pull) };
        let Some(push) = push else {
            let when = self.when_repeating(when);
            return self.enqueue(key, actions, |_, lane| {
                queued(Operation::Pull { codec: pull_codec, when: lane.when_rewound(&when) })
            });
        };
        let (round, ballot) = self.take_turn(key, &push);
        let Contribution { gradient, codec, weight, step, position, update, .. } = push;
        let form = Form::dense(codec);
        let error = gradient.as_ref().err().cloned().map(Box::new);
        let gradient = gradient.unwrap_or_default();
        let magnitude = gradient
            .as_ref()
            .and_then(|all| self.magnitude(key, &update, form, || vec![all.clone()]));
        self.enqueue(key, actions, |_, lane| {
            let gradient = gradient
                .as_ref()
                .map(|all| all.slice(compressed_range(lane.bytes.clone(), &lane.spec, codec)));
            let magnitude = magnitude.clone();
            let update = update.clone();
            let push = Push {
                round,
                step,
                position,
                gradient,
                form,
                magnitude,
                weight,
                update,
                pull,
                pull_codec,
            };
            Queued { ballot, error: error.clone(), ..queued(Operation::Push(push)) }
        })
    }

    /// Queues each key of a run by itself, for when the keys cannot share a lane.
    fn exchange_each(
        &mut self,
        call: CallId,
        place: usize,
        item: Item,
        when: When,
        actions: &mut Vec<Action>,
    ) -> usize {
        let mut start = 0;
        let mut parts = 0;
        for offset in 0..item.keys {
            let mut part = Item { key: item.key + offset, keys: 1, ..item.clone() };
            let bytes = start..start + self.spec(part.key).map_or(0, |spec| spec.layout.bytes());
            start = bytes.end;
            if let Some(Contribution { gradient: Ok(Some(gradient)), .. }) = &mut part.push {
                *gradient = gradient.slice(bytes);
            }
            parts += self.exchange(call, place + offset as usize, part, when.clone(), actions);
        }
        parts
    }

    /// Returns the largest magnitude in all `payloads` of a push, from which the key's buckets each
    /// reach the same verdict on the round. Returns `None` if they do not need it: the key has one
    /// bucket, or it is no table and the update is a plain replacement.
    pub(super) fn magnitude(
        &self,
        key: KeyId,
        update: &Update,
        form: Form,
        payloads: impl FnOnce() -> Vec<Bytes>,
    ) -> Option<Magnitude> {
        let spec = self.specs.get(&key).filter(|spec| spec.buckets(self.num_shards) > 1)?;
        // A table keeps a bound on its rows even while it has no optimizer.
        (spec.is_table() || matches!(update, Update::Optimizer(_) | Update::Default))
            .then(|| Magnitude::of(spec.clone(), form, payloads()))
    }
}

/// Returns the range that a slice's `bytes` take up once the key is compressed with `codec`.
pub(super) fn compressed_range(
    bytes: Range<usize>,
    spec: &KeySpec,
    codec: Option<Codec>,
) -> Range<usize> {
    let size = spec.layout.dtype().size();
    codec.map_or(bytes.clone(), |codec| {
        codec.bytes(bytes.start / size)..codec.bytes(bytes.end / size)
    })
}
