//! The largest magnitude among some elements.

use pulp::Arch;

use super::vectorized;
use crate::dtype::{DType, Element, Number, with_element};

/// Returns the largest magnitude in `parts`, which may have any alignment. The result is infinite
/// if an element is not finite. For an integer type it is 0, because integers cannot overflow into
/// a value that is not finite.
pub fn magnitude<'a>(dtype: DType, parts: impl IntoIterator<Item = &'a [u8]>) -> f64 {
    // With the sign bit cleared, floats have the same order as their bits, and a NaN sorts above
    // infinity.
    macro_rules! largest_bits {
        ($bits:ty) => {{
            let mut largest = 0;
            for part in parts {
                for element in part.as_chunks().0 {
                    largest = (<$bits>::from_le_bytes(*element) & <$bits>::MAX).max(largest);
                }
            }
            largest as u64
        }};
    }
    let bits = match dtype {
        DType::F16 | DType::Bf16 => vectorized!(Arch::new(), largest_bits!(i16)),
        DType::F32 => vectorized!(Arch::new(), largest_bits!(i32)),
        DType::F64 => vectorized!(Arch::new(), largest_bits!(i64)),
        DType::I32 | DType::I64 => 0,
    };
    let bytes = &bits.to_le_bytes()[..dtype.size()];
    let largest =
        with_element!(dtype, E => bytemuck::pod_read_unaligned::<E>(bytes).widen().to_f64());
    if largest.is_nan() { f64::INFINITY } else { largest }
}
