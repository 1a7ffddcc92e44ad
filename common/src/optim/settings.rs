//! The plain numbers that travel with a push.

use std::ops::RangeBounds;

use serde::{Deserialize, Serialize};

use crate::{Result, invalid};

/// Whose formulas and defaults an optimizer follows. They differ in where the learning rate and
/// epsilon enter, and in the order of clipping and decay.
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

/// An update rule with its own settings, named as on [`Optimizer`](super::Optimizer).
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Rule {
    Sgd { momentum: f64, dampening: f64, nesterov: bool },
    AdaGrad { eps: f64, lr_decay: f64, initial_accumulator_value: f64 },
    RowWiseAdaGrad { eps: f64 },
    RmsProp { alpha: f64, eps: f64, momentum: f64, centered: bool, clip_weights: Option<f64> },
    Adam { beta1: f64, beta2: f64, eps: f64, decoupled: bool, amsgrad: bool },
    Ftrl { beta: f64 },
}

/// An optimizer in one round, with every default filled in and every factor applied.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub struct Settings {
    pub rule: Rule,
    pub convention: Convention,
    pub lr: f64,
    pub weight_decay: f64,
    pub l1: f64,
    pub rescale_grad: f64,
    pub clip_value: Option<f64>,
    pub clip_norm: Option<f64>,
    pub maximize: bool,
}

impl Rule {
    /// The name that users know it by.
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

    /// The value is judged as an f32, in which most kernels will use it.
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
    /// Refuses numbers that make no sense.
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

    /// Whether it keeps one number for each row, which only a table can.
    pub fn is_row_wise(&self) -> bool {
        matches!(self.rule, Rule::RowWiseAdaGrad { .. })
    }

    /// The factor that brings a group's gradient within `clip_norm`, given the squared norm of its
    /// sum. `None` if that is not finite.
    pub fn norm_scale(&self, squared_norm: f64) -> Option<f64> {
        let norm = self.rescale_grad * squared_norm.sqrt();
        let slack = if self.convention == Convention::Torch { 1e-6 } else { 0.0 };
        let scale = |limit: f64| (limit / (norm + slack)).min(1.0);
        norm.is_finite().then(|| self.clip_norm.map_or(1.0, scale))
    }
}
