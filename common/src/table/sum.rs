//! Adds up the rows that have the same id.

use pulp::Arch;

use crate::dtype::{DType, Element, Number, with_element};
use crate::simd::{unaligned, vectorized};

/// One row that goes into a sum.
#[derive(Debug, Clone, Copy)]
pub struct RowTerm<'a> {
    /// The row's elements, which may have any alignment.
    pub row: &'a [u8],
    /// The factor for the elements.
    pub weight: f64,
    /// The index of the row of the totals to which this row is added.
    pub place: usize,
}

/// Sets each row of `totals` to the sum of its terms, added in their order and divided by
/// `divisor`. The terms are of `dtype`. `totals` has the wide type of `dtype`, and must be aligned.
pub fn sum_rows<'a>(
    dtype: DType,
    terms: impl Iterator<Item = RowTerm<'a>>,
    divisor: Option<f64>,
    totals: &mut [u8],
) {
    if !totals.is_empty() {
        with_element!(dtype, E => {
            vectorized!(Arch::new(), sum::<E>(terms, divisor, bytemuck::cast_slice_mut(totals)))
        })
    }
}

#[inline(always)]
fn sum<'a, E: Element>(
    terms: impl Iterator<Item = RowTerm<'a>>,
    divisor: Option<f64>,
    totals: &mut [E::Wide],
) {
    // Adding to minus zero changes no bits, so the first term of a row needs no branch of its own.
    totals.fill(Number::from_f64(-0.0));
    for RowTerm { row, weight, place } in terms {
        let length = row.len() / size_of::<E>();
        let weight = Number::from_f64(weight);
        let total = &mut totals[place * length..][..length];
        for (total, value) in total.iter_mut().zip(unaligned::<E>(row)) {
            *total = total.plus(value.times(weight));
        }
    }
    if let Some(divisor) = divisor.map(Number::from_f64) {
        for total in totals {
            *total = total.over(divisor);
        }
    }
}
