//! The codecs that work on blocks, with a residual on the sender.

use super::convert;
use crate::device::cpu::unaligned;
use crate::dtype::{DType, Element, Number};

pub(super) const BLOCK: usize = 256;

const SCALE_BYTES: usize = size_of::<f32>();

/// Sums and maxima take this many strands, in an order that no instruction set changes.
const STRANDS: usize = 16;

/// Byte `i` of a block's codes holds, from its lowest bits up, those of the elements `i`, `i + n`,
/// `i + 2n` and so on, where `n` is the number of those bytes. That way whole vectors pack at once.
pub(super) trait Quantizer {
    const BITS: usize;
    const BYTES: usize = SCALE_BYTES + BLOCK * Self::BITS / 8;

    /// Of the first `length` values. The rest are zeros.
    fn scale(values: &[f32; BLOCK], length: usize, step: f32) -> f32;
    fn code(value: f32, scale: f32) -> u8;
    fn value(code: u8) -> f32;
}

pub(super) struct Int8;
pub(super) struct TwoBit;
pub(super) struct OneBit;

impl Quantizer for Int8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn scale(values: &[f32; BLOCK], _: usize, _: f32) -> f32 {
        let larger = |most: f32, value: f32| if value > most { value } else { most };
        // A scale that had lost precision could give codes out of range.
        (fold_magnitudes(values, larger) / 127.0).max(f32::MIN_POSITIVE)
    }

    #[inline(always)]
    fn code(value: f32, scale: f32) -> u8 {
        /// Adding this leaves the nearest integer in the low bits.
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

#[inline(always)]
fn fold_magnitudes(values: &[f32; BLOCK], fold: impl Fn(f32, f32) -> f32) -> f32 {
    let mut strands = [0.0; STRANDS];
    for chunk in values.as_chunks::<STRANDS>().0 {
        for (strand, value) in strands.iter_mut().zip(chunk) {
            *strand = fold(*strand, value.abs());
        }
    }
    strands.into_iter().fold(0.0, fold)
}

#[inline(always)]
pub(super) fn encode<E: Element, Q: Quantizer>(
    values: &[u8],
    step: f32,
    residual: &mut [f32],
    coded: &mut [u8],
) {
    /// Below this, no sum over a block overflows.
    const LARGEST: f32 = f32::MAX / BLOCK as f32;
    // What arrives is rounded to the key's type, which must not overflow either.
    let largest = if E::DTYPE == DType::F16 { half::f16::MAX.to_f32() } else { LARGEST };
    let mut is_finite = true;
    for (value, left) in unaligned::<E>(values).zip(&*residual) {
        is_finite &= (value.to_f64() as f32 + left).abs() <= largest;
    }
    if !is_finite {
        // As a scale, this is a NaN.
        return coded.fill(u8::MAX);
    }

    let blocks = values.chunks(BLOCK * size_of::<E>()).zip(residual.chunks_mut(BLOCK));
    for ((values, residual), coded) in blocks.zip(coded.chunks_exact_mut(Q::BYTES)) {
        let (mut owed, mut codes) = ([0.0; BLOCK], [0; BLOCK]);
        for ((owed, value), left) in owed.iter_mut().zip(unaligned::<E>(values)).zip(&*residual) {
            *owed = left + value.to_f64() as f32;
        }
        let scale = Q::scale(&owed, residual.len(), step);
        for ((code, left), &owed) in codes.iter_mut().zip(residual).zip(&owed) {
            *code = Q::code(owed, scale);
            // What arrives is rounded to the key's type.
            let sent = E::narrow(Number::from_f64((Q::value(*code) * scale).into()));
            *left = owed - sent.widen().to_f64() as f32;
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

#[inline(always)]
pub(super) fn decode<E: Element, Q: Quantizer>(coded: &[u8], values: &mut [u8]) {
    for (coded, values) in
        coded.chunks_exact(Q::BYTES).zip(values.chunks_mut(BLOCK * size_of::<E>()))
    {
        let (header, packed) = coded.split_at(SCALE_BYTES);
        let (scale, mut block) = (bytemuck::pod_read_unaligned::<f32>(header), [0.0; BLOCK]);
        for (layer, block) in block.chunks_exact_mut(Q::BYTES - SCALE_BYTES).enumerate() {
            for (value, byte) in block.iter_mut().zip(packed) {
                *value = Q::value(byte >> (layer * Q::BITS) & u8::MAX >> (8 - Q::BITS)) * scale;
            }
        }
        convert::<f32, E>(bytemuck::cast_slice(&block), values);
    }
}
