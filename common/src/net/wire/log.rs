//! The `Log` message of `server.proto`.

use std::sync::Arc;

use gradmill_proto::cluster::{self as pb, log};

use super::data::{
    decode_outcome, decode_slice, decode_state_slots, encode_outcome, encode_slice,
    number_optimizer,
};
use super::types::{decode_spec, encode_spec};
use super::{Result, malformed, required};
use crate::optim::Settings;
use crate::protocol::data::Request;
use crate::protocol::log::{Application, Counters, Entry, EntryKind, Payload};

pub(super) fn encode(
    term: u64,
    sequence: u64,
    entry: Entry,
    optimizers: &mut Vec<Arc<Settings>>,
) -> pb::Log {
    let Entry { slice, kind, payload: Payload { places, values } } = entry;
    let kind = match kind {
        EntryKind::More => log::Kind::More(pb::Empty {}),
        EntryKind::SetRows => log::Kind::SetRows(pb::Empty {}),
        EntryKind::Remove => log::Kind::Remove(pb::Empty {}),
        EntryKind::Create { spec, state_slots, counters: Counters { rounds, step, seats } } => {
            let seat =
                |(committed, outcome)| log::Seat { committed, outcome: encode_outcome(outcome) };
            let (spec, seats) = (Some(encode_spec(&spec)), seats.into_iter().map(seat).collect());
            log::Kind::Create(log::Create { spec, state_slots, rounds, step, seats })
        }
        EntryKind::Round { number, ranks, step, outcome, effect } => {
            let outcome = encode_outcome(outcome);
            let mut round = log::Round { number, ranks, step, outcome, ..Default::default() };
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
        EntryKind::Part { history, tensors, is_first, is_loaded } => log::Kind::Part(log::Part {
            history: serde_json::json!(history).to_string().into(),
            tensors: tensors as u32,
            first: is_first,
            loaded: is_loaded,
        }),
    };
    pb::Log { term, sequence, slice: encode_slice(slice), places, values, kind: Some(kind) }
}

pub(super) fn decode(message: pb::Log, optimizers: &[Arc<Settings>]) -> Result<Request> {
    let pb::Log { term, sequence, slice, places, values, kind } = message;
    let kind = match required(kind, "entry")? {
        log::Kind::More(_) => EntryKind::More,
        log::Kind::SetRows(_) => EntryKind::SetRows,
        log::Kind::Remove(_) => EntryKind::Remove,
        log::Kind::Create(log::Create { spec, state_slots, rounds, step, seats }) => {
            let seat = |log::Seat { committed, outcome }| (committed, decode_outcome(outcome));
            EntryKind::Create {
                spec: decode_spec(spec)?,
                state_slots: decode_state_slots(state_slots)?,
                counters: Counters { rounds, step, seats: seats.into_iter().map(seat).collect() },
            }
        }
        log::Kind::Round(log::Round { number, ranks, step, outcome, update, norm_scale, lazy }) => {
            let optimizer = match update {
                Some(log::round::Update::Optimizer(index)) => Some((
                    required(optimizers.get(index as usize), "optimizer")?.clone(),
                    norm_scale,
                )),
                _ => None,
            };
            let effect = update.map(|_| Application { optimizer, is_lazy: lazy });
            EntryKind::Round { number, ranks, step, outcome: decode_outcome(outcome), effect }
        }
        log::Kind::Part(log::Part { history, tensors, first, loaded }) => EntryKind::Part {
            history: serde_json::from_slice(&history).map_err(malformed)?,
            tensors: tensors as usize,
            is_first: first,
            is_loaded: loaded,
        },
    };
    let entry = Entry { slice: decode_slice(slice)?, kind, payload: Payload { places, values } };
    Ok(Request::Log { term, sequence, entry: Box::new(entry) })
}
