//! Elementwise arithmetic, and casts.

use std::cmp::Ordering;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::device::Formula;
use crate::dtype::{Element, Number};
use crate::simd::unaligned;

#[inline(always)]
pub(super) fn map<E: Element>(
    formula: Formula,
    target: &mut [u8],
    other: Option<&[u8]>,
    scalar: f64,
) {
    let target = cast_slice_mut::<_, E>(target);
    let scalar = Number::from_f64(scalar);
    let other = other.map(cast_slice::<_, E>);

    /// Expands to separate loops for each formula, so that the loops can be vectorised.
    macro_rules! each {
        (|$x:pat_param, $y:pat_param| $value:expr) => {{
            let apply = |$x: E::Wide, $y: E::Wide| E::narrow($value);
            match other {
                Some(other) => {
                    for (x, y) in target.iter_mut().zip(other) {
                        *x = apply(x.widen(), y.widen());
                    }
                }
                None => {
                    for x in target {
                        *x = apply(x.widen(), scalar);
                    }
                }
            }
        }};
    }

    match formula {
        Formula::Add => each!(|x, y| x.plus(y)),
        Formula::Sub => each!(|x, y| x.minus(y)),
        Formula::Mul => each!(|x, y| x.times(y)),
        Formula::Div => each!(|x, y| x.over(y)),
        Formula::Maximum => each!(|x, y| pick(x, y, Ordering::Greater)),
        Formula::Minimum => each!(|x, y| pick(x, y, Ordering::Less)),
        Formula::AddScaled => each!(|x, y| x.plus(y.times(scalar))),
        Formula::Sign => each!(|x, _| sign(x)),
        Formula::Sqrt => each!(|x, _| Number::from_f64(x.to_f64().sqrt())),
        Formula::Fill => each!(|_, y| y),
    }
}

/// Returns `x` if it compares to `y` as `wanted`, and otherwise `y`. Returns a NaN if either is a
/// NaN.
#[inline(always)]
fn pick<N: Number>(x: N, y: N, wanted: Ordering) -> N {
    match x.partial_cmp(&y) {
        Some(order) if order == wanted => x,
        Some(_) => y,
        None => x.plus(y),
    }
}

#[inline(always)]
fn sign<N: Number>(x: N) -> N {
    match x.partial_cmp(&N::from_f64(0.0)) {
        Some(Ordering::Greater) => N::from_f64(1.0),
        Some(Ordering::Less) => N::from_f64(-1.0),
        _ => x,
    }
}

#[inline(always)]
pub(super) fn cast<S: Element, T: Element>(source: &[u8], target: &mut [u8]) {
    for (target, value) in target.chunks_exact_mut(size_of::<T>()).zip(unaligned::<S>(source)) {
        target.copy_from_slice(bytemuck::bytes_of(&T::narrow(Number::from_f64(value.to_f64()))));
    }
}
