//! Copies, casts and elementwise arithmetic. The 16-bit types compute in f32; integers wrap.

use std::cmp::Ordering;

use bytemuck::{cast_slice, cast_slice_mut};

use super::NDArray;
use crate::device::Context;
use crate::dtype::{DType, Element, Number, with_element};
use crate::engine::{Engine, Op};
use crate::{Result, invalid};

/// The right-hand side of an elementwise operation.
#[derive(Debug, Clone, Copy)]
pub enum Operand<'a> {
    /// An array of the same shape and type.
    Array(&'a NDArray),
    /// One number for every element.
    Scalar(f64),
}

impl<'a> From<&'a NDArray> for Operand<'a> {
    fn from(array: &'a NDArray) -> Self {
        Self::Array(array)
    }
}

impl From<f64> for Operand<'_> {
    fn from(scalar: f64) -> Self {
        Self::Scalar(scalar)
    }
}

/// Defines `x.op_assign(y)`, which changes `x`, and `x.op(y)`, which gives a new array.
macro_rules! binary {
    ($($name:ident, $assign:ident, $doc:literal, |$x:ident, $y:ident| $value:expr;)*) => {$(
        #[doc = concat!("A new array that holds ", $doc, ".")]
        pub fn $name<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
            let result = self.copy()?;
            result.$assign(other)?;
            Ok(result)
        }

        #[doc = concat!("Replaces the elements with ", $doc, ".")]
        pub fn $assign<'a>(&self, other: impl Into<Operand<'a>>) -> Result<()> {
            let (name, other) = (stringify!($name), other.into());
            with_element!(self.dtype(), E => self.combine::<E>(name, other, |$x, $y| $value))
        }
    )*};
}

impl NDArray {
    binary! {
        add, add_assign, "`self + other`", |x, y| x.plus(y);
        sub, sub_assign, "`self - other`", |x, y| x.minus(y);
        mul, mul_assign, "`self * other`", |x, y| x.times(y);
        div, div_assign, "`self / other`; an integer over zero gives zero", |x, y| x.over(y);
        maximum, maximum_assign, "the larger of `self` and `other`", |x, y| pick(x, y, Ordering::Greater);
        minimum, minimum_assign, "the smaller of `self` and `other`", |x, y| pick(x, y, Ordering::Less);
    }

    /// Adds `scale * other` in one pass.
    pub fn add_scaled(&self, scale: f64, other: &Self) -> Result<()> {
        self.expect_scalar(scale)?;
        with_element!(self.dtype(), E => self.combine::<E>("add_scaled", other.into(), move |x, y| {
            x.plus(y.times(Number::from_f64(scale)))
        }))
    }

    /// A new array with each element limited to `low..=high`.
    pub fn clamp(&self, low: f64, high: f64) -> Result<Self> {
        let result = self.maximum(low)?;
        result.minimum_assign(high)?;
        Ok(result)
    }

    /// A new array of absolute values.
    pub fn abs(&self) -> Result<Self> {
        self.mul(&self.sign()?)
    }

    /// A new array of -1, 0 and 1. A NaN stays one.
    pub fn sign(&self) -> Result<Self> {
        self.map("sign", |x| if x == 0.0 { x } else { x.signum() })
    }

    /// A new array of square roots.
    pub fn sqrt(&self) -> Result<Self> {
        self.expect_float("sqrt")?;
        self.map("sqrt", f64::sqrt)
    }

    /// Sets every element to `value`.
    pub fn fill(&self, value: f64) -> Result<()> {
        self.expect_scalar(value)?;
        with_element!(self.dtype(), E => self.queue("fill", None, false, move |out, _| {
            cast_slice_mut(out).fill(E::narrow(Number::from_f64(value)));
        }))
    }

