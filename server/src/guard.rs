//! Keeps NaNs and infinities out of the weights and their state.
//!
//! Each store keeps a bound on the magnitude of its whole key's weights, and each push states the
//! largest magnitude in the whole key's gradient. So every bucket of a key can tell by itself, and
//! with the same result, that an ordinary round cannot overflow. Any other round is tried on a copy
//! first.

use std::sync::Arc;

use gradmill_common::device::magnitude;
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::{Settings, UpdateScalars, safe_weights};
use gradmill_proto::data::Outcome;
use gradmill_proto::magnitude::of_payload;

use crate::work::Addend;

/// The bound after an init, a load, or a round that replaces the weights. It forces a trial in the
/// next round, which finds a finite bound.
pub(crate) const UNKNOWN: f64 = f64::INFINITY;

/// The outcome of a round whose gradients are finite, but whose result would not be.
pub(crate) const OVERFLOW: Outcome = Outcome::NotFinite { worker: None };

/// A bound on a key's weights. No weight has a larger magnitude than `value`, and the optimizer's
/// present state, such as its momentum, cannot carry one beyond it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct WeightBound {
    pub(crate) value: f64,
    /// The optimizer settings for which `value` was worked out.
    pub(crate) basis: Option<Arc<Settings>>,
}

impl WeightBound {
    pub(crate) fn new(value: f64) -> Self {
        Self { value, basis: None }
    }

    /// Returns the bound as it holds under `settings`. It may exceed `value`, because the same
    /// state moves the weights further at a higher learning rate, for example.
    pub(crate) fn under(&self, settings: &Settings) -> f64 {
        match self.basis.as_ref().map_or(1.0, |basis| settings.growth_since(basis)) {
            f64::INFINITY => UNKNOWN,
            growth => self.value * growth,
        }
    }

    /// Sets the bound after an optimizer step with these `settings` or, with `None`, after the
    /// weights have been replaced.
    pub(crate) fn set(&mut self, value: f64, settings: Option<&Arc<Settings>>) {
        self.value = value;
        if let Some(settings) = settings.filter(|settings| !settings.is_frozen()) {
            self.basis = Some(settings.clone());
        }
    }

    /// Like [`set`](Self::set), but for a table. Rows that the step has not touched keep their
    /// state, so the bound never falls.
    pub(crate) fn raise(&mut self, value: f64, settings: &Arc<Settings>) {
        let grown = self.under(settings);
        let is_new_basis = grown > self.value
            || self.basis.as_ref().is_none_or(|basis| basis.rule.name() != settings.rule.name());
        let basis = if is_new_basis { Some(settings) } else { None };
        self.set(value.max(grown), basis);
    }
}

/// Refuses a round that might overflow together with the rounds that are prepared already. Without
/// `sync`, several rounds may be prepared at once, and each has been tried only by itself. `bound`
/// is the new round's bound on the weights, and `prepared` gives the bounds of the others.
pub(crate) fn check_together(
    dtype: DType,
    bound: f64,
    prepared: impl Iterator<Item = f64>,
) -> Result<(), Outcome> {
    match prepared.reduce(|a, b| a + b) {
        Some(others) if bound + others > dtype.largest() => Err(OVERFLOW),
        _ => Ok(()),
    }
}

/// What the pushes of a round say about the size of their sum.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct GradientBound {
    /// No element of the sum, before any division, has a larger magnitude.
    pub(crate) of_sum: f64,
    /// The lowest rank whose gradient is not finite.
    pub(crate) culprit: Option<u32>,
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

    /// Returns this bound with its magnitude replaced, for a sum that was not added up from pushes
    /// here, or that is only a part of what was pushed. The culprit is kept only if `magnitude` is
    /// not finite.
    pub(crate) fn of_magnitude(self, magnitude: f64) -> Self {
        Self { of_sum: magnitude, culprit: self.culprit.filter(|_| !magnitude.is_finite()) }
    }

    /// Fails with the rank to blame if any gradient was not finite.
    pub(crate) fn check_finite(&self) -> Result<(), Outcome> {
        match self.culprit {
            None => Ok(()),
            worker => Err(Outcome::NotFinite { worker }),
        }
    }

    /// Returns the bound on the weights after the round if the round is sure not to overflow, or
    /// `None` if only a trial can tell. The sum is multiplied by `factor`, and `weights` is the
    /// bound before the round.
    pub(crate) fn foresee(
        &self,
        dtype: DType,
        settings: &Settings,
        factor: f64,
        weights: &WeightBound,
    ) -> Option<f64> {
        let weights = weights.under(settings);
        let bound =
            weights + settings.max_weight_change(dtype, self.of_sum * factor.abs(), weights);
        let is_safe = factor.is_finite()
            && self.of_sum < dtype.wide().largest()
            && bound <= safe_weights(dtype);
        is_safe.then_some(bound)
    }
}

/// Checks the tensors that a trial with `scalars` has left, and returns the new bound on the
/// weights, or [`OVERFLOW`]. `tensor(0)` gives the pieces of the weights, and `tensor(1)` onwards
/// those of each state tensor, all in the wide type of `dtype`.
pub(crate) fn judge_trial<'a, I: IntoIterator<Item = &'a [u8]>>(
    dtype: DType,
    scalars: &UpdateScalars,
    tensor: impl Fn(usize) -> I,
) -> Result<f64, Outcome> {
    let largest = |index| magnitude(dtype.wide(), tensor(index));
    let weights = largest(0);
    let state = Vec::from_iter((1..=scalars.state_slots()).map(largest));
    // State that is infinite would freeze its weight for good.
    if weights > dtype.largest() || state.iter().any(|largest| largest.is_infinite()) {
        return Err(OVERFLOW);
    }
    Ok(weights + scalars.max_weight_change_from_state(dtype, &state))
}
