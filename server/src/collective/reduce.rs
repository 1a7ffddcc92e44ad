//! The arithmetic of collectives. It runs on the CPU, whatever the server's device.

use gradmill_proto::collective::{Reduction, Scalar};
use half::{bf16, f16};

/// The running results of so many elements stay in the first cache.
const TILE: usize = 1024;

/// Reduces `terms` in their order. There is at least one, and each has the size of `result`.
pub(crate) fn reduce(scalar: Scalar, reduction: Reduction, terms: &[&[u8]], result: &mut [u8]) {
    if let [only] = terms {
        return result.copy_from_slice(only);
    }
    macro_rules! integers {
        ($type:ty) => {{
            let (load, store) = (<$type>::from_le_bytes, <$type>::to_le_bytes);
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
            let (store, count) =
                (|value: $wide| $narrow(value).to_le_bytes(), terms.len() as $wide);
            // As in PyTorch, the least or largest of a NaN and a number is the NaN.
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

fn fold<const SIZE: usize, T: Copy + Default>(
    terms: &[&[u8]],
    result: &mut [u8],
    load: impl Fn([u8; SIZE]) -> T,
    combine: impl Fn(T, T) -> T,
    store: impl Fn(T) -> [u8; SIZE],
) {
    let [first, middle @ .., last] = terms else { return };
    let (result, first, last) = (result.as_chunks_mut().0, first.as_chunks().0, last.as_chunks().0);
    if middle.is_empty() {
        for ((target, &first), &last) in result.iter_mut().zip(first).zip(last) {
            *target = store(combine(load(first), load(last)));
        }
        return;
    }
    let mut running = [T::default(); TILE];
    for (start, targets) in (0..).step_by(TILE).zip(result.chunks_mut(TILE)) {
        let running = &mut running[..targets.len()];
        running.iter_mut().zip(&first[start..]).for_each(|(value, &bytes)| *value = load(bytes));
        for term in middle {
            let pairs = running.iter_mut().zip(&term.as_chunks().0[start..]);
            pairs.for_each(|(value, &bytes)| *value = combine(*value, load(bytes)));
        }
        for ((target, &value), &last) in targets.iter_mut().zip(&*running).zip(&last[start..]) {
            *target = store(combine(value, load(last)));
        }
    }
}
