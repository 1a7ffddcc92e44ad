//! Joins small keys that are pushed together into one bucket, and splits that bucket again.
//!
//! Workers never tell the servers which keys belong together, and may use any key by itself at any
//! time. So a bucket of several keys is only an optimization, and behaves exactly as its keys would
//! alone. It forms when a push names all the keys and they are in the same state, and it splits
//! whenever their states would come to differ.

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::{Error, Result};
use gradmill_proto::data::BucketId;

use super::value::Value;
use super::{Bucket, ClosedRound, Context, MemberKey, Stage};
use crate::dense::Dense;
use crate::work::{Closing, Work};

/// A joined bucket that splits within this many updates has not repaid the cost of its copies.
const SHORT_LIFE: u64 = 8;
/// The most updates for which a key stays alone after a split.
const LONGEST_PAUSE: u64 = 1024;

/// Keeps keys that never stay together from being joined in every round.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Backoff {
    /// The bucket's count of updates when it was joined or split.
    since: u64,
    /// For how many updates after `since` the key may not be joined. Each short life doubles this.
    pause: u64,
}

impl Bucket {
    /// Whether this bucket can be joined with `first`: it is idle and past its backoff, and its
    /// next round would be the same as that of `first`.
    fn can_join(&self, first: &Self) -> bool {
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
            && self.workers.has_same_state_as(&first.workers)
    }

    /// Returns one bucket that replaces `parts`, which have consecutive keys, or `None` if they
    /// cannot be joined now.
    pub(crate) fn join(parts: &[&Self], context: &Context) -> Option<Self> {
        let first = *parts.first()?;
        let keys = first.id.key..parts.last()?.keys().end;
        let may_join = parts.iter().all(|part| part.can_join(first))
            && parts.iter().map(|part| part.store.bytes()).sum::<usize>() <= SLICE_BYTES
            && context.attendance.iter().all(|attendance| attendance.is_uniform(keys.clone()));
        if !may_join {
            return None;
        }
        let stores = parts.iter().map(|part| part.store.as_dense()).collect::<Option<Vec<_>>>()?;
        // If there is no memory for the copy, the keys stay as they are.
        let store = Dense::join(&stores).ok().flatten()?;
        let mut joined = Self::empty(first.id, store.into(), first.state_slots);
        joined.take_state_of(first);
        joined.members.clear();
        for part in parts {
            let start = joined.members.last().map_or(0, |last| last.bytes.end);
            joined.members.push(MemberKey {
                spec: part.members[0].spec.clone(),
                bytes: start..start + part.store.bytes(),
            });
            joined.workers.merge(&part.workers);
            joined.meter_count = joined.meter_count.max(part.meter_count);
        }
        let concatenate = |value: fn(&Self) -> &Option<Value>| {
            let values = parts
                .iter()
                .map(|part| Some(&value(part).as_ref()?.exact[..]))
                .collect::<Option<Vec<_>>>()?;
            Some(Value::new(Bytes::from(values.concat()), first.spec().layout.dtype()))
        };
        joined.value = concatenate(|part| &part.value);
        joined.previous = concatenate(|part| &part.previous);
        joined.backoff = Backoff { since: joined.updates, ..first.backoff };
        Some(joined)
    }

    /// Whether the store is idle, so that the bucket can be split now.
    pub(crate) fn can_split(&self) -> bool {
        self.step_work == 0 && self.closed.iter().all(|closed| closed.stage == Stage::NeedsSplit)
    }

    /// Returns a bucket for each key, with that key's part of every push. The new buckets continue
    /// this one's rounds and steps.
    pub(crate) fn split(&self, context: &mut Context) -> Result<Vec<Self>> {
        let specs = self.members.iter().map(|member| &member.spec);
        let stores = self.store.as_dense().ok_or(Error::Uninitialized)?.split(specs)?;
        let pause = if self.updates < self.backoff.since + SHORT_LIFE {
            (2 * self.backoff.pause + 1).min(LONGEST_PAUSE)
        } else {
            0
        };
        let part = |((key, store), MemberKey { bytes, .. }): ((_, Dense), &MemberKey)| {
            let mut part = Self::empty(BucketId::of_key(key), store.into(), self.state_slots);
            part.take_state_of(self);
            part.value = self.value.as_ref().map(|value| value.narrow(bytes.clone()));
            part.previous = self.previous.as_ref().map(|value| value.narrow(bytes.clone()));
            part.open = self.open.narrow(bytes);
            part.backoff = Backoff { since: self.updates, pause };
            part.steps
                .extend(self.steps.iter().map(|(&series, step)| (series, step.narrow(bytes))));
            for closed in &self.closed {
                let slice = |mut closing: Closing| {
                    for addend in &mut closing.addends {
                        addend.bytes = addend.bytes.slice(bytes.clone());
                    }
                    closing
                };
                if let Some(closing) = closed.retained.clone() {
                    part.compute(Work::ending(closed.id, closing.map(slice)), context);
                }
                part.closed.push(ClosedRound {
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
        self.workers = other.workers.clone();
        self.open.number = other.open.number;
        self.step_offset = other.step_offset;
        self.is_loaded = other.is_loaded;
        self.last_step = other.last_step;
        self.next_round_id = other.next_round_id;
        self.updates = other.updates;
        self.meter_count = other.meter_count;
    }
}
