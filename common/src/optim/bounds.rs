//! Bounds how far one round can move a weight, to prove in advance that the round cannot overflow.
//!
//! The buckets of a key lie on many servers. If each bucket can tell from the same few numbers that
//! the round is safe for the whole key, then none has to wait for the others. The limits here are
//! far above the values of ordinary training, and far within the range of the type. A round that
//! exceeds them is not refused, but is first tried on a copy.

use super::{History, Kernel, Rule, Settings, UpdateScalars};
use crate::dtype::DType;

/// With a smaller epsilon, squares that underflow can make an adaptive step arbitrarily large.
const SMALLEST_EPS: f64 = 1e-15;

/// Bounds on momentum treat a lower learning rate as this one, so that a warm-up from zero makes
/// them grow by a finite factor.
const SMALLEST_RATE: f64 = 1e-6;

/// The largest gradient and step that need no trial. Billions of their squares still add up to a
/// finite number.
fn safe_magnitude(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e72 } else { 1e9 }
}

/// The largest weight of a key of this type that needs no trial.
pub fn safe_weights(dtype: DType) -> f64 {
    if dtype == DType::F16 { dtype.largest() } else { 1e3 * safe_magnitude(dtype) }
}

impl Settings {
    /// Returns the most that a round can add to the magnitude of a weight, including what its
    /// momentum adds in later rounds. The result is infinite if only a trial can tell. `gradient`
    /// and `weights` are bounds on the magnitudes of the round's sum and of the weights.
    pub fn max_weight_change(&self, dtype: DType, gradient: f64, weights: f64) -> f64 {
        let Self { rule, lr, weight_decay: decay, .. } = *self;
        let limit = safe_magnitude(dtype);
        let scaled = gradient * self.rescale_grad;
        let clipped =
            [self.clip_value, self.clip_norm].into_iter().flatten().fold(scaled, f64::min);
        let input = clipped + self.l1;
        // `move_per_rate` bounds how far one step moves a weight at a learning rate of 1.
        let (momentum, eps, move_per_rate) = match rule {
            Rule::Sgd { momentum, .. } => (momentum, 1.0, input),
            Rule::AdaGrad { eps, .. } => (0.0, eps, 1.0),
            // 1024 bounds the square root of the number of elements in a row.
            Rule::RowWiseAdaGrad { eps } => (0.0, eps, 1024.0),
            // The variance of a constant gradient is zero, which leaves only `eps` to divide by.
            Rule::RmsProp { eps, momentum, centered: true, .. } => {
                let decayed = decay * weights.min(safe_weights(dtype));
                (momentum, eps, (input + decayed) / eps.min(eps.sqrt()))
            }
            Rule::RmsProp { alpha, eps, momentum, .. } => {
                (momentum, eps, (1.0 - alpha).sqrt().recip())
            }
            // This bound follows from the Cauchy-Schwarz inequality. It is NaN for betas that allow
            // no bound.
            Rule::Adam { beta1, beta2, eps, .. } => {
                (0.0, eps, ((1.0 - beta2) * (1.0 - beta1 * beta1 / beta2)).sqrt().recip())
            }
            // FTRL divides by its rate, so a tiny rate may overflow.
            Rule::Ftrl { .. } if lr > 0.0 && lr < limit.recip() => return f64::INFINITY,
            Rule::Ftrl { .. } => (0.0, 1.0, 2.0),
        };
        let change = lr.max(SMALLEST_RATE) * move_per_rate / (1.0 - momentum);
        // A stronger decay overshoots zero, and the weights may then grow with each round.
        let does_decay_shrink = decay <= 1.0 && lr * decay <= (1.0 - momentum) / 4.0;
        let is_within_limits = gradient.max(scaled) <= limit.powi(3)
            && input.max(lr) <= limit
            && change <= limit
            && eps >= SMALLEST_EPS;
        if is_within_limits && does_decay_shrink { change } else { f64::INFINITY }
    }

    /// Returns the factor by which a bound on the weights must grow under these settings, if the
    /// bound was computed for state that the `earlier` settings built up. For example, the same
    /// velocity moves a weight further at a higher learning rate.
    pub fn growth_since(&self, earlier: &Self) -> f64 {
        let mut rules = [self.rule, earlier.rule];
        let mut gains = [1.0; 2];
        // Clear the settings whose change has a bounded effect, and note that effect as a gain. If
        // the rules still differ afterwards, no bound is known.
        for ((rule, gain), settings) in rules.iter_mut().zip(&mut gains).zip([self, earlier]) {
            match rule {
                Rule::Sgd { momentum, .. } | Rule::RmsProp { momentum, .. } => {
                    let rate = if *momentum > 0.0 { settings.lr } else { 0.0 };
                    *gain = rate.max(SMALLEST_RATE) / (1.0 - std::mem::take(momentum));
                }
                // Schedules vary `beta1`, which only weighs gradients that are already bounded.
                Rule::Adam { beta1, .. } => *beta1 = 0.0,
                // FTRL's weights are a function of its state and its settings, so weaker
                // regularization can make them jump.
                Rule::Ftrl { .. }
                    if self.l1 < earlier.l1 || self.weight_decay < earlier.weight_decay =>
                {
                    return f64::INFINITY;
                }
                Rule::Ftrl { .. } => *gain = settings.lr,
                Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. } => {}
            }
        }
        if !History::new(earlier).is_compatible_with(self) {
            // An optimizer of another kind does not use the earlier state.
            1.0
        } else if rules[0] == rules[1] {
            (gains[0] / gains[1]).max(1.0)
        } else {
            f64::INFINITY
        }
    }

    /// Whether a step with these settings leaves the state unchanged, as FTRL does at a learning
    /// rate of zero.
    pub fn is_frozen(&self) -> bool {
        matches!(self.rule, Rule::Ftrl { .. }) && self.state_slots() == 0
    }
}

impl UpdateScalars {
    /// Returns how far the state after this step can still move a weight in later steps. `state`
    /// has the largest magnitude in each slot of the state.
    pub fn max_weight_change_from_state(&self, dtype: DType, state: &[f64]) -> f64 {
        match (self.kernel, state) {
            _ if state.iter().any(|&largest| largest > safe_magnitude(dtype).powi(3)) => {
                f64::INFINITY
            }
            (Kernel::Momentum { momentum, rate, .. }, [velocity, ..])
            | (Kernel::RmsProp { momentum: Some(momentum), rate, .. }, [_, velocity, ..]) => {
                rate.max(SMALLEST_RATE) * velocity / (1.0 - momentum)
            }
            _ => 0.0,
        }
    }
}
