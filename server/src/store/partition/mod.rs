//! One partition of a table, and the arithmetic of its rounds. It is always in host memory.
//!
//! A round gathers the rows that it touches into a small dense tensor, runs the usual kernel on
//! that, and puts them back. Other rows get no decay and no momentum.

mod budget;
mod rows;

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{self, Cast, Context, Device, Sum};
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{Settings, Step};
use gradmill_common::protocol::data::{Outcome, Update};
use gradmill_common::storage::Block;
use gradmill_common::table::{InitialRows, TableSpec, records, sum_rows};
use gradmill_common::{Result, invalid};

pub(crate) use self::budget::Budget;
use self::rows::{Rows, Slot};
use super::{Addend, Computed, Job};

pub(super) struct Partition {
    cpu: &'static dyn Device,
    dtype: DType,
    /// The size of a row on the wire, and in the wide type in which it is kept.
    row_bytes: usize,
    wide_bytes: usize,
    initial: InitialRows,
    rows: Rows,
    /// With its number of steps, which counts the rounds of the table and not those of a row.
    optimizer: Option<(Settings, u64)>,
    /// A round that waits for the verdict of norm clipping.
    held: Option<(Result<Total, Outcome>, Arc<Settings>)>,
}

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
        Ok(Self { cpu, dtype, row_bytes, wide_bytes, initial, rows, optimizer: None, held: None })
    }

    pub(super) fn run(&mut self, job: Job, has_updater: bool) -> Option<Computed> {
        let ended = match job {
            Job::Init { .. } => return Some(Computed::Created(Ok(Bytes::new()))),
            Job::Fold(_) => return None,
            Job::ReadRows { rank, ticket, ids } => {
                let result = self.read(&ids).map_err(|error| error.to_string());
                return Some(Computed::Rows { rank, ticket, result });
            }
            Job::WriteRows { rank, ticket, records } => {
                let written = self.merge(&[Addend { rank, bytes: records, weight: 1.0 }]);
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
                let total = (!addends.is_empty()).then(|| self.finite_sum(&addends, divisor));
                total.map_or(Ok(()), |total| self.optimize(total?, &settings, 1.0).map_err(skipped))
            }
            Job::Close { addends, divisor, .. } => self
                .sum(&addends, divisor)
                .and_then(|(total, _)| self.replace(&total))
                .map_err(skipped),
            Job::Release { scale } => match (self.held.take(), scale) {
                (Some((Err(outcome), _)), _) if outcome != Outcome::Done => Err(outcome),
                (_, None) => Err(Outcome::NotFinite { worker: None }),
                (Some((Ok(total), settings)), Some(scale)) => {
                    self.optimize(total, &settings, scale).map_err(skipped)
                }
                _ => Ok(()),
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
        // A round of abstentions is held too, as one that is done.
        let total =
            if addends.is_empty() { Err(Outcome::Done) } else { self.finite_sum(addends, divisor) };
        let measured = total.and_then(|total| {
            self.make_room(&total.ids, Some(&settings)).map_err(skipped)?;
            let norms =
                self.cpu.squared_norms(&[(self.dtype.wide(), &total.rows)]).map_err(skipped)?;
            Ok((total, norms[0]))
        });
        let squared_norm = match &measured {
            Ok((_, squared_norm)) => *squared_norm,
            Err(Outcome::Done) => 0.0,
            Err(_) => f64::NAN,
        };
        self.held = Some((measured.map(|(total, _)| total), settings));
        Computed::Held { squared_norm }
    }

    /// Reading a row that was never written does not store it.
    fn read(&self, ids: &[u8]) -> Result<Bytes> {
        let ids = Vec::from_iter(records(ids, 0).map(|(id, _)| id));
        let slots = self.rows.find_all(&ids);
        self.rows.warm(&slots, self.wide_bytes);
        let mut rows = self.gather(&ids, &slots, 0)?;
        if self.row_bytes != self.wide_bytes {
            let wide =
                std::mem::replace(&mut rows, self.cpu.storage().alloc(ids.len() * self.row_bytes)?);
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
        let mut all = Vec::new();
        for Addend { bytes, weight, .. } in addends {
            all.extend(records(bytes, self.row_bytes).map(|(id, row)| (id, row, *weight)));
        }
        all.sort_by_key(|&(id, ..)| id);
        let groups = || all.chunk_by(|a, b| a.0 == b.0);
        let ids = Vec::from_iter(groups().map(|group| group[0].0));
        let mut rows = self.cpu.storage().alloc(ids.len() * self.wide_bytes)?;
        for (total, group) in rows.bytes_mut()?.chunks_mut(self.wide_bytes).zip(groups()) {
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

    fn finite_sum(&self, addends: &[Addend], divisor: Option<f64>) -> Result<Total, Outcome> {
        let is_at_fault = |addend: &&Addend| {
            matches!(self.sum(std::slice::from_ref(addend), None), Ok((_, false)))
        };
        match self.sum(addends, divisor).map_err(skipped)? {
            (total, true) => Ok(total),
            (_, false) => Err(Outcome::NotFinite {
                worker: addends.iter().find(is_at_fault).map(|addend| addend.rank),
            }),
        }
    }

    /// Sets the weights, and leaves their state.
    fn replace(&mut self, total: &Total) -> Result<()> {
        let slots = self.make_room(&total.ids, None)?;
        self.scatter(&total.ids, &slots, &[&total.rows])
    }

    fn optimize(&mut self, mut total: Total, settings: &Settings, norm_scale: f64) -> Result<()> {
        let slots = self.make_room(&total.ids, Some(settings))?;
        self.rows.warm(&slots, self.rows.stride());
        let steps = self.optimizer.map_or(0, |(_, steps)| steps);
        let stateless = self.optimizer.is_none_or(|(earlier, _)| earlier.state_slots() == 0);
        let step = Step::new(settings, steps + 1, stateless, norm_scale);
        let parts = (0..=step.state_slots()).map(|part| self.gather(&total.ids, &slots, part));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let [weights, state @ ..] = &mut parts[..] else { invalid!("a row has weights") };
        let (dtype, fresh) = (self.dtype.wide(), &mut total.rows);
        self.cpu.update(&mut [device::Update { step, dtype, weights, fresh, state }])?;
        self.optimizer = Some((*settings, steps + 1));
        self.scatter(&total.ids, &slots, &Vec::from_iter([&total.rows].into_iter().chain(&*state)))
    }

    /// Takes the memory for these rows and for the optimizer's state, and finds those that exist.
    fn make_room(&mut self, ids: &[u64], settings: Option<&Settings>) -> Result<Vec<Option<Slot>>> {
        if let Some(settings) = settings {
            let stride = (1 + settings.state_slots()) * self.wide_bytes;
            match self.optimizer {
                Some((earlier, _)) if !settings.continues(&earlier) => {
                    self.rows.resize_rows(stride, self.wide_bytes)?;
                    self.optimizer = None;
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

    /// One part of each row: 0 is the weights, and the others are state.
    fn gather(&self, ids: &[u64], slots: &[Option<Slot>], part: usize) -> Result<Block> {
        let mut block = self.cpu.storage().alloc(ids.len() * self.wide_bytes)?;
        for ((target, slot), &id) in
            block.bytes_mut()?.chunks_mut(self.wide_bytes).zip(slots).zip(ids)
        {
            match slot {
                Some(slot) => target.copy_from_slice(
                    &self.rows.row(*slot)[part * self.wide_bytes..][..self.wide_bytes],
                ),
                None if part == 0 => self.initial.fill(id, target),
                None => target.fill(0),
            }
        }
        Ok(block)
    }

    /// Stores the first parts of each row. There is room for those that are new.
    fn scatter(&mut self, ids: &[u64], slots: &[Option<Slot>], parts: &[&Block]) -> Result<()> {
        let (size, parts) =
            (self.wide_bytes, parts.iter().map(|part| part.bytes()).collect::<Result<Vec<_>>>()?);
        for (position, (&id, slot)) in ids.iter().zip(slots).enumerate() {
            let slot = slot.unwrap_or_else(|| self.rows.insert(id));
            for (target, part) in self.rows.row_mut(slot).chunks_mut(size).zip(&parts) {
                target.copy_from_slice(&part[position * size..][..size]);
            }
        }
        Ok(())
    }
}

fn skipped(error: gradmill_common::Error) -> Outcome {
    Outcome::Skipped(error.to_string())
}
