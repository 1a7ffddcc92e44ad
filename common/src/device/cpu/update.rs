//! The fused optimizer kernels: one pass that scales, clips, regularizes and updates.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::device::{RowSource, Update};
use crate::dtype::Number;
use crate::optim::{Kernel, UpdateScalars};
use crate::storage::Block;
use crate::{Result, invalid};

/// A floating-point type in which updates are computed.
pub(super) trait Real:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    fn square_root(self) -> Self;
}

impl Real for f32 {
    const ZERO: Self = 0.0;
    #[inline(always)]
    fn square_root(self) -> Self {
        self.sqrt()
    }
}

impl Real for f64 {
    const ZERO: Self = 0.0;
    #[inline(always)]
    fn square_root(self) -> Self {
        self.sqrt()
    }
}

#[inline(always)]
fn clamp<R: Real>(x: R, bound: R) -> R {
    let x = if x > bound { bound } else { x };
    if x < -bound { -bound } else { x }
}

/// Returns `magnitude` with the sign of `x`, or zero if `x` is zero or a NaN.
#[inline(always)]
fn signed<R: Real>(magnitude: R, x: R) -> R {
    let positive = if x > R::ZERO { magnitude } else { R::ZERO };
    if x < R::ZERO { -magnitude } else { positive }
}

/// Rounds the named scalars to the type of the kernel.
macro_rules! narrow {
    ($($scalar:ident),*) => {
        $(let $scalar = R::from_f64($scalar);)*
    };
}

/// The elements of an update, which are either a dense slice or scattered rows of a table.
pub(super) trait Elements<R> {
    /// Applies `rule` to every element. The rule takes a gradient, a weight and `N` values of
    /// state, and returns the new weight.
    fn each<const N: usize>(self, rule: impl Fn(R, R, &mut [R; N]) -> R) -> Result<()>;

    /// Applies `rule` to every row. The rule takes the row's gradient, its weights and its single
    /// number of state.
    fn each_row(self, rule: impl FnMut(&[R], &mut [R], &mut R)) -> Result<()>;
}

impl<R: Real> Elements<R> for &mut Update<'_> {
    #[inline(always)]
    fn each<const N: usize>(self, rule: impl Fn(R, R, &mut [R; N]) -> R) -> Result<()> {
        let weights = self.weights.elements::<R>()?;
        let new_weights = &mut self.new_weights.elements_mut::<R>()?[..weights.len()];
        let mut slots: [&mut [R]; N] = std::array::from_fn(|_| Default::default());
        for (slot, block) in slots.iter_mut().zip(&mut self.state[..N]) {
            *slot = block.elements_mut()?;
        }
        match self.gradient.map(Block::elements).transpose()? {
            Some(gradient) => run(Separate { gradient, weights, new_weights }, slots, &rule),
            None => run(OverGradient { weights, new_weights }, slots, &rule),
        }
        Ok(())
    }

    fn each_row(self, _: impl FnMut(&[R], &mut [R], &mut R)) -> Result<()> {
        invalid!("a row-wise optimizer is for tables only")
    }
}

impl<R: Real> Elements<R> for &mut dyn RowSource {
    #[inline(always)]
    fn each<const N: usize>(self, rule: impl Fn(R, R, &mut [R; N]) -> R) -> Result<()> {
        while let Some((gradient, row)) = self.next_row() {
            let gradient = bytemuck::cast_slice::<_, R>(gradient);
            let mut rest = bytemuck::cast_slice_mut::<_, R>(row);
            let mut part = || {
                let part;
                (part, rest) = std::mem::take(&mut rest).split_at_mut(gradient.len());
                part
            };
            let weights = part();
            let slots = std::array::from_fn(|_| part());
            run(InPlace { gradient, weights }, slots, &rule);
        }
        Ok(())
    }

    #[inline(always)]
    fn each_row(self, mut rule: impl FnMut(&[R], &mut [R], &mut R)) -> Result<()> {
        while let Some((gradient, row)) = self.next_row() {
            let gradient = bytemuck::cast_slice::<_, R>(gradient);
            let (weights, state) = bytemuck::cast_slice_mut(row).split_at_mut(gradient.len());
            rule(gradient, weights, &mut state[0]);
        }
        Ok(())
    }
}

/// Gradients and weights, and where the new weights go.
trait Operands<R> {
    fn inputs(&self) -> (&[R], &[R]);
    fn output(&mut self) -> &mut [R];
}

