//! Turns uniform random numbers into normal ones by the Box-Muller transform, with the same bits on
//! every machine.
//!
//! The logarithm, sine and cosine use the polynomials of FreeBSD's C library, and give the same
//! results. They have no branches, so that a loop over them is vectorized. The `libm` crate takes
//! ten times as long.

use std::f32::consts::TAU;
use std::f64::consts::FRAC_PI_2;

/// Two independent normal numbers, from two uniform ones that lie strictly between 0 and 1.
#[inline(always)]
pub(super) fn pair(first: f32, second: f32) -> (f32, f32) {
    let radius = (-2.0 * logarithm(first)).sqrt();
    let (sine, cosine) = sine_and_cosine(TAU * second);
    (radius * cosine, radius * sine)
}

/// The natural logarithm of a positive number that is not subnormal.
#[inline(always)]
fn logarithm(x: f32) -> f32 {
    const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    const LEAST: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    /// ln 2 as the sum of two parts. The first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [f32::from_bits(0x3f31_7180), f32::from_bits(0x3717_f7d1)];
    const SERIES: [f32; 4] = [0.666_666_6, 0.400_009_72, 0.284_987_87, 0.242_790_79];

    // Write x as 2^exponent * (1 + excess), where 1 + excess lies between 1/√2 and √2.
    let above_least = x.to_bits().wrapping_sub(LEAST);
    let exponent = (above_least.cast_signed() >> FRACTION_BITS) as f32;
    let excess = f32::from_bits((above_least % (1 << FRACTION_BITS)).wrapping_add(LEAST)) - 1.0;
    let ratio = excess / (2.0 + excess);
    let square = ratio * ratio;
    let fourth = square * square;
    let tail =
        square * (SERIES[0] + fourth * SERIES[2]) + fourth * (SERIES[1] + fourth * SERIES[3]);
    let half_square = 0.5 * excess * excess;
    ratio * (half_square + tail) + exponent * LN_2[1] - half_square + excess + exponent * LN_2[0]
}

/// Returns the sine and cosine of an angle between 0 and 2π.
#[inline(always)]
fn sine_and_cosine(angle: f32) -> (f32, f32) {
    const SINE: [f64; 4] = [
        -0.166_666_666_416_265_24,
        0.008_333_329_385_889_463,
        -0.000_198_393_348_360_966_32,
        0.000_002_718_311_493_989_822,
    ];
    const COSINE: [f64; 4] = [
        -0.499_999_997_251_031,
        0.041_666_623_323_739_06,
        -0.001_388_676_377_460_993,
        0.000_024_390_448_796_277_41,
    ];

    // Split the angle into whole quarter turns, and a rest of at most an eighth of a turn either
    // way.
    let quarters = (f64::from(angle) * FRAC_PI_2.recip()).round_ties_even();
    let rest = f64::from(angle) - quarters * FRAC_PI_2;
    let square = rest * rest;
    let cube = square * rest;
    let fourth = square * square;
    let sine =
        rest + cube * (SINE[0] + square * SINE[1]) + cube * fourth * (SINE[2] + square * SINE[3]);
    let cosine = 1.0
        + square * COSINE[0]
        + fourth * COSINE[1]
        + fourth * square * (COSINE[2] + square * COSINE[3]);

    let sine = sine as f32;
    let cosine = cosine as f32;
    let quarters = quarters as f32;
    let (sine, cosine) =
        if (quarters == 1.0) | (quarters == 3.0) { (cosine, -sine) } else { (sine, cosine) };
    if (quarters == 2.0) | (quarters == 3.0) { (-sine, -cosine) } else { (sine, cosine) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first release used `libm`. Its checkpoints leave out the rows that were never written,
    /// so those rows must still come out the same.
    #[test]
    fn every_input_that_a_row_can_have_gives_the_bits_of_libm() {
        for unit in (0..1 << 23).map(crate::initial_rows::unit) {
            assert_eq!(logarithm(unit).to_bits(), libm::logf(unit).to_bits(), "{unit}");
            let bits = |(sine, cosine): (f32, f32)| (sine.to_bits(), cosine.to_bits());
            assert_eq!(
                bits(sine_and_cosine(TAU * unit)),
                bits(libm::sincosf(TAU * unit)),
                "{unit}"
            );
        }
    }
}
