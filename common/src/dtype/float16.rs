//! Conversions between f16 and f32 that the compiler can vectorise. The `half` crate's conversions
//! check the CPU's features for each element, which makes a sum twenty times slower.

use half::f16;

const SIGN: u32 = 1 << 31;

/// How many more fraction bits an f32 has than an f16.
const SHIFT: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;

/// The difference between the exponent biases of f32 and f16, shifted to an f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;

const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();

/// The first power of two that an f16 cannot hold. Its exponent marks infinities and NaNs.
const OVERFLOW: f32 = 65_536.0;

/// Converts an f16 to an f32, exactly.
#[inline(always)]
pub(super) fn widen(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    let rebiased = ((bits & 0x7fff) << SHIFT) + REBIAS;
    let magnitude = if rebiased >= OVERFLOW.to_bits() {
        // An infinity or a NaN. Adding the bias again sets every bit of the exponent.
        rebiased + REBIAS
    } else if rebiased < SMALLEST_NORMAL.to_bits() {
        // Normalise a subnormal by giving it an implicit leading one, and then subtracting the
        // value of that bit.
        (f32::from_bits(rebiased + (1 << 23)) - SMALLEST_NORMAL).to_bits()
    } else {
        rebiased
    };
    f32::from_bits(bits << 16 & SIGN | magnitude)
}

/// Converts an f32 to the nearest f16, with ties to even.
#[inline(always)]
pub(super) fn narrow(value: f32) -> f16 {
    let magnitude = value.abs();
    let bits = if magnitude.is_nan() {
        f16::NAN.to_bits().into()
    } else if magnitude >= OVERFLOW {
        f16::INFINITY.to_bits().into()
    } else if magnitude < SMALLEST_NORMAL {
        // Adding 0.5 does the rounding: from 0.5 to 1, the last bit of an f32 has the same value as
        // the last bit of a subnormal f16.
        (magnitude + 0.5).to_bits() - 0.5_f32.to_bits()
    } else {
        let is_odd = magnitude.to_bits() >> SHIFT & 1;
        (magnitude.to_bits() - REBIAS + (1 << (SHIFT - 1)) - 1 + is_odd) >> SHIFT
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
            // Rounding changes direction at the midpoint between this f16 and the next.
            let midpoint = wide.midpoint(f16::from_bits(value.to_bits().wrapping_add(1)).to_f32());
            let around = [wide, midpoint, 65_520.0].map(|x| [x.next_down(), x, x.next_up()]);
            for &near in around.as_flattened() {
                let got = narrow(near);
                let expected = f16::from_f32(near);
                assert!(
                    got.to_bits() == expected.to_bits() || near.is_nan() && got.is_nan(),
                    "{near:e}"
                );
            }
        }
    }
}
