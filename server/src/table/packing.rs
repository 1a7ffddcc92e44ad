//! Turns stored rows into the parts that checkpoints and backups are given.

use gradmill_checkpoint::{Delta, Extras, SavedPart};
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::optim::History;
use gradmill_common::table::ID_BYTES;

use super::format::Format;

/// Packs rows into parts. It holds what all parts of a table have in common at one moment.
pub(super) struct Packer {
    key: Key,
    elements: usize,
    format: Format,
    history: Option<History>,
    rounds: u64,
    is_delta: bool,
    is_row_wise: bool,
    /// The number of state tensors in each row. It is 0 for a row-wise optimizer, whose state is
    /// packed apart.
    tensors: usize,
    /// An aligned buffer for one wide row with its state tensors.
    scratch: Vec<u64>,
}

/// The rows that have been added to an unfinished part.
#[derive(Default)]
pub(super) struct PackedRows {
    values: Vec<u8>,
    ids: Vec<u8>,
    row_state: Vec<u8>,
    stamps: Vec<u8>,
}

impl Packer {
    /// `state_bytes` is the size of the optimizer's state in each stored row.
    pub(super) fn new(
        spec: &KeySpec,
        format: Format,
        state_bytes: usize,
        history: Option<History>,
        rounds: u64,
        is_delta: bool,
    ) -> Self {
        let is_row_wise = history.is_some_and(|history| history.is_row_wise());
        let tensors = if is_row_wise { 0 } else { state_bytes / format.wide_bytes };
        Self {
            key: spec.key.clone(),
            elements: spec.layout.elements(),
            scratch: format.scratch(tensors * format.wide_bytes, 1),
            format,
            history,
            rounds,
            is_delta,
            is_row_wise,
            tensors,
        }
    }

    /// Appends a stored row to `packed`. Returns whether `packed` is then full, meaning that
    /// another row would take its values beyond `bytes`.
    #[inline]
    pub(super) fn add(
        &mut self,
        packed: &mut PackedRows,
        bytes: usize,
        id: u64,
        stamp: Option<u64>,
        row: &[u8],
    ) -> bool {
        let format = self.format;
        let stride = (1 + self.tensors) * format.wide_bytes;
        if packed.ids.is_empty() {
            packed.values.reserve_exact(bytes);
        }
        if format.is_wide() {
            packed.values.extend_from_slice(&row[..stride]);
        } else {
            let wide = &mut bytemuck::cast_slice_mut(&mut self.scratch)[..stride];
            format.load(row, stride - format.wide_bytes, wide);
            packed.values.extend_from_slice(wide);
        }
        if self.is_row_wise {
            packed
                .row_state
                .extend_from_slice(&row[format.stored_bytes..][..format.number_bytes()]);
        }
        packed.ids.extend_from_slice(&id.to_le_bytes());
        if let Some(stamp) = stamp {
            packed.stamps.extend_from_slice(&stamp.to_le_bytes());
        }
        packed.values.len() + stride > bytes
    }

    /// Turns the packed rows into a finished part.
    pub(super) fn part(&self, packed: PackedRows, partition: usize) -> SavedPart {
        let PackedRows { mut values, ids, row_state, stamps } = packed;
        if values.len() < values.capacity() / 2 {
            values.shrink_to_fit();
        }
        SavedPart {
            key: self.key.clone(),
            slice: partition,
            history: self.history,
            dtype: self.format.dtype.wide(),
            shape: [ids.len() / ID_BYTES, 1 + self.tensors, self.elements],
            values: values.into(),
            ids: ids.into(),
            extras: Extras {
                rounds: self.rounds,
                row_state: row_state.into(),
                stamps: stamps.into(),
                ..Extras::default()
            },
            delta: self.is_delta.then(Delta::default),
        }
    }
}
