//! Turns an [`Optimizer`] into the [`Settings`] of one round, by filling in defaults, evaluating
//! schedules and checking the result.

use super::optimizer::Name;
use super::{Convention, Optimizer, Rule, Settings};
use crate::{Result, invalid};

impl Optimizer {
    /// Returns the checked settings for `round`.
    #[doc(hidden)]
    pub fn settings(&self, round: u64) -> Result<Settings> {
        self.refuse_inapplicable_settings()?;
        let name = self.name;
        let convention = self.convention.unwrap_or_default();
        let by_convention = |torch, mxnet, singa| match convention {
            Convention::Torch => torch,
            Convention::MxNet => mxnet,
            Convention::Singa => singa,
        };
        let momentum = self.momentum.as_ref().map(|schedule| schedule.at(round));

        let rule = match name {
            Name::Sgd | Name::Nesterov => Rule::Sgd {
                momentum: momentum.unwrap_or(if name == Name::Nesterov { 0.9 } else { 0.0 }),
                dampening: self.dampening.unwrap_or(0.0),
                nesterov: name == Name::Nesterov || self.nesterov == Some(true),
            },
            Name::AdaGrad => Rule::AdaGrad {
                eps: self.eps.unwrap_or(by_convention(1e-10, 1e-7, 1e-8)),
                lr_decay: self.lr_decay.unwrap_or(0.0),
                initial_accumulator_value: self.initial_accumulator_value.unwrap_or(0.0),
            },
            Name::RowWiseAdaGrad => {
                Rule::RowWiseAdaGrad { eps: self.eps.unwrap_or(by_convention(1e-8, 1e-5, 1e-8)) }
            }
            Name::RmsProp => {
                let centered = self.centered.unwrap_or(false);
                let default_momentum = if centered { by_convention(0.0, 0.9, 0.0) } else { 0.0 };
                Rule::RmsProp {
                    alpha: self.alpha.unwrap_or(by_convention(0.99, 0.9, 0.95)),
                    eps: self.eps.unwrap_or(1e-8),
                    momentum: momentum.unwrap_or(default_momentum),
                    centered,
                    clip_weights: self.clip_weights,
                }
            }
            Name::Adam | Name::AdamW => {
                let (beta1, beta2) = self.betas.unwrap_or((0.9, 0.999));
                let eps = self.eps.unwrap_or(1e-8);
                let amsgrad = self.amsgrad.unwrap_or(false);
                Rule::Adam { beta1, beta2, eps, decoupled: name == Name::AdamW, amsgrad }
            }
            Name::Ftrl => Rule::Ftrl { beta: self.beta.unwrap_or(1.0) },
        };
        let mut settings = Settings {
            rule,
            convention,
            lr: self.lr.at(round),
            weight_decay: self.weight_decay.unwrap_or(if name == Name::AdamW { 0.01 } else { 0.0 }),
            l1: self.l1.unwrap_or(if name == Name::Ftrl { 0.01 } else { 0.0 }),
            rescale_grad: self.rescale_grad.unwrap_or(1.0),
            clip_value: self.clip_value,
            clip_norm: self.clip_norm,
            maximize: self.maximize.unwrap_or(false),
        };
        // The settings are checked both before and after the factors are applied, so that two
        // negative numbers cannot cancel.
        settings.check()?;
        settings.lr *= rule.non_negative("lr_mult", self.lr_mult.unwrap_or(1.0))?;
        settings.weight_decay *= rule.non_negative("wd_mult", self.wd_mult.unwrap_or(1.0))?;
        settings.check()?;
        Ok(settings)
    }

    /// Whether the keys that this optimizer is set on form a `clip_norm` group.
    #[doc(hidden)]
    pub fn clips_norm(&self) -> bool {
        self.clip_norm.is_some()
    }

    /// See [`Settings::is_row_wise`].
    #[doc(hidden)]
    pub fn is_row_wise(&self) -> bool {
        self.name == Name::RowWiseAdaGrad
    }

