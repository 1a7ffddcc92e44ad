//! The safetensors files that hold weights and state.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::dtype::DType;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::optim::{History, Step};
use gradmill_common::table::{ID_BYTES, partition_of, records};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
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
}

/// What a header says of part `N`, besides its tensors `N.values` and `N.ids`.
#[derive(Debug, Serialize, Deserialize)]
struct Label {
    key: Key,
    slice: usize,
    optimizer: Option<History>,
    /// Of the values and then the ids.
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
        self.values.len() + self.ids.len() + LABEL_BYTES + self.key.to_string().len()
    }

    /// The size of a row's or a slice's weights, and so of each of its tensors of state.
    pub fn weight_bytes(&self) -> usize {
        self.shape[2] * self.dtype.size()
    }

    /// A table's ids, each with its weights and state.
    pub fn rows(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let rows = self.values.chunks((self.shape[1] * self.weight_bytes()).max(1));
        records(&self.ids, 0).map(|(id, _)| id).zip(rows)
    }

    fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.values);
        hasher.update(&self.ids);
        hasher.finalize()
    }

    /// Whether it can be a part of this key.
    pub fn fits(&self, spec: &KeySpec) -> bool {
        self.has_shape_of(spec)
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
        self.slice < spec.slices()
            && (1..=1 + Step::MAX_STATE_SLOTS).contains(&tensors)
            && has_its_shape()
            && self.values.len() == rows * tensors * self.weight_bytes()
            && self.history.is_none_or(|history| history.is_plausible())
    }
}

/// Returns a file, and the size of its header.
pub(crate) fn encode(parts: &[Part]) -> Result<(Vec<u8>, usize), SafeTensorError> {
    let (mut tensors, mut labels, mut data_bytes) = (Vec::new(), Vec::new(), 0);
    for (number, part) in parts.iter().enumerate() {
        let Part { key, slice, history, dtype, shape, values, ids } = part;
        data_bytes += values.len() + ids.len();
        let values = TensorView::new(in_safetensors(*dtype), shape.into(), values)?;
        let ids = TensorView::new(Dtype::U64, vec![ids.len() / ID_BYTES], ids)?;
        tensors.extend([(format!("{number}.values"), values), (format!("{number}.ids"), ids)]);
        let (key, crc32) = (key.clone(), part.checksum());
        labels.push(Label { key, slice: *slice, optimizer: *history, crc32 });
    }
    let metadata = HashMap::from([(LABELS.into(), serde_json::to_string(&labels)?)]);
    let file = safetensors::serialize(tensors, Some(metadata))?;
    let header_bytes = file.len() - data_bytes;
    Ok((file, header_bytes))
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

    /// Where the values and the ids of a part lie.
    pub(crate) fn ranges(&self, number: usize) -> Result<[Range<u64>; 2]> {
        let place = |offset| self.header_bytes + offset as u64;
        let range = |info: &TensorInfo| place(info.data_offsets.0)..place(info.data_offsets.1);
        Ok([range(self.tensor(number, "values")?), range(self.tensor(number, "ids")?)])
    }

    /// Checks what was read from those ranges.
    pub(crate) fn part(&self, number: usize, spec: &KeySpec, read: [Bytes; 2]) -> Result<Part> {
        let (Label { key, slice, optimizer, crc32 }, [values, ids]) = (&self.labels[number], read);
        let wrong = |what| damaged(&self.name, format_args!("slice {slice} of key {key} {what}"));
        let (info, dtype) = (self.tensor(number, "values")?, spec.layout.dtype().wide());
        let shape = info.shape[..].try_into().map_err(|_| wrong("has the wrong shape"))?;
        let (key, slice, history) = (key.clone(), *slice, *optimizer);
        let part = Part { key, slice, history, dtype, shape, values, ids };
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
