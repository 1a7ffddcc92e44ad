//! Kernels that read gradients: sum and norm.

use std::ops::Range;

use crate::Result;
use crate::device::{Sum, Term};
use crate::dtype::{Element, Number};
use crate::simd::unaligned;

/// The number of elements in a tile. All terms are added to one tile of the total before the next
/// tile, so that the tile stays in the first-level cache.
const TILE: usize = 2048;

/// Returns one tile of a term, multiplied by the term's weight. A compressed term is decoded into
/// `scratch`, which stays in the cache.
#[inline(always)]
fn weighted<'a, E: Element>(
    term: &Term<'a>,
    tile: Range<usize>,
    scratch: &'a mut Vec<u8>,
) -> Result<impl Iterator<Item = E::Wide>> {
    let bytes = term.elements.on_host()?;
    let weight = Number::from_f64(term.weight);
    let bytes = match term.codec {
        None => &bytes[tile.start * size_of::<E>()..],
        Some(codec) => {
            scratch.resize(tile.len() * size_of::<E>(), 0);
            codec.decode(E::DTYPE, &bytes[codec.bytes(tile.start)..], scratch);
            scratch
        }
    };
    Ok(unaligned::<E>(bytes).map(move |value| value.times(weight)))
}

#[inline(always)]
pub(super) fn sum<E: Element>(sum: &mut Sum<'_>) -> Result<()> {
    let mut scratch = Vec::new();
    let mut second_scratch = Vec::new();
    for (index, tile) in sum.total.elements_mut::<E::Wide>()?.chunks_mut(TILE).enumerate() {
        let range = index * TILE..index * TILE + tile.len();
        let rest = match (sum.resume, &sum.terms[..]) {
            // Reading two terms from memory at once takes little longer than reading one.
            (false, [first, second, rest @ ..]) => {
                let first = weighted::<E>(first, range.clone(), &mut scratch)?;
                let pairs = first.zip(weighted::<E>(second, range.clone(), &mut second_scratch)?);
                for (total, (first, second)) in tile.iter_mut().zip(pairs) {
                    *total = first.plus(second);
                }
                rest
            }
            (false, [only]) => {
                for (total, value) in
                    tile.iter_mut().zip(weighted::<E>(only, range.clone(), &mut scratch)?)
                {
                    *total = value;
                }
                &[]
            }
            (_, all) => all,
        };
        for term in rest {
            for (total, value) in
                tile.iter_mut().zip(weighted::<E>(term, range.clone(), &mut scratch)?)
            {
                *total = total.plus(value);
            }
        }
        if let Some(divisor) = sum.divisor {
            for total in tile.iter_mut() {
                *total = total.over(Number::from_f64(divisor));
            }
        }
    }
    Ok(())
}

#[inline(always)]
pub(super) fn squared_norm<N: Number>(values: &[N]) -> f64 {
    // A fixed number of running sums gives one order of additions, for a vector of any width and
    // for a GPU's group of threads.
    const SUMS: usize = 1024;
    let mut sums = [0.0; SUMS];
    for chunk in values.chunks(SUMS) {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += value.to_f64() * value.to_f64();
        }
    }
    for level in (0..SUMS.ilog2()).rev() {
        let (low, high) = sums.split_at_mut(1 << level);
        for (low, high) in low.iter_mut().zip(high) {
            *low += *high;
        }
    }
    sums[0]
}
