//! A bucket's entries in the log: how a primary writes them, and how its backup follows them.

use bytes::Bytes;
use gradmill_checkpoint::{Extras, Part};
use gradmill_common::table::{ID_BYTES, ids_in};
use gradmill_proto::data::{Outcome, Peer, RowVerb, Update};
use gradmill_proto::log::{Application, Counters, Entry, EntryKind, Payload, StepEntry};

use super::round::Round;
use super::{Bucket, Context};
use crate::step::work::{Logged, Plan, StepResult};
use crate::work::{Change, Computed, Copied, Report, RowRequest, Turnover, Work};

impl Bucket {
    /// The entry that makes an empty backup hold this bucket, once it has a value. It starts from the
    /// previous value, which the copy of the weights then moves into its place.
    pub(crate) fn creation(&self, first: Option<&Bytes>) -> Option<Entry> {
        debug_assert_eq!(self.num_keys(), 1);
        let values = first
            .or(self.previous.as_ref().or(self.value.as_ref()).map(|value| &value.exact))?
            .clone();
        let workers =
            self.workers.iter().map(|worker| (worker.committed, worker.outcome.clone())).collect();
        let counters = Counters {
            rounds: self.rounds(),
            step: self.step_offset,
            workers,
            last_step: self.last_step,
        };
        let kind = EntryKind::Create {
            spec: self.store.spec().clone(),
            state_slots: self.state_slots,
            counters,
        };
        Some(Entry {
            bucket: self.id,
            keys: 1,
            kind,
            payload: Payload { values, ..Payload::default() },
        })
    }

    /// What the backup must have before `report` takes effect here.
    pub(crate) fn record(&self, report: &mut Report) -> Vec<Entry> {
        let list = |ids: &[u64]| Bytes::copy_from_slice(bytemuck::cast_slice(ids));
        let turnover = |Turnover { stamp, left_out, evicted, .. }| {
            let payload = Payload { places: list(&left_out), values: list(&evicted) };
            Entry { bucket: self.id, keys: 1, kind: EntryKind::Turnover { stamp }, payload }
        };
        let turnovers = std::mem::take(&mut report.turnovers).into_iter().map(turnover);
        let mut entries = Vec::from_iter(turnovers.chain(self.main_entry(report)));
        let prepared = match &mut report.computed {
            Computed::Copied { copied, .. } => std::mem::take(&mut copied.prepared),
            Computed::Step(series, StepResult::Prepared { logged, .. }) => {
                Vec::from_iter(logged.take().map(|logged| (*series, *logged)))
            }
            _ => Vec::new(),
        };
        for (series, Logged { plan: Plan { effect, writes, keeps_sum }, sum }) in prepared {
            let writes = writes.into_iter().map(|(content, values)| {
                (StepEntry::Write(content), Payload { values, ..Payload::default() })
            });
            let last = (
                StepEntry::Prepared { has_sum: sum.is_some(), keeps_sum, effect },
                sum.unwrap_or_default(),
            );
            entries.extend(writes.chain([last]).map(|(entry, payload)| Entry {
                bucket: self.id,
                keys: self.num_keys(),
                kind: EntryKind::Step(series, entry),
                payload,
            }));
        }
        entries
    }

    fn main_entry(&self, report: &mut Report) -> Option<Entry> {
        let change = report.change.take();
        let (kind, payload) = match &report.computed {
            Computed::Created(Ok(value)) => return self.creation(Some(value)),
            Computed::Rows { .. } => match *change? {
                Change { payload, .. } if !payload.places.is_empty() => {
                    (EntryKind::DeleteRows, payload)
                }
                Change { payload, bound, .. } => (EntryKind::SetRows { bound }, payload),
            },
            Computed::Step(series, StepResult::Ended { applied, .. }) => {
                (EntryKind::Step(*series, StepEntry::Ended(*applied)), Payload::default())
            }
            Computed::Copied { copied, .. } => {
                let Copied { ref part, is_first, bound, .. } = **copied;
                let kind = EntryKind::Part {
                    history: part.history,
                    tensors: part.shape[1],
                    sizes: part.tensors()[1..].iter().map(|list| list.len() as u64).collect(),
                    slice: part.slice,
                    rounds: part.extras.rounds,
                    is_first,
                    is_loaded: self.is_loaded,
                    bound,
                };
                let places = Vec::from_iter(part.tensors()[1..].iter().map(|list| &list[..]))
                    .concat()
                    .into();
                (kind, Payload { places, values: part.values.clone() })
            }
            Computed::Ended { round, outcome, .. } => {
                let closed = self.closed.iter().find(|closed| closed.id == *round)?;
                let (effect, payload, bound) = change
                    .map_or((None, Payload::default(), 0.0), |change| {
                        (Some(change.application), change.payload, change.bound)
                    });
                let (number, ranks, step, outcome) =
                    (closed.number, closed.ranks.to_vec(), closed.step, outcome.clone());
                (EntryKind::Round { number, ranks, step, bound, outcome, effect }, payload)
            }
            _ => return None,
        };
        Some(Entry { bucket: self.id, keys: self.num_keys(), kind, payload })
    }

