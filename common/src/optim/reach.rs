//! How far one round can move a weight, which shows beforehand that the round cannot overflow.
//!
//! The buckets of a key lie on many servers. If each can tell from the same few numbers that the
//! round is safe for the whole key, then none has to wait for the others. The limits here are far
//! beyond ordinary training, and far within the range of the type. A round that passes them is not
//! refused: it is tried on a copy first.

use super::{History, Kernel, Rule, Settings, Step};
use crate::dtype::DType;

/// Under this, the squares that underflow can make an adaptive step as large as they like.
const SMALLEST_EPS: f64 = 1e-15;

/// A lower rate counts as this one in bounds on momentum, so that a warm-up from zero has a finite growth.
const SMALLEST_RATE: f64 = 1e-6;

/// The largest gradient and step that need no trial. Billions of their squares still add up to a
/// finite number.
fn ordinary(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e72 } else { 1e9 }
}

/// The largest weight of a key of this type that needs no trial.
pub fn safe_weights(dtype: DType) -> f64 {
    if dtype == DType::F16 { dtype.largest() } else { 1e3 * ordinary(dtype) }
}

impl Settings {
    /// The most by which a round adds to the magnitude of a weight, including what its momentum adds
    /// in later rounds. It is infinite if only a trial can tell. `gradient` and `weights` are bounds
    /// on the magnitudes of the round's sum and of the weights.
    pub fn reach(&self, dtype: DType, gradient: f64, weights: f64) -> f64 {
        let Self { rule, lr, weight_decay: decay, .. } = *self;
        let (ordinary, scaled) = (ordinary(dtype), gradient * self.rescale_grad);
        let clipped =
            [self.clip_value, self.clip_norm].into_iter().flatten().fold(scaled, f64::min);
        let input = clipped + self.l1;
        let (momentum, eps, per_rate) = match rule {
            Rule::Sgd { momentum, .. } => (momentum, 1.0, input),
            Rule::AdaGrad { eps, .. } => (0.0, eps, 1.0),
            // The root of the most elements that a row can have.
            Rule::RowWiseAdaGrad { eps } => (0.0, eps, 1024.0),
            // The variance of a constant gradient is zero, which leaves only `eps` to divide by.
            Rule::RmsProp { eps, momentum, centered: true, .. } => {
                let decayed = decay * weights.min(safe_weights(dtype));
                (momentum, eps, (input + decayed) / eps.min(eps.sqrt()))
            }
            Rule::RmsProp { alpha, eps, momentum, .. } => {
                (momentum, eps, (1.0 - alpha).sqrt().recip())
            }
            // By the Cauchy-Schwarz inequality. It is NaN for betas that allow no bound.
            Rule::Adam { beta1, beta2, eps, .. } => {
                (0.0, eps, ((1.0 - beta2) * (1.0 - beta1 * beta1 / beta2)).sqrt().recip())
            }
            // It divides by its rate.
            Rule::Ftrl { .. } if lr > 0.0 && lr < ordinary.recip() => return f64::INFINITY,
            Rule::Ftrl { .. } => (0.0, 1.0, 2.0),
        };
        let reach = lr.max(SMALLEST_RATE) * per_rate / (1.0 - momentum);
        // A stronger decay overshoots zero, and the weights may then grow with each round.
        let does_decay_shrink = decay <= 1.0 && lr * decay <= (1.0 - momentum) / 4.0;
        let is_ordinary = gradient.max(scaled) <= ordinary.powi(3)
            && input.max(lr) <= ordinary
            && reach <= ordinary
            && eps >= SMALLEST_EPS;
        if is_ordinary && does_decay_shrink { reach } else { f64::INFINITY }
    }

    /// The factor by which a bound on the weights must grow, if it was worked out for the state that
    /// `earlier` settings built up. The same velocity goes further at a higher rate, for example.
    pub fn growth_since(&self, earlier: &Self) -> f64 {
        let (mut rules, mut gains) = ([self.rule, earlier.rule], [1.0; 2]);
        for ((rule, gain), settings) in rules.iter_mut().zip(&mut gains).zip([self, earlier]) {
            match rule {
                Rule::Sgd { momentum, .. } | Rule::RmsProp { momentum, .. } => {
                    let rate = if *momentum > 0.0 { settings.lr } else { 0.0 };
                    *gain = rate.max(SMALLEST_RATE) / (1.0 - std::mem::take(momentum));
                }
                // Schedules vary it, and it only says which of the bounded gradients count.
                Rule::Adam { beta1, .. } => *beta1 = 0.0,
                // Its weights are a function of the state and the settings.
                Rule::Ftrl { .. }
                    if self.l1 < earlier.l1 || self.weight_decay < earlier.weight_decay =>
                {
                    return f64::INFINITY;
                }
                Rule::Ftrl { .. } => *gain = settings.lr,
                Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. } => {}
            }
        }
        match rules[0] == rules[1] {
            _ if !History::new(earlier).suits(self) => 1.0,
            true => (gains[0] / gains[1]).max(1.0),
            false => f64::INFINITY,
        }
    }

    /// Whether a step with these settings leaves the state as it is. FTRL does at a rate of zero.
    pub fn is_frozen(&self) -> bool {
        matches!(self.rule, Rule::Ftrl { .. }) && self.state_slots() == 0
    }
}

impl Step {
    /// How far the state that this step has left may yet move a weight. `state` has the largest
    /// magnitude in each of its slots.
    pub fn reach_of_state(&self, dtype: DType, state: &[f64]) -> f64 {
        match (self.kernel, state) {
            _ if state.iter().any(|&largest| largest > ordinary(dtype).powi(3)) => f64::INFINITY,
            (Kernel::Momentum { momentum, rate, .. }, [velocity, ..])
            | (Kernel::RmsProp { momentum: Some(momentum), rate, .. }, [_, velocity, ..]) => {
                rate.max(SMALLEST_RATE) * velocity / (1.0 - momentum)
            }
            _ => 0.0,
        }
    }
}
