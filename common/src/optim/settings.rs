//! An optimizer's settings for one round, as the plain numbers that travel with a push.

use std::ops::RangeBounds;

use serde::{Deserialize, Serialize};

use crate::{Result, invalid};

/// The framework whose formulas and defaults an optimizer follows. The frameworks differ in where
/// the learning rate and epsilon enter, and in the order of clipping and decay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Convention {
    /// PyTorch's `torch.optim`.
    #[default]
    Torch,
    /// MXNet 1.9.
    MxNet,
    /// Apache SINGA.
    Singa,
}

/// An update rule with its own settings, which have the names that they have on
/// [`Optimizer`](super::Optimizer).
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// Stochastic gradient descent, with or without momentum.
    Sgd {
        /// How much of the last step carries over.
        momentum: f64,
        /// How much of each gradient is kept out of the momentum.
        dampening: f64,
        /// Whether to use Nesterov's momentum.
        nesterov: bool,
    },
    /// AdaGrad.
    AdaGrad {
        /// The small term that keeps the divisor above zero.
        eps: f64,
        /// How fast the learning rate falls with the number of steps.
        lr_decay: f64,
        /// The initial value of the sum of squares.
        initial_accumulator_value: f64,
    },
    /// AdaGrad with one number of state for each row of a table.
    RowWiseAdaGrad {
        /// The small term that keeps the divisor above zero.
        eps: f64,
    },
    /// RMSProp.
    RmsProp {
        /// The decay of the averages.
        alpha: f64,
        /// The small term that keeps the divisor above zero.
        eps: f64,
        /// How much of the last step carries over.
        momentum: f64,
        /// Whether to divide by the gradient's standard deviation.
        centered: bool,
        /// The limit on each weight's magnitude after the update.
        clip_weights: Option<f64>,
    },
    /// Adam, or AdamW if `decoupled` is set.
    Adam {
        /// The decay of the average of the gradient.
        beta1: f64,
        /// The decay of the average of the gradient's square.
        beta2: f64,
        /// The small term that keeps the divisor above zero.
        eps: f64,
        /// Whether weight decay bypasses the averages.
        decoupled: bool,
        /// Whether to divide by the largest average square so far.
        amsgrad: bool,
    },
    /// Follow the regularized leader.
    Ftrl {
        /// The term that smooths the per-weight learning rate.
        beta: f64,
    },
}

/// An optimizer's settings in one round, with every default filled in, and with `lr_mult` and
/// `wd_mult` applied.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Settings {
    /// The update rule.
    pub rule: Rule,
    /// The framework whose formulas the rule follows.
    pub convention: Convention,
    /// The learning rate.
    pub lr: f64,
    /// The coefficient of the L2 regularizer; in AdamW, of decoupled decay.
    pub weight_decay: f64,
    /// The coefficient of the L1 regularizer.
    pub l1: f64,
    /// A factor for the summed gradient, applied before clipping.
    pub rescale_grad: f64,
    /// The limit on the magnitude of each element of the summed gradient.
    pub clip_value: Option<f64>,
    /// The limit on the L2 norm of the summed gradients of a group of keys.
    pub clip_norm: Option<f64>,
    /// Whether to ascend the gradient instead of descending it.
    pub maximize: bool,
}

impl Rule {
    /// The rule's name in messages to users.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sgd { nesterov: false, .. } => "SGD",
            Self::Sgd { nesterov: true, .. } => "Nesterov",
            Self::AdaGrad { .. } => "AdaGrad",
            Self::RowWiseAdaGrad { .. } => "RowWiseAdaGrad",
            Self::RmsProp { .. } => "RMSProp",
            Self::Adam { decoupled: false, .. } => "Adam",
            Self::Adam { decoupled: true, .. } => "AdamW",
            Self::Ftrl { .. } => "FTRL",
        }
    }

    /// Checks that a setting is within `range`. The value is compared as an f32, because most
    /// kernels will use it as one.
    fn require(
        &self,
        setting: &str,
        value: f64,
        range: impl RangeBounds<f32>,
        wanted: &str,
    ) -> Result<f64> {
        if !range.contains(&(value as f32)) {
            invalid!("{}: {setting} must be {wanted}, not {value:?}", self.name());
        }
        Ok(value)
    }

    pub(super) fn non_negative(&self, setting: &str, value: f64) -> Result<f64> {
        self.require(setting, value, 0.0..=f32::MAX, "finite and at least 0")
    }

    fn positive(&self, setting: &str, value: f64) -> Result<f64> {
        self.require(setting, value, f32::MIN_POSITIVE..=f32::MAX, "finite and above 0")
    }

    fn fraction(&self, setting: &str, value: f64) -> Result<f64> {
        self.require(setting, value, 0.0..1.0, "at least 0 and below 1")
    }
}

impl Settings {
    /// Checks that every setting is within its valid range.
    pub fn check(&self) -> Result<()> {
        let rule = &self.rule;
        let limit =
            |setting, limit: Option<f64>| limit.map(|x| rule.positive(setting, x)).transpose();
        rule.non_negative("lr", self.lr)?;
        rule.non_negative("weight_decay", self.weight_decay)?;
        rule.non_negative("l1", self.l1)?;
        rule.positive("rescale_grad", self.rescale_grad)?;
        limit("clip_value", self.clip_value)?;
        limit("clip_norm", self.clip_norm)?;
        match *rule {
            Rule::Sgd { momentum, dampening, nesterov } => {
                rule.fraction("momentum", momentum)?;
                rule.fraction("dampening", dampening)?;
                if dampening != 0.0 && (nesterov || self.convention != Convention::Torch) {
                    invalid!("dampening exists only in plain SGD of the torch convention");
                }
            }
            Rule::AdaGrad { eps, lr_decay, initial_accumulator_value } => {
                rule.positive("eps", eps)?;
                rule.non_negative("lr_decay", lr_decay)?;
                rule.non_negative("initial_accumulator_value", initial_accumulator_value)?;
            }
            Rule::RmsProp { alpha, eps, momentum, clip_weights, .. } => {
                rule.fraction("alpha", alpha)?;
                rule.positive("eps", eps)?;
                rule.fraction("momentum", momentum)?;
                limit("clip_weights", clip_weights)?;
            }
            Rule::Adam { beta1, beta2, eps, .. } => {
                rule.fraction("betas", beta1)?;
                rule.fraction("betas", beta2)?;
                rule.positive("eps", eps)?;
            }
            Rule::RowWiseAdaGrad { eps } => drop(rule.positive("eps", eps)?),
            Rule::Ftrl { beta } => drop(rule.non_negative("beta", beta)?),
        }
        Ok(())
    }

    /// Whether the rule keeps one number of state for each row, which only tables support.
    pub fn is_row_wise(&self) -> bool {
        matches!(self.rule, Rule::RowWiseAdaGrad { .. })
    }

    /// Returns the factor that brings a group's gradient within `clip_norm`, given the squared norm
    /// of the summed gradient. Returns `None` if the norm is not finite.
    pub fn norm_scale(&self, squared_norm: f64) -> Option<f64> {
        let norm = self.rescale_grad * squared_norm.sqrt();
        let slack = if self.convention == Convention::Torch { 1e-6 } else { 0.0 };
        let scale = |limit: f64| (limit / (norm + slack)).min(1.0);
        norm.is_finite().then(|| self.clip_norm.map_or(1.0, scale))
    }
}
