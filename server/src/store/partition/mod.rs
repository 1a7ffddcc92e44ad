//! One partition of a table, and the arithmetic of its rounds. It is always in host memory.
//!
//! A round adds up the rows of each id, checks them all, and then updates those rows in place. Other
//! rows get no decay and no momentum.

mod budget;
mod pages;
mod rows;
mod snapshot;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context, Device, RowSource, Sum, update_rows};
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings};
use gradmill_common::protocol::data::{Form, Outcome, Update};
use gradmill_common::storage::Block;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{ID_BYTES, InitialRows, TableSpec, records, sum_rows};

pub(crate) use self::budget::Budget;
use self::rows::{Rows, Slot};
use super::{Addend, Computed, Job, skipped};

pub(super) struct Partition {
    cpu: &'static dyn Device,
    dtype: DType,
    /// The size of a row on the wire, and in the wide type in which it is kept.
    row_bytes: usize,
    wide_bytes: usize,
    initial: InitialRows,
    rows: Rows,
    /// It counts the rounds of the table, and not those of a row.
    history: Option<History>,
    /// A round that waits for the verdict of norm clipping.
    held: Option<(Checked, Arc<Settings>)>,
}

/// A finite sum, `None` in a round of abstentions, or how the round ends instead.
type Checked = Result<Option<Total>, Outcome>;

/// The sum of a round.
struct Total {
    /// Ascending.
    ids: Vec<u64>,
    rows: Block,
}

impl Partition {
    pub(super) fn new(spec: &KeySpec, table: TableSpec, budget: Arc<Budget>) -> Result<Self> {
        let (dtype, row_bytes) = (spec.layout.dtype(), spec.layout.bytes());
        let wide_bytes = spec.layout.elements() * dtype.wide().size();
        let (initial, rows) =
            (InitialRows::new(&spec.key, dtype, table), Rows::new(wide_bytes, budget));
        let cpu = Context::Cpu.device()?;
        Ok(Self { cpu, dtype, row_bytes, wide_bytes, initial, rows, history: None, held: None })
    }

    pub(super) fn run(&mut self, job: Job, has_updater: bool) -> Option<Computed> {
        let ended = match job {
            // A row that is set takes its state's memory too, so that a push to it needs none.
            Job::Init { state_slots, .. } => {
                let sized = self.rows.resize_rows((1 + state_slots as usize) * self.wide_bytes, 0);
                let sized = sized.map(|()| Bytes::new()).map_err(|error| error.to_string());
                return Some(Computed::Created(sized));
            }
            Job::Fold(_) => return None,
            Job::ReadRows { rank, ticket, ids } => {
                let result = self.read(&ids).map_err(|error| error.to_string());
                return Some(Computed::Rows { rank, ticket, result });
            }
            Job::WriteRows { rank, ticket, records } => {
                let rows = Addend { rank, bytes: records, form: Form::Rows, weight: 1.0 };
                let written = self.merge(&[rows]);
                let result = written.and_then(|total| self.replace(&total)).map(|()| Bytes::new());
                return Some(Computed::Rows {
                    rank,
                    ticket,
                    result: result.map_err(|error| error.to_string()),
                });
            }
            Job::Close { update: Update::Default, .. } if has_updater => Err(Outcome::Skipped(
                "an updater takes no tables; give this one an optimizer, or opt it out".into(),
            )),
            Job::Close { addends, divisor, update: Update::Optimizer(settings), .. } => {
                if settings.clip_norm.is_some() {
                    return Some(self.hold(&addends, divisor, settings));
                }
                self.finite_sum(&addends, divisor)
                    .and_then(|total| self.step(total, &settings, 1.0))
            }
            Job::Close { addends, divisor, .. } => self
                .sum(&addends, divisor)
                .and_then(|(total, _)| self.replace(&total))
                .map_err(skipped),
            Job::Release { scale } => match (self.held.take(), scale) {
                (Some((Err(outcome), _)), _) => Err(outcome),
                (Some((Ok(total), settings)), Some(scale)) => self.step(total, &settings, scale),
                _ => Err(Outcome::NotFinite { worker: None }),
            },
            Job::Discard(outcome) => Err(outcome),
        };
        Some(ended.map_or_else(Computed::Unchanged, |()| Computed::Updated(Bytes::new())))
    }

    /// Takes the round's memory too, so that its group's verdict cannot fail on this partition.
    fn hold(
        &mut self,
        addends: &[Addend],
        divisor: Option<f64>,
        settings: Arc<Settings>,
    ) -> Computed {
        let measured = self.finite_sum(addends, divisor).and_then(|total| {
            let Some(Total { ids, rows }) = &total else { return Ok((None, 0.0)) };
            self.make_room(ids, Some(&settings)).map_err(skipped)?;
            let norms = self.cpu.squared_norms(&[(self.dtype.wide(), rows)]).map_err(skipped)?;
            Ok((total, norms[0]))
        });
        let squared_norm = measured.as_ref().map_or(f64::NAN, |(_, squared_norm)| *squared_norm);
        self.held = Some((measured.map(|(total, _)| total), settings));
        Computed::Held { squared_norm }
    }

