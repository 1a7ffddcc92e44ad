//! Adds up the rows that have one id.

use pulp::Arch;

use crate::device::cpu::{unaligned, vectorized};
use crate::dtype::{DType, Element, Number, with_element};

/// One row that goes into a sum.
#[derive(Debug, Clone, Copy)]
pub struct RowTerm<'a> {
    /// Its elements, which may have any alignment.
    pub row: &'a [u8],
    /// What they are multiplied by.
    pub weight: f64,
    /// Which of the sums it is for.
    pub place: usize,
}

/// Sets each row of `totals` to the sum of its terms, in their order, over the `divisor`. The terms are of
/// `dtype`, and `totals` is aligned and of its wide type.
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
        let (length, weight) = (row.len() / size_of::<E>(), Number::from_f64(weight));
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
