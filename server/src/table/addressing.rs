//! The two ways to locate a row besides its id: its slot in storage, and its place in a scan.

use gradmill_common::table::mix;

/// The index of a row in storage. It stays valid only until any row is removed.
pub(super) type Slot = u32;

/// Stands for no slot, at the end of a chain or a list.
pub(super) const NONE: Slot = Slot::MAX;

/// The position at which a scan meets an id: the low half of the id's hash, with the bits reversed.
pub(super) fn scan_order(id: u64) -> u64 {
    (mix(id) as u32).reverse_bits().into()
}
