//! Kernels that read gradients: sum, norm and cast.

use crate::device::{Sum, Term};
use crate::dtype::{Element, Number};

/// All terms are added to one tile before the next, so the total stays in the first-level cache.
const TILE: usize = 2048;

#[inline(always)]
fn unaligned<E: Element>(bytes: &[u8]) -> impl Iterator<Item = E::Wide> {
    bytes.chunks_exact(size_of::<E>()).map(|bytes| bytemuck::pod_read_unaligned::<E>(bytes).widen())
}

#[inline(always)]
fn weighted<E: Element>(term: &Term, start: usize) -> impl Iterator<Item = E::Wide> {
    let weight = Number::from_f64(term.weight);
    unaligned::<E>(&term.bytes[start * size_of::<E>()..]).map(move |value| value.times(weight))
}

#[inline(always)]
pub(super) fn sum<E: Element>(sum: Sum<'_>, total: &mut [E::Wide]) -> bool {
    let mut finite = true;
    for (index, tile) in total.chunks_mut(TILE).enumerate() {
        let start = index * TILE;
        let rest = match (sum.resume, sum.terms) {
            // Two streams from memory at once take little longer than one.
            (false, [first, second, rest @ ..]) => {
                let pairs = weighted::<E>(first, start).zip(weighted::<E>(second, start));
                for (total, (first, second)) in tile.iter_mut().zip(pairs) {
                    *total = first.plus(second);
                }
                rest
            }
            (false, [only]) => {
                for (total, value) in tile.iter_mut().zip(weighted::<E>(only, start)) {
                    *total = value;
                }
                &[]
            }
            (_, all) => all,
        };
        for term in rest {
            for (total, value) in tile.iter_mut().zip(weighted::<E>(term, start)) {
                *total = total.plus(value);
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
