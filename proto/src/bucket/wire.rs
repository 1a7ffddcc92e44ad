//! Converts the messages of `bucket.proto`.

use std::sync::Arc;

use gradmill_common::codec::Codec;
use gradmill_common::key::{KeyId, MAX_BUCKET_KEYS};
use gradmill_common::optim::{Settings, UpdateScalars};

use super::{BucketId, Commit, Form, Outcome, Update};
use crate::cluster::{self as pb, form, outcome, update};
use crate::wire::types::enumeration;
use crate::wire::{Result, malformed, required};

/// The optimizer settings of one message. Its updates refer to them by index, so that a series of
/// updates with equal settings sends them only once.
#[derive(Default)]
pub(crate) struct Optimizers(Vec<Arc<Settings>>);

impl Optimizers {
    pub(crate) fn from_list(list: Vec<pb::Optimizer>) -> Result<Self> {
        list.into_iter().map(|each| each.try_into().map(Arc::new)).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn into_list(self) -> Vec<pb::Optimizer> {
        self.0.iter().map(|settings| (**settings).into()).collect()
    }

    pub(crate) fn encode(&mut self, update: Update) -> pb::Update {
        let kind = match update {
            Update::Default => update::Kind::Default(pb::Empty {}),
            Update::Replace => update::Kind::Replace(pb::Empty {}),
            Update::Broadcast => update::Kind::Broadcast(pb::Empty {}),
            Update::Optimizer(settings) => {
                if self.0.last() != Some(&settings) {
                    self.0.push(settings);
                }
                update::Kind::Optimizer(self.0.len() as u32 - 1)
            }
        };
        pb::Update { kind: Some(kind) }
    }

    pub(crate) fn decode(&self, update: pb::Update) -> Result<Update> {
        Ok(match required(update.kind, "update")? {
            update::Kind::Default(_) => Update::Default,
            update::Kind::Replace(_) => Update::Replace,
            update::Kind::Broadcast(_) => Update::Broadcast,
            update::Kind::Optimizer(index) => {
                Update::Optimizer(required(self.0.get(index as usize), "optimizer")?.clone())
            }
        })
    }
}

enumeration!(
    encode_some_codec,
    decode_some_codec,
    Codec,
    pb::Codec,
    [Fp16 = Fp16, Bf16 = Bf16, Int8 = Int8, TwoBit = TwoBit, OneBit = OneBit]
);

pub(crate) fn encode_codec(codec: Option<Codec>) -> i32 {
    codec.map_or(0, encode_some_codec)
}

/// Refuses codecs that keep a residual, which only pushes may use.
pub(crate) fn decode_pull_codec(number: i32) -> Result<Option<Codec>> {
    if number == 0 {
        return Ok(None);
    }
    let codec = decode_some_codec(number)?;
    if codec.has_residual() {
        return Err(malformed(format_args!("a pull as {codec}")));
    }
    Ok(Some(codec))
}

pub(crate) fn encode_form(form: Form) -> Option<pb::Form> {
    let kind = match form {
        Form::Dense => return None,
        Form::Rows => form::Kind::Rows(pb::Empty {}),
        Form::Coded(codec) => form::Kind::Codec(encode_some_codec(codec)),
    };
    Some(pb::Form { kind: Some(kind) })
}

pub(crate) fn decode_form(form: Option<pb::Form>) -> Result<Form> {
    Ok(match form.and_then(|form| form.kind) {
        None => Form::Dense,
        Some(form::Kind::Rows(_)) => Form::Rows,
        Some(form::Kind::Codec(codec)) => Form::Coded(decode_some_codec(codec)?),
    })
}

pub(crate) fn encode_bucket(BucketId { key, index }: BucketId, keys: u32) -> Option<pb::Bucket> {
    Some(pb::Bucket { key, index, more_keys: keys - 1 })
}

/// Returns the bucket's id, and the number of its keys.
pub(crate) fn decode_bucket(bucket: Option<pb::Bucket>) -> Result<(BucketId, u32)> {
    let pb::Bucket { key, index, more_keys } = required(bucket, "bucket")?;
    let is_run = index == 0 && (more_keys as usize) < MAX_BUCKET_KEYS;
    if (more_keys == 0 || is_run) && key < KeyId::MAX - more_keys {
        Ok((BucketId { key, index }, more_keys + 1))
    } else {
        Err(malformed("no bucket has those keys"))
    }
}

pub(crate) fn decode_state_slots(slots: u32) -> Result<u32> {
    if slots as usize > UpdateScalars::MAX_STATE_SLOTS {
        return Err(malformed(format_args!("no optimizer has {slots} tensors of state")));
    }
    Ok(slots)
}

/// Refuses negative numbers and NaN.
pub(crate) fn decode_magnitude(magnitude: f64) -> Result<f64> {
    if magnitude >= 0.0 {
        Ok(magnitude)
    } else {
        Err(malformed(format_args!("{magnitude} is no magnitude")))
    }
}

pub(crate) fn encode_outcome(outcome: Outcome) -> Option<pb::Outcome> {
    let kind = match outcome {
        Outcome::Done => return None,
        Outcome::Committed(Commit { scale, bound }) => {
            outcome::Kind::Committed(outcome::Committed { scale, bound })
        }
        Outcome::Full { rows, commit } => outcome::Kind::Full(outcome::Full {
            rows,
            committed: commit.map(|Commit { scale, bound }| outcome::Committed { scale, bound }),
        }),
        Outcome::OutOfRange => outcome::Kind::OutOfRange(pb::Empty {}),
        Outcome::Expired(reason) => outcome::Kind::Expired(reason),
        Outcome::Unchanged => outcome::Kind::Unchanged(pb::Empty {}),
        Outcome::Dropped => outcome::Kind::Dropped(pb::Empty {}),
        Outcome::NotFinite { worker } => {
            outcome::Kind::NotFinite(outcome::NotFinite { rank: worker })
        }
        Outcome::Skipped(reason) => outcome::Kind::Skipped(reason),
        Outcome::Rejected(reason) => outcome::Kind::Rejected(reason),
    };
    Some(pb::Outcome { kind: Some(kind) })
}

pub(crate) fn decode_outcome(outcome: Option<pb::Outcome>) -> Outcome {
    match outcome.and_then(|outcome| outcome.kind) {
        None => Outcome::Done,
        Some(outcome::Kind::Committed(outcome::Committed { scale, bound })) => {
            Outcome::Committed(Commit { scale, bound })
        }
        Some(outcome::Kind::Full(outcome::Full { rows, committed })) => Outcome::Full {
            rows,
            commit: committed.map(|outcome::Committed { scale, bound }| Commit { scale, bound }),
        },
        Some(outcome::Kind::OutOfRange(_)) => Outcome::OutOfRange,
        Some(outcome::Kind::Expired(reason)) => Outcome::Expired(reason),
        Some(outcome::Kind::Unchanged(_)) => Outcome::Unchanged,
        Some(outcome::Kind::Dropped(_)) => Outcome::Dropped,
        Some(outcome::Kind::NotFinite(culprit)) => Outcome::NotFinite { worker: culprit.rank },
        Some(outcome::Kind::Skipped(reason)) => Outcome::Skipped(reason),
        Some(outcome::Kind::Rejected(reason)) => Outcome::Rejected(reason),
    }
}
