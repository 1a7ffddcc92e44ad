//! The safetensors files that hold weights and state.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::Context;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{History, Step};
use gradmill_common::table::{ID_BYTES, partition_of, records};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError};
use serde::{Deserialize, Serialize};

use crate::damaged;

/// The entry of a header's metadata that lists its parts.
const LABELS: &str = "parts";

/// A slice of an ordinary key, or some rows of a partition of a table.
#[derive(Debug, Clone)]
pub struct Part {
    /// Its key.
    pub key: Key,
    /// The number of the slice or partition.
    pub slice: usize,
    /// `None` before the first step of an optimizer.
    pub history: Option<History>,
    /// The wide type of the key.
    pub dtype: DType,
    /// Rows, of which a slice has one; the weights and each tensor of state; elements.
    pub shape: [usize; 3],
    /// In that shape.
    pub values: Bytes,
    /// Of a table's rows. A slice has none.
    pub ids: Bytes,
    /// What else a table keeps.
    pub extras: Extras,
    /// With this, the partition has the rows of the checkpoint's base too, but for those that are here or removed.
    pub delta: Option<Delta>,
}

/// What a part of a delta has besides the rows that were written. One part of a partition has it all.
#[derive(Debug, Clone, Default)]
pub struct Delta {
    /// The ids whose rows have gone since the base. One of them may have got a new row.
    pub removed: Bytes,
    /// The part's `candidates` are only some sets of the partition's. These are their numbers, as u32.
    pub candidate_sets: Bytes,
}

/// What a table has beside its weights and their tensors of state. Each list is empty if it has none.
#[derive(Debug, Clone, Default)]
pub struct Extras {
    /// How many rounds it has applied.
    pub rounds: u64,
    /// For each row, the one number of a row-wise optimizer, in the part's type.
    pub row_state: Bytes,
    /// For each row, a u64 that says when it was last written.
    pub stamps: Bytes,
    /// The partition's candidates for admission, as u32. One of its parts has them all.
    pub candidates: Bytes,
}

/// What a part's tensors are called in a file, in the order of [`Part::stored_tensors`].
const TENSORS: [&str; 7] =
    ["values", "ids", "row_state", "stamps", "candidates", "removed", "candidate_sets"];

/// Every part has the first so many.
const REQUIRED_TENSORS: usize = 2;

/// What a header says of part `N`, besides its tensors, such as `N.values`.
#[derive(Debug, Serialize, Deserialize)]
struct Label {
    key: Key,
    slice: usize,
    optimizer: Option<History>,
    #[serde(default)]
    rounds: u64,
    #[serde(default)]
    delta: bool,
    /// Of its tensors, one after the other.
    crc32: u32,
}

/// The header of a file.
#[derive(Debug)]
pub(crate) struct PartFile {
    name: String,
    header_bytes: u64,
    tensors: Metadata,
    labels: Vec<Label>,
}

/// The name of a type in a safetensors file.
pub fn in_safetensors(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        _ => Dtype::F32,
    }
}

impl Part {
    /// Its size in a file, roughly.
    pub fn bytes(&self) -> usize {
        const LABEL_BYTES: usize = 300;
        self.stored_tensors().map(|tensor| tensor.len()).iter().sum::<usize>()
            + LABEL_BYTES
            + self.key.to_string().len()
    }

    /// Its values, its ids, and the lists of its extras.
    pub fn tensors(&self) -> [&Bytes; 5] {
        let Extras { row_state, stamps, candidates, .. } = &self.extras;
        [&self.values, &self.ids, row_state, stamps, candidates]
    }

    /// Those, and then the lists of its delta.
    fn stored_tensors(&self) -> [Bytes; 7] {
        let [values, ids, row_state, stamps, candidates] = self.tensors().map(Bytes::clone);
        let Delta { removed, candidate_sets } = self.delta.clone().unwrap_or_default();
        [values, ids, row_state, stamps, candidates, removed, candidate_sets]
    }

