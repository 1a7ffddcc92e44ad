//! The `Log` message of `server.proto`.

use std::sync::Arc;

use gradmill_common::optim::Settings;

use crate::cluster::{self as pb, log};
use crate::data::Request;
use crate::data::wire::{
    decode_bucket, decode_outcome, decode_state_slots, encode_bucket, encode_outcome,
    number_optimizer,
};
use crate::log::{Application, Counters, Entry, EntryKind, Payload};
use crate::wire::types::{decode_spec, encode_spec};
use crate::wire::{Result, malformed, required};

pub(crate) fn encode(
    term: u64,
    sequence: u64,
    entry: Entry,
    optimizers: &mut Vec<Arc<Settings>>,
) -> pb::Log {
    let Entry { bucket, keys, kind, payload: Payload { places, values } } = entry;
    let kind = match kind {
        EntryKind::More => log::Kind::More(pb::Empty {}),
        EntryKind::SetRows => log::Kind::SetRows(pb::Empty {}),
        EntryKind::Remove => log::Kind::Remove(pb::Empty {}),
        EntryKind::Create { spec, state_slots, counters: Counters { rounds, step, workers } } => {
            let worker =
                |(committed, outcome)| log::Worker { committed, outcome: encode_outcome(outcome) };
            let (spec, workers) =
                (Some(encode_spec(&spec)), workers.into_iter().map(worker).collect());
            log::Kind::Create(log::Create { spec, state_slots, rounds, step, workers })
        }
        EntryKind::Round { number, ranks, step, bound, outcome, effect } => {
            let outcome = encode_outcome(outcome);
            let mut round =
                log::Round { number, ranks, step, bound, outcome, ..Default::default() };
            if let Some(Application { optimizer, is_lazy }) = effect {
                round.lazy = is_lazy;
                round.update = Some(log::round::Update::Replace(pb::Empty {}));
                if let Some((settings, norm_scale)) = optimizer {
                    let index = number_optimizer(settings, optimizers);
                    (round.update, round.norm_scale) =
                        (Some(log::round::Update::Optimizer(index)), norm_scale);
                }
            }
            log::Kind::Round(round)
        }
        EntryKind::Part { history, tensors, is_first, is_loaded, bound } => {
            log::Kind::Part(log::Part {
                history: serde_json::json!(history).to_string().into(),
                tensors: tensors as u32,
                first: is_first,
                loaded: is_loaded,
                bound,
            })
        }
    };
    pb::Log {
        term,
        sequence,
        bucket: encode_bucket(bucket, keys),
        places,
        values,
        kind: Some(kind),
    }
}

pub(crate) fn decode(message: pb::Log, optimizers: &[Arc<Settings>]) -> Result<Request> {
    let pb::Log { term, sequence, bucket, places, values, kind } = message;
    let kind = match required(kind, "entry")? {
        log::Kind::More(_) => EntryKind::More,
        log::Kind::SetRows(_) => EntryKind::SetRows,
        log::Kind::Remove(_) => EntryKind::Remove,
        log::Kind::Create(log::Create { spec, state_slots, rounds, step, workers }) => {
            let worker = |log::Worker { committed, outcome }| (committed, decode_outcome(outcome));
            EntryKind::Create {
                spec: decode_spec(spec)?,
                state_slots: decode_state_slots(state_slots)?,
                counters: Counters {
                    rounds,
                    step,
                    workers: workers.into_iter().map(worker).collect(),
                },
            }
        }
        log::Kind::Round(log::Round {
            number,
            ranks,
            step,
            bound,
            outcome,
            update,
            norm_scale,
            lazy,
        }) => {
            let optimizer = match update {
                Some(log::round::Update::Optimizer(index)) => Some((
                    required(optimizers.get(index as usize), "optimizer")?.clone(),
                    norm_scale,
                )),
                _ => None,
            };
            let effect = update.map(|_| Application { optimizer, is_lazy: lazy });
            EntryKind::Round {
                number,
                ranks,
                step,
                bound,
                outcome: decode_outcome(outcome),
                effect,
            }
        }
        log::Kind::Part(log::Part { history, tensors, first, loaded, bound }) => EntryKind::Part {
            history: serde_json::from_slice(&history).map_err(malformed)?,
            tensors: tensors as usize,
            is_first: first,
            is_loaded: loaded,
            bound,
        },
    };
    let (bucket, keys) = decode_bucket(bucket)?;
    let entry = Entry { bucket, keys, kind, payload: Payload { places, values } };
    Ok(Request::Log { term, sequence, entry: Box::new(entry) })
}