    /// Reading a row that was never written does not store it.
    fn read(&self, ids: &[u8]) -> Result<Bytes> {
        let ids = Vec::from_iter(records(ids, 0).map(|(id, _)| id));
        let (slots, size) = (self.rows.find_all(&ids), self.wide_bytes);
        let stored =
            Vec::from_iter(slots.iter().map(|slot| Some(&self.rows.row((*slot)?)[..size])));
        let mut ahead = stored.iter().flatten().copied();
        ahead.by_ref().take(LOOKAHEAD).for_each(prefetch);
        let mut rows = self.cpu.storage().alloc(ids.len() * size)?;
        for ((target, row), id) in rows.bytes_mut()?.chunks_mut(size).zip(&stored).zip(ids) {
            prefetch(ahead.next().unwrap_or_default());
            match row {
                Some(row) => target.copy_from_slice(row),
                None => self.initial.fill(id, target),
            }
        }
        if self.row_bytes != self.wide_bytes {
            let wide = std::mem::replace(
                &mut rows,
                self.cpu.storage().alloc(slots.len() * self.row_bytes)?,
            );
            let (from, to) = (self.dtype.wide(), self.dtype);
            self.cpu.cast(&mut [Cast {
                source: wide.span(),
                from,
                target: rows.span_mut(),
                to,
            }])?;
        }
        Arc::new(rows).lend()
    }

    /// Adds up the rows of each id, in the order of `addends`.
    fn merge(&self, addends: &[Addend]) -> Result<Total> {
        let bytes: usize = addends.iter().map(|addend| addend.bytes.len()).sum();
        let mut all = Vec::with_capacity(bytes / (ID_BYTES + self.row_bytes));
        for Addend { bytes, weight, .. } in addends {
            all.extend(records(bytes, self.row_bytes).map(|(id, row)| (id, row, *weight)));
        }
        all.sort_by_key(|&(id, ..)| id);
        let mut ids = Vec::from_iter(all.iter().map(|&(id, ..)| id));
        ids.dedup();
        let mut rows = self.cpu.storage().alloc(ids.len() * self.wide_bytes)?;
        for (total, group) in
            rows.bytes_mut()?.chunks_mut(self.wide_bytes).zip(all.chunk_by(|a, b| a.0 == b.0))
        {
            sum_rows(self.dtype, group.iter().map(|&(_, row, weight)| (row, weight)), total);
        }
        Ok(Total { ids, rows })
    }

    /// Also says whether the result is finite.
    fn sum(&self, addends: &[Addend], divisor: Option<f64>) -> Result<(Total, bool)> {
        let mut total = self.merge(addends)?;
        let finish = Sum { resume: true, divisor, ..Sum::of(self.dtype, [], &mut total.rows) };
        let is_finite = self.cpu.sum(&mut [finish])?[0];
        Ok((total, is_finite))
    }

    fn finite_sum(&self, addends: &[Addend], divisor: Option<f64>) -> Checked {
        let is_at_fault = |addend: &&Addend| {
            matches!(self.sum(std::slice::from_ref(addend), None), Ok((_, false)))
        };
        match self.sum(addends, divisor).map_err(skipped)? {
            (total, true) => Ok((!addends.is_empty()).then_some(total)),
            (_, false) => Err(Outcome::NotFinite {
                worker: addends.iter().find(is_at_fault).map(|addend| addend.rank),
            }),
        }
    }

    /// Sets the weights, and leaves their state.
    fn replace(&mut self, total: &Total) -> Result<()> {
        let slots = self.make_room(&total.ids, None)?;
        let rows = total.rows.bytes()?.chunks(self.wide_bytes);
        for ((&id, slot), row) in total.ids.iter().zip(slots).zip(rows) {
            let slot = slot.unwrap_or_else(|| self.rows.insert(id));
            self.rows.row_mut(slot)[..row.len()].copy_from_slice(row);
        }
        Ok(())
    }

    fn step(
        &mut self,
        total: Option<Total>,
        settings: &Settings,
        scale: f64,
    ) -> Result<(), Outcome> {
        total.map_or(Ok(()), |total| self.optimize(total, settings, scale).map_err(skipped))
    }

    fn optimize(&mut self, total: Total, settings: &Settings, norm_scale: f64) -> Result<()> {
        let found = self.make_room(&total.ids, Some(settings))?;
        let slots = Vec::from_iter(found.into_iter().zip(total.ids).map(|(slot, id)| {
            slot.unwrap_or_else(|| {
                let slot = self.rows.insert(id);
                self.initial.fill(id, &mut self.rows.row_mut(slot)[..self.wide_bytes]);
                slot
            })
        }));
        let history = self.history.get_or_insert(History::new(settings));
        let step = history.next_step(settings, norm_scale);
        history.count(&step);

        slots.iter().take(LOOKAHEAD).for_each(|&slot| prefetch(self.rows.row(slot)));
        let gradients = total.rows.bytes()?.chunks(self.wide_bytes);
        let mut walk = Walk { rows: &mut self.rows, slots: &slots, gradients };
        update_rows(step, self.dtype.wide(), &mut walk)
    }

    /// Takes the memory for these rows and for the optimizer's state, and finds those that exist.
    fn make_room(&mut self, ids: &[u64], settings: Option<&Settings>) -> Result<Vec<Option<Slot>>> {
        if let Some(settings) = settings {
            let stride = (1 + settings.state_slots()) * self.wide_bytes;
            match self.history {
                Some(history) if !history.suits(settings) => {
                    self.rows.resize_rows(stride, self.wide_bytes)?;
                    self.history = None;
                }
                _ if stride > self.rows.stride() => {
                    self.rows.resize_rows(stride, self.rows.stride())?
                }
                _ => {}
            }
        }
        let slots = self.rows.find_all(ids);
        self.rows.reserve(slots.iter().filter(|slot| slot.is_none()).count())?;
        Ok(slots)
    }
}

/// The rows of a round that have yet to be updated.
struct Walk<'a> {
    rows: &'a mut Rows,
    slots: &'a [Slot],
    gradients: std::slice::Chunks<'a, u8>,
}

impl RowSource for Walk<'_> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        if let Some(&ahead) = self.slots.get(LOOKAHEAD) {
            prefetch(self.rows.row(ahead));
        }
        Some((self.gradients.next()?, self.rows.row_mut(*self.slots.split_off_first()?)))
    }
}
