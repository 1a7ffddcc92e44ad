//! How a row is stored: its weights, and then its optimizer's state in the wide type.

use gradmill_common::dtype::{DType, Layout};
use gradmill_common::optim::Settings;
use gradmill_common::table::{narrow_row, widen_row};

/// Converts between *stored* rows, whose weights may be in a 16-bit type, and *wide* rows, whose
/// weights are in the wide type like their state. Kernels, messages and checkpoints all work with
/// wide rows.
#[derive(Debug, Clone, Copy)]
pub(super) struct Format {
    /// The key's element type.
    pub(super) dtype: DType,
    /// The 16-bit type of the weights, if they are not stored wide.
    storage: Option<DType>,
    /// The size of the weights in a wide row.
    pub(super) wide_bytes: usize,
    /// The size of the weights in a stored row, padded so that the state after them is aligned.
    pub(super) stored_bytes: usize,
}

/// The size of a row with this layout, in the wide type.
pub(super) fn wide_bytes(row: &Layout) -> usize {
    row.elements() * row.dtype().wide().size()
}

impl Format {
    pub(super) fn new(row: &Layout, storage: Option<DType>) -> Self {
        let wide_bytes = wide_bytes(row);
        let stored_bytes = storage.map_or(wide_bytes, |_| (wide_bytes / 2).next_multiple_of(4));
        Self { dtype: row.dtype(), storage, wide_bytes, stored_bytes }
    }

    pub(super) fn is_wide(&self) -> bool {
        self.storage.is_none()
    }

    /// The size of one number in the wide type, which is all the state that a row-wise optimizer
    /// keeps for a row.
    pub(super) fn number_bytes(&self) -> usize {
        self.dtype.wide().size()
    }

    /// The size of the state that an optimizer with these settings keeps for each row.
    pub(super) fn state_bytes(&self, settings: &Settings) -> usize {
        if settings.is_row_wise() {
            self.number_bytes()
        } else {
            settings.state_slots() * self.wide_bytes
        }
    }

    /// Returns an aligned buffer for `rows` wide rows, each with `state_bytes` of state.
    pub(super) fn scratch(&self, state_bytes: usize, rows: usize) -> Vec<u64> {
        vec![0; (rows * (self.wide_bytes + state_bytes)).div_ceil(size_of::<u64>())]
    }

    /// Copies the weights of a stored row, and the first `state_bytes` of its state, to the start
    /// of a wide row.
    #[inline]
    pub(super) fn load(&self, stored: &[u8], state_bytes: usize, wide: &mut [u8]) {
        let Some(storage) = self.storage else {
            let bytes = self.wide_bytes + state_bytes;
            return wide[..bytes].copy_from_slice(&stored[..bytes]);
        };
        let (weights, state) = wide.split_at_mut(self.wide_bytes);
        widen_row(storage, &stored[..self.wide_bytes / 2], bytemuck::cast_slice_mut(weights));
        state[..state_bytes].copy_from_slice(&stored[self.stored_bytes..][..state_bytes]);
    }

    /// Undoes [`load`](Self::load) for all of `wide`, which must be aligned. With a `seed`, it
    /// rounds 16-bit weights stochastically.
    #[inline]
    pub(super) fn store(&self, wide: &[u8], seed: Option<u64>, stored: &mut [u8]) {
        let Some(storage) = self.storage else { return stored[..wide.len()].copy_from_slice(wide) };
        let (weights, state) = wide.split_at(self.wide_bytes);
        narrow_row(
            storage,
            bytemuck::cast_slice(weights),
            seed,
            &mut stored[..self.wide_bytes / 2],
        );
        stored[self.stored_bytes..][..state.len()].copy_from_slice(state);
    }
}