/// The operands of an update whose gradient, old weights and new weights are three buffers.
struct Separate<'a, R> {
    gradient: &'a [R],
    weights: &'a [R],
    new_weights: &'a mut [R],
}

/// The operands of an update whose new weights overwrite the gradient.
struct OverGradient<'a, R> {
    weights: &'a [R],
    new_weights: &'a mut [R],
}

/// The operands of an update whose new weights overwrite the old ones.
struct InPlace<'a, R> {
    gradient: &'a [R],
    weights: &'a mut [R],
}

impl<R> Operands<R> for Separate<'_, R> {
    #[inline(always)]
    fn inputs(&self) -> (&[R], &[R]) {
        (self.gradient, self.weights)
    }

    #[inline(always)]
    fn output(&mut self) -> &mut [R] {
        self.new_weights
    }
}

impl<R> Operands<R> for OverGradient<'_, R> {
    #[inline(always)]
    fn inputs(&self) -> (&[R], &[R]) {
        (self.new_weights, self.weights)
    }

    #[inline(always)]
    fn output(&mut self) -> &mut [R] {
        self.new_weights
    }
}

impl<R> Operands<R> for InPlace<'_, R> {
    #[inline(always)]
    fn inputs(&self) -> (&[R], &[R]) {
        (self.gradient, self.weights)
    }

    #[inline(always)]
    fn output(&mut self) -> &mut [R] {
        self.weights
    }
}

/// Applies `rule` to all operands, in vectors of 16, then 4, then 1 element. Without these fixed
/// widths, the compiler handles the last 16 elements of every row one by one.
#[inline(always)]
fn run<R: Real, const N: usize>(
    mut operands: impl Operands<R>,
    slots: [&mut [R]; N],
    rule: &impl Fn(R, R, &mut [R; N]) -> R,
) {
    let length = operands.output().len();
    let mut start = 0;
    macro_rules! vectors_of {
        ($($width:literal),*) => {$(
            for _ in 0..(length - start) / $width {
                let load = |values: &[R]| -> [R; $width] {
                    std::array::from_fn(|i| values[start..start + $width][i])
                };
                let gradient = load(operands.inputs().0);
                let mut weights = load(operands.inputs().1);
                let mut state = [[R::ZERO; $width]; N];
                for slot in 0..N {
                    state[slot] = load(slots[slot]);
                }
                for i in 0..$width {
                    let mut element_state = std::array::from_fn(|slot| state[slot][i]);
                    weights[i] = rule(gradient[i], weights[i], &mut element_state);
                    for slot in 0..N {
                        state[slot][i] = element_state[slot];
                    }
                }
                operands.output()[start..start + $width].copy_from_slice(&weights);
                for slot in 0..N {
                    slots[slot][start..start + $width].copy_from_slice(&state[slot]);
                }
                start += $width;
            }
        )*};
    }
    vectors_of!(16, 4, 1);
}

/// Returns the mean of the squares. The order of the additions is the same for every vector width.
#[inline(always)]
fn mean_square<R: Real>(values: &[R]) -> R {
    let mut lanes = [R::ZERO; 8];
    let (whole, rest) = values.as_chunks::<8>();
    for chunk in whole {
        lanes = std::array::from_fn(|i| lanes[i] + chunk[i] * chunk[i]);
    }
    let terms = lanes.into_iter().chain(rest.iter().map(|&value| value * value));
    terms.fold(R::ZERO, Add::add) / R::from_f64(values.len() as f64)
}

