//! The arithmetic of collectives. It runs on the CPU, whatever the server's device.

use gradmill_proto::collective::{Reduction, Scalar};
use half::{bf16, f16};

/// How many elements are reduced at a time, so that their running results stay in the L1 cache.
const TILE: usize = 1024;

/// Reduces `terms` element by element, in their order, into `result`. There must be at least one
/// term, and each must have the size of `result`.
pub(crate) fn reduce(scalar: Scalar, reduction: Reduction, terms: &[&[u8]], result: &mut [u8]) {
    if let [only] = terms {
        return result.copy_from_slice(only);
    }
    macro_rules! integers {
        ($type:ty) => {{
            let load = <$type>::from_le_bytes;
            let store = <$type>::to_le_bytes;
            match reduction {
                Reduction::Min => fold(terms, result, load, Ord::min, store),
                Reduction::Max => fold(terms, result, load, Ord::max, store),
                Reduction::Product => fold(terms, result, load, <$type>::wrapping_mul, store),
                Reduction::Mean => {
                    let mean = |sum: i128| store((sum / terms.len() as i128) as $type);
                    fold(terms, result, |bytes| load(bytes).into(), |a, b| a + b, mean)
                }
                Reduction::And => fold(terms, result, load, |a, b| a & b, store),
                Reduction::Or => fold(terms, result, load, |a, b| a | b, store),
                Reduction::Xor => fold(terms, result, load, |a, b| a ^ b, store),
                _ => fold(terms, result, load, <$type>::wrapping_add, store),
            }
        }};
    }
    macro_rules! floats {
        ($type:ty, $wide:ty, $narrow:expr) => {{
            let load = |bytes| <$wide>::from(<$type>::from_le_bytes(bytes));
            let store = |value: $wide| $narrow(value).to_le_bytes();
            let count = terms.len() as $wide;
            // As in PyTorch, the minimum or maximum of a NaN and a number is the NaN.
            match reduction {
                Reduction::Min => {
                    fold(terms, result, load, |a, b| if a < b || a.is_nan() { a } else { b }, store)
                }
                Reduction::Max => {
                    fold(terms, result, load, |a, b| if a > b || a.is_nan() { a } else { b }, store)
                }
                Reduction::Product => fold(terms, result, load, |a, b| a * b, store),
                Reduction::Mean => {
                    fold(terms, result, load, |a, b| a + b, |sum| store(sum / count))
                }
                _ => fold(terms, result, load, |a, b| a + b, store),
            }
        }};
    }
    match scalar {
        Scalar::U8 | Scalar::Unspecified => integers!(u8),
        Scalar::I8 => integers!(i8),
        Scalar::I16 => integers!(i16),
        Scalar::I32 => integers!(i32),
        Scalar::I64 => integers!(i64),
        Scalar::F16 => floats!(f16, f32, f16::from_f32),
        Scalar::Bf16 => floats!(bf16, f32, bf16::from_f32),
        Scalar::F32 => floats!(f32, f32, f32::from),
        Scalar::F64 => floats!(f64, f64, f64::from),
    }
}

/// Combines two or more `terms` element by element. `load` decodes an element of `SIZE` bytes into
/// the type `T` that the arithmetic runs in, and `store` encodes a result.
fn fold<const SIZE: usize, T: Copy + Default>(
    terms: &[&[u8]],
    result: &mut [u8],
    load: impl Fn([u8; SIZE]) -> T,
    combine: impl Fn(T, T) -> T,
    store: impl Fn(T) -> [u8; SIZE],
) {
    let [first, middle @ .., last] = terms else { return };
    let result = result.as_chunks_mut().0;
    let first = first.as_chunks().0;
    let last = last.as_chunks().0;
    if middle.is_empty() {
        for ((target, &first), &last) in result.iter_mut().zip(first).zip(last) {
            *target = store(combine(load(first), load(last)));
        }
        return;
    }
    let mut running = [T::default(); TILE];
    for (start, targets) in (0..).step_by(TILE).zip(result.chunks_mut(TILE)) {
        let running = &mut running[..targets.len()];
        for (value, &bytes) in running.iter_mut().zip(&first[start..]) {
            *value = load(bytes);
        }
        for term in middle {
            for (value, &bytes) in running.iter_mut().zip(&term.as_chunks().0[start..]) {
                *value = combine(*value, load(bytes));
            }
        }
        for ((target, &value), &last) in targets.iter_mut().zip(&*running).zip(&last[start..]) {
            *target = store(combine(value, load(last)));
        }
    }
}
