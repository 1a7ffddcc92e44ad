//! Compresses pushes, and keeps each key's residual. A residual is the error that a lossy codec has
//! made so far. It is added to the key's next push, and saved in checkpoints.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::damaged;
use gradmill_common::Result;
use gradmill_common::codec::Codec;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::key::{Key, SLICE_BYTES};
use gradmill_common::storage::Block;
use parking_lot::Mutex;

use super::payload::{decode, encode};

/// The part of a key's gradients that compression has not sent yet.
pub(super) type Residual = Arc<Mutex<ResidualState>>;

#[derive(Debug, Default)]
pub(super) struct ResidualState {
    /// The unsent values, as f32. They are allocated at the first push whose codec has a residual.
    values: Option<Block>,
    /// The weight of the latest push, by which the servers would have multiplied `values`.
    weight: f64,
    /// The codec that produced this residual.
    pub(super) codec: Option<Codec>,
}

/// Describes one residual in a checkpoint: its key, codec, weight and size in bytes. The list of
/// labels comes before the values.
type Label = (Key, String, f64, usize);

/// Compresses one push.
pub(super) struct Encoder {
    pub(super) codec: Codec,
    /// The codec's quantization step, from `Compression::step`.
    pub(super) step: f32,
    pub(super) dtype: DType,
    pub(super) residual: Residual,
}

impl ResidualState {
    /// Returns an independent copy of this residual.
    pub(super) fn fork(&self) -> Result<Residual> {
        let values = self
            .values
            .as_ref()
            .map(|values| Context::Cpu.storage()?.copy_of(values))
            .transpose()?;
        Ok(Arc::new(Mutex::new(Self { values, ..*self })))
    }
}

/// Encodes the residuals as this worker's note in a checkpoint. Returns `None` if no key has a
/// residual.
pub(super) fn encode_residuals<'a>(
    residuals: impl Iterator<Item = (&'a Key, &'a Residual)>,
) -> Result<Option<Bytes>> {
    let mut labels = Vec::<Label>::new();
    let mut all_values = Vec::new();
    for (key, residual) in residuals {
        if let ResidualState { values: Some(values), weight, codec: Some(codec) } =
            &*residual.lock()
        {
            labels.push((key.clone(), codec.to_string(), *weight, values.size()));
            all_values.extend_from_slice(values.bytes()?);
        }
    }
    if labels.is_empty() { Ok(None) } else { encode(&labels, &all_values).map(Some) }
}

/// Decodes a note that `encode_residuals` has made. An empty note has no residuals.
pub(super) fn decode_residuals(note: &Bytes) -> Result<Vec<(Key, ResidualState)>> {
    if note.is_empty() {
        return Ok(Vec::new());
    }
    let unreadable = || damaged("the checkpoint's list of residuals", "it does not fit its values");
    let (labels, all): (Vec<Label>, _) = decode(note).map_err(|_| unreadable())?;
    let mut rest = &all[..];
    let read = |(key, codec, weight, size): Label| {
        let values =
            Context::Cpu.storage()?.copy_of(rest.split_off(..size).ok_or_else(unreadable)?)?;
        let codec = Some(codec.parse().map_err(|_| unreadable())?);
        Ok((key, ResidualState { values: Some(values), weight, codec }))
    };
    labels.into_iter().map(read).collect()
}

impl Encoder {
    /// Compresses `gradient` and updates the residual. The residual must see the pushes in order,
    /// so this runs while the call holds the key's turn on the engine, or under the lock of its
    /// series.
    ///
    /// With `must_fit`, returns `None` if the codec would turn a finite value into an infinite one.
    pub(super) fn encode(
        &self,
        gradient: &[u8],
        weight: f64,
        must_fit: bool,
    ) -> Result<Option<Bytes>> {
        let Self { codec, step, dtype, .. } = *self;
        let storage = Context::Cpu.storage()?;
        let elements = gradient.len() / dtype.size();
        let mut coded = storage.alloc(codec.bytes(elements))?;
        let mut residual = self.residual.lock();
        let size = elements * size_of::<f32>();
        // Start afresh if there is no residual yet, or if one from a checkpoint belongs to another
        // codec or shape.
        if residual.codec != Some(codec)
            || residual.values.as_ref().is_some_and(|values| values.size() != size)
        {
            let values = codec.has_residual().then(|| storage.zeroed(size)).transpose()?;
            *residual = ResidualState { values, weight, codec: Some(codec) };
        }
        // The servers multiply this push by `weight`, so rescale the residual to keep its effect
        // the same.
        let ratio = std::mem::replace(&mut residual.weight, weight) / weight;
        let residual: &mut [f32] =
            residual.values.as_mut().map(Block::elements_mut).transpose()?.unwrap_or_default();
        if ratio != 1.0 {
            /// A residual that overflowed would spoil every later push.
            const LIMIT: f64 = 1e30;
            for value in residual.iter_mut() {
                *value = (f64::from(*value) * ratio).clamp(-LIMIT, LIMIT) as f32;
            }
        }
        let per_slice = SLICE_BYTES / dtype.size();
        let targets = coded.bytes_mut()?.chunks_mut(codec.bytes(per_slice));
        let mut residuals = residual.chunks_mut(per_slice);
        for (values, target) in gradient.chunks(SLICE_BYTES).zip(targets) {
            codec.encode(dtype, values, step, residuals.next().unwrap_or_default(), target);
            if must_fit && codec.has_overflowed(dtype, values, target) {
                return Ok(None);
            }
        }
        Arc::new(coded).lend().map(Some)
    }
}
