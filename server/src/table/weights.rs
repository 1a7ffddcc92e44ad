//! Reads, sets and optimizes the rows of a table.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context, RowSource, magnitude, update_rows};
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::optim::{History, Settings};
use gradmill_common::storage::Storage;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{InitialRows, records};
use gradmill_proto::data::Outcome;

use super::pages::Pages;
use super::rows::{Rows, Slot};
use super::sum::{Total, wide_bytes};
use crate::budget::Account;
use crate::guard::{GradientBound, WeightBound, judge_trial};

pub(super) struct Weights {
    pub(super) dtype: DType,
    /// The size of a row without its state, in the wide type in which it is kept.
    pub(super) wide_bytes: usize,
    initial: InitialRows,
    pub(super) rows: Rows,
    /// It counts the rounds of the table, and not those of a row.
    pub(super) history: Option<History>,
    pub(super) bound: WeightBound,
    /// Whether the bound is that of the whole table. After a load it is only that of these rows, until the
    /// buckets have voted on a round.
    pub(super) is_bound_shared: bool,
    /// Counts the changes.
    pub(super) version: u64,
}

/// The pages that the rows move to, if an optimizer needs other state than they have.
#[derive(Default)]
pub(super) struct Room(Option<Pages>);

impl Weights {
    pub(super) fn new(row: &Layout, initial: InitialRows, account: Arc<Account>) -> Self {
        let (wide_bytes, bound) = (wide_bytes(row), WeightBound::new(initial.bound()));
        Self {
            dtype: row.dtype(),
            wide_bytes,
            initial,
            rows: Rows::new(wide_bytes, account),
            history: None,
            bound,
            is_bound_shared: true,
            version: 0,
        }
    }

    /// Returns a table like this one with no rows, which is charged to the same account.
    pub(super) fn emptied(&self) -> Self {
        let (rows, initial) = (self.rows.emptied(), self.initial.clone());
        Self {
            rows,
            bound: WeightBound::new(initial.bound()),
            is_bound_shared: false,
            initial,
            history: None,
            version: self.version + 1,
            ..*self
        }
    }

    /// Gives each row room for so many tensors of state. A row that is set then takes its state's memory
    /// too, so that a push to it needs none.
    pub(super) fn reserve_state(&mut self, slots: usize) -> Result<()> {
        let stride = (1 + slots) * self.wide_bytes;
        if stride > self.rows.stride() {
            self.rows.move_to(self.rows.pages_for(stride), self.rows.stride())?;
        }
        Ok(())
    }

    /// Reading a row that was never written does not store it.
    pub(super) fn read(&self, ids: &[u8], host: &Storage) -> Result<Bytes> {
        let ids = Vec::from_iter(records(ids, 0).map(|(id, _)| id));
        let mut rows = host.alloc(ids.len() * self.wide_bytes)?;
        self.gather(&ids, self.wide_bytes, rows.bytes_mut()?.chunks_mut(self.wide_bytes));
        let (from, to) = (self.dtype.wide(), self.dtype);
        if from != to {
            let mut rounded = host.alloc(rows.size() / from.size() * to.size())?;
            Context::Cpu.device()?.cast(&mut [Cast {
                source: rows.span(),
                from,
                target: rounded.span_mut(),
                to,
            }])?;
            rows = rounded;
        }
        Arc::new(rows).lend()
    }