/// Applies the update that `scalars` describes to `elements`. The formulas are documented on
/// [`UpdateScalars`] and [`Kernel`].
#[inline(always)]
pub(super) fn update<R: Real>(scalars: UpdateScalars, elements: impl Elements<R>) -> Result<()> {
    let UpdateScalars { scale, decay_before_clip, clip, decay_after_clip, l1, kernel } = scalars;
    narrow!(scale, decay_before_clip, clip, decay_after_clip, l1);

    /// Applies a rule to every element, with `$g` bound to the input `G` that [`UpdateScalars`]
    /// defines.
    macro_rules! each {
        (|$g:ident, $w:ident, [$($slot:ident),*]| $rule:expr) => {
            elements.each(
                #[inline(always)]
                |raw, $w, [$($slot),*]: &mut [R; _]| {
                    let clipped = clamp(scale * raw + decay_before_clip * $w, clip);
                    let $g = clipped + decay_after_clip * $w + signed(l1, $w);
                    $rule
                },
            )
        };
    }

    match kernel {
        Kernel::Sgd { rate } => {
            narrow!(rate);
            each!(|g, w, []| w - rate * g)
        }
        Kernel::Momentum { momentum, gain, rate, lookahead } => {
            narrow!(momentum, gain, rate, lookahead);
            each!(|g, w, [velocity]| {
                *velocity = momentum * *velocity + gain * g;
                w - (rate * *velocity + lookahead * g)
            })
        }
        Kernel::AdaGrad { keep, rate, eps_inside, eps_outside } => {
            narrow!(keep, rate, eps_inside, eps_outside);
            each!(|g, w, [squares]| {
                *squares = *squares + g * g;
                keep * w - rate * g / ((*squares + eps_inside).square_root() + eps_outside)
            })
        }
        Kernel::RowWiseAdaGrad { keep, rate, eps_inside, eps_outside } => {
            narrow!(keep, rate, eps_inside, eps_outside);
            let mut inputs = Vec::new();
            elements.each_row(
                #[inline(always)]
                |gradient, weights, squares| {
                    inputs.resize(gradient.len(), R::ZERO);
                    for ((input, &raw), &w) in inputs.iter_mut().zip(gradient).zip(&*weights) {
                        let clipped = clamp(scale * raw + decay_before_clip * w, clip);
                        *input = clipped + decay_after_clip * w + signed(l1, w);
                    }
                    *squares = *squares + mean_square(&inputs);
                    let rate = rate / ((*squares + eps_inside).square_root() + eps_outside);
                    for (w, &g) in weights.iter_mut().zip(&inputs) {
                        *w = keep * *w - rate * g;
                    }
                },
            )
        }
        Kernel::RmsProp {
            alpha,
            eps_inside,
            eps_outside,
            centered,
            momentum,
            gain,
            rate,
            bound,
        } => {
            let fade = 1.0 - alpha;
            narrow!(alpha, fade, eps_inside, eps_outside, gain, rate, bound);
            let average = |mean: &mut R, x: R| {
                *mean = alpha * *mean + fade * x;
                *mean
            };
            let direction = |g: R, square: &mut R, mean: R| {
                // Rounding can take the variance of a constant gradient below zero.
                let variance = average(square, g * g) - mean * mean;
                let variance = if variance > R::ZERO { variance } else { R::ZERO };
                gain * g / ((variance + eps_inside).square_root() + eps_outside)
            };
            let descend = |w: R, direction: R| clamp(w - rate * direction, bound);
            match (momentum.map(R::from_f64), centered) {
                (None, false) => each!(|g, w, [square]| descend(w, direction(g, square, R::ZERO))),
                (Some(momentum), false) => each!(|g, w, [square, velocity]| {
                    *velocity = momentum * *velocity + direction(g, square, R::ZERO);
                    descend(w, *velocity)
                }),
                (momentum, true) => each!(|g, w, [square, velocity, mean]| {
                    let momentum = momentum.unwrap_or(R::ZERO);
                    *velocity = momentum * *velocity + direction(g, square, average(mean, g));
                    descend(w, *velocity)
                }),
            }
        }
        Kernel::Adam { beta1, beta2, keep, rate, eps, amsgrad } => {
            let fade1 = 1.0 - beta1;
            let fade2 = 1.0 - beta2;
            narrow!(beta1, beta2, fade1, fade2, keep, rate, eps);
            let average = |g: R, mean: &mut R, square: &mut R| {
                *mean = beta1 * *mean + fade1 * g;
                *square = beta2 * *square + fade2 * (g * g);
            };
            let descend =
                |w: R, mean: R, square: R| keep * w - rate * mean / (square.square_root() + eps);
            if amsgrad {
                each!(|g, w, [mean, square, largest]| {
                    average(g, mean, square);
                    *largest = if *square > *largest { *square } else { *largest };
                    descend(w, *mean, *largest)
                })
            } else {
                each!(|g, w, [mean, square]| {
                    average(g, mean, square);
                    descend(w, *mean, *square)
                })
            }
        }
        Kernel::Ftrl { rate, beta, l1: threshold, l2 } => {
            narrow!(rate, beta, threshold, l2);
            each!(|g, w, [z, squares]| {
                let before = squares.square_root();
                *squares = *squares + g * g;
                let after = squares.square_root();
                *z = *z + (g - (after - before) * w / rate);
                let excess = *z - clamp(*z, threshold);
                // Without `beta`, the divisor can be zero while all squares have underflowed.
                let divisor = (beta + after) / rate + l2;
                if excess == R::ZERO || divisor == R::ZERO { R::ZERO } else { -excess / divisor }
            })
        }
    }
}
