//! Sets and optimizes the rows of a table.

use std::ops::Range;
use std::slice::{Chunks, ChunksMut};
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::device::{RowSource, magnitude, update_rows};
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings, Step};
use gradmill_common::storage::Storage;
use gradmill_common::table::{InitialRows, Retention, mix};
use gradmill_proto::data::Outcome;
use gradmill_proto::figures::RowCounts;

use super::candidates::{Candidates, SET_BYTES};
use super::format::Format;
use super::pages::Pages;
use super::rows::{Rows, Slot};
use super::sum::Total;
use super::turnover::{Authority, Cause};
use crate::budget::Account;
use crate::guard::{GradientBound, WeightBound, judge_trial};

pub(super) struct Weights {
    pub(super) format: Format,
    pub(super) retention: Retention,
    pub(super) partitions: Range<usize>,
    pub(super) initial: InitialRows,
    pub(super) rows: Rows,
    pub(super) candidates: Candidates,
    /// It counts the rounds of the table, and not those of a row.
    pub(super) history: Option<History>,
    /// Those that it has applied, with any optimizer or none.
    pub(super) rounds: u64,
    /// No row has a higher one.
    pub(super) latest_stamp: u64,
    /// All but `stored`, of the changes that it has made as a primary.
    pub(super) counts: RowCounts,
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

/// One step of an optimizer.
pub(super) struct Descent<'a> {
    pub(super) settings: &'a Arc<Settings>,
    pub(super) scale: f64,
    pub(super) room: Room,
}

impl Weights {
    /// It has no rows, and its candidates have no memory yet.
    pub(super) fn new(spec: &KeySpec, partitions: Range<usize>, account: Arc<Account>) -> Self {
        let table = spec.table.unwrap_or_default();
        let format = Format::new(&spec.layout, table.storage);
        let initial = InitialRows::new(&spec.key, table.storage.unwrap_or(format.dtype), table);
        let stride =
            format.stored_bytes + usize::from(table.reserves_row_state) * format.number_bytes();
        let rows = Rows::new(stride, format.stored_bytes, table.retention.keeps_ages(), account);
        Self {
            format,
            retention: table.retention,
            candidates: Candidates::new(
                &table.retention,
                partitions.clone(),
                rows.pages_for(SET_BYTES),
            ),
            partitions,
            bound: WeightBound::new(initial.bound()),
            initial,
            rows,
            history: None,
            rounds: 0,
            latest_stamp: 0,
            counts: RowCounts::default(),
            is_bound_shared: true,
            version: 0,
        }
    }

    /// The room for state that each row has.
    pub(super) fn state_bytes(&self) -> usize {
        self.rows.stride() - self.format.stored_bytes
    }

    /// Gives each row room for so much state. A row that is set then takes its state's memory too, so that a
    /// push to it needs none.
    pub(super) fn reserve_state(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.state_bytes() {
            self.rows.move_to(
                self.rows.pages_for(self.format.stored_bytes + bytes),
                self.rows.stride(),
            )?;
        }
        Ok(())
    }

    /// Aligned memory for so many wide rows, each with so much state.
    pub(super) fn scratch(&self, state_bytes: usize, rows: usize) -> Vec<u64> {
        vec![0; (rows * (self.format.wide_bytes + state_bytes)).div_ceil(size_of::<u64>())]
    }

    /// Sets the weights, and leaves their state. `bound` is that on the rows which other buckets are given.
    pub(super) fn replace(
        &mut self,
        total: &Total,
        bound: f64,
        cause: Cause,
        authority: &mut Authority<'_>,
    ) -> Result<()> {
        self.change_rows(total, cause, authority, |this, slots| {
            let (format, mut largest) = (this.format, bound);
            total.for_each_batch(|places, values| {
                for (slot, row) in slots[places].iter().zip(values.chunks(format.wide_bytes)) {
                    if let Some(slot) = *slot {
                        format.store(row, None, this.rows.row_mut(slot));
                    }
                }
                largest = largest.max(magnitude(format.dtype.wide(), [values]));
                Ok(())
            })?;
            this.bound.value = this.bound.value.max(largest);
            Ok(())
        })
    }

    /// Whether the rows can stay where they are for a step with these settings.
    fn has_state_for(&self, settings: &Settings) -> bool {
        self.history.is_none_or(|history| history.suits(settings))
            && self.format.state_bytes(settings) <= self.state_bytes()
    }

    /// The bound on the weights after a step, if that is sure to be safe and to need no larger rows.
    pub(super) fn foresee(
        &self,
        gradient: &GradientBound,
        settings: &Settings,
        factor: f64,
    ) -> Option<f64> {
        gradient
            .foresee(self.format.dtype, settings, factor, &self.bound)
            .filter(|_| self.is_bound_shared && self.has_state_for(settings))
    }

    /// How much of each row's state an optimizer with these settings goes on from.
    fn kept_state(&self, settings: &Settings) -> usize {
        match self.history.is_none_or(|history| history.suits(settings)) {
            true => self.state_bytes().min(self.format.state_bytes(settings)),
            false => 0,
        }
    }

