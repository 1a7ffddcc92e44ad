//! Sets and optimizes the rows of a table. Every write of rows goes through `change_rows` in
//! `turnover`, which decides which ids get a row and which rows are evicted.

use std::ops::Range;
use std::slice::{Chunks, ChunksMut};
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::device::{RowSource, magnitude, update_rows};
use gradmill_common::initial_rows::InitialRows;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{History, Settings, UpdateScalars};
use gradmill_common::storage::Storage;
use gradmill_common::table::{Retention, mix};
use gradmill_proto::data::Outcome;
use gradmill_proto::figures::RowCounts;

use super::addressing::Slot;
use super::candidates::{Candidates, SET_BYTES};
use super::format::Format;
use super::packing::Packer;
use super::pages::Pages;
use super::rows::Rows;
use super::sum::Total;
use super::turnover_source::{Cause, TurnoverSource};
use crate::budget::Account;
use crate::guard::{GradientBound, WeightBound, judge_trial};

/// A table's rows on one shard, with all the state that a load replaces together with them.
pub(super) struct Weights {
    pub(super) format: Format,
    pub(super) retention: Retention,
    pub(super) partitions: Range<usize>,
    /// Generates the initial weights of an id that has no row.
    pub(super) initial: InitialRows,
    pub(super) rows: Rows,
    pub(super) candidates: Candidates,
    /// The optimizer's history. It counts the steps of the whole table, and not those of each row.
    pub(super) history: Option<History>,
    /// The number of rounds that have been applied, with any optimizer or none.
    pub(super) rounds: u64,
    /// No row has a higher stamp than this.
    pub(super) latest_stamp: u64,
    /// The rows that this table has admitted, refused and evicted as a primary. The `stored` field
    /// is not kept up to date here.
    pub(super) counts: RowCounts,
    pub(super) bound: WeightBound,
    /// Whether `bound` covers the whole table. After a load it covers only this bucket's rows,
    /// until the buckets have voted on a round.
    pub(super) is_bound_shared: bool,
    /// Counts the changes of the rows, so that a prepared round can tell that its vote is outdated.
    pub(super) version: u64,
}

/// Pages that are allocated ahead for the rows to move to, if an optimizer needs other state than
/// the rows have room for.
#[derive(Default)]
pub(super) struct ResizedPages(Option<Pages>);

/// One step of an optimizer.
pub(super) struct OptimizerStep<'a> {
    pub(super) settings: &'a Arc<Settings>,
    pub(super) scale: f64,
    pub(super) room: ResizedPages,
}

