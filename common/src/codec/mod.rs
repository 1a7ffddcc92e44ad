//! Compression: what a key's pushes and pulls travel as.
//!
//! `fp16` and `bf16` are plain 16-bit elements. The others are blocks of 256 elements, each an f32
//! scale and then the codes, and an element is its code's value times that scale. A last block is
//! padded with zeros.

mod blocks;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use pulp::Arch;

use self::blocks::{BLOCK, Int8, OneBit, Quantizer, TwoBit};
use crate::device::cpu::{magnitude, vectorized};
use crate::dtype::{DType, Element, Number, with_element};
use crate::{Error, Result, invalid};

/// Parses from `fp16`, `bf16`, `int8`, `2bit` and `1bit`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// Rounds to f16. A value past 65,504 is an error.
    Fp16,
    /// Rounds to bf16.
    Bf16,
    /// 255 even levels, up to the largest magnitude in each block.
    Int8,
    /// Plus or minus the threshold, or zero, as in MXNet.
    TwoBit,
    /// The sign, times the mean magnitude in each block.
    OneBit,
}

/// What a key's pushes and pulls travel as. The default is to compress nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[must_use]
pub struct Compression {
    push: Option<Codec>,
    pull: Option<Codec>,
    threshold: Option<f64>,
}

impl Compression {
    /// Compresses nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// With `Int8`, `TwoBit` and `OneBit`, what a push leaves out is added to the next.
    pub fn push(self, codec: impl Into<Option<Codec>>) -> Self {
        Self { push: codec.into(), ..self }
    }

    /// `Fp16` or `Bf16`. The servers keep the exact weights.
    pub fn pull(self, codec: impl Into<Option<Codec>>) -> Self {
        Self { pull: codec.into(), ..self }
    }

    /// The step of `TwoBit`, by default 0.5. It should be near the size of the larger gradients.
    pub fn threshold(self, threshold: impl Into<Option<f64>>) -> Self {
        Self { threshold: threshold.into(), ..self }
    }
}

#[doc(hidden)]
impl Compression {
    /// From the names of the codecs, where `none` or nothing stands for none.
    pub fn parse(push: &str, pull: &str, threshold: Option<f64>) -> Result<Self> {
        let read = |name: &str| (!["", "none"].contains(&name)).then(|| name.parse()).transpose();
        let compression = Self { push: read(push)?, pull: read(pull)?, threshold };
        compression.check().map(|()| compression)
    }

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

    /// For a key of `dtype`: the codecs of its pushes and pulls, as far as they save anything.
    pub fn codecs(&self, dtype: DType) -> [Option<Codec>; 2] {
        let saves = |codec: &Codec| dtype.is_float() && (codec.has_residual() || dtype.size() > 2);
        [self.push, self.pull].map(|codec| codec.filter(saves))
    }

    pub fn step(&self) -> f32 {
        self.threshold.unwrap_or(0.5) as f32
    }
}

/// The elements are of a floating-point `dtype`, and nothing but a residual needs to be aligned.
#[doc(hidden)]
impl Codec {
    pub const ALL: [Self; 5] = [Self::Fp16, Self::Bf16, Self::Int8, Self::TwoBit, Self::OneBit];

    pub fn has_residual(self) -> bool {
        !matches!(self, Self::Fp16 | Self::Bf16)
    }

    /// The size of so many elements. A slice starts on a block, so this gives its offset too.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Fp16 | Self::Bf16 => 2 * elements,
            Self::Int8 => elements.div_ceil(BLOCK) * Int8::BYTES,
            Self::TwoBit => elements.div_ceil(BLOCK) * TwoBit::BYTES,
            Self::OneBit => elements.div_ceil(BLOCK) * OneBit::BYTES,
        }
    }

    /// Encodes one slice. If the codec has a residual, that is added first and keeps what is left
    /// out. A slice that is not finite, or would overflow, leaves it alone and decodes as NaN.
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
            // A slice that overflows is NaN throughout.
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

#[inline(always)]
fn convert<S: Element, T: Element>(source: &[u8], target: &mut [u8]) {
    let pairs = source.chunks_exact(size_of::<S>()).zip(target.chunks_exact_mut(size_of::<T>()));
    for (source, target) in pairs {
        let value = bytemuck::pod_read_unaligned::<S>(source).widen().to_f64() as f32;
        target.copy_from_slice(bytemuck::bytes_of(&T::narrow(Number::from_f64(value.into()))));
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::TwoBit => "2bit",
            Self::OneBit => "1bit",
        })
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|codec| codec.to_string() == text).ok_or_else(|| {
            Error::Invalid(format!("unknown codec {text:?}; use fp16, bf16, int8, 2bit or 1bit"))
        })
    }
}
