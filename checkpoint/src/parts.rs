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
use gradmill_common::optim::{History, UpdateScalars};
use gradmill_common::table::{ID_BYTES, partition_of, records};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError};
use serde::{Deserialize, Serialize};

use crate::damaged;

/// The key, in a header's metadata, of the list of the file's parts.
const LABELS: &str = "parts";

/// A slice of an ordinary key, or some rows of a partition of a table.
#[derive(Debug, Clone)]
pub struct SavedPart {
    /// The key that the part belongs to.
    pub key: Key,
    /// The number of the slice or partition.
    pub slice: usize,
    /// The history of the optimizer's state, or `None` before the optimizer's first step.
    pub history: Option<History>,
    /// The wide type of the key.
    pub dtype: DType,
    /// The number of rows, which is 1 for a slice; the number of tensors in each row, which are the
    /// weights and then each tensor of state; and the number of elements in each tensor.
    pub shape: [usize; 3],
    /// The weights and state, laid out as `shape` says.
    pub values: Bytes,
    /// The ids of a table's rows. Empty for a slice.
    pub ids: Bytes,
    /// What else a table keeps.
    pub extras: Extras,
    /// Present if the part is a delta. The partition then also has the rows of the checkpoint's
    /// base, except for those that this checkpoint has written or removed.
    pub delta: Option<Delta>,
}

/// What a delta records of a partition besides the rows that were written. If the partition has
/// several parts, one of them has all of this.
#[derive(Debug, Clone, Default)]
pub struct Delta {
    /// The ids whose rows were removed since the base. Such an id may also have got a new row
    /// since.
    pub removed: Bytes,
    /// The numbers, as u32, of the sets of candidates that have changed. The part's `candidates`
    /// has only these sets.
    pub candidate_sets: Bytes,
}

/// What a table keeps besides its weights and their tensors of state. A list is empty if the table
/// does not use it.
#[derive(Debug, Clone, Default)]
pub struct Extras {
    /// How many rounds the table has applied.
    pub rounds: u64,
    /// For each row, the single number that a row-wise optimizer keeps, in the part's type.
    pub row_state: Bytes,
    /// For each row, a u64 that says when the row was last written.
    pub stamps: Bytes,
    /// The partition's candidates for admission, as u32. If the partition has several parts, one of
    /// them has all candidates.
    pub candidates: Bytes,
}

/// What a part's tensors are called in a file, in the order of [`SavedPart::stored_tensors`].
const TENSORS: [&str; 7] =
    ["values", "ids", "row_state", "stamps", "candidates", "removed", "candidate_sets"];

/// How many of the first [`TENSORS`] every part has. The others are left out when they are empty.
const REQUIRED_TENSORS: usize = 2;

/// What a file's header says about part `N`, apart from its tensors such as `N.values`.
#[derive(Debug, Serialize, Deserialize)]
struct Label {
    key: Key,
    slice: usize,
    optimizer: Option<History>,
    #[serde(default)]
    rounds: u64,
    #[serde(default)]
    delta: bool,
    /// The checksum of the part's tensors, one after the other.
    crc32: u32,
}

/// The decoded header of a file of parts.
#[derive(Debug)]
pub(crate) struct PartFile {
    name: String,
    header_bytes: u64,
    tensors: Metadata,
    labels: Vec<Label>,
}

/// Returns the safetensors type that corresponds to `dtype`.
pub fn safetensors_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        _ => Dtype::F32,
    }
}

impl SavedPart {
    /// Returns roughly how many bytes this part takes in a file.
    pub fn bytes(&self) -> usize {
        const LABEL_BYTES: usize = 300;
        let tensor_bytes: usize = self.stored_tensors().iter().map(Bytes::len).sum();
        tensor_bytes + LABEL_BYTES + self.key.to_string().len()
    }

    /// Returns the values, the ids, and the lists of the extras.
    pub fn tensors(&self) -> [&Bytes; 5] {
        let Extras { row_state, stamps, candidates, .. } = &self.extras;
        [&self.values, &self.ids, row_state, stamps, candidates]
    }

    /// Returns the [`tensors`](Self::tensors), followed by the lists of the delta.
    fn stored_tensors(&self) -> [Bytes; 7] {
        let [values, ids, row_state, stamps, candidates] = self.tensors().map(Bytes::clone);
        let Delta { removed, candidate_sets } = self.delta.clone().unwrap_or_default();
        [values, ids, row_state, stamps, candidates, removed, candidate_sets]
    }

    /// Drops the rows of a table for whose ids `kept` returns false.
    pub(crate) fn retain_rows(&mut self, kept: impl Fn(u64) -> bool) {
        let are_kept = Vec::from_iter(records(&self.ids, 0).map(|(id, _)| kept(id)));
        let count = are_kept.iter().filter(|&&is_kept| is_kept).count();
        if count == are_kept.len() {
            return;
        }
        let Extras { row_state, stamps, .. } = &mut self.extras;
        for list in [&mut self.values, &mut self.ids, row_state, stamps] {
            let row_bytes = list.len() / are_kept.len();
            let mut kept_rows = Vec::with_capacity(list.len());
            for (row, &is_kept) in list.chunks(row_bytes.max(1)).zip(&are_kept) {
                if is_kept {
                    kept_rows.extend_from_slice(row);
                }
            }
            *list = kept_rows.into();
        }
        self.shape[0] = count;
    }

    /// Returns the size of the weights of one row or slice. Each tensor of state has the same size.
    pub fn weight_bytes(&self) -> usize {
        self.shape[2] * self.dtype.size()
    }

    /// Returns the weights without their state, rounded to `dtype`, the key's own type.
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