impl Weights {
    /// Creates a table with no rows. The caller must still allocate the memory of its candidates.
    pub(super) fn new(spec: &KeySpec, partitions: Range<usize>, account: Arc<Account>) -> Self {
        let table = spec.table.unwrap_or_default();
        let format = Format::new(&spec.layout, table.storage);
        let initial = InitialRows::new(&spec.key, table.storage.unwrap_or(format.dtype), table);
        let row_state_bytes = if table.reserves_row_state { format.number_bytes() } else { 0 };
        let stride = format.stored_bytes + row_state_bytes;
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

    /// The number of bytes that each row has for optimizer state.
    pub(super) fn state_bytes(&self) -> usize {
        self.rows.stride() - self.format.stored_bytes
    }

    /// Gives each row room for at least `bytes` of state. A row that is set then takes the memory
    /// for its state too, so that a later push to it needs none.
    pub(super) fn reserve_state(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.state_bytes() {
            self.rows.move_to(
                self.rows.pages_for(self.format.stored_bytes + bytes),
                self.rows.stride(),
            )?;
        }
        Ok(())
    }

    /// Returns a packer for the rows as they are now.
    pub(super) fn packer(&self, spec: &KeySpec, is_delta: bool) -> Packer {
        Packer::new(spec, self.format, self.state_bytes(), self.history, self.rounds, is_delta)
    }

    /// Overwrites the weights of the rows in `total`, and leaves their state as it is. `bound`
    /// covers the rows that the table's other buckets are given in the same change.
    pub(super) fn replace(
        &mut self,
        total: &Total,
        bound: f64,
        cause: Cause,
        source: &mut TurnoverSource<'_>,
    ) -> Result<()> {
        self.change_rows(total, cause, source, |this, slots| {
            let format = this.format;
            let mut largest = bound;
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
        self.history.is_none_or(|history| history.is_compatible_with(settings))
            && self.format.state_bytes(settings) <= self.state_bytes()
    }

    /// Returns the bound on the weights after a step, if the step is sure not to overflow and needs
    /// no larger rows. Otherwise a trial is needed.
    pub(super) fn foresee(
        &self,
        gradient: &GradientBound,
        settings: &Settings,
        factor: f64,
    ) -> Option<f64> {
        if !self.is_bound_shared || !self.has_state_for(settings) {
            return None;
        }
        gradient.foresee(self.format.dtype, settings, factor, &self.bound)
    }

    /// How many bytes of each row's state an optimizer with these settings continues from. Another
    /// kind of optimizer starts from none.
    fn kept_state(&self, settings: &Settings) -> usize {
        if self.history.is_none_or(|history| history.is_compatible_with(settings)) {
            self.state_bytes().min(self.format.state_bytes(settings))
        } else {
            0
        }
    }

    /// Allocates the memory that the existing rows will need for a step with these settings. It
    /// changes no row.
    pub(super) fn make_room(&self, settings: &Settings) -> Result<ResizedPages> {
        if self.has_state_for(settings) {
            return Ok(ResizedPages(None));
        }
        let mut pages =
            self.rows.pages_for(self.format.stored_bytes + self.format.state_bytes(settings));
        pages.grow_to(self.rows.len())?;
        Ok(ResizedPages(Some(pages)))
    }

    /// Tries a step on a copy of the rows in `total`, and returns the bound on the weights that it
    /// would leave. The inner error is the round's outcome if the step would overflow, and the
    /// outer error means that the trial could not run.
    pub(super) fn try_on_copy(
        &self,
        total: &Total,
        settings: &Settings,
        scale: f64,
        host: &Storage,
    ) -> Result<Result<f64, Outcome>> {
        let Format { dtype, wide_bytes: size, .. } = self.format;
        let stride = size + self.format.state_bytes(settings);
        let history = self.history.filter(|history| history.is_compatible_with(settings));
        let scalars = history.unwrap_or(History::new(settings)).next_step(settings, scale);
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
            update_rows(
                scalars,
                dtype.wide(),
                &mut CopiedRows { gradients: gradients.chunks(size), rows },
            )
        })?;
        let copy = copy.bytes()?;
        let tensor =
            |index: usize| copy.chunks(stride).map(move |row| &row[index * size..][..size]);
        let row_state = copy.chunks(stride).map(|row| &row[size..]);
        if settings.is_row_wise() && magnitude(dtype.wide(), row_state).is_infinite() {
            return Ok(Err(crate::guard::OVERFLOW));
        }
        Ok(judge_trial(dtype, &scalars, tensor).map(|bound| bound.max(self.bound.under(settings))))
    }

    /// Takes an optimizer step on the rows in `total`. `bound` is the bound on the weights
    /// afterwards. If it fails, nothing has changed.
    pub(super) fn optimize(
        &mut self,
        total: &Total,
        OptimizerStep { settings, scale, room }: OptimizerStep<'_>,
        bound: f64,
        source: &mut TurnoverSource<'_>,
    ) -> Result<()> {
        if !self.has_state_for(settings) {
            let pages = match room.0 {
                Some(pages) => Some(pages),
                None => self.make_room(settings)?.0,
            };
            let kept = self.format.stored_bytes + self.kept_state(settings);
            if let Some(pages) = pages {
                self.rows.move_to(pages, kept)?;
            }
            self.history.take_if(|history| !history.is_compatible_with(settings));
        }
        self.change_rows(total, Cause::Push, source, |this, slots| {
            let history = this.history.get_or_insert(History::new(settings));
            let scalars = history.next_step(settings, scale);
            history.record_step(&scalars);
            this.bound.raise(bound, settings);
            this.is_bound_shared = true;
            let format = this.format;
            let mut scratch = Vec::new();
            total.for_each_batch(|places, gradients| {
                let gradients = gradients.chunks(format.wide_bytes);
                let slots = &slots[places.start..];
                if format.is_wide() {
                    let mut rows = StoredRows { rows: &mut this.rows, slots, gradients };
                    update_rows(scalars, format.dtype.wide(), &mut rows)
                } else {
                    let state_bytes = format.state_bytes(settings);
                    this.update_widened(scalars, state_bytes, slots, gradients, &mut scratch)
                }
            })
        })
    }

    /// Updates rows that are stored in a 16-bit type: widens them into `scratch`, updates them
    /// there, and rounds them back. It takes as many of `slots` as there are `gradients`. A row's
    /// stochastic rounding depends only on the table's seed, the row's id and the round.
    fn update_widened(
        &mut self,
        scalars: UpdateScalars,
        state_bytes: usize,
        slots: &[Option<Slot>],
        gradients: Chunks<'_, u8>,
        scratch: &mut Vec<u64>,
    ) -> Result<()> {
        let format = self.format;
        let stride = format.wide_bytes + state_bytes;
        let count = gradients.len();
        let seed = mix(self.initial.seed() ^ mix(self.rounds));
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
        let rows = scratch.chunks_mut(stride);
        update_rows(scalars, format.dtype.wide(), &mut CopiedRows { gradients, rows })?;
        for ((_, slot), wide) in stored().zip(scratch.chunks_exact(stride)) {
            format.store(wide, Some(seed ^ self.rows.id(slot)), self.rows.row_mut(slot));
        }
        Ok(())
    }
}

/// Feeds the kernel one batch of rows where the table stores them, and skips ids with no row.
/// `slots` reaches past the batch's `gradients`, so that rows of the next batch can be prefetched.
struct StoredRows<'a> {
    rows: &'a mut Rows,
    slots: &'a [Option<Slot>],
    gradients: Chunks<'a, u8>,
}

impl RowSource for StoredRows<'_> {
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

/// Feeds the kernel copies of rows that lie side by side in a buffer.
struct CopiedRows<'a, G> {
    gradients: G,
    rows: ChunksMut<'a, u8>,
}

impl<'a, G: Iterator<Item = &'a [u8]>> RowSource for CopiedRows<'a, G> {
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])> {
        Some((self.gradients.next()?, self.rows.next()?))
    }
}