    /// Takes the memory that the rows which exist will need for a step, and changes none.
    pub(super) fn make_room(&self, settings: &Settings) -> Result<Room> {
        if self.has_state_for(settings) {
            return Ok(Room(None));
        }
        let mut pages =
            self.rows.pages_for(self.format.stored_bytes + self.format.state_bytes(settings));
        pages.grow_to(self.rows.len())?;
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
        let Format { dtype, wide_bytes: size, .. } = self.format;
        let stride = size + self.format.state_bytes(settings);
        let history = self.history.filter(|history| history.suits(settings));
        let step = history.unwrap_or(History::new(settings)).next_step(settings, scale);
        let mut copy = host.zeroed(total.ids.len() * stride)?;
        self.gather(
            &total.ids,
            &self.rows_at(&total.slots_in(&self.rows)),
            self.kept_state(settings),
            false,
            copy.bytes_mut()?.chunks_mut(stride),
        );
        let all = copy.bytes_mut()?;
        total.for_each_batch(|places, gradients| {
            let rows = all[places.start * stride..].chunks_mut(stride);
            update_rows(step, dtype.wide(), &mut Packed(gradients.chunks(size), rows))
        })?;
        let copy = copy.bytes()?;
        let tensor =
            |index: usize| copy.chunks(stride).map(move |row| &row[index * size..][..size]);
        let row_state =
            copy.chunks(stride).map(|row| &row[size..]).filter(|_| settings.is_row_wise());
        if magnitude(dtype.wide(), row_state).is_infinite() {
            return Ok(Err(crate::guard::OVERFLOW));
        }
        Ok(judge_trial(dtype, &step, tensor).map(|bound| bound.max(self.bound.under(settings))))
    }

    /// Takes a step, after which `bound` is that on the weights. If it fails, nothing has changed.
    pub(super) fn optimize(
        &mut self,
        total: &Total,
        Descent { settings, scale, room }: Descent<'_>,
        bound: f64,
        authority: &mut Authority<'_>,
    ) -> Result<()> {
        if !self.has_state_for(settings) {
            let pages = room.0.map_or_else(
                || self.make_room(settings).map(|room| room.0),
                |pages| Ok(Some(pages)),
            )?;
            let kept = self.format.stored_bytes + self.kept_state(settings);
            pages.map_or(Ok(()), |pages| self.rows.move_to(pages, kept))?;
            self.history.take_if(|history| !history.suits(settings));
        }
        self.change_rows(total, Cause::Push, authority, |this, slots| {
            let history = this.history.get_or_insert(History::new(settings));
            let step = history.next_step(settings, scale);
            history.count(&step);
            this.bound.raise(bound, settings);
            this.is_bound_shared = true;
            let (format, mut scratch) = (this.format, Vec::new());
            total.for_each_batch(|places, gradients| {
                let gradients = gradients.chunks(format.wide_bytes);
                let slots = &slots[places.start..];
                match format.is_wide() {
                    true => {
                        let mut rows = Scattered { rows: &mut this.rows, slots, gradients };
                        update_rows(step, format.dtype.wide(), &mut rows)
                    }
                    false => {
                        let state_bytes = format.state_bytes(settings);
                        this.update_widened(step, state_bytes, slots, gradients, &mut scratch)
                    }
                }
            })
        })
    }

    /// Updates as many of the rows at `slots` as there are `gradients`. The rounding of a row depends on the
    /// table's seed, its id and the round alone.
    fn update_widened(
        &mut self,
        step: Step,
        state_bytes: usize,
        slots: &[Option<Slot>],
        gradients: Chunks<'_, u8>,
        scratch: &mut Vec<u64>,
    ) -> Result<()> {
        let (format, stride) = (self.format, self.format.wide_bytes + state_bytes);
        let (count, seed) = (gradients.len(), mix(self.initial.seed() ^ mix(self.rounds)));
        scratch.resize((count * stride).div_ceil(size_of::<u64>()), 0);
        let scratch = bytemuck::cast_slice_mut::<_, u8>(scratch);
        let stored = || {
            slots[..count].iter().enumerate().filter_map(|(index, slot)| Some((index, (*slot)?)))
        };
        for ((index, slot), wide) in stored().zip(scratch.chunks_exact_mut(stride)) {
            self.rows.prefetch_ahead(&slots[index..]);
            format.load(self.rows.row(slot), state_bytes, wide);
        }
        let gradients = gradients.zip(slots).filter_map(|(gradient, slot)| slot.map(|_| gradient));
        update_rows(step, format.dtype.wide(), &mut Packed(gradients, scratch.chunks_mut(stride)))?;
        for ((_, slot), wide) in stored().zip(scratch.chunks_exact(stride)) {
            format.store(wide, Some(seed ^ self.rows.id(slot)), self.rows.row_mut(slot));
        }
        Ok(())
    }
}

/// The rows that have yet to be updated, where the table keeps them, and the gradients of the first few.
struct Scattered<'a> {
    rows: &'a mut Rows,
    slots: &'a [Option<Slot>],
    gradients: Chunks<'a, u8>,
}

impl RowSource for Scattered<'_> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        loop {
            let gradient = self.gradients.next()?;
            self.rows.prefetch_ahead(self.slots);
            if let Some(slot) = *self.slots.split_off_first()? {
                return Some((gradient, self.rows.row_mut(slot)));
            }
        }
    }
}

/// The same for a copy of those rows.
struct Packed<'a, G>(G, ChunksMut<'a, u8>);

impl<'a, G: Iterator<Item = &'a [u8]>> RowSource for Packed<'a, G> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        Some((self.0.next()?, self.1.next()?))
    }
}
