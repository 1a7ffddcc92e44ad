//! Checks the layouts, keys, tables and codecs that users declare.

use std::time::Duration;

use crate::codec::{Codec, Compression};
use crate::dtype::{DType, Layout};
use crate::key::{Key, KeySpec, MAX_NAME_BYTES, MAX_SLICES, Mode, Reduce, SLICE_BYTES};
use crate::table::{Expiry, ID_BYTES, PARTITIONS, Retention, TableSpec};
use crate::{Result, invalid};

/// The maximum number of dimensions of a tensor.
const MAX_DIMENSIONS: usize = 64;

/// The maximum number of keys in a job.
const MAX_KEYS: usize = 1 << 20;

/// Refuses an `init` that would leave the job with too many keys. `count` is the number of keys
/// after the `init`.
pub fn check_key_count(count: usize) -> Result<()> {
    if count > MAX_KEYS {
        invalid!(
            "a job has at most {MAX_KEYS} keys, not {count}; join small tensors, or use a table"
        );
    }
    Ok(())
}

impl Layout {
    /// Creates a layout. Fails if the tensor has too many dimensions, or is too large to address.
    pub fn new(shape: &[usize], dtype: DType) -> Result<Self> {
        if shape.len() > MAX_DIMENSIONS {
            invalid!("a tensor has at most {MAX_DIMENSIONS} dimensions, not {}", shape.len());
        }
        let layout = Self::unchecked(shape, dtype);
        // A zero counts as one, so that no partial product of an empty shape overflows either.
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &n| bytes.checked_mul(n.max(1)));
        if bytes.is_none() {
            invalid!("{layout} is too large to address");
        }
        Ok(layout)
    }
}

impl Mode {
    /// Returns this quorum with another grace time. Fails if the mode is not a quorum.
    #[doc(hidden)]
    pub fn with_grace(self, seconds: f64) -> Result<Self> {
        match (self, Duration::try_from_secs_f64(seconds)) {
            (Self::Quorum { pushes, .. }, Ok(grace)) if seconds <= 1e9 => {
                Ok(Self::Quorum { pushes, grace })
            }
            (Self::Quorum { .. }, _) => {
                invalid!("a grace time is from 0 to 1e9 seconds, not {seconds}")
            }
            _ => invalid!("only a quorum has a grace time, but the mode is {self}"),
        }
    }
}

impl KeySpec {
    /// Checks that the spec is valid in a job of `num_workers` workers.
    #[doc(hidden)]
    pub fn check(&self, num_workers: u32) -> Result<()> {
        let Self { key, layout, table, mode, reduce, .. } = self;
        if let Key::Name(name) = key
            && name.len() > MAX_NAME_BYTES
        {
            invalid!("a key's name has at most {MAX_NAME_BYTES} bytes, not {}", name.len());
        }
        if let Some(table) = table {
            const MAX_ROW_BYTES: usize = SLICE_BYTES - ID_BYTES;
            if !layout.dtype().is_float()
                || layout.shape().len() != 1
                || !(1..=MAX_ROW_BYTES).contains(&layout.bytes())
            {
                invalid!(
                    "table {key}: a row has from 1 to {MAX_ROW_BYTES} bytes of a floating-point type, but is {layout}"
                );
            }
            table.check(layout.dtype()).or_else(|error| invalid!("table {key}: {error}"))?;
        }
        if self.slices() > MAX_SLICES {
            invalid!("key {key}: {layout} is larger than 4 TiB");
        }
        if *reduce == Reduce::Mean && !layout.dtype().is_float() {
            invalid!("key {key}: the mean needs a floating-point type, not {}", layout.dtype());
        }
        if let Mode::Quorum { pushes, .. } = mode
            && !(1..=num_workers).contains(pushes)
        {
            invalid!("key {key}: a quorum must be from 1 to {num_workers} workers, not {pushes}");
        }
        Ok(())
    }
}

impl TableSpec {
    /// Checks that the settings are valid for rows of `dtype`.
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

impl Retention {
    fn check(&self) -> Result<()> {
        let Self { admit_after, max_candidates, expire_after, max_rows } = *self;
        let rounds_limit = Self::MAX_ROUNDS_TO_ADMIT;
        let candidates_limit = Self::MAX_CANDIDATES;
        if let Some(rounds) = admit_after.filter(|rounds| !(1..=rounds_limit).contains(rounds)) {
            invalid!("admit_after must be from 1 to {rounds_limit}, not {rounds}");
        }
        if let Some(count) = max_candidates.filter(|count| !(1..=candidates_limit).contains(count))
        {
            invalid!("max_candidates must be from 1 to {candidates_limit}, not {count}");
        }
        if let Some(rows) = max_rows.filter(|&rows| rows < PARTITIONS as u64) {
            invalid!("max_rows must be at least {PARTITIONS}, one for each partition, not {rows}");
        }
        match expire_after {
            Some(Expiry::Rounds(0)) => invalid!("expire_after must be at least 1 round"),
            Some(Expiry::Time(time)) if time.as_millis() == 0 => {
                invalid!("expire_after must be at least a millisecond")
            }
            _ => Ok(()),
        }
    }
}

impl Expiry {
    #[doc(hidden)]
    pub fn from_seconds(seconds: f64) -> Result<Self> {
        let time = Duration::try_from_secs_f64(seconds);
        time.map(Self::Time).or_else(|_| invalid!("expire_after cannot be {seconds} seconds"))
    }
}

#[doc(hidden)]
impl Compression {
    /// Checks that the codecs and the threshold are a valid combination.
    pub fn check(&self) -> Result<()> {
        if let Some(codec) = self.pull.filter(|codec| codec.has_residual()) {
            invalid!("a pull can travel as fp16 or bf16, but not as {codec}");
        }
        match self.threshold {
            Some(_) if self.push != Some(Codec::TwoBit) => invalid!("only 2bit has a threshold"),
            Some(step) if !(step > 0.0 && (step as f32).is_normal()) => {
                invalid!("the threshold must be a positive f32, not {step:?}")
            }
            _ => Ok(()),
        }
    }
}
