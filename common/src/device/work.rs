//! What kernels are asked to do.

use crate::codec::Codec;
use crate::dtype::DType;
use crate::optim::Step;
use crate::storage::{Block, Span, SpanMut};

/// One addend of a sum.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    /// On the device, or on the host as they came off the wire: with any alignment.
    pub elements: Span<'a>,
    /// If they are compressed, which only those on the host can be.
    pub codec: Option<Codec>,
    /// Their factor.
    pub weight: f64,
}

/// A pass of summation.
pub struct Sum<'a> {
    /// The type of the terms.
    pub dtype: DType,
    /// Added one after the other, so their order decides the bits.
    pub terms: Vec<Term<'a>>,
    /// It has the [`DType::wide`] of the terms.
    pub total: &'a mut Block,
    /// Whether to go on from what the total holds, rather than overwrite it.
    pub resume: bool,
    /// What to divide the total by at the end.
    pub divisor: Option<f64>,
}

impl<'a> Sum<'a> {
    /// The plain sum of `terms`.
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
    pub step: Step,
    /// f32 or f64.
    pub dtype: DType,
    /// They stay as they are, for those to whom they are lent.
    pub weights: &'a Block,
    /// It stays as it is too. Without it, the gradient is what `fresh` holds at first.
    pub gradient: Option<&'a Block>,
    /// It receives the new weights.
    pub fresh: &'a mut Block,
    /// At least [`Step::state_slots`] blocks.
    pub state: &'a mut [Block],
}

/// The rows of an update that works in place.
pub trait RowSource {
    /// A gradient, and its row: the weights and then each part of their state. Both are aligned.
    fn next_row(&mut self) -> Option<(&[u8], &mut [u8])>;
}

/// A conversion between two different types, by way of f64.
#[allow(missing_docs)]
pub struct Cast<'a> {
    pub source: Span<'a>,
    pub from: DType,
    pub target: SpanMut<'a>,
    pub to: DType,
}

/// Replaces each `x` of `target` with a formula of it and of `y`.
pub struct Map<'a> {
    #[allow(missing_docs)]
    pub formula: Formula,
    /// The type of both arrays. The formula is worked out in its [`DType::wide`].
    pub dtype: DType,
    #[allow(missing_docs)]
    pub target: SpanMut<'a>,
    /// The values of `y`. Without it, `y` is the scalar.
    pub other: Option<Span<'a>>,
    #[allow(missing_docs)]
    pub scalar: f64,
}

/// The order is that of the enum in `kernels.c`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Formula {
    Add,
    Sub,
    Mul,
    Div,
    /// A NaN if either is one, as for `Minimum`.
    Maximum,
    Minimum,
    /// `x + y·scalar`
    AddScaled,
    Sign,
    Sqrt,
    /// `y`
    Fill,
}

impl Formula {
    pub(crate) const ALL: [Self; 10] = {
        use Formula::*;
        [Add, Sub, Mul, Div, Maximum, Minimum, AddScaled, Sign, Sqrt, Fill]
    };

    /// As errors and profiles show it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
            Self::Maximum => "maximum",
            Self::Minimum => "minimum",
            Self::AddScaled => "add_scaled",
            Self::Sign => "sign",
            Self::Sqrt => "sqrt",
            Self::Fill => "fill",
        }
    }
}
