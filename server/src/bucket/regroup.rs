//! Joins small keys that are pushed together into one bucket, and takes them apart again.
//!
//! No verb tells the servers which keys belong together, and every verb works on any key at any time. So
//! a bucket of several keys is only ever a faster form of the same keys by themselves: it forms when a
//! push names them all and they are in the same state, and splits when anything would set them apart.

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::{Error, Result};
use gradmill_proto::data::BucketId;

use super::value::Value;
use super::{Bucket, Closed, Context, Member, Stage};
use crate::dense::Dense;
use crate::work::{Closing, Work};

/// A bucket that splits within so many rounds has not paid for its copies.
const SHORT_LIFE: u64 = 8;
const LONGEST_PAUSE: u64 = 1024;

/// Keeps keys that never stay together from being joined in every round.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Backoff {
    /// The bucket's count of updates when it was made.
    since: u64,
    /// The rounds from then that its key stays by itself. Each short life doubles it.
    pause: u64,
}

impl Bucket {
    /// Whether its next round would be the same as that of `first`, and nothing is under way at either.
    fn is_level_with(&self, first: &Self) -> bool {
        let state = |bucket: &Self| {
            (
                bucket.open.number,
                bucket.step_offset,
                bucket.is_loaded,
                bucket.previous.is_some(),
                bucket.last_step,
                bucket.spec().key.is_transient(),
            )
        };
        self.exists()
            && self.num_keys() == 1
            && self.open.is_empty()
            && self.closed.is_empty()
            && self.steps.is_empty()
            && self.step_work == 0
            && self.updates >= self.backoff.since + self.backoff.pause
            && self.spec().may_join(first.spec())
            && state(self) == state(first)
            && self.workers.is_level_with(&first.workers)
    }

    /// One bucket in the place of some with consecutive keys, if they can be joined now.
    pub(crate) fn join(parts: &[&Self], context: &Context) -> Option<Self> {
        let first = *parts.first()?;
        let keys = first.id.key..parts.last()?.keys().end;
        let may_join = parts.iter().all(|part| part.is_level_with(first))
            && parts.iter().map(|part| part.store.bytes()).sum::<usize>() <= SLICE_BYTES
            && context.attendance.iter().all(|attendance| attendance.is_uniform(keys.clone()));
        let stores = may_join.then(|| {
            parts.iter().map(|part| part.store.as_dense()).collect::<Option<Vec<_>>>()
        })??;
        // If there is no memory for the copy, the keys stay as they are.
        let mut joined =
            Self::empty(first.id, Dense::join(&stores).ok()??.into(), first.state_slots);
        joined.take_state_of(first);
        joined.members.clear();
        for part in parts {
            let start = joined.members.last().map_or(0, |last| last.bytes.end);
            joined.members.push(Member {
                spec: part.members[0].spec.clone(),
                bytes: start..start + part.store.bytes(),
            });
            joined.workers.merge(&part.workers);
            joined.counted_as = joined.counted_as.max(part.counted_as);
        }
        let concatenate = |value: fn(&Self) -> &Option<Value>| {
            let values = parts
                .iter()
                .map(|part| Some(&value(part).as_ref()?.exact[..]))
                .collect::<Option<Vec<_>>>()?;
            Some(Value::new(Bytes::from(values.concat()), first.spec().layout.dtype()))
        };
        (joined.value, joined.previous) =
            (concatenate(|part| &part.value), concatenate(|part| &part.previous));
        joined.backoff = Backoff { since: joined.updates, ..first.backoff };
        Some(joined)
    }

    /// Whether the store has none of its work.
    pub(crate) fn can_split(&self) -> bool {
        self.step_work == 0 && self.closed.iter().all(|closed| closed.stage == Stage::NeedsSplit)
    }

    /// A bucket for each of its keys, with its part of every push. They go on where this one has stopped.
    pub(crate) fn split(&self, context: &mut Context) -> Result<Vec<Self>> {
        let specs = self.members.iter().map(|member| &member.spec);
        let stores = self.store.as_dense().ok_or(Error::Uninitialized)?.split(specs)?;
        let pause = match self.updates < self.backoff.since + SHORT_LIFE {
            true => (2 * self.backoff.pause + 1).min(LONGEST_PAUSE),
            false => 0,
        };
        let part = |((key, store), Member { bytes, .. }): ((_, Dense), &Member)| {
            let mut part = Self::empty(BucketId::of_key(key), store.into(), self.state_slots);
            part.take_state_of(self);
            [part.value, part.previous] = [&self.value, &self.previous]
                .map(|value| Some(value.as_ref()?.part(bytes.clone())));
            (part.open, part.backoff) =
                (self.open.part(bytes), Backoff { since: self.updates, pause });
            part.steps.extend(self.steps.iter().map(|(&series, step)| (series, step.part(bytes))));
            for closed in &self.closed {
                let slice = |mut closing: Closing| {
                    closing
                        .addends
                        .iter_mut()
                        .for_each(|addend| addend.bytes = addend.bytes.slice(bytes.clone()));
                    closing
                };
                if let Some(closing) = closed.retained.clone() {
                    part.compute(Work::ending(closed.id, closing.map(slice)), context);
                }
                part.closed.push(Closed {
                    stage: Stage::Computing,
                    retained: None,
                    ..closed.clone()
                });
            }
            part
        };
        Ok(self.keys().zip(stores).zip(&self.members).map(part).collect())
    }

    fn take_state_of(&mut self, other: &Self) {
        (self.workers, self.open.number) = (other.workers.clone(), other.open.number);
        (self.step_offset, self.is_loaded, self.last_step) =
            (other.step_offset, other.is_loaded, other.last_step);
        (self.next_round_id, self.updates, self.counted_as) =
            (other.next_round_id, other.updates, other.counted_as);
    }
}