    /// Copies the first `bytes` of each row, or else its initial weights, to the start of its target.
    fn gather<'a>(&self, ids: &[u64], bytes: usize, targets: impl Iterator<Item = &'a mut [u8]>) {
        let slots = self.rows.find_all(ids);
        let stored =
            Vec::from_iter(slots.iter().map(|slot| Some(&self.rows.row((*slot)?)[..bytes])));
        let mut ahead = stored.iter().flatten().copied();
        ahead.by_ref().take(LOOKAHEAD).for_each(prefetch);
        for ((target, row), &id) in targets.zip(&stored).zip(ids) {
            prefetch(ahead.next().unwrap_or_default());
            match row {
                Some(row) => target[..bytes].copy_from_slice(row),
                None => self.initial.fill(id, &mut target[..self.wide_bytes]),
            }
        }
    }

    /// Sets the weights, and leaves their state. `bound` is that on the rows which other buckets are given.
    pub(super) fn replace(&mut self, total: &Total, bound: f64) -> Result<()> {
        let (slots, values) = (self.rows.find_and_reserve(&total.ids)?, total.rows.bytes()?);
        for ((&id, slot), row) in total.ids.iter().zip(slots).zip(values.chunks(self.wide_bytes)) {
            let slot = slot.unwrap_or_else(|| self.rows.insert(id));
            self.rows.row_mut(slot)[..row.len()].copy_from_slice(row);
        }
        self.bound.value = self.bound.value.max(bound).max(magnitude(self.dtype.wide(), [values]));
        self.version += 1;
        Ok(())
    }

    /// Whether the rows can stay where they are for a step with these settings.
    pub(super) fn has_state_for(&self, settings: &Settings) -> bool {
        self.history.is_none_or(|history| history.suits(settings))
            && self.stride_for(settings) <= self.rows.stride()
    }

    /// The bound on the weights after a step, if that is sure to be safe and to need no larger rows.
    pub(super) fn foresee(
        &self,
        gradient: &GradientBound,
        settings: &Settings,
        factor: f64,
    ) -> Option<f64> {
        gradient
            .foresee(self.dtype, settings, factor, &self.bound)
            .filter(|_| self.is_bound_shared && self.has_state_for(settings))
    }

    fn stride_for(&self, settings: &Settings) -> usize {
        (1 + settings.state_slots()) * self.wide_bytes
    }

    /// The part of each row that an optimizer with these settings goes on from.
    fn kept_bytes(&self, settings: &Settings) -> usize {
        match self.history.is_none_or(|history| history.suits(settings)) {
            true => self.rows.stride().min(self.stride_for(settings)),
            false => self.wide_bytes,
        }
    }

    /// Takes the memory that a step will need, and changes no row.
    pub(super) fn make_room(&mut self, total: &Total, settings: &Settings) -> Result<Room> {
        let new =
            self.rows.find_and_reserve(&total.ids)?.iter().filter(|slot| slot.is_none()).count();
        if self.has_state_for(settings) {
            return Ok(Room(None));
        }
        let mut pages = self.rows.pages_for(self.stride_for(settings));
        pages.grow_to(self.rows.len() + new)?;
        Ok(Room(Some(pages)))
    }

    /// Returns the bound on the weights that a step would leave, or how the round must end instead.
    pub(super) fn try_on_copy(
        &self,
        total: &Total,
        settings: &Settings,
        scale: f64,
        host: &Storage,
    ) -> Result<Result<f64, Outcome>> {
        let (stride, size) = (self.stride_for(settings), self.wide_bytes);
        let history = self.history.filter(|history| history.suits(settings));
        let step = history.unwrap_or(History::new(settings)).next_step(settings, scale);
        let mut copy = host.zeroed(total.ids.len() * stride)?;
        self.gather(&total.ids, self.kept_bytes(settings), copy.bytes_mut()?.chunks_mut(stride));
        let mut pairs =
            Packed(total.rows.bytes()?.chunks(size).zip(copy.bytes_mut()?.chunks_mut(stride)));
        update_rows(step, self.dtype.wide(), &mut pairs)?;
        let copy = copy.bytes()?;
        let tensor =
            |index: usize| copy.chunks(stride).map(move |row| &row[index * size..][..size]);
        Ok(judge_trial(self.dtype, &step, tensor)
            .map(|bound| bound.max(self.bound.under(settings))))
    }

    /// Takes a step, after which `bound` is that on the weights. If it fails, nothing has changed.
    pub(super) fn optimize(
        &mut self,
        total: &Total,
        settings: &Arc<Settings>,
        scale: f64,
        Room(pages): Room,
        bound: f64,
    ) -> Result<()> {
        if !self.has_state_for(settings) {
            let pages = match pages {
                Some(pages) => Some(pages),
                None => self.make_room(total, settings)?.0,
            };
            pages.map_or(Ok(()), |pages| self.rows.move_to(pages, self.kept_bytes(settings)))?;
            self.history.take_if(|history| !history.suits(settings));
        }
        let found = self.rows.find_and_reserve(&total.ids)?;
        let slots = Vec::from_iter(found.into_iter().zip(&total.ids).map(|(slot, &id)| {
            slot.unwrap_or_else(|| {
                let slot = self.rows.insert(id);
                self.initial.fill(id, &mut self.rows.row_mut(slot)[..self.wide_bytes]);
                slot
            })
        }));
        let history = self.history.get_or_insert(History::new(settings));
        let step = history.next_step(settings, scale);
        history.count(&step);
        self.bound.raise(bound, settings);
        (self.is_bound_shared, self.version) = (true, self.version + 1);

        slots.iter().take(LOOKAHEAD).for_each(|&slot| prefetch(self.rows.row(slot)));
        let gradients = total.rows.bytes()?.chunks(self.wide_bytes);
        update_rows(
            step,
            self.dtype.wide(),
            &mut Scattered { rows: &mut self.rows, slots: &slots, gradients },
        )
    }
}

/// The rows of a round that have yet to be updated, where the table keeps them.
struct Scattered<'a> {
    rows: &'a mut Rows,
    slots: &'a [Slot],
    gradients: std::slice::Chunks<'a, u8>,
}

impl RowSource for Scattered<'_> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        if let Some(&ahead) = self.slots.get(LOOKAHEAD) {
            prefetch(self.rows.row(ahead));
        }
        Some((self.gradients.next()?, self.rows.row_mut(*self.slots.split_off_first()?)))
    }
}

/// The same for a copy of those rows.
struct Packed<'a>(std::iter::Zip<std::slice::Chunks<'a, u8>, std::slice::ChunksMut<'a, u8>>);

impl RowSource for Packed<'_> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        self.0.next()
    }
}
