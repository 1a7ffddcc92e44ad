//! The optimizer as users describe it.

use serde::{Deserialize, Serialize};

use super::{Convention, Schedule};
use crate::{Error, Result};

/// The optimizers that a configuration can name.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(ascii_case_insensitive)]
pub(super) enum Name {
    Sgd,
    #[strum(serialize = "nesterov", serialize = "nag")]
    Nesterov,
    AdaGrad,
    RowWiseAdaGrad,
    RmsProp,
    Adam,
    AdamW,
    Ftrl,
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse().map_err(|_| {
            format!(
                "unknown optimizer {name:?}; use sgd, nesterov, adagrad, rowwiseadagrad, rmsprop, \
                 adam, adamw or ftrl"
            )
        })
    }
}

/// Declares the optional settings once: as fields, as builder methods and as serialised names.
macro_rules! optimizer {
    ($($(#[$doc:meta])* $setting:ident: $type:ty,)*) => {
        /// An update rule and its settings, under the names that `torch.optim` uses.
        ///
        /// A setting that is left out takes the default of the [`Convention`]. A setting that is
        /// invalid, or that the rule does not have, is refused when the optimizer is set on a
        /// store.
        #[derive(Debug, Clone, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[must_use]
        pub struct Optimizer {
            pub(super) name: Name,
            pub(super) lr: Schedule,
            /// Lets a serialised configuration select Nesterov as `torch.optim.SGD` does.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub(super) nesterov: Option<bool>,
            $(
                #[serde(skip_serializing_if = "Option::is_none")]
                pub(super) $setting: Option<$type>,
            )*
        }

        impl Optimizer {
            fn new(name: Name, lr: impl Into<Schedule>) -> Self {
                Self { name, lr: lr.into(), nesterov: None, $($setting: None),* }
            }

            $(
                $(#[$doc])*
                pub fn $setting(self, value: impl Into<$type>) -> Self {
                    Self { $setting: Some(value.into()), ..self }
                }
            )*
        }
    };
}

optimizer! {
    /// The framework whose formulas and defaults to follow. The default is PyTorch.
    convention: Convention,
    /// SGD, Nesterov and RMSProp: how much of the last step carries over.
    momentum: Schedule,
    /// SGD in PyTorch's convention: how much of each gradient is kept out of the momentum.
    dampening: f64,
    /// Adam and AdamW: the decay of the averages of the gradient and of its square.
    betas: (f64, f64),
    /// Adam and AdamW: divide by the largest average square so far, and not by the present one.
    amsgrad: bool,
    /// AdaGrad, RMSProp, Adam and AdamW: the small term that keeps the divisor above zero.
    eps: f64,
    /// AdaGrad: the rate of step `t` is divided by `1 + (t - 1) * lr_decay`.
    lr_decay: f64,
    /// AdaGrad: the initial value of the sum of squares.
    initial_accumulator_value: f64,
    /// RMSProp: the decay of its averages.
    alpha: f64,
    /// RMSProp: divide by the standard deviation of the gradient, not by its root mean square.
    centered: bool,
    /// RMSProp: limit each weight to plus or minus this, after the update.
    clip_weights: f64,
    /// FTRL: the term that smooths the per-weight learning rate.
    beta: f64,
    /// The coefficient of the L2 regularizer; in AdamW, of decoupled decay.
    weight_decay: f64,
    /// The coefficient of the L1 regularizer; in FTRL, the threshold below which a weight is zero.
    l1: f64,
    /// A factor for the summed gradient, applied before clipping.
    rescale_grad: f64,
    /// Limit each element of the summed gradient to plus or minus this.
    clip_value: f64,
    /// Limit the L2 norm of the summed gradients, taken over all keys that this optimizer is set
    /// on. Those keys must be in `sync` mode.
    clip_norm: f64,
    /// A factor for the learning rate. A factor of 0 from the first round on freezes the weights.
    lr_mult: f64,
    /// A factor for `weight_decay`.
    wd_mult: f64,
    /// Ascend the gradient instead of descending it.
    maximize: bool,
}

impl Optimizer {
    /// Stochastic gradient descent, with or without momentum.
    pub fn sgd(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::Sgd, lr)
    }

    /// SGD with Nesterov's momentum, by default 0.9.
    pub fn nesterov(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::Nesterov, lr)
    }

    /// AdaGrad.
    pub fn adagrad(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::AdaGrad, lr)
    }

    /// AdaGrad with one number of state for each row. It is for tables only.
    pub fn row_wise_adagrad(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::RowWiseAdaGrad, lr)
    }

    /// RMSProp.
    pub fn rmsprop(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::RmsProp, lr)
    }

    /// Adam.
    pub fn adam(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::Adam, lr)
    }

    /// Adam with decoupled weight decay, by default 0.01.
    pub fn adamw(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::AdamW, lr)
    }

    /// Follow the regularized leader, whose L1 term makes weights exactly zero.
    pub fn ftrl(lr: impl Into<Schedule>) -> Self {
        Self::new(Name::Ftrl, lr)
    }

    /// Returns an optimizer for each dense update kernel, with the kernel's name. The device checks
    /// and the benchmarks run these.
    pub(crate) fn one_for_each_kernel() -> [(&'static str, Self); 9] {
        [
            ("sgd", Self::sgd(0.1)),
            ("momentum", Self::nesterov(0.1)),
            ("adagrad", Self::adagrad(0.1)),
            ("rmsprop", Self::rmsprop(0.1)),
            ("rmsprop with momentum", Self::rmsprop(0.1).momentum(0.5)),
            ("centered rmsprop", Self::rmsprop(0.1).momentum(0.5).centered(true)),
            ("adam", Self::adam(0.1)),
            ("amsgrad", Self::adam(0.1).amsgrad(true)),
            ("ftrl", Self::ftrl(0.1)),
        ]
    }

    /// Reads and checks a configuration such as `{"name": "adam", "lr": 0.001}`.
    pub fn from_json(text: &str) -> Result<Self> {
        let optimizer: Self = serde_json::from_str(text)
            .map_err(|error| Error::Invalid(format!("optimizer configuration: {error}")))?;
        optimizer.settings(0)?;
        Ok(optimizer)
    }

    /// Replaces the learning rate.
    pub fn lr(self, lr: impl Into<Schedule>) -> Self {
        Self { lr: lr.into(), ..self }
    }
}
