//! The fused optimizer kernels: one pass that scales, clips, regularizes and updates.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::Result;
use crate::device::Update;
use crate::dtype::Number;
use crate::optim::{Kernel, Step};

pub(super) trait Real:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    fn root(self) -> Self;
}

impl Real for f32 {
    const ZERO: Self = 0.0;
    #[inline(always)]
    fn root(self) -> Self {
        self.sqrt()
    }
}

impl Real for f64 {
    const ZERO: Self = 0.0;
    #[inline(always)]
    fn root(self) -> Self {
        self.sqrt()
    }
}

#[inline(always)]
fn clamp<R: Real>(x: R, bound: R) -> R {
    let x = if x > bound { bound } else { x };
    if x < -bound { -bound } else { x }
}

/// `magnitude` with the sign of `x`, or zero.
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

#[inline(always)]
pub(super) fn update<R: Real>(update: &mut Update<'_>) -> Result<()> {
    let Update { step, weights, fresh, state, .. } = update;
    let Step { scale, decay_before_clip, clip, decay_after_clip, l1, kernel } = *step;
    narrow!(scale, decay_before_clip, clip, decay_after_clip, l1);

    /// Runs a rule from gradient, weight and state to the new weight over every element.
    macro_rules! each {
        (|$g:ident, $w:ident, [$($slot:ident),*]| $rule:expr) => {{
            let [$($slot,)* ..] = state else { unreachable!("the caller allocates the state") };
            let weights = weights.elements::<R>()?;
            let fresh = &mut fresh.elements_mut::<R>()?[..weights.len()];
            $(let $slot = &mut $slot.elements_mut::<R>()?[..weights.len()];)*
            for i in 0..weights.len() {
                let $w = weights[i];
                let clipped = clamp(scale * fresh[i] + decay_before_clip * $w, clip);
                let $g = clipped + decay_after_clip * $w + signed(l1, $w);
                $(let $slot = &mut $slot[i];)*
                fresh[i] = $rule;
            }
        }};
    }

    match kernel {
        Kernel::Sgd { rate } => {
            narrow!(rate);
            #[allow(irrefutable_let_patterns)]
            {
                each!(|g, w, []| w - rate * g);
            }
        }
        Kernel::Momentum { momentum, gain, rate, lookahead } => {
            narrow!(momentum, gain, rate, lookahead);
            each!(|g, w, [velocity]| {
                *velocity = momentum * *velocity + gain * g;
                w - (rate * *velocity + lookahead * g)
            });
        }
        Kernel::AdaGrad { keep, rate, eps_inside, eps_outside } => {
            narrow!(keep, rate, eps_inside, eps_outside);
            each!(|g, w, [squares]| {
                *squares = *squares + g * g;
                keep * w - rate * g / ((*squares + eps_inside).root() + eps_outside)
            });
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
                gain * g / ((variance + eps_inside).root() + eps_outside)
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
        Kernel::Adam { beta1, beta2, keep, rate, eps } => {
            let (fade1, fade2) = (1.0 - beta1, 1.0 - beta2);
            narrow!(beta1, beta2, fade1, fade2, keep, rate, eps);
            each!(|g, w, [mean, square]| {
                *mean = beta1 * *mean + fade1 * g;
                *square = beta2 * *square + fade2 * (g * g);
                keep * w - rate * *mean / (square.root() + eps)
            });
        }
        Kernel::Ftrl { rate, beta, l1: threshold, l2 } => {
            narrow!(rate, beta, threshold, l2);
            each!(|g, w, [z, squares]| {
                let before = squares.root();
                *squares = *squares + g * g;
                let after = squares.root();
                *z = *z + (g - (after - before) * w / rate);
                let excess = *z - clamp(*z, threshold);
                if excess == R::ZERO { R::ZERO } else { -excess / ((beta + after) / rate + l2) }
            });
        }
    }
    Ok(())
}
