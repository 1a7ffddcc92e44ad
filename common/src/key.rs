//! Keys, what workers must agree on about them, and how their tensors are cut into slices.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::dtype::Layout;
use crate::table::{PARTITIONS, TableSpec};

/// The number by which the scheduler and the servers know a key.
pub type KeyId = u32;

/// The maximum size of a command's body or of its reply. A checkpoint's note is sent in pieces of
/// at most this size too.
pub const MAX_COMMAND_BYTES: usize = 1 << 20;

/// The size of a full slice. A larger key is cut into slices, and each is a bucket of its own.
pub const SLICE_BYTES: usize = 1 << 20;

/// A key of up to this size may share a bucket with the keys that were created next to it.
pub const SMALL_KEY_BYTES: usize = SLICE_BYTES / 4;

/// The maximum number of keys in a bucket.
pub const MAX_BUCKET_KEYS: usize = 4096;

/// The maximum length of a key's name, in bytes.
pub const MAX_NAME_BYTES: usize = 4096;

/// The suffix in the name of a clock, which is the hidden key that stands for a series of steps.
pub const CLOCK_SUFFIX: &str = "#transient-steps";

/// The maximum number of slices that one `init` may declare (4 TiB). The limit bounds what the
/// scheduler allocates.
pub const MAX_SLICES: usize = 1 << 22;

/// The name of a tensor in the store. The integer `1` and the string `"1"` are different keys.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Key {
    /// An integer key.
    Number(i64),
    /// A string key.
    Name(Arc<str>),
}

impl Key {
    /// Whether checkpoints leave this key out. Transient keys are the working space of gradmill's
    /// own layers.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Name(name) if name.contains("#transient"))
    }

    /// Whether this key is the clock of a series of steps. A checkpoint keeps only a clock's round,
    /// which is the number of steps.
    #[doc(hidden)]
    pub fn is_clock(&self) -> bool {
        matches!(self, Self::Name(name) if name.ends_with(CLOCK_SUFFIX))
    }

    /// Returns the current name of a key that was read from a checkpoint. The first release kept
    /// the `_orig_mod.` that `torch.compile` adds to the names of a model's parameters.
    #[doc(hidden)]
    pub fn migrated(&self) -> Self {
        match self {
            Self::Name(name) => name.replace("_orig_mod.", "").into(),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            // Quoted and escaped, so that a name cannot pass for other text in a log.
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

macro_rules! key_from {
    ($($type:ty => |$value:ident| $key:expr),* $(,)?) => {$(
        impl From<$type> for Key {
            fn from($value: $type) -> Self {
                $key
            }
        }
    )*};
}

key_from! {
    i32 => |number| Self::Number(number.into()),
    u32 => |number| Self::Number(number.into()),
    i64 => |number| Self::Number(number),
    // Wrapping keeps distinct numbers distinct.
    usize => |number| Self::Number(number as i64),
    &str => |name| Self::Name(name.into()),
    String => |name| Self::Name(name.into()),
    &String => |name| Self::Name(name.as_str().into()),
    &Key => |key| key.clone(),
}

/// When a key's pushes take effect. Parses from `sync`, `async`, `stale:N` and `quorum:K`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Mode {
    /// A round closes when every worker that has not left has pushed once.
    #[default]
    Sync,
    /// Each push is applied on arrival.
    Async,
    /// Like `Async`, but a pull waits while its worker is more than this many pushes ahead of the
    /// slowest worker.
    Stale(u64),
    /// Like `Sync`, but a round closes without stragglers, whose pushes are then dropped.
    Quorum {
        /// The number of pushes that a round needs.
        pushes: u32,
        /// How long a round that has enough pushes still waits for the other workers.
        grace: Duration,
    },
}

impl Mode {
    /// A quorum with the default grace time of 100 ms.
    pub const fn quorum(pushes: u32) -> Self {
        Self::Quorum { pushes, grace: Duration::from_millis(100) }
    }

    /// Whether a push waits for the pushes of other workers.
    #[doc(hidden)]
    pub fn has_rounds(self) -> bool {
        matches!(self, Self::Sync | Self::Quorum { .. })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Sync => f.write_str("sync"),
            Self::Async => f.write_str("async"),
            Self::Stale(rounds) => write!(f, "stale:{rounds}"),
            Self::Quorum { pushes, .. } if *self == Self::quorum(pushes) => {
                write!(f, "quorum:{pushes}")
            }
            Self::Quorum { pushes, grace } => {
                write!(f, "quorum:{pushes} with a grace of {grace:?}")
            }
        }
    }
}

/// How a round combines its pushes. Parses from `sum` and `mean`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Reduce {
    /// Adds the pushes in rank order, each multiplied by its weight.
    #[default]
    Sum,
    /// Divides the weighted sum by the contributors' total weight.
    Mean,
}

/// What all workers must agree on about a key.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KeySpec {
    /// The key's name.
    pub key: Key,
    /// The shape and type of the tensor or, for a table, of one row.
    pub layout: Layout,
    /// The settings of a table, or `None` for a dense key.
    #[doc(hidden)]
    pub table: Option<TableSpec>,
    /// When the key's pushes take effect.
    pub mode: Mode,
    /// How the key's pushes are combined.
    pub reduce: Reduce,
    /// Whether a `save` created the key, to store a tensor that only the workers had. Workers need
    /// not agree on this field, so equality ignores it.
    #[doc(hidden)]
    pub is_for_save: bool,
}

