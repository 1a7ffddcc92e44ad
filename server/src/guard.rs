//! Keeps NaNs and infinities out of the weights and their state.
//!
//! Each store keeps a bound on the magnitude of its whole key's weights, and each push says the largest
//! magnitude in the whole key's gradient. So every bucket of a key can tell by itself, and with the same
//! result, that an ordinary round cannot overflow. Any other round is tried on a copy first.

use gradmill_common::device::magnitude;
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{Settings, Step, safe_weights};
use gradmill_proto::data::Outcome;
use gradmill_proto::magnitude::of_payload;

use crate::work::Addend;

/// The bound after an init, a load or a replacement. The next round's trial finds a finite one.
pub(crate) const UNKNOWN: f64 = f64::INFINITY;

/// The outcome of a round whose gradients are finite, but whose result would not be.
pub(crate) const OVERFLOW: Outcome = Outcome::NotFinite { worker: None };

/// What the pushes of a round say about the size of their sum.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct GradientBound {
    /// No element of the sum, before any division, has a larger magnitude.
    pub(crate) of_sum: f64,
    /// The lowest rank whose gradient is not finite.
    culprit: Option<u32>,
}

impl GradientBound {
    pub(crate) fn add(&mut self, spec: &KeySpec, addends: &[Addend]) {
        for Addend { rank, bytes, form, weight, magnitude } in addends {
            let magnitude = magnitude.unwrap_or_else(|| of_payload(spec, *form, bytes));
            self.of_sum += weight * magnitude;
            if !magnitude.is_finite() && self.culprit.is_none_or(|culprit| *rank < culprit) {
                self.culprit = Some(*rank);
            }
        }
    }

    pub(crate) fn check_finite(&self) -> Result<(), Outcome> {
        match self.culprit {
            None => Ok(()),
            worker => Err(Outcome::NotFinite { worker }),
        }
    }

    /// The bound on the weights after the round, if it is sure to be safe. `weights` is that before it.
    pub(crate) fn foresee(
        &self,
        dtype: DType,
        settings: &Settings,
        divisor: Option<f64>,
        weights: f64,
    ) -> Option<f64> {
        let bound = weights + settings.reach(dtype, self.of_sum / divisor.unwrap_or(1.0), weights);
        (self.of_sum < dtype.wide().largest() && bound <= safe_weights(dtype)).then_some(bound)
    }
}

/// The bound on the weights that a trial of `step` has left, in the wide type of `dtype`. `tensor` gives
/// the pieces of the weights for 0, and of each tensor of state for the numbers after it.
pub(crate) fn judge_trial<'a, I: IntoIterator<Item = &'a [u8]>>(
    dtype: DType,
    step: &Step,
    tensor: impl Fn(usize) -> I,
) -> Result<f64, Outcome> {
    let largest = |index| magnitude(dtype.wide(), tensor(index));
    let (weights, state) = (largest(0), Vec::from_iter((1..=step.state_slots()).map(largest)));
    // State that is infinite would freeze its weight for good.
    if weights > dtype.largest() || state.iter().any(|largest| largest.is_infinite()) {
        return Err(OVERFLOW);
    }
    Ok(weights + step.reach_of_state(dtype, &state))
}