    pub(crate) fn catch_up(
        &mut self,
        Counters { rounds, step, workers, last_step }: Counters,
        context: &Context,
    ) {
        (self.open, self.step_offset, self.last_step) =
            (Round::new(rounds.min(u64::MAX / 2)), step, last_step);
        for (rank, (committed, outcome)) in (0..context.num_workers()).zip(workers) {
            self.workers.get_mut(rank).pushed = committed;
            self.workers.commit(rank, outcome);
        }
    }

    /// The size of a sum of its dense key in the log.
    pub(crate) fn sum_bytes(&self) -> usize {
        let dtype = self.spec().layout.dtype();
        self.store.bytes() / dtype.size() * dtype.wide().size()
    }

    /// Counts an entry at once, and has the store repeat it.
    pub(crate) fn follow(
        &mut self,
        kind: EntryKind,
        payload: Payload,
        context: &mut Context,
    ) -> Result<(), String> {
        let work = match kind {
            EntryKind::Round { number, ranks, step, bound, outcome, effect } => {
                self.check_effect(effect.as_ref())?;
                let next = number.min(u64::MAX / 2) + 1;
                for rank in ranks {
                    if rank >= context.num_workers() {
                        return Err("a round of a stranger".into());
                    }
                    self.workers.get_mut(rank).pushed = next;
                    self.workers.commit(rank, outcome.clone());
                }
                self.open.number = if self.spec().mode.has_rounds() { next } else { 0 };
                self.step_offset = step.wrapping_sub(next);
                self.keep_previous_rows(context);
                let redo =
                    |application| Work::Redo(Box::new(Change { application, payload, bound }));
                effect.map_or(Work::Discard(0, Outcome::Done), redo)
            }
            EntryKind::Step(series, entry) => {
                return self.follow_step(series, entry, payload, context);
            }
            EntryKind::SetRows { bound } => self.repeat(RowVerb::Set, payload.values, bound)?,
            EntryKind::DeleteRows => self.repeat(RowVerb::Delete, payload.places, 0.0)?,
            EntryKind::Turnover { stamp } if self.store.is_table() => {
                let (left_out, evicted) = (ids_in(&payload.places), ids_in(&payload.values));
                Work::Expect(Turnover { stamp, left_out, evicted, refused: 0 })
            }
            EntryKind::Part {
                history,
                tensors,
                sizes,
                slice,
                rounds,
                is_first,
                is_loaded,
                bound,
            } => {
                let (spec, Payload { mut places, values }) = (self.spec(), payload);
                let [ids, row_state, stamps, candidates] = std::array::from_fn(|index| {
                    places.split_to(
                        sizes.get(index).map_or(0, |&size| size as usize).min(places.len()),
                    )
                });
                let dtype = spec.layout.dtype();
                let shape = match self.store.is_table() {
                    true => [ids.len() / ID_BYTES, tensors, spec.layout.elements()],
                    false => [1, tensors, self.store.bytes() / dtype.size()],
                };
                let extras = Extras { rounds, row_state, stamps, candidates };
                let part = Part {
                    key: spec.key.clone(),
                    slice,
                    history,
                    dtype: dtype.wide(),
                    shape,
                    values,
                    ids,
                    extras,
                    delta: None,
                };
                if !self.store.slices().contains(&slice) || !part.has_shape_of(spec) {
                    return Err("a copy that does not fit its key".into());
                }
                self.is_loaded = is_loaded;
                Work::Overwrite(Box::new(Copied { part, is_first, bound, prepared: Vec::new() }))
            }
            _ => return Err("an entry that makes no sense for it".into()),
        };
        self.compute(work, context);
        Ok(())
    }

    fn repeat(&self, verb: RowVerb, payload: Bytes, magnitude: f64) -> Result<Work, String> {
        self.check_request(verb, &payload)?;
        Ok(Work::Rows(RowRequest {
            peer: Peer::Primary,
            ticket: 0,
            verb,
            payload,
            magnitude,
            mark: None,
        }))
    }

    pub(super) fn check_effect(&self, effect: Option<&Application>) -> Result<(), String> {
        let optimizer = effect.and_then(|effect| effect.optimizer.clone());
        optimizer.map_or(Ok(()), |(settings, _)| self.check_update(&Update::Optimizer(settings)))
    }

    /// Takes the result of the work that [`follow`](Self::follow) gave. `Err` says why it failed.
    pub(crate) fn followed(
        &mut self,
        computed: Computed,
        context: &mut Context,
    ) -> Result<(), String> {
        match computed {
            Computed::Created(Err(reason))
            | Computed::Rows { outcome: Outcome::Skipped(reason), .. }
            | Computed::Ended { outcome: Outcome::Skipped(reason), .. } => return Err(reason),
            Computed::Created(Ok(value)) | Computed::Overwritten(value) => {
                self.turn_over(Some(value), context)
            }
            Computed::Ended { value, .. } => self.turn_over(value, context),
            Computed::Step(series, result) => self.stepped(series, &result, context),
            _ => {}
        }
        Ok(())
    }

    /// Goes back to what is committed, as the workers will send the rest to another server. The store has
    /// no work.
    pub(crate) fn abandon(&mut self, context: &mut Context) {
        if !self.open.is_empty() || !self.closed.is_empty() {
            self.compute(Work::Forget(None), context);
        }
        self.open = Round::new(self.rounds());
        self.closed.clear();
        for rank in self.workers.ranks() {
            self.vacate(rank, context);
            let worker = self.workers.get_mut(rank);
            worker.pushed = worker.committed;
        }
    }
}