    /// Drops the rows of a table whose ids are not `kept`.
    pub(crate) fn retain_rows(&mut self, kept: impl Fn(u64) -> bool) {
        let are_kept = Vec::from_iter(records(&self.ids, 0).map(|(id, _)| kept(id)));
        let count = are_kept.iter().filter(|&&is_kept| is_kept).count();
        if count == are_kept.len() {
            return;
        }
        let Extras { row_state, stamps, .. } = &mut self.extras;
        for list in [&mut self.values, &mut self.ids, row_state, stamps] {
            let (size, mut rest) = (list.len() / are_kept.len(), Vec::with_capacity(list.len()));
            for (row, _) in list.chunks(size.max(1)).zip(&are_kept).filter(|(_, is_kept)| **is_kept)
            {
                rest.extend_from_slice(row);
            }
            *list = rest.into();
        }
        self.shape[0] = count;
    }

    /// The size of a row's or a slice's weights, and so of each of its tensors of state.
    pub fn weight_bytes(&self) -> usize {
        self.shape[2] * self.dtype.size()
    }

    /// Its weights without their state, rounded to the type of its key.
    pub fn weights(&self, dtype: DType) -> Result<Bytes> {
        let size = self.weight_bytes();
        let wide = match self.shape {
            [_, 1, _] | [0, ..] => self.values.clone(),
            [1, ..] => self.values.slice(..size),
            _ => Vec::from_iter(self.rows().map(|(_, row)| &row[..size])).concat().into(),
        };
        if dtype == self.dtype {
            return Ok(wide);
        }
        let layout = Layout::new(&[wide.len() / self.dtype.size()], self.dtype)?;
        let wide = NDArray::from_block(Context::Cpu.storage()?.copy_of(&wide[..])?.into(), layout)?;
        wide.cast(dtype)?.snapshot()?.lend(Context::Cpu)
    }

    /// A table's ids, each with its weights and state.
    pub fn rows(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let rows = self.values.chunks((self.shape[1] * self.weight_bytes()).max(1));
        records(&self.ids, 0).map(|(id, _)| id).zip(rows)
    }

    fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        self.stored_tensors().iter().for_each(|tensor| hasher.update(tensor));
        hasher.finalize()
    }

    /// Whether it can be a part of this key.
    pub fn fits(&self, spec: &KeySpec) -> bool {
        self.has_shape_of(spec)
            && (self.delta.as_ref())
                .is_none_or(|delta| spec.is_table() && delta.removed.len().is_multiple_of(ID_BYTES))
            && (!spec.is_table() || self.rows().all(|(id, _)| partition_of(id) == self.slice))
    }

    /// As [`fits`](Self::fits), but its rows may be of any partition.
    pub fn has_shape_of(&self, spec: &KeySpec) -> bool {
        let ([rows, tensors, elements], size) = (self.shape, spec.layout.dtype().size());
        let has_its_shape = || match spec.is_table() {
            true => {
                elements == spec.layout.elements()
                    && rows.checked_mul(ID_BYTES) == Some(self.ids.len())
            }
            false => {
                (rows, elements, self.ids.len())
                    == (1, spec.slice_bytes(self.slice).len() / size, 0)
            }
        };
        let Extras { rounds, row_state, stamps, .. } = &self.extras;
        let has_one_each = |list: &Bytes, size: usize| list.is_empty() || list.len() == rows * size;
        self.slice < spec.slices()
            && (1..=1 + Step::MAX_STATE_SLOTS).contains(&tensors)
            && has_its_shape()
            && self.values.len() == rows * tensors * self.weight_bytes()
            && self.history.is_none_or(|history| history.is_plausible())
            && has_one_each(row_state, self.dtype.size())
            && has_one_each(stamps, size_of::<u64>())
            && *rounds < u64::MAX / 2
    }
}

