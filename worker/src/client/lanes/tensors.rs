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
    /// `place` is that of the item's first key among the keys of the call, and `when` is for a pull alone.
    /// Returns the number of parts.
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
        let (form, error) = (Form::dense(codec), gradient.as_ref().err().cloned().map(Box::new));
        let gradient = gradient.unwrap_or_default();
        let magnitude = gradient
            .as_ref()
            .and_then(|all| self.magnitude(key, &update, form, || vec![all.clone()]));
        self.enqueue(key, actions, |_, lane| {
            let gradient = gradient
                .as_ref()
                .map(|all| all.slice(coded(lane.bytes.clone(), &lane.spec, codec)));
            let (magnitude, update) = (magnitude.clone(), update.clone());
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

    /// Queues each key of a run by itself.
    fn exchange_each(
        &mut self,
        call: CallId,
        place: usize,
        item: Item,
        when: When,
        actions: &mut Vec<Action>,
    ) -> usize {
        let (mut start, mut parts) = (0, 0);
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

    /// What a push of `payloads` tells each bucket of a key about the others, if they need to know.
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

/// Where a slice's bytes lie once the key is compressed.
pub(super) fn coded(bytes: Range<usize>, spec: &KeySpec, codec: Option<Codec>) -> Range<usize> {
    let size = spec.layout.dtype().size();
    codec.map_or(bytes.clone(), |codec| {
        codec.bytes(bytes.start / size)..codec.bytes(bytes.end / size)
    })
}
