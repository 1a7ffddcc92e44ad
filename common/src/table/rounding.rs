//! Rows that are stored in 16 bits and updated in f32.
//!
//! Rounding to the nearest value would drop every update that is smaller than half a unit in the
//! last place. Stochastic rounding keeps such updates on average: it rounds up or down at random,
//! with the odds that make the mean exact.

use half::slice::HalfFloatSliceExt;

use super::mix;
use crate::dtype::{DType, bf16, f16};

/// Converts the weights of a row to f32 from `storage`, which is f16 or bf16.
pub fn widen_row(storage: DType, stored: &[u8], wide: &mut [f32]) {
    if storage == DType::F16 {
        return bytemuck::cast_slice::<_, f16>(stored).convert_to_f32_slice(wide);
    }
    for (value, &bits) in wide.iter_mut().zip(bytemuck::cast_slice::<_, u16>(stored)) {
        *value = f32::from_bits(u32::from(bits) << 16);
    }
}

/// Converts the weights of a row from f32 to `storage`. Rounding is stochastic if there is a
/// `seed`, and otherwise to the nearest value. A finite value stays finite.
pub fn narrow_row(storage: DType, wide: &[f32], seed: Option<u64>, stored: &mut [u8]) {
    let stored = bytemuck::cast_slice_mut::<_, u16>(stored);
    let largest = storage.largest() as f32;
    let clamp = |value: f32| if value.is_finite() { value.clamp(-largest, largest) } else { value };
    let pairs = stored.iter_mut().zip(wide.iter().copied().map(clamp)).zip(0..);
    match (storage, seed.map(mix)) {
        (DType::F16, None) => {
            for ((bits, x), _) in pairs {
                *bits = f16::from_f32(x).to_bits();
            }
        }
        (_, None) => {
            for ((bits, x), _) in pairs {
                *bits = bf16::from_f32(x).to_bits();
            }
        }
        (DType::F16, Some(seed)) => {
            for ((bits, x), index) in pairs {
                *bits = round_to_f16(x, noise(seed, index));
            }
        }
        // A bf16 is the high half of an f32. Noise that is added to the low half carries into the
        // high half with the right odds.
        (_, Some(seed)) => {
            for ((bits, x), index) in pairs {
                *bits = (x.to_bits().saturating_add(noise(seed, index)) >> 16) as u16;
            }
        }
    }
}

/// Returns 16 random bits for the element at `index`. It uses only 32-bit arithmetic, so that loops
/// over it are vectorised.
#[inline(always)]
fn noise(seed: u64, index: u32) -> u32 {
    let hash = (seed as u32).wrapping_add(index.wrapping_mul(0x9e37_79b9));
    let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b) ^ (seed >> 32) as u32;
    (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35) >> 16
}

/// Rounds `value`, which is within the range of an f16, up or down according to 16 bits of `noise`.
#[inline(always)]
fn round_to_f16(value: f32, noise: u32) -> u16 {
    const SMALLEST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
    const BIAS_DIFFERENCE: u32 = (127 - 15) << 23;
    let sign = value.to_bits() >> 16 & 0x8000;
    let magnitude = value.abs();
    // `fixed` is the magnitude in units of the result's last place, with 13 fraction bits.
    let fixed = if magnitude < SMALLEST_NORMAL {
        (magnitude * (1_u64 << (24 + 13)) as f32) as u32
    } else {
        magnitude.to_bits() - BIAS_DIFFERENCE
    };
    (sign | ((fixed + (noise >> 3)) >> 13).min(0x7c00)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_gives_a_neighbour_and_is_right_on_average() {
        for (storage, value, spacing) in [
            (DType::Bf16, 1.001, 1.0 / 128.0),
            (DType::Bf16, -3.01, 1.0 / 64.0),
            (DType::F16, -1.0001, 1.0 / 1024.0),
            (DType::F16, 1e-7, 2_f32.powi(-24)),
            (DType::F16, 65504.0, 0.0),
        ] {
            let mut stored = [0_u16; 100];
            let mut read = [0.0; 100];
            let mut total = 0.0;
            for seed in 0..1000 {
                narrow_row(
                    storage,
                    &[value; 100],
                    Some(seed),
                    bytemuck::cast_slice_mut(&mut stored),
                );
                widen_row(storage, bytemuck::cast_slice(&stored), &mut read);
                assert!(read.iter().all(|each| (each - value).abs() <= spacing), "{read:?}");
                total += read.iter().map(|&each| f64::from(each - value)).sum::<f64>();
            }
            assert!((total / 1e5).abs() <= f64::from(spacing) / 200.0, "{value} as {storage}");
        }
    }
}
