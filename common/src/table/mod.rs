//! Embedding tables: rows under any 64-bit ids, which hash into a fixed number of partitions.
//!
//! Each shard has a range of a table's partitions, as one bucket. On the wire, rows travel as
//! records: the id, and then the elements.

mod initial;
mod retention;
mod rounding;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use self::initial::InitialRows;
pub use self::retention::{Expiry, Retention};
pub use self::rounding::{narrow_row, widen_row};
use crate::dtype::{DType, Element, Number, with_element};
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
pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// It takes the high bits of the hash, and leaves the low ones to the partition's own index.
pub fn partition_of(id: u64) -> usize {
    (mix(id) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// The partitions in bucket `index`, of a table that has so many `buckets`.
pub fn partitions_in(index: usize, buckets: usize) -> Range<usize> {
    index * PARTITIONS / buckets..(index + 1) * PARTITIONS / buckets
}

/// The ids and rows of a payload. Rows of 0 bytes make it a list of ids.
pub fn records(payload: &[u8], row_bytes: usize) -> impl ExactSizeIterator<Item = (u64, &[u8])> {
    payload.chunks_exact(ID_BYTES + row_bytes).map(|record| {
        let (id, row) = record.split_at(ID_BYTES);
        (bytemuck::pod_read_unaligned(id), row)
    })
}

/// The same for a list of ids.
pub fn ids_in(payload: &[u8]) -> Vec<u64> {
    records(payload, 0).map(|(id, _)| id).collect()
}

/// The order in which rows travel and are added up: by partition, and ascending within each.
pub fn row_order(id: u64) -> u128 {
    (partition_of(id) as u128) << u64::BITS | u128::from(id)
}

/// Sets `total`, which is aligned and of the wide type, to the sum of some rows times their weights.
pub fn sum_rows<'a>(dtype: DType, rows: impl Iterator<Item = (&'a [u8], f64)>, total: &mut [u8]) {
    with_element!(dtype, E => {
        let total = bytemuck::cast_slice_mut::<_, <E as Element>::Wide>(total);
        for (number, (row, weight)) in rows.enumerate() {
            // Most ids come once, and a copy is several times as fast as the loops below.
            if number == 0 && weight == 1.0 && dtype == dtype.wide() {
                bytemuck::cast_slice_mut(total).copy_from_slice(row);
                continue;
            }
            let weight = Number::from_f64(weight);
            let read = |bytes| bytemuck::pod_read_unaligned::<E>(bytes).widen().times(weight);
            let pairs = total.iter_mut().zip(row.chunks_exact(size_of::<E>()).map(read));
            match number {
                0 => pairs.for_each(|(total, value)| *total = value),
                _ => pairs.for_each(|(total, value)| *total = total.plus(value)),
            }
        }
    })
}
