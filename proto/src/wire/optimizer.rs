//! Converts the `Optimizer` message of `bucket.proto`.

use gradmill_common::optim::{Convention, Rule, Settings};
use tonic::Status;

use super::types::enumeration;
use super::{Result, malformed, required};
use crate::cluster::{self as pb, optimizer as wire};

enumeration!(
    encode_convention,
    decode_convention,
    Convention,
    wire::Convention,
    [Torch = Torch, MxNet = Mxnet, Singa = Singa]
);

/// Defines `encode_rule` and `decode_rule`. Each rule has the same name and fields in our enum as
/// on the wire.
macro_rules! rules {
    ($($rule:ident { $($field:ident),* }),*) => {
        fn encode_rule(rule: Rule) -> wire::Rule {
            match rule {
                $(Rule::$rule { $($field),* } => wire::Rule::$rule(wire::$rule { $($field),* }),)*
            }
        }

        fn decode_rule(rule: wire::Rule) -> Rule {
            match rule {
                $(wire::Rule::$rule(wire::$rule { $($field),* }) => Rule::$rule { $($field),* },)*
            }
        }
    };
}

rules! {
    Sgd { momentum, dampening, nesterov },
    AdaGrad { eps, lr_decay, initial_accumulator_value },
    RmsProp { alpha, eps, momentum, centered, clip_weights },
    Adam { beta1, beta2, eps, decoupled, amsgrad },
    RowWiseAdaGrad { eps },
    Ftrl { beta }
}

impl From<Settings> for pb::Optimizer {
    fn from(settings: Settings) -> Self {
        let Settings {
            lr, weight_decay, l1, rescale_grad, clip_value, clip_norm, maximize, ..
        } = settings;
        let rule = Some(encode_rule(settings.rule));
        let convention = encode_convention(settings.convention);
        Self {
            rule,
            convention,
            lr,
            weight_decay,
            l1,
            rescale_grad,
            clip_value,
            clip_norm,
            maximize,
        }
    }
}

impl TryFrom<pb::Optimizer> for Settings {
    type Error = Status;

    fn try_from(optimizer: pb::Optimizer) -> Result<Self> {
        let pb::Optimizer {
            lr,
            weight_decay,
            l1,
            rescale_grad,
            clip_value,
            clip_norm,
            maximize,
            ..
        } = optimizer;
        let rule = decode_rule(required(optimizer.rule, "rule")?);
        let convention = decode_convention(optimizer.convention)?;
        let settings = Self {
            rule,
            convention,
            lr,
            weight_decay,
            l1,
            rescale_grad,
            clip_value,
            clip_norm,
            maximize,
        };
        settings.check().map_err(malformed)?;
        Ok(settings)
    }
}
