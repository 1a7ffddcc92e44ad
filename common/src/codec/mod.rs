//! Compression of a key's pushes and pulls.
//!
//! `fp16` and `bf16` send plain 16-bit elements. The other codecs send blocks of 256 elements. A
//! block is an f32 scale followed by a code for each element, and an element decodes as its code's
//! value times the scale. The last block is padded with zeros.

mod blocks;
#[cfg(test)]
mod tests;

use half::{bf16, f16};
use pulp::Arch;

use self::blocks::{BLOCK, Int8, OneBit, Quantizer, TwoBit};
use crate::dtype::{DType, Element, Number, with_element};
use crate::simd::{magnitude, vectorized};

/// A compressed format for floats. Parses from `fp16`, `bf16`, `int8`, `2bit` and `1bit`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// Rounds to f16. A value past 65,504 is an error.
    Fp16,
    /// Rounds to bf16.
    Bf16,
    /// Rounds to 255 evenly spaced levels, which reach the largest magnitude in each block.
    Int8,
    /// Sends plus or minus the threshold, or zero, as in MXNet.
    #[strum(serialize = "2bit")]
    TwoBit,
    /// Sends the sign, which is multiplied by the mean magnitude in each block.
    #[strum(serialize = "1bit")]
    OneBit,
}

/// How a key's pushes and pulls are compressed. The default is to compress nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[must_use]
pub struct Compression {
    pub(crate) push: Option<Codec>,
    pub(crate) pull: Option<Codec>,
    pub(crate) threshold: Option<f64>,
}

impl Compression {
    /// Compresses nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the codec for pushes. With `Int8`, `TwoBit` and `OneBit`, the error of each push is
    /// added to the next push.
    pub fn push(self, codec: impl Into<Option<Codec>>) -> Self {
        Self { push: codec.into(), ..self }
    }

    /// Sets the codec for pulls, which must be `Fp16` or `Bf16`. The servers keep the exact
    /// weights.
    pub fn pull(self, codec: impl Into<Option<Codec>>) -> Self {
        Self { pull: codec.into(), ..self }
    }

    /// Sets the threshold of `TwoBit`, by default 0.5. It should be near the size of the larger
    /// gradients.
    pub fn threshold(self, threshold: impl Into<Option<f64>>) -> Self {
        Self { threshold: threshold.into(), ..self }
    }
}

#[doc(hidden)]
impl Compression {
    /// Returns the codecs for the pushes and the pulls of a key of `dtype`. Integers are never
    /// compressed, and a codec that would save no bytes is left out.
    pub fn codecs(&self, dtype: DType) -> [Option<Codec>; 2] {
        let saves = |codec: &Codec| dtype.is_float() && (codec.has_residual() || dtype.size() > 2);
        [self.push, self.pull].map(|codec| codec.filter(saves))
    }

    /// The threshold of `TwoBit`, or its default.
    pub fn step(&self) -> f32 {
        self.threshold.unwrap_or(0.5) as f32
    }
}

/// In these methods, `dtype` must be a floating-point type. Only a residual has to be aligned.
#[doc(hidden)]
impl Codec {
    pub const ALL: [Self; 5] = [Self::Fp16, Self::Bf16, Self::Int8, Self::TwoBit, Self::OneBit];

    /// Whether the sender carries each push's quantization error over to its next push.
    pub fn has_residual(self) -> bool {
        !matches!(self, Self::Fp16 | Self::Bf16)
    }

    /// The encoded size of `elements` elements. Every slice starts on a block boundary, so this
    /// also gives a slice's offset in an encoded tensor.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Fp16 | Self::Bf16 => 2 * elements,
            Self::Int8 => elements.div_ceil(BLOCK) * Int8::BYTES,
            Self::TwoBit => elements.div_ceil(BLOCK) * TwoBit::BYTES,
            Self::OneBit => elements.div_ceil(BLOCK) * OneBit::BYTES,
        }
    }

    /// Encodes one slice. If the codec has a residual, `residual` is added to the values first, and
    /// then receives the quantization error. With such a codec, a slice that is not finite or would
    /// overflow leaves the residual unchanged, and decodes as NaN.
    pub fn encode(
        self,
        dtype: DType,
        values: &[u8],
        step: f32,
        residual: &mut [f32],
        coded: &mut [u8],
    ) {
        with_element!(dtype, E => vectorized!(Arch::new(), match self {
            Self::Fp16 => convert::<E, f16>(values, coded),
            Self::Bf16 => convert::<E, bf16>(values, coded),
            Self::Int8 => blocks::encode::<E, Int8>(values, step, residual, coded),
            Self::TwoBit => blocks::encode::<E, TwoBit>(values, step, residual, coded),
            Self::OneBit => blocks::encode::<E, OneBit>(values, step, residual, coded),
        }))
    }

    /// Whether `coded` has an element that is not finite, though all of `values` are.
    pub fn has_overflowed(self, dtype: DType, values: &[u8], coded: &[u8]) -> bool {
        let largest = match self {
            Self::Fp16 => magnitude(DType::F16, [coded]),
            Self::Bf16 => magnitude(DType::Bf16, [coded]),
            // A slice that overflows decodes as NaN throughout, so its first element is enough.
            _ => {
                let mut first = [0; size_of::<f64>()];
                let first = &mut first[..dtype.size().min(values.len())];
                self.decode(dtype, coded, first);
                magnitude(dtype, [&*first])
            }
        };
        largest.is_infinite() && magnitude(dtype, [values]).is_finite()
    }

    /// Fills `values` from the start of `coded`.
    pub fn decode(self, dtype: DType, coded: &[u8], values: &mut [u8]) {
        with_element!(dtype, E => vectorized!(Arch::new(), match self {
            Self::Fp16 => convert::<f16, E>(coded, values),
            Self::Bf16 => convert::<bf16, E>(coded, values),
            Self::Int8 => blocks::decode::<E, Int8>(coded, values),
            Self::TwoBit => blocks::decode::<E, TwoBit>(coded, values),
            Self::OneBit => blocks::decode::<E, OneBit>(coded, values),
        }))
    }
}

/// Converts unaligned elements from `S` to `T`, by way of f32.
#[inline(always)]
fn convert<S: Element, T: Element>(source: &[u8], target: &mut [u8]) {
    let pairs = source.chunks_exact(size_of::<S>()).zip(target.chunks_exact_mut(size_of::<T>()));
    for (source, target) in pairs {
        let value = bytemuck::pod_read_unaligned::<S>(source).widen().to_f64() as f32;
        target.copy_from_slice(bytemuck::bytes_of(&T::narrow(Number::from_f64(value.into()))));
    }
}
