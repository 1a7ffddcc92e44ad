//! A bucket's entries in the log: how a primary writes them, and how its backup follows them.

use bytes::Bytes;
use gradmill_checkpoint::Part;
use gradmill_common::runs::Content;
use gradmill_common::table::ID_BYTES;
use gradmill_proto::data::{Outcome, Peer};
use gradmill_proto::log::{Counters, Entry, EntryKind, Payload, StepEntry};

use super::round::Round;
use super::{Bucket, Context};
use crate::step::work::{Logged, Plan, StepResult};
use crate::work::{Change, Computed, Copied, Report, Work};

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
        let mut entries = Vec::from_iter(self.main_entry(report));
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
            Computed::Rows { .. } => {
                change.map(|change| (EntryKind::SetRows { bound: change.bound }, change.payload))?
            }
            Computed::Step(series, StepResult::Ended { applied, .. }) => {
                (EntryKind::Step(*series, StepEntry::Ended(*applied)), Payload::default())
            }
            Computed::Copied { copied, .. } => {
                let Copied {
                    part: Part { history, shape, ref values, ref ids, .. },
                    is_first,
                    bound,
                    ..
                } = **copied;
                let kind = EntryKind::Part {
                    history,
                    tensors: shape[1],
                    is_first,
                    is_loaded: self.is_loaded,
                    bound,
                };
                (kind, Payload { places: ids.clone(), values: values.clone() })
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
                let redo =
                    |application| Work::Redo(Box::new(Change { application, payload, bound }));
                effect.map_or(Work::Discard(0, Outcome::Done), redo)
            }
            EntryKind::Step(series, entry) => {
                return self.follow_step(series, entry, payload, context);
            }
            EntryKind::SetRows { bound } if self.store.is_table() => {
                self.check_rows(&payload.values, Content::Data)?;
                Work::WriteRows {
                    peer: Peer::Primary,
                    ticket: 0,
                    records: payload.values,
                    magnitude: bound,
                }
            }
            EntryKind::Part { history, tensors, is_first, is_loaded, bound } => {
                let (spec, Payload { places: ids, values }) = (self.spec(), payload);
                let dtype = spec.layout.dtype();
                let shape = match self.store.is_table() {
                    true => [ids.len() / ID_BYTES, tensors, spec.layout.elements()],
                    false => [1, tensors, self.store.bytes() / dtype.size()],
                };
                let slice = self.store.slices().start;
                let part = Part {
                    key: spec.key.clone(),
                    slice,
                    history,
                    dtype: dtype.wide(),
                    shape,
                    values,
                    ids,
                };
                if !part.has_shape_of(spec) {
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

    /// Takes the result of the work that [`follow`](Self::follow) gave. `Err` says why it failed.
    pub(crate) fn followed(
        &mut self,
        computed: Computed,
        context: &mut Context,
    ) -> Result<(), String> {
        match computed {
            Computed::Created(Err(reason))
            | Computed::Rows { result: Err(reason), .. }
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