/// Returns the pieces of a file: its header, and then the tensors themselves, which it does not copy.
pub(crate) fn encode(parts: &[Part]) -> Result<Vec<Bytes>, SafeTensorError> {
    let (mut tensors, mut labels) = (Vec::new(), Vec::new());
    for (number, part) in parts.iter().enumerate() {
        let dtype = in_safetensors(part.dtype);
        let types = [dtype, Dtype::U64, dtype, Dtype::U64, Dtype::U32, Dtype::U64, Dtype::U32];
        for (index, (bytes, dtype)) in part.stored_tensors().into_iter().zip(types).enumerate() {
            let length = 8 * bytes.len() / dtype.bitsize();
            let shape = if index == 0 { part.shape.into() } else { vec![length] };
            if index < REQUIRED_TENSORS || length > 0 {
                tensors.push((format!("{number}.{}", TENSORS[index]), dtype, shape, bytes));
            }
        }
        let Part { slice, history: optimizer, extras: Extras { rounds, .. }, .. } = *part;
        let (key, delta, crc32) = (part.key.clone(), part.delta.is_some(), part.checksum());
        labels.push(Label { key, slice, optimizer, rounds, delta, crc32 });
    }
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|(_, dtype, ..)| Reverse(dtype.bitsize()));
    let (mut infos, mut pieces, mut end) = (Vec::new(), vec![Bytes::new()], 0);
    for (name, dtype, shape, bytes) in tensors {
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (end, end + bytes.len()) }));
        end += bytes.len();
        pieces.push(bytes);
    }
    let metadata = HashMap::from([(LABELS.into(), serde_json::to_string(&labels)?)]);
    let mut text = serde_json::to_vec(&Metadata::new(Some(metadata), infos)?)?;
    text.resize(text.len().next_multiple_of(size_of::<u64>()), b' ');
    pieces[0] = [&(text.len() as u64).to_le_bytes()[..], &text].concat().into();
    Ok(pieces)
}

impl PartFile {
    pub(crate) fn decode(name: String, header: &[u8], file_bytes: u64) -> Result<Self> {
        let unreadable = |error| damaged(&name, error);
        let text = header.get(size_of::<u64>()..).unwrap_or_default();
        let tensors: Metadata = serde_json::from_slice(text).map_err(unreadable)?;
        let labels = tensors.metadata().as_ref().and_then(|metadata| metadata.get(LABELS));
        let labels = serde_json::from_str(labels.map_or("", |text| text)).map_err(unreadable)?;
        let header_bytes = header.len() as u64;
        if file_bytes.checked_sub(header_bytes) != Some(tensors.data_len() as u64) {
            return Err(damaged(&name, "its header is that of another size"));
        }
        Ok(Self { name, header_bytes, tensors, labels })
    }

    /// The key and slice of each of its parts.
    pub(crate) fn slices(&self) -> impl Iterator<Item = (&Key, usize)> {
        self.labels.iter().map(|label| (&label.key, label.slice))
    }

    /// Where the tensors of a part lie. One that it lacks is empty, and the checksum tells if that is right.
    pub(crate) fn ranges(&self, number: usize) -> [Range<u64>; 7] {
        TENSORS.map(|kind| {
            let (start, end) = self.tensor(number, kind).map_or((0, 0), |info| info.data_offsets);
            self.header_bytes + start as u64..self.header_bytes + end as u64
        })
    }

    /// Checks what was read from those ranges.
    pub(crate) fn part(&self, number: usize, spec: &KeySpec, read: [Bytes; 7]) -> Result<Part> {
        let Label { key, slice, optimizer, rounds, delta, crc32 } = &self.labels[number];
        let [values, ids, row_state, stamps, candidates, removed, candidate_sets] = read;
        let delta = delta.then_some(Delta { removed, candidate_sets });
        let extras = Extras { rounds: *rounds, row_state, stamps, candidates };
        let wrong = |what| damaged(&self.name, format_args!("slice {slice} of key {key} {what}"));
        let (info, dtype) = (self.tensor(number, "values")?, spec.layout.dtype().wide());
        let shape = info.shape[..].try_into().map_err(|_| wrong("has the wrong shape"))?;
        let (key, slice, history) = (key.clone(), *slice, *optimizer);
        let part = Part { key, slice, history, dtype, shape, values, ids, extras, delta };
        if part.checksum() != *crc32 {
            return Err(wrong("has the wrong checksum"));
        }
        if info.dtype != in_safetensors(dtype) || !part.fits(spec) {
            return Err(wrong("does not fit its key"));
        }
        Ok(part)
    }

    fn tensor(&self, number: usize, kind: &str) -> Result<&TensorInfo> {
        let name = format!("{number}.{kind}");
        self.tensors.info(&name).ok_or_else(|| damaged(&self.name, format_args!("it lacks {name}")))
    }
}
