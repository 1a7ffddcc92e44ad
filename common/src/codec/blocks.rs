//! The codecs that quantize blocks of elements. The sender keeps the quantization error as a
//! residual, and adds it to its next push.

use super::convert;
use crate::dtype::{DType, Element, Number};
use crate::simd::unaligned;

/// The number of elements that share a scale.
pub(super) const BLOCK: usize = 256;

const SCALE_BYTES: usize = size_of::<f32>();

/// The number of independent accumulators in a sum or a maximum. It is fixed, so that the order of
/// operations is the same for every instruction set.
const LANES: usize = 16;

/// Maps the values of a block to small integer codes, and back.
///
/// Byte `i` of a block's codes holds, from its lowest bits up, the codes of the elements `i`,
/// `i + n`, `i + 2n` and so on, where `n` is the number of code bytes. With this layout, whole
/// vectors are packed at once.
pub(super) trait Quantizer {
    /// The size of one code.
    const BITS: usize;
    /// The size of an encoded block: its scale, and then its codes.
    const BYTES: usize = SCALE_BYTES + BLOCK * Self::BITS / 8;

    /// Returns the scale of a block, of which the first `length` values are real and the rest are
    /// zeros. `step` is the threshold of [`TwoBit`].
    fn scale(values: &[f32; BLOCK], length: usize, step: f32) -> f32;
    /// Returns the code for `value` in a block with this scale.
    fn code(value: f32, scale: f32) -> u8;
    /// Returns what `code` stands for, in units of the block's scale.
    fn value(code: u8) -> f32;
}

pub(super) struct Int8;
pub(super) struct TwoBit;
pub(super) struct OneBit;

impl Quantizer for Int8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn scale(values: &[f32; BLOCK], _: usize, _: f32) -> f32 {
        let larger = |largest: f32, value: f32| if value > largest { value } else { largest };
        // A subnormal scale has lost precision, and could give codes that are out of range.
        (fold_magnitudes(values, larger) / 127.0).max(f32::MIN_POSITIVE)
    }

    #[inline(always)]
    fn code(value: f32, scale: f32) -> u8 {
        /// Adding this to a float leaves the nearest integer in the low bits of the sum.
        const ROUNDER: f32 = (3 << 22) as f32;
        (value / scale + ROUNDER).to_bits() as u8
    }

    #[inline(always)]
    fn value(code: u8) -> f32 {
        (code as i8).into()
    }
}

impl Quantizer for TwoBit {
    const BITS: usize = 2;

    #[inline(always)]
    fn scale(_: &[f32; BLOCK], _: usize, step: f32) -> f32 {
        step
    }

    #[inline(always)]
    fn code(value: f32, scale: f32) -> u8 {
        u8::from(value >= scale) | u8::from(value <= -scale) << 1
    }

    #[inline(always)]
    fn value(code: u8) -> f32 {
        f32::from((code & 1) as i8 - (code >> 1) as i8)
    }
}

impl Quantizer for OneBit {
    const BITS: usize = 1;

    #[inline(always)]
    fn scale(values: &[f32; BLOCK], length: usize, _: f32) -> f32 {
        fold_magnitudes(values, |sum, value| sum + value) / length as f32
    }

    #[inline(always)]
    fn code(value: f32, _: f32) -> u8 {
        (value > 0.0).into()
    }

    #[inline(always)]
    fn value(code: u8) -> f32 {
        f32::from(2 * code as i8 - 1)
    }
}

/// Folds the absolute values of a block, in a fixed order.
#[inline(always)]
fn fold_magnitudes(values: &[f32; BLOCK], fold: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; LANES];
    for chunk in values.as_chunks::<LANES>().0 {
        for (lane, value) in lanes.iter_mut().zip(chunk) {
            *lane = fold(*lane, value.abs());
        }
    }
    lanes.into_iter().fold(0.0, fold)
}

/// Encodes `values` plus `residual`, and leaves the quantization error in `residual`.
#[inline(always)]
pub(super) fn encode<E: Element, Q: Quantizer>(
    values: &[u8],
    step: f32,
    residual: &mut [f32],
    coded: &mut [u8],
) {
    /// No sum over a block overflows if its values are at most this large.
    const LARGEST: f32 = f32::MAX / BLOCK as f32;
    // The receiver rounds decoded values to the key's type, which must not overflow either.
    let largest = if E::DTYPE == DType::F16 { half::f16::MAX.to_f32() } else { LARGEST };
    let mut is_finite = true;
    for (value, carried) in unaligned::<E>(values).zip(&*residual) {
        is_finite &= (value.to_f64() as f32 + carried).abs() <= largest;
    }
    if !is_finite {
        // A scale whose bits are all set is a NaN, so every element will decode as a NaN.
        return coded.fill(u8::MAX);
    }

    let blocks = values.chunks(BLOCK * size_of::<E>()).zip(residual.chunks_mut(BLOCK));
    for ((values, residual), coded) in blocks.zip(coded.chunks_exact_mut(Q::BYTES)) {
        let mut corrected = [0.0; BLOCK];
        let mut codes = [0; BLOCK];
        for ((corrected, value), carried) in
            corrected.iter_mut().zip(unaligned::<E>(values)).zip(&*residual)
        {
            *corrected = carried + value.to_f64() as f32;
        }
        let scale = Q::scale(&corrected, residual.len(), step);
        for ((code, carried), &corrected) in codes.iter_mut().zip(residual).zip(&corrected) {
            *code = Q::code(corrected, scale);
            // The receiver rounds to the key's type, so the residual includes that error too.
            let sent = E::narrow(Number::from_f64((Q::value(*code) * scale).into()));
            *carried = corrected - sent.widen().to_f64() as f32;
        }
        let (header, packed) = coded.split_at_mut(SCALE_BYTES);
        header.copy_from_slice(&scale.to_le_bytes());
        packed.fill(0);
        for (layer, codes) in codes.chunks_exact(Q::BYTES - SCALE_BYTES).enumerate() {
            for (byte, code) in packed.iter_mut().zip(codes) {
                *byte |= code << (layer * Q::BITS);
            }
        }
    }
}

/// Decodes as many elements from the start of `coded` as `values` has room for.
#[inline(always)]
pub(super) fn decode<E: Element, Q: Quantizer>(coded: &[u8], values: &mut [u8]) {
    for (coded, values) in
        coded.chunks_exact(Q::BYTES).zip(values.chunks_mut(BLOCK * size_of::<E>()))
    {
        let (header, packed) = coded.split_at(SCALE_BYTES);
        let scale = bytemuck::pod_read_unaligned::<f32>(header);
        let mut block = [0.0; BLOCK];
        for (layer, block) in block.chunks_exact_mut(Q::BYTES - SCALE_BYTES).enumerate() {
            for (value, byte) in block.iter_mut().zip(packed) {
                let code = (byte >> (layer * Q::BITS)) & (u8::MAX >> (8 - Q::BITS));
                *value = Q::value(code) * scale;
            }
        }
        convert::<f32, E>(bytemuck::cast_slice(&block), values);
    }
}