    /// Refuses any setting that the rule would ignore, since that is a mistake by the user.
    fn refuse_inapplicable_settings(&self) -> Result<()> {
        use Name::*;
        let settings: [(_, _, &[Name]); _] = [
            ("momentum", self.momentum.is_some(), &[Sgd, Nesterov, RmsProp]),
            ("dampening", self.dampening.is_some(), &[Sgd]),
            ("nesterov", self.nesterov.is_some(), &[Sgd]),
            ("betas", self.betas.is_some(), &[Adam, AdamW]),
            ("amsgrad", self.amsgrad.is_some(), &[Adam, AdamW]),
            ("eps", self.eps.is_some(), &[AdaGrad, RowWiseAdaGrad, RmsProp, Adam, AdamW]),
            ("lr_decay", self.lr_decay.is_some(), &[AdaGrad]),
            ("initial_accumulator_value", self.initial_accumulator_value.is_some(), &[AdaGrad]),
            ("alpha", self.alpha.is_some(), &[RmsProp]),
            ("centered", self.centered.is_some(), &[RmsProp]),
            ("clip_weights", self.clip_weights.is_some(), &[RmsProp]),
            ("beta", self.beta.is_some(), &[Ftrl]),
        ];
        for (setting, is_set, owners) in settings {
            if is_set && !owners.contains(&self.name) {
                invalid!("{:?} has no setting {setting}; it belongs to {owners:?}", self.name);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::optim::Schedule;

    #[test]
    fn nonsense_is_refused_by_name() {
        let cases = [
            (Optimizer::sgd(-0.1), "lr"),
            (Optimizer::sgd(f64::NAN), "lr"),
            (Optimizer::sgd(1e300), "lr"),
            (Optimizer::sgd(-0.1).lr_mult(-1.0), "lr"),
            (Optimizer::sgd(0.1).wd_mult(-1.0), "wd_mult"),
            (Optimizer::sgd(0.1).momentum(1.0), "momentum"),
            (Optimizer::sgd(0.1).dampening(0.5).convention(Convention::MxNet), "dampening"),
            (Optimizer::adam(0.1).betas((0.9, 1.0)), "betas"),
            (Optimizer::adam(0.1).eps(0.0), "eps"),
            (Optimizer::adam(0.1).eps(1e-60), "eps"),
            (Optimizer::adam(0.1).momentum(0.9), "momentum"),
            (Optimizer::adagrad(0.1).weight_decay(-1.0), "weight_decay"),
            (Optimizer::rmsprop(0.1).alpha(1.5), "alpha"),
            (Optimizer::ftrl(0.1).clip_norm(0.0), "clip_norm"),
            (Optimizer::ftrl(0.1).clip_value(-1.0), "clip_value"),
        ];
        for (optimizer, setting) in cases {
            let message = optimizer.settings(0).unwrap_err().to_string();
            assert!(message.contains(setting), "{message}");
        }
    }

    #[test]
    fn schedules_follow_the_round() {
        let optimizer = Optimizer::sgd(Schedule::from_fn(|round| 1.0 - round as f64)).lr_mult(2.0);
        assert_eq!(optimizer.settings(0).unwrap().lr, 2.0);
        assert_eq!(optimizer.settings(1).unwrap().lr, 0.0);
        assert!(optimizer.settings(2).is_err());
    }

    #[test]
    fn a_configuration_survives_serialising() {
        let text = r#"{"name":"adamw","lr":0.5,"convention":"mxnet","betas":[0.5,0.75]}"#;
        let optimizer = Optimizer::from_json(&text.replace("adamw", "AdamW")).unwrap();
        assert_eq!(serde_json::to_string(&optimizer).unwrap(), text);
        assert!(serde_json::to_string(&Optimizer::sgd(Schedule::from_fn(|_| 1.0))).is_err());
    }

    #[test]
    fn a_bad_configuration_names_its_fault() {
        for (text, cause) in [
            (r#"{"name":"lion","lr":1}"#, "lion"),
            (r#"{"name":"sgd"}"#, "lr"),
            (r#"{"name":"sgd","lr":1,"momentun":0.9}"#, "momentun"),
            (r#"{"name":"sgd","lr":-1}"#, "lr"),
        ] {
            let message = Optimizer::from_json(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
