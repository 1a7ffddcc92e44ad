//! A slice's entries in the log: how a primary writes them, and how its backup follows them.

use gradmill_common::checkpoint::Part;
use gradmill_common::node::NodeId;
use gradmill_common::protocol::data::Outcome;
use gradmill_common::protocol::log::{Counters, Entry, EntryKind, Payload};
use gradmill_common::runs::Content;
use gradmill_common::table::ID_BYTES;

use super::{Slice, Surroundings};
use crate::round::Round;
use crate::store::{Change, Computed, Job, Report};

impl Slice {
    /// The entry that makes an empty backup hold this slice, once it has a value. It starts from the
    /// previous value, which the copy of the weights then moves into its place.
    pub(crate) fn creation(&self, first: Option<&bytes::Bytes>) -> Option<Entry> {
        let values = first
            .or(self.previous.as_ref().or(self.value.as_ref()).map(|value| &value.exact))?
            .clone();
        let seats = self.seats.iter().map(|seat| (seat.committed, seat.outcome.clone())).collect();
        let counters = Counters { rounds: self.rounds(), step: self.step_offset, seats };
        let kind =
            EntryKind::Create { spec: self.spec.clone(), state_slots: self.state_slots, counters };
        Some(Entry { slice: self.id, kind, payload: Payload { values, ..Payload::default() } })
    }

    pub(crate) fn exists(&self) -> bool {
        self.value.is_some()
    }

    /// What the backup must have before `report` takes effect here.
    pub(crate) fn record(&mut self, report: &mut Report) -> Option<Entry> {
        let (effect, payload) =
            report.change.take().map(|change| (change.application, change.payload)).unzip();
        let (kind, payload) = match &report.computed {
            Computed::Created(Ok(value)) => return self.creation(Some(value)),
            Computed::Rows { .. } => (EntryKind::SetRows, payload?),
            Computed::Copied { part, is_first, .. } => {
                let Part { history, shape, ref values, ref ids, .. } = **part;
                let kind = EntryKind::Part {
                    history,
                    tensors: shape[1],
                    is_first: *is_first,
                    is_loaded: self.is_loaded,
                };
                (kind, Payload { places: ids.clone(), values: values.clone() })
            }
            computed => {
                let closed = self.closed.iter_mut().find(|closed| !closed.is_logged)?;
                let (outcome, ranks) = (closed.outcome(computed)?, closed.ranks.to_vec());
                closed.is_logged = true;
                (
                    EntryKind::Round {
                        number: closed.number,
                        ranks,
                        step: closed.step,
                        outcome,
                        effect,
                    },
                    payload.unwrap_or_default(),
                )
            }
        };
        Some(Entry { slice: self.id, kind, payload })
    }

    pub(crate) fn catch_up(&mut self, Counters { rounds, step, seats }: Counters) {
        (self.open, self.step_offset) = (Round::new(rounds.min(u64::MAX / 2)), step);
        for (seat, (committed, outcome)) in self.seats.iter_mut().zip(seats) {
            (seat.pushed, seat.committed, seat.outcome) = (committed, committed, outcome);
        }
    }

    /// Counts an entry at once, and has the store repeat it.
    pub(crate) fn follow(
        &mut self,
        kind: EntryKind,
        payload: Payload,
        around: &mut Surroundings,
    ) -> Result<(), String> {
        let job = match kind {
            EntryKind::Round { number, ranks, step, outcome, effect } => {
                let next = number.min(u64::MAX / 2) + 1;
                for rank in ranks {
                    let seat = self.seats.get_mut(rank as usize).ok_or("a round of a stranger")?;
                    (seat.pushed, seat.committed, seat.outcome) = (next, next, outcome.clone());
                }
                self.open.number = if self.spec.mode.has_rounds() { next } else { 0 };
                self.step_offset = step.wrapping_sub(next);
                let redo = |application| Job::Redo(Box::new(Change { application, payload }));
                effect.map_or(Job::Discard(Outcome::Done), redo)
            }
            EntryKind::SetRows if self.store.is_table() => {
                self.check_rows(&payload.values, Content::Data)?;
                Job::WriteRows { rank: NodeId::READER.rank, ticket: 0, records: payload.values }
            }
            EntryKind::Part { history, tensors, is_first, is_loaded } => {
                let shape = match self.store.is_table() {
                    true => [payload.places.len() / ID_BYTES, tensors, self.spec.layout.elements()],
                    false => [1, tensors, self.store.elements()],
                };
                let part = Part {
                    history,
                    shape,
                    values: payload.values,
                    ids: payload.places,
                    ..self.store.blank_part()
                };
                if !part.fits(&self.spec) {
                    return Err("a copy that does not fit its key".into());
                }
                self.is_loaded = is_loaded;
                Job::Overwrite { part: Box::new(part), is_first }
            }
            _ => return Err("an entry that makes no sense for it".into()),
        };
        self.compute(job, around);
        Ok(())
    }

    /// Takes the result of a job that [`follow`](Self::follow) gave. `Err` says why it failed.
    pub(crate) fn followed(
        &mut self,
        computed: Computed,
        around: &Surroundings,
    ) -> Result<(), String> {
        match computed {
            Computed::Created(Err(reason))
            | Computed::Rows { result: Err(reason), .. }
            | Computed::Unchanged(Outcome::Skipped(reason)) => return Err(reason),
            computed => self.turn_over(computed, around),
        }
        Ok(())
    }

    /// Goes back to what is committed, as the workers will send the rest to another server. No job is
    /// running.
    pub(crate) fn abandon(&mut self, around: &mut Surroundings) {
        if self.open.ranks().len() + self.closed.len() > 0 {
            self.compute(Job::Forget, around);
        }
        self.open = Round::new(self.rounds());
        self.closed.clear();
        for rank in 0..around.num_workers() {
            self.vacate(rank);
            self.seats[rank as usize].pushed = self.seats[rank as usize].committed;
        }
    }
}
