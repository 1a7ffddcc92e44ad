//! Element types, and the shape and type of a tensor.

mod float16;

use std::fmt;

use bytemuck::Pod;
pub use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use strum::{Display, VariantArray};

#[cfg(target_endian = "big")]
compile_error!("tensors go on the wire as they lie in memory, and the wire is little-endian");

/// The type of a tensor's elements.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
// The discriminants must match those in elements.h, which the GPU kernels use.
pub enum DType {
    /// A 32-bit float.
    F32 = 0,
    /// A 64-bit float.
    F64 = 1,
    /// A 16-bit IEEE float.
    F16 = 2,
    /// A bfloat16, which has the exponent range of an f32.
    Bf16 = 3,
    /// A 32-bit signed integer.
    I32 = 4,
    /// A 64-bit signed integer.
    I64 = 5,
}

/// Evaluates `$body` with `$element` naming the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        with_element!(@arms $dtype, $element, $body,
            F32 f32, F64 f64, F16 half::f16, Bf16 half::bf16, I32 i32, I64 i64)
    };
    (@arms $dtype:expr, $element:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::dtype::DType::$variant => {
                type $element = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        with_element!(self, E => size_of::<E>())
    }

    /// Whether this is a floating-point type. Only floats can be optimized or averaged.
    pub fn is_float(self) -> bool {
        !matches!(self, Self::I32 | Self::I64)
    }

    /// The type in which values are summed and updated: f32 for the 16-bit types, and otherwise the
    /// type itself.
    #[doc(hidden)]
    pub fn wide(self) -> Self {
        with_element!(self, E => <E as Element>::Wide::DTYPE)
    }

    /// The largest finite value.
    #[doc(hidden)]
    pub fn largest(self) -> f64 {
        match self {
            Self::F16 => 65504.0,
            Self::Bf16 => f32::from_bits(0x7f7f_0000).into(),
            Self::F32 => f32::MAX.into(),
            Self::F64 => f64::MAX,
            Self::I32 => i32::MAX.into(),
            Self::I64 => i64::MAX as f64,
        }
    }
}

/// The shape and element type of a tensor, whose size in bytes is known not to overflow.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: SmallVec<[usize; 4]>,
    dtype: DType,
}

impl Layout {
    /// Creates a layout whose size may overflow. Only [`Layout::new`] may call this.
    pub(crate) fn unchecked(shape: &[usize], dtype: DType) -> Self {
        Self { shape: SmallVec::from_slice(shape), dtype }
    }

    /// The size of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of shape {:?}", self.dtype, self.shape)
    }
}

/// A Rust type that arrays can hold. The trait is sealed, so other crates cannot implement it.
pub trait Element: Pod + Send + Sync + fmt::Debug + sealed::Sealed {
    /// The [`DType`] that stands for this type at run time.
    const DTYPE: DType;
    #[doc(hidden)]
    type Wide: Number;
    #[doc(hidden)]
    fn widen(self) -> Self::Wide;
    #[doc(hidden)]
    fn narrow(wide: Self::Wide) -> Self;
}

/// A type in which arithmetic is done. Integers wrap around, so no value can cause a panic.
#[doc(hidden)]
pub trait Number: Element + PartialOrd {
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// An integer divided by zero gives zero, as in NumPy.
    fn over(self, other: Self) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element {
    ($type:ty, $dtype:ident, $wide:ty, $widen:expr, $narrow:expr) => {
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    };
}

macro_rules! number {
    ($type:ty, $dtype:ident, $plus:expr, $minus:expr, $times:expr, $over:expr) => {
        element!($type, $dtype, $type, std::convert::identity, std::convert::identity);

        impl Number for $type {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            #[inline(always)]
            fn over(self, other: Self) -> Self {
                $over(self, other)
            }
        }
    };
    (float $type:ty, $dtype:ident) => {
        number!($type, $dtype, |a, b| a + b, |a, b| a - b, |a, b| a * b, |a, b| a / b);
    };
    (integer $type:ty, $dtype:ident) => {
        number!(
            $type,
            $dtype,
            Self::wrapping_add,
            Self::wrapping_sub,
            Self::wrapping_mul,
            |a: Self, b| if b == 0 { 0 } else { a.wrapping_div(b) }
        );
    };
}

number!(float f32, F32);
number!(float f64, F64);
number!(integer i32, I32);
number!(integer i64, I64);
element!(f16, F16, f32, float16::widen, float16::narrow);
element!(bf16, Bf16, f32, bf16::to_f32, bf16::from_f32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_shapes_are_refused() {
        assert!(Layout::new(&[usize::MAX, 2], DType::F32).is_err());
        assert!(Layout::new(&[usize::MAX, usize::MAX, 0], DType::F32).is_err());
        assert!(Layout::new(&[1; 65], DType::F32).is_err());
        assert_eq!(Layout::new(&[], DType::F64).unwrap().bytes(), 8);
        assert_eq!(Layout::new(&[3, 0], DType::F16).unwrap().bytes(), 0);
    }
}