impl PartialEq for KeySpec {
    fn eq(&self, other: &Self) -> bool {
        let Self { key, layout, table, mode, reduce, is_for_save: _ } = self;
        (key, layout, table, mode, reduce)
            == (&other.key, &other.layout, &other.table, &other.mode, &other.reduce)
    }
}

impl KeySpec {
    #[doc(hidden)]
    pub fn new(
        key: Key,
        layout: Layout,
        table: Option<TableSpec>,
        mode: Mode,
        reduce: Reduce,
    ) -> Self {
        Self { key, layout, table, mode, reduce, is_for_save: false }
    }

    /// Whether a server accepts this key's value even at its memory limit. A job that is out of
    /// memory must still be able to run the collectives and the `save` that would rescue it.
    #[doc(hidden)]
    pub fn is_outside_memory_limit(&self) -> bool {
        self.is_for_save || self.key.is_transient()
    }

    /// The shape of the row that an id selects. For a dense key, ids index the first dimension.
    pub fn row_shape(&self) -> &[usize] {
        let shape = self.layout.shape();
        if self.table.is_some() { shape } else { shape.get(1..).unwrap_or_default() }
    }

    /// Whether the key is an embedding table.
    pub fn is_table(&self) -> bool {
        self.table.is_some()
    }

    /// The number of slices or, for a table, of partitions. An empty tensor has one slice, so that
    /// it has rounds like any other key.
    #[doc(hidden)]
    pub fn slices(&self) -> usize {
        if self.table.is_some() {
            PARTITIONS
        } else {
            self.layout.bytes().div_ceil(SLICE_BYTES).max(1)
        }
    }

    /// The number of buckets that the key has in a job with `shards` shards.
    #[doc(hidden)]
    pub fn buckets(&self, shards: u32) -> usize {
        if self.is_table() { PARTITIONS.min(shards as usize) } else { self.slices() }
    }

    /// Whether the key is dense, and small enough to share a bucket with other keys.
    #[doc(hidden)]
    pub fn is_small(&self) -> bool {
        !self.is_table() && self.layout.bytes() <= SMALL_KEY_BYTES
    }

    /// Whether two keys may lie side by side in one bucket.
    #[doc(hidden)]
    pub fn may_join(&self, other: &Self) -> bool {
        let kind = |spec: &Self| (spec.layout.dtype(), spec.mode, spec.reduce);
        self.is_small() && other.is_small() && kind(self) == kind(other)
    }

    /// The range of the tensor's bytes that slice `index` covers, which is empty for a table. The
    /// range depends on the tensor alone, which is why results do not depend on the number of
    /// servers.
    #[doc(hidden)]
    pub fn slice_bytes(&self, index: usize) -> Range<usize> {
        if self.table.is_some() {
            return 0..0;
        }
        let start = index * SLICE_BYTES;
        start..self.layout.bytes().min(start + SLICE_BYTES)
    }
}

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reduce = if self.reduce == Reduce::Mean { "mean" } else { "sum" };
        if let Some(table) = &self.table {
            write!(f, "{table} of rows of ")?;
        }
        write!(f, "{} ({}, {reduce})", self.layout, self.mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;

    fn spec(elements: usize, dtype: DType) -> KeySpec {
        let layout = Layout::new(&[elements], dtype).unwrap();
        KeySpec::new("k".into(), layout, None, Mode::Sync, Reduce::Sum)
    }

    #[test]
    fn slices_cover_the_tensor_exactly() {
        let full = SLICE_BYTES / 4;
        for (elements, slices) in [(0, 1), (1, 1), (full, 1), (full + 1, 2), (3 * full, 3)] {
            let spec = spec(elements, DType::F32);
            assert_eq!(spec.slices(), slices);
            assert!((0..slices).flat_map(|index| spec.slice_bytes(index)).eq(0..4 * elements));
        }
    }

    #[test]
    fn modes_parse_from_their_names() {
        for mode in [Mode::Sync, Mode::Async, Mode::Stale(3), Mode::quorum(2)] {
            assert_eq!(mode.to_string().parse::<Mode>().unwrap(), mode);
        }
        for nonsense in ["", "stale", "stale:-1", "quorum:x", "sync:1"] {
            assert!(nonsense.parse::<Mode>().is_err(), "{nonsense}");
        }
    }

    #[test]
    fn senseless_specs_are_refused() {
        assert!(spec(4, DType::I32).check(2).is_ok());
        assert!(KeySpec { reduce: Reduce::Mean, ..spec(4, DType::I32) }.check(2).is_err());
        assert!(KeySpec { mode: Mode::quorum(3), ..spec(4, DType::F32) }.check(2).is_err());
        assert!(KeySpec { mode: Mode::quorum(0), ..spec(4, DType::F32) }.check(2).is_err());
        assert!(KeySpec { key: "x".repeat(4097).into(), ..spec(4, DType::F32) }.check(2).is_err());
        assert!(spec(1 << 50, DType::F32).check(2).is_err());
    }
}
