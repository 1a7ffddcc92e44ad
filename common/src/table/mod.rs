//! Embedding tables. A row may have any 64-bit id, and ids hash into a fixed number of partitions.
//!
//! Each shard holds a range of a table's partitions, as one bucket.

mod records;
mod retention;
mod rounding;
mod sum;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::records::{
    ids_in, in_row_order, records, row_order, sorted_in_row_order, split_records, to_records,
};
pub use self::retention::{Expiry, Retention};
pub use self::rounding::{narrow_row, widen_row};
pub use self::sum::{RowTerm, sum_rows};
use crate::dtype::DType;

/// The number of partitions of every table, and so the maximum number of shards that hold a table.
/// It is fixed, so that results do not depend on the number of servers.
pub const PARTITIONS: usize = 64;

/// The maximum number of bytes that one request may read from a table or set in it.
pub const MAX_ROWS_BYTES: usize = 16 << 20;

/// The size of an id in a record.
pub const ID_BYTES: usize = size_of::<u64>();

/// What a row holds until it is written. Parses from `zeros`, `normal` and `uniform`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RowInit {
    /// Zeros.
    #[default]
    Zeros,
    /// Normal around zero, with the scale as its standard deviation.
    Normal,
    /// Uniform between minus the scale and the scale.
    Uniform,
}

/// The settings of a table, apart from the shape and type of its rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSpec {
    /// The distribution of initial rows.
    pub init: RowInit,
    /// The standard deviation or the bound of that distribution.
    pub scale: f64,
    /// The seed for initial rows.
    pub seed: u64,
    /// A 16-bit type in which servers keep the weights. By default they keep them in the wide type.
    #[serde(skip)]
    pub storage: Option<DType>,
    /// Which ids get a row, and how long they keep it.
    #[serde(skip)]
    pub retention: Retention,
    /// Whether rows have room for the state of a row-wise optimizer from the start.
    #[serde(skip)]
    pub reserves_row_state: bool,
}

impl TableSpec {
    /// Returns the settings that a checkpoint records, with defaults for the others. A job that
    /// loads the checkpoint may choose those others anew.
    pub fn saved(self) -> Self {
        Self { init: self.init, scale: self.scale, seed: self.seed, ..Self::default() }
    }
}

impl fmt::Display for TableSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a table ({:?} at scale {}, seed {}", self.init, self.scale, self.seed)?;
        if let Some(storage) = self.storage {
            write!(f, ", stored as {storage}")?;
        }
        if self.reserves_row_state {
            f.write_str(", with a row-wise optimizer")?;
        }
        write!(f, "{})", self.retention)
    }
}

/// SplitMix64's finalizer: a bijection in which every output bit depends on all input bits.
/// Placement and initial rows depend on it, so it must never change.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Returns the partition that holds `id`. This uses the high bits of the hash, and leaves the low
/// bits for the partition's own index.
#[inline]
pub fn partition_of(id: u64) -> usize {
    (mix(id) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// Returns the partitions in bucket `index` of a table that has `buckets` buckets.
pub fn partitions_in(index: usize, buckets: usize) -> Range<usize> {
    index * PARTITIONS / buckets..(index + 1) * PARTITIONS / buckets
}
