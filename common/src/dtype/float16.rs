//! Conversions of f16 that a compiler can vectorise. Those of `half` test the CPU for each element,
//! which makes a sum twenty times slower.

use half::f16;

const SIGN: u32 = 1 << 31;

/// How many more bits of fraction an f32 has.
const SHIFT: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;

/// The difference of the two exponent biases, in the place of an f32's exponent.
const REBIAS: u32 = (127 - 15) << 23;

const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();

/// The first power of two that an f16 cannot hold. Its exponent marks infinities and NaNs.
const BEYOND: f32 = 65_536.0;

#[inline(always)]
pub(super) fn widen(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    let rebiased = ((bits & 0x7fff) << SHIFT) + REBIAS;
    let size = if rebiased >= BEYOND.to_bits() {
        rebiased + REBIAS
    } else if rebiased < SMALLEST_NORMAL.to_bits() {
        // Lend the subnormal a leading one, and subtract that again.
        (f32::from_bits(rebiased + (1 << 23)) - SMALLEST_NORMAL).to_bits()
    } else {
        rebiased
    };
    f32::from_bits(bits << 16 & SIGN | size)
}

/// Rounds to nearest, and ties to even.
#[inline(always)]
pub(super) fn narrow(value: f32) -> f16 {
    let size = value.abs();
    let bits = if size.is_nan() {
        f16::NAN.to_bits().into()
    } else if size >= BEYOND {
        f16::INFINITY.to_bits().into()
    } else if size < SMALLEST_NORMAL {
        // Beside 0.5, the last bit of an f32 is worth as much as that of a subnormal f16.
        (size + 0.5).to_bits() - 0.5_f32.to_bits()
    } else {
        let is_odd = size.to_bits() >> SHIFT & 1;
        (size.to_bits() - REBIAS + (1 << (SHIFT - 1)) - 1 + is_odd) >> SHIFT
    };
    f16::from_bits(((value.to_bits() & SIGN) >> 16 | bits) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_and_all_around_it_converts_as_in_the_half_crate() {
        for value in (0..=u16::MAX).map(f16::from_bits) {
            let wide = value.to_f32();
            assert!(
                widen(value).to_bits() == wide.to_bits() || value.is_nan() && widen(value).is_nan()
            );
            // The midpoint to the next one is where rounding turns.
            let midpoint = wide.midpoint(f16::from_bits(value.to_bits().wrapping_add(1)).to_f32());
            let around = [wide, midpoint, 65_520.0].map(|x| [x.next_down(), x, x.next_up()]);
            for &near in around.as_flattened() {
                let (got, expected) = (narrow(near), f16::from_f32(near));
                assert!(
                    got.to_bits() == expected.to_bits() || near.is_nan() && got.is_nan(),
                    "{near:e}"
                );
            }
        }
    }
}
