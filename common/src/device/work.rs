//! The arguments of the kernels.

use crate::codec::Codec;
use crate::dtype::DType;
use crate::optim::UpdateScalars;
use crate::storage::{Block, Span, SpanMut};

/// One addend of a sum.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    /// The term's elements. They are on the device, or on the host as they came off the wire, in
    /// which case they may have any alignment.
    pub elements: Span<'a>,
    /// The codec of the elements, if they are compressed. Only terms on the host can be.
    pub codec: Option<Codec>,
    /// The factor for the elements.
    pub weight: f64,
}

/// A weighted sum of terms, which may continue an earlier sum.
pub struct Sum<'a> {
    /// The type of the terms.
    pub dtype: DType,
    /// The terms. They are added one after the other, so their order decides the bits of the
    /// result.
    pub terms: Vec<Term<'a>>,
    /// The block that receives the sum, in the [`DType::wide`] of the terms.
    pub total: &'a mut Block,
    /// Whether to add to the contents of `total`, rather than overwrite them.
    pub resume: bool,
    /// What to divide the total by at the end.
    pub divisor: Option<f64>,
}

impl<'a> Sum<'a> {
    /// Describes the unweighted sum of `terms`.
    pub fn of(
        dtype: DType,
        terms: impl IntoIterator<Item = Span<'a>>,
        total: &'a mut Block,
    ) -> Self {
        let terms =
            terms.into_iter().map(|elements| Term { elements, codec: None, weight: 1.0 }).collect();
        Self { dtype, terms, total, resume: false, divisor: None }
    }
}

/// One optimizer step on one slice.
pub struct Update<'a> {
    /// The rule and its scalars.
    pub scalars: UpdateScalars,
    /// The type of all the blocks, which is f32 or f64.
    pub dtype: DType,
    /// The old weights. They are not changed, because they may be lent to replies.
    pub weights: &'a Block,
    /// The gradient, which is not changed. If this is `None`, the gradient is read from
    /// `new_weights`.
    pub gradient: Option<&'a Block>,
    /// The block that receives the new weights.
    pub new_weights: &'a mut Block,
    /// The optimizer's state, in at least [`UpdateScalars::state_slots`] blocks.
    pub state: &'a mut [Block],
}

/// The rows of an update that works in place.
pub trait RowSource {
    /// Returns the next gradient and its row, which holds the weights and then each slot of their
    /// state. Both are aligned.
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])>;
}

/// A conversion between two different types, by way of f64.
pub struct Cast<'a> {
    /// The elements to convert.
    pub source: Span<'a>,
    /// The type of `source`.
    pub from: DType,
    /// The memory that receives the converted elements.
    pub target: SpanMut<'a>,
    /// The type of `target`.
    pub to: DType,
}

/// An elementwise operation, which replaces each element `x` of `target` with a formula of `x` and
/// `y`.
pub struct Map<'a> {
    /// The formula to apply.
    pub formula: Formula,
    /// The type of both arrays. The formula is computed in the [`DType::wide`] of this type.
    pub dtype: DType,
    /// The values of `x`, which the results replace.
    pub target: SpanMut<'a>,
    /// The values of `y`. If this is `None`, `y` is the scalar.
    pub other: Option<Span<'a>>,
    /// The value of `y` if there is no `other`, and the factor of `AddScaled`.
    pub scalar: f64,
}

/// The formula of a [`Map`]. The variants must stay in the order of the enum in `kernels.c`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Formula {
    /// `x + y`
    Add,
    /// `x - y`
    Sub,
    /// `x·y`
    Mul,
    /// `x / y`
    Div,
    /// The larger of `x` and `y`, or a NaN if either is a NaN.
    Maximum,
    /// The smaller of `x` and `y`, or a NaN if either is a NaN.
    Minimum,
    /// `x + y·scalar`
    AddScaled,
    /// The sign of `x`: -1, 0 or 1. A NaN stays a NaN.
    Sign,
    /// `√x`
    Sqrt,
    /// `y`
    Fill,
}

impl Formula {
    /// The formula's name in errors and profiles.
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }
}
