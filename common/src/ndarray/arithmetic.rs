//! Copies, casts and elementwise arithmetic. The 16-bit types compute in f32; integers wrap.

use super::NDArray;
use crate::device::{Cast, Context, Formula, Map};
use crate::dtype::DType;
use crate::engine::{Engine, Op, Property};
use crate::storage::{Span, SpanMut, copy};
use crate::{Result, invalid};

/// The right-hand side of an elementwise operation.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// An array of the same shape and type. An array on another context is copied over first.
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
    ($($name:ident, $assign:ident, $formula:ident, $doc:literal;)*) => {$(
        #[doc = concat!("A new array that holds ", $doc, ".")]
        pub fn $name<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
            let result = self.copy()?;
            result.$assign(other)?;
            Ok(result)
        }

        #[doc = concat!("Replaces the elements with ", $doc, ".")]
        pub fn $assign<'a>(&self, other: impl Into<Operand<'a>>) -> Result<()> {
            match other.into() {
                Operand::Array(other) => self.map(Formula::$formula, Some(other), 0.0),
                Operand::Scalar(scalar) => self.map(Formula::$formula, None, scalar),
            }
        }
    )*};
}

impl NDArray {
    binary! {
        add, add_assign, Add, "`self + other`";
        sub, sub_assign, Sub, "`self - other`";
        mul, mul_assign, Mul, "`self * other`";
        div, div_assign, Div, "`self / other`; an integer over zero gives zero";
        maximum, maximum_assign, Maximum, "the larger of `self` and `other`";
        minimum, minimum_assign, Minimum, "the smaller of `self` and `other`";
    }

    /// Adds `scale * other` in one pass.
    pub fn add_scaled(&self, scale: f64, other: &Self) -> Result<()> {
        self.map(Formula::AddScaled, Some(other), scale)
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

    /// A new array of signs: -1, 0 or 1. A NaN stays a NaN.
    pub fn sign(&self) -> Result<Self> {
        self.mapped(Formula::Sign)
    }

    /// A new array of square roots.
    pub fn sqrt(&self) -> Result<Self> {
        self.expect_float("sqrt")?;
        self.mapped(Formula::Sqrt)
    }

    /// Sets every element to `value`.
    pub fn fill(&self, value: f64) -> Result<()> {
        self.map(Formula::Fill, None, value)
    }

    /// Overwrites the elements with those of `source`, which has the same shape and type, on any
    /// context.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.expect_same_layout("copy", source)?;
        let op = match (source.context(), self.context()) {
            (from, to) if from.shares_memory_with(to) => self.kernel("copy"),
            (_, to) if to.is_host() => Op::new("download").property(Property::CopyFromDevice),
            _ => Op::new("upload").property(Property::CopyToDevice),
        };
        self.queue(op, Some(source), false, |target, source| copy(source, target))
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
    pub fn cast(&self, to: DType) -> Result<Self> {
        let device = self.chunk.device;
        let from = self.dtype();
        if from == to {
            return self.copy();
        }
        let cast = Self::empty_on(self.context(), self.shape(), to)?;
        cast.queue(cast.kernel("cast"), Some(self), false, move |target, source| {
            device.cast(&mut [Cast { source, from, target, to }])
        })?;
        Ok(cast)
    }

    /// Applies a unary formula to a copy of this array.
    fn mapped(&self, formula: Formula) -> Result<Self> {
        let result = self.copy()?;
        result.map(formula, None, 0.0)?;
        Ok(result)
    }

    /// Queues `formula` on this array in place, with `other` or else `scalar` as the second
    /// operand.
    fn map(&self, formula: Formula, other: Option<&Self>, scalar: f64) -> Result<()> {
        let device = self.chunk.device;
        let dtype = self.dtype();
        let has_other = other.is_some();
        if !dtype.is_float() && scalar.fract() != 0.0 {
            invalid!("an array of {dtype} cannot take {scalar}; cast it first");
        }
        if let Some(other) = other {
            self.expect_same_layout(formula.name(), other)?;
            if !other.context().shares_memory_with(self.context()) {
                return self.map(formula, Some(&other.copy_to(self.context())?), scalar);
            }
        }
        self.queue(
            self.kernel(formula.name()),
            other,
            formula != Formula::Fill,
            move |target, other| {
                device.map(Map {
                    formula,
                    dtype,
                    target,
                    other: has_other.then_some(other),
                    scalar,
                })
            },
        )
    }

    /// Declares an operation that runs on this array's device. On a GPU the body only queues a
    /// launch, so it counts as small.
    fn kernel(&self, name: &'static str) -> Op {
        Op::new(name).touches(if self.context().is_host() { self.layout.bytes() } else { 0 })
    }

    /// Queues `body`, which writes this array's bytes and reads those of `source`. `reads_self`
    /// says whether `body` also needs this array's old contents.
    pub(super) fn queue(
        &self,
        op: Op,
        source: Option<&Self>,
        reads_self: bool,
        body: impl FnOnce(SpanMut<'_>, Span<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if let Some(source) = source {
            source.check_readable()?;
        }
        if reads_self {
            self.check_readable()?;
        }
        self.declare_written();
        let op = op.reads(source.map(Self::var)).writes([self.var()]);
        let target = self.clone();
        let source = source.cloned();
        Engine::global().push(op, move || {
            // The source is shared first, so that a target that overlaps it moves to a fresh block.
            let source = source.map(|source| source.share()).transpose()?;
            let mut out = if reads_self { target.chunk.take(true) } else { target.overwrite() }?;
            if target.layout.elements() > 0 {
                let source = source.as_ref().map_or(Span::Host(&[]), |source| source.span());
                body(out.span_mut().slice(target.byte_range()), source)?;
            }
            out.complete();
            Ok(())
        });
        Ok(())
    }

    fn expect_same_layout(&self, name: &str, other: &Self) -> Result<()> {
        if self.layout != other.layout {
            invalid!("{name}: expected {}, got {}", self.layout, other.layout);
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
