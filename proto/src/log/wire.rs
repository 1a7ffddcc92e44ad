//! Converts the `Log` message of `server.proto`.

use crate::bucket::Update;
use crate::bucket::wire::{
    Optimizers, decode_bucket, decode_outcome, decode_state_slots, encode_bucket, encode_outcome,
};
use crate::cluster::{self as pb, log, parts_entry, step_entry};
use crate::log::{
    Applied, Counters, Effect, Entry, EntryKind, PartsEntry, Payload, SeriesProgress, StepEntry,
    SumInfo,
};
use crate::step::StepIndex;
use crate::step::wire::{
    decode_content, decode_count, decode_history, decode_series, decode_tally, encode_content,
    encode_history, encode_series, encode_tally,
};
use crate::wire::types::{decode_spec, encode_spec};
use crate::wire::{Result, required};

pub(crate) fn encode(
    term: u64,
    sequence: u64,
    entry: Entry,
    optimizers: &mut Optimizers,
) -> pb::Log {
    let Entry { bucket, keys, kind, payload: Payload { places, values } } = entry;
    let kind = match kind {
        EntryKind::More => log::Kind::More(pb::Empty {}),
        EntryKind::SetRows { bound } => log::Kind::SetRows(bound),
        EntryKind::DeleteRows => log::Kind::DeleteRows(pb::Empty {}),
        EntryKind::Turnover { stamp } => log::Kind::Turnover(log::Turnover { stamp }),
        EntryKind::Journal(kind) => log::Kind::Journal(pb::JournalEntry { kind: Some(kind) }),
        EntryKind::Remove => log::Kind::Remove(pb::Empty {}),
        EntryKind::Create {
            spec,
            state_slots,
            counters: Counters { rounds, step, workers, last_step },
        } => {
            let last_step =
                last_step.map(|StepIndex { clock, index }| pb::StepIndex { clock, index });
            let worker =
                |(committed, outcome)| log::Worker { committed, outcome: encode_outcome(outcome) };
            let spec = Some(encode_spec(&spec));
            let workers = workers.into_iter().map(worker).collect();
            log::Kind::Create(log::Create { spec, state_slots, rounds, step, workers, last_step })
        }
        EntryKind::Round { number, ranks, step, bound, outcome, effect } => {
            let outcome = encode_outcome(outcome);
            let (update, scale, lazy) = encode_effect(effect, optimizers);
            log::Kind::Round(log::Round {
                number,
                ranks,
                step,
                bound,
                outcome,
                update,
                scale,
                lazy,
            })
        }
        EntryKind::Step(series, entry) => log::Kind::Step(pb::StepEntry {
            series: encode_series(series),
            kind: Some(encode_step(entry, optimizers)),
        }),
        EntryKind::Part { history, tensors, sizes, slice, rounds, is_first, is_loaded, bound } => {
            log::Kind::Part(log::Part {
                history: encode_history(history),
                tensors: tensors as u32,
                sizes,
                slice: slice as u32,
                rounds,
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

/// Decodes the entry in `message`, without its term and sequence number.
pub(crate) fn decode(message: pb::Log, optimizers: &Optimizers) -> Result<Entry> {
    let pb::Log { term: _, sequence: _, bucket, places, values, kind } = message;
    let kind = match required(kind, "entry")? {
        log::Kind::More(_) => EntryKind::More,
        log::Kind::SetRows(bound) => EntryKind::SetRows { bound },
        log::Kind::DeleteRows(_) => EntryKind::DeleteRows,
        log::Kind::Turnover(log::Turnover { stamp }) => EntryKind::Turnover { stamp },
        log::Kind::Journal(entry) => EntryKind::Journal(required(entry.kind, "kind")?),
        log::Kind::Remove(_) => EntryKind::Remove,
        log::Kind::Create(log::Create { spec, state_slots, rounds, step, workers, last_step }) => {
            let worker = |log::Worker { committed, outcome }| (committed, decode_outcome(outcome));
            EntryKind::Create {
                spec: decode_spec(spec)?,
                state_slots: decode_state_slots(state_slots)?,
                counters: Counters {
                    rounds,
                    step,
                    workers: workers.into_iter().map(worker).collect(),
                    last_step: last_step
                        .map(|pb::StepIndex { clock, index }| StepIndex { clock, index }),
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
            scale,
            lazy,
        }) => {
            let outcome = decode_outcome(outcome);
            let effect = decode_effect(update, scale, lazy, optimizers)?;
            EntryKind::Round { number, ranks, step, bound, outcome, effect }
        }
        log::Kind::Step(pb::StepEntry { series, kind }) => EntryKind::Step(
            decode_series(series)?,
            decode_step(required(kind, "entry")?, optimizers)?,
        ),
        log::Kind::Part(log::Part {
            history,
            tensors,
            sizes,
            slice,
            rounds,
            first,
            loaded,
            bound,
        }) => EntryKind::Part {
            history: decode_history(&history)?,
            tensors: tensors as usize,
            sizes,
            slice: slice as usize,
            rounds,
            is_first: first,
            is_loaded: loaded,
            bound,
        },
    };
    let (bucket, keys) = decode_bucket(bucket)?;
    Ok(Entry { bucket, keys, kind, payload: Payload { places, values } })
}

/// Returns the update, its scale, and whether it is lazy.
fn encode_effect(
    effect: Option<Effect>,
    optimizers: &mut Optimizers,
) -> (Option<pb::Update>, f64, bool) {
    let Some(Effect { optimizer, is_lazy }) = effect else { return (None, 1.0, false) };
    let (update, scale) = optimizer
        .map_or((Update::Replace, 1.0), |(settings, scale)| (Update::Optimizer(settings), scale));
    (Some(optimizers.encode(update)), scale, is_lazy)
}

fn decode_effect(
    update: Option<pb::Update>,
    scale: f64,
    is_lazy: bool,
    optimizers: &Optimizers,
) -> Result<Option<Effect>> {
    let effect_of = |update| match update {
        Update::Optimizer(settings) => Effect { optimizer: Some((settings, scale)), is_lazy },
        _ => Effect { optimizer: None, is_lazy },
    };
    update.map(|update| optimizers.decode(update).map(effect_of)).transpose()
}

fn encode_step(entry: StepEntry, optimizers: &mut Optimizers) -> step_entry::Kind {
    use step_entry::Kind;
    match entry {
        StepEntry::Write(content) => Kind::Write(encode_content(content)),
        StepEntry::Prepared { has_sum, keeps_sum, effect } => {
            let (update, scale, lazy) = encode_effect(effect, optimizers);
            Kind::Prepared(step_entry::Prepared { has_sum, keeps_sum, update, scale, lazy })
        }
        StepEntry::Ended(Some(Applied { scale, bound, index })) => {
            Kind::Applied(step_entry::Applied { scale, bound, index })
        }
        StepEntry::Ended(None) => Kind::Dropped(pb::Empty {}),
        StepEntry::Parts(entry) => Kind::Parts(pb::PartsEntry { kind: Some(encode_parts(entry)) }),
        StepEntry::Progress(SeriesProgress {
            attempt,
            steps,
            next_number,
            unchanged_from,
            last,
            vote,
            settled,
            settled_attempt,
        }) => {
            let [last, vote, settled] =
                [last, vote, settled].map(|tally| Some(encode_tally(&*tally?, optimizers)));
            Kind::Progress(step_entry::SeriesProgress {
                attempt,
                steps,
                next_number,
                unchanged_from,
                last,
                vote,
                settled,
                settled_attempt,
            })
        }
    }
}

fn decode_step(kind: step_entry::Kind, optimizers: &Optimizers) -> Result<StepEntry> {
    use step_entry::Kind;
    Ok(match kind {
        Kind::Write(content) => StepEntry::Write(decode_content(content)?),
        Kind::Prepared(step_entry::Prepared { has_sum, keeps_sum, update, scale, lazy }) => {
            StepEntry::Prepared {
                has_sum,
                keeps_sum,
                effect: decode_effect(update, scale, lazy, optimizers)?,
            }
        }
        Kind::Applied(step_entry::Applied { scale, bound, index }) => {
            StepEntry::Ended(Some(Applied { scale, bound, index }))
        }
        Kind::Dropped(_) => StepEntry::Ended(None),
        Kind::Parts(entry) => StepEntry::Parts(decode_parts(required(entry.kind, "entry")?)?),
        Kind::Progress(step_entry::SeriesProgress {
            attempt,
            steps,
            next_number,
            unchanged_from,
            last,
            vote,
            settled,
            settled_attempt,
        }) => {
            let tally =
                |tally: Option<_>| tally.map(|each| decode_tally(each, optimizers)).transpose();
            StepEntry::Progress(SeriesProgress {
                attempt: decode_count(attempt)?,
                steps: decode_count(steps)?,
                next_number,
                unchanged_from,
                last: tally(last)?,
                vote: tally(vote)?,
                settled: tally(settled)?,
                settled_attempt,
            })
        }
    })
}

fn encode_parts(entry: PartsEntry) -> parts_entry::Kind {
    use parts_entry::Kind;
    match entry {
        PartsEntry::Begun => Kind::Begun(pb::Empty {}),
        PartsEntry::Sum(SumInfo { mass, magnitude, culprit }) => {
            Kind::Sum(parts_entry::Sum { mass, magnitude, culprit })
        }
        PartsEntry::Unsummed { rank, content } => {
            Kind::Unsummed(parts_entry::Unsummed { rank, content: Some(encode_content(content)) })
        }
        PartsEntry::Complete => Kind::Complete(pb::Empty {}),
    }
}

fn decode_parts(kind: parts_entry::Kind) -> Result<PartsEntry> {
    use parts_entry::Kind;
    Ok(match kind {
        Kind::Begun(_) => PartsEntry::Begun,
        Kind::Sum(parts_entry::Sum { mass, magnitude, culprit }) => {
            PartsEntry::Sum(SumInfo { mass, magnitude, culprit })
        }
        Kind::Unsummed(parts_entry::Unsummed { rank, content }) => {
            PartsEntry::Unsummed { rank, content: decode_content(required(content, "content")?)? }
        }
        Kind::Complete(_) => PartsEntry::Complete,
    })
}