    /// Returns a table's ids, each with the weights and state of its row.
    pub fn rows(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let rows = self.values.chunks((self.shape[1] * self.weight_bytes()).max(1));
        records(&self.ids, 0).map(|(id, _)| id).zip(rows)
    }

    fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for tensor in self.stored_tensors() {
            hasher.update(&tensor);
        }
        hasher.finalize()
    }

    /// Whether this can be a part of the key that `spec` describes.
    pub fn fits(&self, spec: &KeySpec) -> bool {
        let is_valid_delta =
            |delta: &Delta| spec.is_table() && delta.removed.len().is_multiple_of(ID_BYTES);
        self.has_shape_of(spec)
            && self.delta.as_ref().is_none_or(is_valid_delta)
            && (!spec.is_table() || self.rows().all(|(id, _)| partition_of(id) == self.slice))
    }

    /// Like [`fits`](Self::fits), but ignores the delta, and allows rows of any partition.
    pub fn has_shape_of(&self, spec: &KeySpec) -> bool {
        let [rows, tensors, elements] = self.shape;
        let size = spec.layout.dtype().size();
        let has_its_shape = || {
            if spec.is_table() {
                elements == spec.layout.elements()
                    && rows.checked_mul(ID_BYTES) == Some(self.ids.len())
            } else {
                rows == 1
                    && elements == spec.slice_bytes(self.slice).len() / size
                    && self.ids.is_empty()
            }
        };
        let Extras { rounds, row_state, stamps, .. } = &self.extras;
        let has_one_each = |list: &Bytes, size: usize| list.is_empty() || list.len() == rows * size;
        self.slice < spec.slices()
            && (1..=1 + UpdateScalars::MAX_STATE_SLOTS).contains(&tensors)
            && has_its_shape()
            && self.values.len() == rows * tensors * self.weight_bytes()
            && self.history.is_none_or(|history| history.is_plausible())
            && has_one_each(row_state, self.dtype.size())
            && has_one_each(stamps, size_of::<u64>())
            && *rounds < u64::MAX / 2
    }
}

/// Returns the pieces of a file: the header, and then the parts' tensors, which are not copied.
pub(crate) fn encode(parts: &[SavedPart]) -> Result<Vec<Bytes>, SafeTensorError> {
    let mut tensors = Vec::new();
    let mut labels = Vec::new();
    for (number, part) in parts.iter().enumerate() {
        let dtype = safetensors_dtype(part.dtype);
        let types = [dtype, Dtype::U64, dtype, Dtype::U64, Dtype::U32, Dtype::U64, Dtype::U32];
        for (index, (bytes, dtype)) in part.stored_tensors().into_iter().zip(types).enumerate() {
            let length = 8 * bytes.len() / dtype.bitsize();
            let shape = if index == 0 { part.shape.into() } else { vec![length] };
            if index < REQUIRED_TENSORS || length > 0 {
                tensors.push((format!("{number}.{}", TENSORS[index]), dtype, shape, bytes));
            }
        }
        let SavedPart { slice, history: optimizer, extras: Extras { rounds, .. }, .. } = *part;
        let key = part.key.clone();
        let delta = part.delta.is_some();
        let crc32 = part.checksum();
        labels.push(Label { key, slice, optimizer, rounds, delta, crc32 });
    }
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|(_, dtype, ..)| Reverse(dtype.bitsize()));
    let mut infos = Vec::new();
    // The first piece is a placeholder for the header.
    let mut pieces = vec![Bytes::new()];
    let mut end = 0;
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

    /// Returns the key and slice of each part in the file.
    pub(crate) fn slices(&self) -> impl Iterator<Item = (&Key, usize)> {
        self.labels.iter().map(|label| (&label.key, label.slice))
    }

    /// Returns where the tensors of a part lie in the file. A tensor that the file lacks gets an
    /// empty range, and the part's checksum later shows whether that was right.
    pub(crate) fn ranges(&self, number: usize) -> [Range<u64>; 7] {
        TENSORS.map(|kind| {
            let (start, end) = self.tensor(number, kind).map_or((0, 0), |info| info.data_offsets);
            self.header_bytes + start as u64..self.header_bytes + end as u64
        })
    }

    /// Builds a part from the bytes that were `read` from its [`ranges`](Self::ranges), and checks
    /// it.
    pub(crate) fn part(
        &self,
        number: usize,
        spec: &KeySpec,
        read: [Bytes; 7],
    ) -> Result<SavedPart> {
        let Label { key, slice, optimizer, rounds, delta, crc32 } = &self.labels[number];
        let [values, ids, row_state, stamps, candidates, removed, candidate_sets] = read;
        let delta = delta.then_some(Delta { removed, candidate_sets });
        let extras = Extras { rounds: *rounds, row_state, stamps, candidates };
        let wrong = |what| damaged(&self.name, format_args!("slice {slice} of key {key} {what}"));
        let info = self.tensor(number, "values")?;
        let dtype = spec.layout.dtype().wide();
        let shape = info.shape[..].try_into().map_err(|_| wrong("has the wrong shape"))?;
        let part = SavedPart {
            key: key.clone(),
            slice: *slice,
            history: *optimizer,
            dtype,
            shape,
            values,
            ids,
            extras,
            delta,
        };
        if part.checksum() != *crc32 {
            return Err(wrong("has the wrong checksum"));
        }
        if info.dtype != safetensors_dtype(dtype) || !part.fits(spec) {
            return Err(wrong("does not fit its key"));
        }
        Ok(part)
    }

    fn tensor(&self, number: usize, kind: &str) -> Result<&TensorInfo> {
        let name = format!("{number}.{kind}");
        self.tensors.info(&name).ok_or_else(|| damaged(&self.name, format_args!("it lacks {name}")))
    }
}
