//! One partition of a table, and the arithmetic of its rounds. It is always in host memory.
//!
//! A round adds up the rows of each id, checks them all, and then updates those rows in place. Other
//! rows get no decay and no momentum.

mod pages;
mod rows;
mod snapshot;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{Cast, Context, Device, RowSource, Sum, update_rows};
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings};
use gradmill_common::protocol::data::{Form, Outcome, Update};
use gradmill_common::protocol::log::{Application, Payload};
use gradmill_common::storage::Block;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{ID_BYTES, InitialRows, TableSpec, records, sum_rows};
use gradmill_common::{Result, invalid};

use self::rows::{Rows, Slot};
use super::budget::Account;
use super::{Addend, Change, Computed, Job, Report, skipped};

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
    pub(super) fn new(spec: &KeySpec, table: TableSpec, account: Arc<Account>) -> Result<Self> {
        let (dtype, row_bytes) = (spec.layout.dtype(), spec.layout.bytes());
        let wide_bytes = spec.layout.elements() * dtype.wide().size();
        let (initial, rows) =
            (InitialRows::new(&spec.key, dtype, table), Rows::new(wide_bytes, account));
        let cpu = Context::Cpu.device()?;
        Ok(Self { cpu, dtype, row_bytes, wide_bytes, initial, rows, history: None, held: None })
    }

    pub(super) fn run(&mut self, job: Job, has_updater: bool, is_recorded: bool) -> Option<Report> {
        let (sum, optimizer) = match job {
            // A row that is set takes its state's memory too, so that a push to it needs none.
            Job::Init { state_slots, .. } => {
                let sized = self.rows.resize_rows((1 + state_slots as usize) * self.wide_bytes, 0);
                let sized = sized.map(|()| Bytes::new()).map_err(|error| error.to_string());
                return Some(Computed::Created(sized).into());
            }
            Job::Fold(_) | Job::Forget => {
                self.held = None;
                return None;
            }
            Job::Copy { .. } | Job::Overwrite { .. } => unreachable!("the store copies"),
            Job::ReadRows { rank, ticket, ids } => {
                let result = self.read(&ids).map_err(|error| error.to_string());
                return Some(Computed::Rows { rank, ticket, result }.into());
            }
            Job::WriteRows { rank, ticket, records } => {
                return Some(self.write(rank, ticket, records));
            }
            Job::Close { update: Update::Default, .. } if has_updater => {
                let reason =
                    "an updater takes no tables; give this one an optimizer, or opt it out";
                (Err(skipped(reason)), None)
            }
            Job::Close { addends, divisor, update: Update::Optimizer(settings), .. } => {
                if settings.clip_norm.is_some() {
                    return Some(self.hold(&addends, divisor, settings).into());
                }
                (self.finite_sum(&addends, divisor), Some((settings, 1.0)))
            }
            Job::Close { addends, divisor, .. } => {
                (self.sum(&addends, divisor).map(|(total, _)| Some(total)).map_err(skipped), None)
            }
            Job::Release { scale } => match (self.held.take(), scale) {
                (Some((Err(outcome), _)), _) => (Err(outcome), None),
                (Some((sum, settings)), Some(scale)) => (sum, Some((settings, scale))),
                _ => (Err(Outcome::NotFinite { worker: None }), None),
            },
            Job::Redo(change) => (
                self.received(&change.payload).map(Some).map_err(skipped),
                change.application.optimizer,
            ),
            Job::Discard(outcome) => (Err(outcome), None),
        };
        let applied = sum.and_then(|sum| {
            sum.map_or(Ok(None), |sum| self.apply(sum, optimizer, is_recorded)).map_err(skipped)
        });
        Some(match applied {
            Ok(change) => Report { computed: Computed::Updated(Bytes::new()), change },
            Err(outcome) => Computed::Unchanged(outcome).into(),
        })
    }

    fn write(&mut self, rank: u32, ticket: u64, records: Bytes) -> Report {
        let rows = Addend { rank, bytes: records.clone(), form: Form::Rows, weight: 1.0 };
        let written = self.merge(&[rows]).and_then(|total| self.replace(&total));
        let payload = Payload { values: records, ..Payload::default() };
        let change = written
            .is_ok()
            .then(|| Box::new(Change { application: Application::default(), payload }));
        let result = written.map(|()| Bytes::new()).map_err(|error| error.to_string());
        Report { computed: Computed::Rows { rank, ticket, result }, change }
    }

    fn apply(
        &mut self,
        sum: Total,
        optimizer: Option<(Arc<Settings>, f64)>,
        is_recorded: bool,
    ) -> Result<Option<Box<Change>>> {
        match &optimizer {
            Some((settings, norm_scale)) => self.optimize(&sum, settings, *norm_scale)?,
            None => self.replace(&sum)?,
        }
        if !is_recorded {
            return Ok(None);
        }
        let places = Bytes::copy_from_slice(bytemuck::cast_slice(&sum.ids));
        let payload = Payload { places, values: Arc::new(sum.rows).lend()? };
        Ok(Some(Box::new(Change {
            application: Application { optimizer, is_lazy: false },
            payload,
        })))
    }

    /// The sum that a primary has applied.
    fn received(&self, Payload { places, values }: &Payload) -> Result<Total> {
        let ids = Vec::from_iter(records(places, 0).map(|(id, _)| id));
        if values.len() != ids.len() * self.wide_bytes || !ids.is_sorted_by(|a, b| a < b) {
            invalid!("{} bytes are not the rows of {} ascending ids", values.len(), ids.len());
        }
        Ok(Total { ids, rows: self.cpu.storage().copy_of(&values[..])? })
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

    fn optimize(&mut self, total: &Total, settings: &Settings, norm_scale: f64) -> Result<()> {
        let found = self.make_room(&total.ids, Some(settings))?;
        let slots = Vec::from_iter(found.into_iter().zip(&total.ids).map(|(slot, &id)| {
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
