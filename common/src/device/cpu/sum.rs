//! Kernels that read gradients: sum, norm and cast.

use crate::device::Sum;
use crate::dtype::{Element, Number};

/// All terms are added to one tile before the next, so the total stays in the first-level cache.
const TILE: usize = 2048;

#[inline(always)]
fn unaligned<E: Element>(bytes: &[u8]) -> impl Iterator<Item = E::Wide> {
    bytes.chunks_exact(size_of::<E>()).map(|bytes| bytemuck::pod_read_unaligned::<E>(bytes).widen())
}

#[inline(always)]
pub(super) fn sum<E: Element>(sum: Sum<'_>, total: &mut [E::Wide]) -> bool {
    let mut finite = true;
    for (index, tile) in total.chunks_mut(TILE).enumerate() {
        for (position, term) in sum.terms.iter().enumerate() {
            let weight = Number::from_f64(term.weight);
            let values = unaligned::<E>(&term.bytes[index * TILE * size_of::<E>()..]);
            if position == 0 && !sum.resume {
                for (total, value) in tile.iter_mut().zip(values) {
                    *total = value.times(weight);
                }
            } else {
                for (total, value) in tile.iter_mut().zip(values) {
                    *total = total.plus(value.times(weight));
                }
            }
        }
        if let Some(divisor) = sum.divisor {
            for total in tile.iter_mut() {
                *total = total.over(Number::from_f64(divisor));
            }
        }
        // No early exit, which would keep the loop from being vectorised.
        for total in tile.iter() {
            finite &= total.finite();
        }
    }
    finite
}

#[inline(always)]
pub(super) fn squared_norm<N: Number>(values: &[N]) -> f64 {
    // A fixed number of running sums gives one order of additions for any width of vector.
    const LANES: usize = 16;
    let mut lanes = [0.0; LANES];
    for chunk in values.chunks(LANES) {
        for (lane, value) in lanes.iter_mut().zip(chunk) {
            *lane += value.to_f64() * value.to_f64();
        }
    }
    lanes.iter().sum()
}

pub(super) fn cast<S: Element, T: Element>(source: &[u8], target: &mut [u8]) {
    for (target, value) in target.chunks_exact_mut(size_of::<T>()).zip(unaligned::<S>(source)) {
        target.copy_from_slice(bytemuck::bytes_of(&T::narrow(Number::from_f64(value.to_f64()))));
    }
}
