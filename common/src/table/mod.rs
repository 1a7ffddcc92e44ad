//! Embedding tables: rows under any 64-bit ids, which hash into a fixed number of partitions.
//!
//! Each shard has a range of a table's partitions, as one bucket.

mod initial;
mod normal;
mod records;
mod retention;
mod rounding;
mod sum;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use self::initial::InitialRows;
pub use self::records::{
    ids_in, in_row_order, records, row_order, sorted_in_row_order, split_records, to_records,
};
pub use self::retention::{Expiry, Retention};
pub use self::rounding::{narrow_row, widen_row};
pub use self::sum::{RowTerm, sum_rows};
use crate::dtype::DType;
use crate::{Error, Result, invalid};

/// Fixed, so that results do not depend on the number of servers. At most so many shards have a table.
pub const PARTITIONS: usize = 64;

/// The most that one request may read or set of a table.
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

impl FromStr for RowInit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "zeros" => Ok(Self::Zeros),
            "normal" => Ok(Self::Normal),
            "uniform" => Ok(Self::Uniform),
            _ => invalid!("unknown init {text:?}; use zeros, normal or uniform"),
        }
    }
}

/// What a table has besides the shape and type of a row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TableSpec {
    pub init: RowInit,
    pub scale: f64,
    pub seed: u64,
    /// A 16-bit type in which servers keep the weights. By default they keep them in the wide type.
    #[serde(skip)]
    pub storage: Option<DType>,
    #[serde(skip)]
    pub retention: Retention,
    /// Whether rows have room for the state of a row-wise optimizer from the start.
    #[serde(skip)]
    pub reserves_row_state: bool,
}

impl TableSpec {
    /// What a checkpoint records. A job that loads it may choose the rest anew.
    pub fn saved(self) -> Self {
        Self { init: self.init, scale: self.scale, seed: self.seed, ..Self::default() }
    }

    /// Refuses what makes no sense for rows of `dtype`.
    pub fn check(&self, dtype: DType) -> Result<()> {
        if !(0.0..=1e4).contains(&self.scale) {
            invalid!("the scale must be from 0 to 10000, not {}", self.scale);
        }
        match self.storage {
            Some(DType::F16 | DType::Bf16) if dtype.wide() == DType::F32 => {}
            Some(storage) => invalid!("rows of {dtype} cannot be stored as {storage}"),
            None => {}
        }
        self.retention.check()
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

/// SplitMix64's finalizer: a bijection in which every bit depends on all. Placement and initial
/// rows depend on it, so it must never change.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// It takes the high bits of the hash, and leaves the low ones to the partition's own index.
#[inline]
pub fn partition_of(id: u64) -> usize {
    (mix(id) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// The partitions in bucket `index`, of a table that has so many `buckets`.
pub fn partitions_in(index: usize, buckets: usize) -> Range<usize> {
    index * PARTITIONS / buckets..(index + 1) * PARTITIONS / buckets
}