    /// Overwrites the elements with those of `source`, which has the same shape and type.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.expect_alike("copy", source)?;
        self.queue("copy", Some(source), false, <[u8]>::copy_from_slice)
    }

    /// A new array with the same elements.
    pub fn copy(&self) -> Result<Self> {
        self.copy_to(self.context())
    }

    /// A new array on `context` with the same elements.
    pub fn copy_to(&self, context: Context) -> Result<Self> {
        let copy = Self::empty_on(context, self.shape(), self.dtype())?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// A new array of another type. Floats round to nearest; to an integer type they round
    /// towards zero and saturate.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let (cast, from) = (Self::empty_on(self.context(), self.shape(), dtype)?, self.dtype());
        let device = self.chunk.device;
        cast.queue("cast", Some(self), false, move |out, source| {
            device.cast(source, from, out, dtype);
        })?;
        Ok(cast)
    }

    fn map(&self, name: &'static str, function: fn(f64) -> f64) -> Result<Self> {
        let result = self.copy()?;
        with_element!(self.dtype(), E => result.combine::<E>(name, 0.0.into(), move |x, _| {
            Number::from_f64(function(x.to_f64()))
        }))?;
        Ok(result)
    }

    fn combine<E: Element>(
        &self,
        name: &'static str,
        other: Operand<'_>,
        function: impl Fn(E::Wide, E::Wide) -> E::Wide + Send + 'static,
    ) -> Result<()> {
        let apply = move |x: &mut E, y| *x = E::narrow(function(x.widen(), y));
        match other {
            Operand::Array(other) => {
                self.expect_alike(name, other)?;
                self.queue(name, Some(other), true, move |out, other| {
                    let pairs = cast_slice_mut(out).iter_mut().zip(cast_slice::<_, E>(other));
                    pairs.for_each(|(x, y)| apply(x, y.widen()));
                })
            }
            Operand::Scalar(y) => {
                self.expect_scalar(y)?;
                self.queue(name, None, true, move |out, _| {
                    cast_slice_mut(out).iter_mut().for_each(|x| apply(x, Number::from_f64(y)));
                })
            }
        }
    }

    /// Queues `body` on the bytes of this array and of `source`.
    pub(super) fn queue(
        &self,
        name: &'static str,
        source: Option<&Self>,
        reads_self: bool,
        body: impl FnOnce(&mut [u8], &[u8]) + Send + 'static,
    ) -> Result<()> {
        source.into_iter().chain(reads_self.then_some(self)).try_for_each(Self::check_readable)?;
        self.declare_written();
        let op = Op::new(name).reads(source.map(Self::var)).writes([self.var()]);
        let (target, source) = (self.clone(), source.cloned());
        Engine::global().push(op.touches(self.layout.bytes()), move || {
            // Lent first: if the two overlap, the target then moves to a fresh block.
            let source = source.map(|source| source.lend()).transpose()?;
            let mut out = if reads_self { target.chunk.take(true) } else { target.overwrite() }?;
            if target.layout.elements() > 0 {
                body(&mut out.bytes_mut()[target.byte_range()], source.as_deref().unwrap_or(&[]));
            }
            out.complete();
            Ok(())
        });
        Ok(())
    }

    fn expect_alike(&self, name: &str, other: &Self) -> Result<()> {
        if self.layout != other.layout {
            invalid!("{name}: expected {}, got {}", self.layout, other.layout);
        }
        Ok(())
    }

    fn expect_scalar(&self, scalar: f64) -> Result<()> {
        if !self.dtype().is_float() && scalar.fract() != 0.0 {
            invalid!("an array of {} cannot take {scalar}; cast it first", self.dtype());
        }
        Ok(())
    }

    pub(super) fn expect_float(&self, name: &str) -> Result<()> {
        if !self.dtype().is_float() {
            invalid!("{name} needs a floating-point array, not {}", self.dtype());
        }
        Ok(())
    }
}

/// The one that is `wanted` compared to the other, or a NaN if there is one.
fn pick<N: Number>(x: N, y: N, wanted: Ordering) -> N {
    match x.partial_cmp(&y) {
        Some(order) if order == wanted => x,
        Some(_) => y,
        None => x.plus(y),
    }
}
