//! Compression on the worker: the setting, and each key's residual.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::damaged;
use gradmill_common::Result;
use gradmill_common::codec::{Codec, Compression};
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::key::{Key, SLICE_BYTES};
use gradmill_common::storage::Block;
use parking_lot::Mutex;

use super::gather::{decode, encode};
use super::{Keys, Worker};

impl Worker {
    /// Sets the compression of all present and future floating-point keys that have none of their
    /// own, from this worker's next call. Workers need not agree on it. Rows, `broadcast` and
    /// `allreduce` are never compressed.
    pub fn set_compression(&self, compression: Compression) -> Result<()> {
        compression.check()?;
        self.catalog.lock().set_default_compression(compression);
        Ok(())
    }

    /// Gives these keys a compression of their own.
    pub fn set_compression_for(&self, keys: impl Keys, compression: Compression) -> Result<()> {
        compression.check()?;
        let keys = keys.into_keys();
        self.catalog_with(&keys)?.set_compression(&keys, compression)
    }
}

/// What a key's pushes have left out so far.
pub(super) type Residual = Arc<Mutex<Owed>>;

#[derive(Debug, Default)]
pub(super) struct Owed {
    /// As f32. It takes memory from the first push that leaves something out.
    values: Option<Block>,
    /// That of the latest push, by which the servers would have multiplied them.
    weight: f64,
    /// The one that has left them out.
    pub(super) codec: Option<Codec>,
}

/// In a checkpoint, a list of these comes before the values: a key, its codec, its weight and its size.
type Label = (Key, String, f64, usize);

/// Compresses one push.
pub(super) struct Encoder {
    pub(super) codec: Codec,
    pub(super) step: f32,
    pub(super) dtype: DType,
    pub(super) residual: Residual,
}

impl Owed {
    /// A residual that starts as this one, and changes by itself.
    pub(super) fn fork(&self) -> Result<Residual> {
        let values = self
            .values
            .as_ref()
            .map(|values| Context::Cpu.storage()?.copy_of(values))
            .transpose()?;
        Ok(Arc::new(Mutex::new(Self { values, ..*self })))
    }
}

/// A worker's note in a checkpoint, unless it has held nothing back.
pub(super) fn encode_residuals<'a>(
    residuals: impl Iterator<Item = (&'a Key, &'a Residual)>,
) -> Result<Option<Bytes>> {
    let (mut labels, mut all) = (Vec::<Label>::new(), Vec::new());
    for (key, residual) in residuals {
        if let Owed { values: Some(values), weight, codec: Some(codec) } = &*residual.lock() {
            labels.push((key.clone(), codec.to_string(), *weight, values.size()));
            all.extend_from_slice(values.bytes()?);
        }
    }
    (!labels.is_empty()).then(|| encode(&labels, &all)).transpose()
}

/// Undoes that.
pub(super) fn decode_residuals(note: &Bytes) -> Result<Vec<(Key, Owed)>> {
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
        Ok((key, Owed { values: Some(values), weight, codec }))
    };
    labels.into_iter().map(read).collect()
}

impl Encoder {
    /// Runs in the key's turn on the engine, so that the residual sees the pushes in order.
    ///
    /// With `must_fit`, it returns `None` if the codec would make a finite gradient infinite.
    pub(super) fn encode(
        &self,
        gradient: &[u8],
        weight: f64,
        must_fit: bool,
    ) -> Result<Option<Bytes>> {
        let Self { codec, step, dtype, .. } = *self;
        let (storage, elements) = (Context::Cpu.storage()?, gradient.len() / dtype.size());
        let (mut coded, mut residual) =
            (storage.alloc(codec.bytes(elements))?, self.residual.lock());
        let size = elements * size_of::<f32>();
        // One from a checkpoint may be of another codec, or of another shape.
        if residual.codec != Some(codec)
            || residual.values.as_ref().is_some_and(|all| all.size() != size)
        {
            let values = codec.has_residual().then(|| storage.zeroed(size)).transpose()?;
            *residual = Owed { values, weight, codec: Some(codec) };
        }
        let ratio = std::mem::replace(&mut residual.weight, weight) / weight;
        let residual: &mut [f32] =
            residual.values.as_mut().map(Block::elements_mut).transpose()?.unwrap_or_default();
        if ratio != 1.0 {
            /// A residual that overflowed would spoil every later push.
            const MOST: f64 = 1e30;
            residual
                .iter_mut()
                .for_each(|x| *x = (f64::from(*x) * ratio).clamp(-MOST, MOST) as f32);
        }
        let per_slice = SLICE_BYTES / dtype.size();
        let (targets, mut residuals) =
            (coded.bytes_mut()?.chunks_mut(codec.bytes(per_slice)), residual.chunks_mut(per_slice));
        for (values, target) in gradient.chunks(SLICE_BYTES).zip(targets) {
            codec.encode(dtype, values, step, residuals.next().unwrap_or_default(), target);
            if must_fit && codec.has_overflowed(dtype, values, target) {
                return Ok(None);
            }
        }
        Arc::new(coded).lend().map(Some)
    }
}
