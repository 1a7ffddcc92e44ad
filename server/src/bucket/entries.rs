//! A bucket's entries in the replication log: how a primary writes them, and how its backup applies
//! them.

use bytes::Bytes;
use gradmill_checkpoint::{Extras, SavedPart};
use gradmill_common::table::{ID_BYTES, ids_in};
use gradmill_proto::data::{Outcome, Peer, RowVerb, Update};
use gradmill_proto::log::{Counters, Effect, Entry, EntryKind, Payload, StepEntry};

use super::round::Round;
use super::{Bucket, Context};
use crate::work::step::{LoggedStep, Plan, StepResult};
use crate::work::{Change, Computed, CopiedPart, Report, RowRequest, Turnover, Work};

impl Bucket {
    /// Returns the entry that creates this bucket on a backup, or `None` if there is no value yet.
    ///
    /// The entry has the `initial` value of a new bucket. Otherwise it has the previous value if
    /// there is one: the copy of the weights that follows then makes that the backup's previous
    /// value too.
    pub(crate) fn creation_entry(&self, initial: Option<&Bytes>) -> Option<Entry> {
        debug_assert_eq!(self.num_keys(), 1);
        let oldest = self.previous.as_ref().or(self.value.as_ref());
        let values = initial.or(oldest.map(|value| &value.exact))?.clone();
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
        let payload = Payload { values, ..Payload::default() };
        Some(Entry { bucket: self.id, keys: 1, kind, payload })
    }

    /// Returns the entries that a backup must have before `report` takes effect here. Their data is
    /// moved out of the report.
    pub(crate) fn log_entries(&self, report: &mut Report) -> Vec<Entry> {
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
        for (series, LoggedStep { plan: Plan { effect, writes, keeps_sum }, sum }) in prepared {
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

    /// Returns the entry for the result itself, as opposed to its turnovers and prepared steps.
    fn main_entry(&self, report: &mut Report) -> Option<Entry> {
        let change = report.change.take();
        let (kind, payload) = match &report.computed {
            Computed::Created(Ok(value)) => return self.creation_entry(Some(value)),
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
                let CopiedPart { ref part, is_first, bound, .. } = **copied;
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
                let lists = Vec::from_iter(part.tensors()[1..].iter().map(|list| &list[..]));
                let places = lists.concat().into();
                (kind, Payload { places, values: part.values.clone() })
            }
            Computed::Ended { round, outcome, .. } => {
                let closed = self.closed.iter().find(|closed| closed.id == *round)?;
                let (effect, payload, bound) = match change {
                    Some(change) => (Some(change.effect), change.payload, change.bound),
                    None => (None, Payload::default(), 0.0),
                };
                let number = closed.number;
                let ranks = closed.ranks.to_vec();
                let step = closed.step;
                let outcome = outcome.clone();
                (EntryKind::Round { number, ranks, step, bound, outcome, effect }, payload)
            }
            _ => return None,
        };
        Some(Entry { bucket: self.id, keys: self.num_keys(), kind, payload })
    }

    /// On a backup: sets a new bucket's counters to those of the primary.
    pub(crate) fn restore_counters(
        &mut self,
        Counters { rounds, step, workers, last_step }: Counters,
        context: &Context,
    ) {
        self.open = Round::new(rounds.min(u64::MAX / 2));
        self.step_offset = step;
        self.last_step = last_step;
        for (rank, (committed, outcome)) in (0..context.num_workers()).zip(workers) {
            self.workers.get_mut(rank).pushed = committed;
            self.workers.commit(rank, outcome);
        }
    }

    /// The size that a sum of this dense bucket has in the log.
    pub(crate) fn sum_bytes(&self) -> usize {
        let dtype = self.spec().layout.dtype();
        self.store.bytes() / dtype.size() * dtype.wide().size()
    }

    /// On a backup: updates the counters for an entry at once, and has the store repeat the change.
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
                let redo = |effect| Work::Redo(Box::new(Change { effect, payload, bound }));
                effect.map_or(Work::Discard(0, Outcome::Done), redo)
            }
            EntryKind::Step(series, entry) => {
                return self.follow_step(series, entry, payload, context);
            }
            EntryKind::SetRows { bound } => self.redo_rows(RowVerb::Set, payload.values, bound)?,
            EntryKind::DeleteRows => self.redo_rows(RowVerb::Delete, payload.places, 0.0)?,
            EntryKind::Turnover { stamp } if self.store.is_table() => {
                let left_out = ids_in(&payload.places);
                let evicted = ids_in(&payload.values);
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
                let spec = self.spec();
                let Payload { mut places, values } = payload;
                let [ids, row_state, stamps, candidates] = std::array::from_fn(|index| {
                    let size = sizes.get(index).map_or(0, |&size| size as usize);
                    places.split_to(size.min(places.len()))
                });
                let dtype = spec.layout.dtype();
                let shape = if self.store.is_table() {
                    [ids.len() / ID_BYTES, tensors, spec.layout.elements()]
                } else {
                    [1, tensors, self.store.bytes() / dtype.size()]
                };
                let extras = Extras { rounds, row_state, stamps, candidates };
                let part = SavedPart {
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
                Work::Overwrite(Box::new(CopiedPart {
                    part,
                    is_first,
                    bound,
                    prepared: Vec::new(),
                }))
            }
            _ => return Err("an entry that makes no sense for it".into()),
        };
        self.compute(work, context);
        Ok(())
    }

    /// Returns the work with which a backup repeats a set or a delete of rows.
    fn redo_rows(&self, verb: RowVerb, payload: Bytes, magnitude: f64) -> Result<Work, String> {
        self.check_request(verb, &payload)?;
        Ok(Work::Rows(RowRequest {
            peer: Peer::Primary,
            ticket: 0,
            verb,
            payload,
            magnitude,
            read_point: None,
        }))
    }

    pub(super) fn check_effect(&self, effect: Option<&Effect>) -> Result<(), String> {
        let optimizer = effect.and_then(|effect| effect.optimizer.clone());
        optimizer.map_or(Ok(()), |(settings, _)| self.check_update(&Update::Optimizer(settings)))
    }

    /// On a backup: takes the result of work that [`follow`](Self::follow) has started. `Err` says
    /// why the work failed.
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
                self.install_value(Some(value), context)
            }
            Computed::Ended { value, .. } => self.install_value(value, context),
            Computed::Step(series, result) => self.step_computed(series, &result, context),
            _ => {}
        }
        Ok(())
    }

    /// Drops all uncommitted pushes before a handover, as the workers will resend them to the new
    /// primary. The store must be idle.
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
