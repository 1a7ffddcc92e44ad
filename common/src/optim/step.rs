//! The scalars of one update. Here the conventions end: each family has one kernel.

use super::{Convention, Rule, Settings};

/// One update of a slice. With `g` the summed gradient and `w` the weight, the kernel's input is
///
/// `G = clamp(scale·g + decay_before_clip·w, ±clip) + decay_after_clip·w + l1·sign(w)`
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub struct Step {
    pub scale: f64,
    pub decay_before_clip: f64,
    pub clip: f64,
    pub decay_after_clip: f64,
    pub l1: f64,
    pub kernel: Kernel,
}

/// A family of updates. All state starts at zero.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Kernel {
    /// `w -= rate·G`
    Sgd { rate: f64 },
    /// `v = momentum·v + gain·G; w -= rate·v + lookahead·G`
    Momentum { momentum: f64, gain: f64, rate: f64, lookahead: f64 },
    /// `s += G²; w = keep·w - rate·G / (√(s + eps_inside) + eps_outside)`
    AdaGrad { keep: f64, rate: f64, eps_inside: f64, eps_outside: f64 },
    /// The same with one `s` for each row of a table, which grows by the mean of `G²` over the row.
    RowWiseAdaGrad { keep: f64, rate: f64, eps_inside: f64, eps_outside: f64 },
    /// With `s` and `m` the averages of `G²` and, if centered, of `G`:
    /// `v = momentum·v + gain·G / (√(s - m² + eps_inside) + eps_outside); w = clamp(w - rate·v, ±bound)`
    RmsProp {
        alpha: f64,
        eps_inside: f64,
        eps_outside: f64,
        centered: bool,
        momentum: Option<f64>,
        gain: f64,
        rate: f64,
        bound: f64,
    },
    /// With `m` and `s` the averages of `G` and `G²`: `w = keep·w - rate·m / (√s + eps)`.
    /// With `amsgrad`, the largest `s` so far takes the place of `s` there.
    Adam { beta1: f64, beta2: f64, keep: f64, rate: f64, eps: f64, amsgrad: bool },
    /// `z += G - (√(s + G²) - √s)·w / rate; s += G²; w = -shrink(z, l1) / ((beta + √s) / rate + l2)`
    Ftrl { rate: f64, beta: f64, l1: f64, l2: f64 },
}

impl Settings {
    /// How many blocks of state a step with these settings uses.
    pub fn state_slots(&self) -> usize {
        Step::new(self, 1, true, 1.0).state_slots()
    }
}

impl Step {
    /// No kernel has more [`state_slots`](Self::state_slots).
    pub const MAX_STATE_SLOTS: usize = 3;

    /// Works out step `number`, counted from 1. `stateless` says that no state has been built up
    /// yet, and `scale` multiplies the gradient, as norm clipping does.
    pub fn new(settings: &Settings, number: u64, stateless: bool, scale: f64) -> Self {
        let Settings { rule, convention, lr, weight_decay: decay, .. } = *settings;
        let (torch, mxnet) = (convention == Convention::Torch, convention == Convention::MxNet);
        // PyTorch applies the rate to the velocity; the others put it into the velocity.
        let (gain, rate) = if torch { (1.0, lr) } else { (lr, 1.0) };
        let place = |eps| if torch { (0.0, eps) } else { (eps, 0.0) };
        let keep = |decoupled| if decoupled { 1.0 - lr * decay } else { 1.0 };

        let kernel = match rule {
            Rule::Sgd { momentum: 0.0, nesterov: false, .. } => Kernel::Sgd { rate: lr },
            Rule::Sgd { momentum, nesterov: true, .. } => {
                Kernel::Momentum { momentum, gain, rate: rate * momentum, lookahead: lr }
            }
            Rule::Sgd { momentum, dampening, .. } => {
                let gain = if stateless { gain } else { gain * (1.0 - dampening) };
                Kernel::Momentum { momentum, gain, rate, lookahead: 0.0 }
            }
            Rule::AdaGrad { eps, lr_decay, initial_accumulator_value } => Kernel::AdaGrad {
                keep: keep(mxnet),
                rate: lr / (1.0 + (number - 1) as f64 * lr_decay),
                eps_inside: place(eps).0 + initial_accumulator_value,
                eps_outside: place(eps).1,
            },
            Rule::RowWiseAdaGrad { eps } => {
                let (eps_inside, eps_outside) = place(eps);
                Kernel::RowWiseAdaGrad { keep: keep(mxnet), rate: lr, eps_inside, eps_outside }
            }
            Rule::RmsProp { alpha, eps, momentum, centered, clip_weights } => Kernel::RmsProp {
                alpha,
                eps_inside: place(eps).0,
                eps_outside: place(eps).1,
                centered,
                momentum: (momentum != 0.0).then_some(momentum),
                gain,
                rate,
                bound: clip_weights.unwrap_or(f64::INFINITY),
            },
            Rule::Adam { beta1, beta2, eps, decoupled, amsgrad } => {
                let root = (1.0 - power(beta2, number)).sqrt();
                let rate = lr * root / (1.0 - power(beta1, number));
                let eps = if mxnet { eps } else { eps * root };
                Kernel::Adam { beta1, beta2, keep: keep(decoupled), rate, eps, amsgrad }
            }
            // FTRL divides by its rate. A rate of zero is meant to freeze the weights.
            Rule::Ftrl { .. } if (lr as f32) < f32::MIN_POSITIVE => Kernel::Sgd { rate: 0.0 },
            Rule::Ftrl { beta } => Kernel::Ftrl { rate: lr, beta, l1: settings.l1, l2: decay },
        };
        let (decay_before_clip, decay_after_clip) = match rule {
            Rule::Adam { decoupled: true, .. } | Rule::Ftrl { .. } => (0.0, 0.0),
            Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. } if mxnet => (0.0, 0.0),
            Rule::Adam { .. } | Rule::RmsProp { .. } if mxnet => (decay, 0.0),
            _ => (0.0, decay),
        };
        Self {
            scale: settings.rescale_grad * if settings.maximize { -scale } else { scale },
            decay_before_clip,
            clip: settings.clip_value.unwrap_or(f64::INFINITY),
            decay_after_clip,
            l1: if matches!(rule, Rule::Ftrl { .. }) { 0.0 } else { settings.l1 },
            kernel,
        }
    }

    /// How many blocks of state, each as large as the weights, the kernel uses.
    pub fn state_slots(&self) -> usize {
        match self.kernel {
            Kernel::Sgd { .. } | Kernel::RowWiseAdaGrad { .. } => 0,
            Kernel::Momentum { .. } | Kernel::AdaGrad { .. } => 1,
            Kernel::RmsProp { centered: true, .. } | Kernel::Adam { amsgrad: true, .. } => 3,
            Kernel::RmsProp { momentum, .. } => 1 + usize::from(momentum.is_some()),
            Kernel::Adam { .. } | Kernel::Ftrl { .. } => 2,
        }
    }
}

/// `powi` may round differently from one platform to the next; products do not.
fn power(base: f64, exponent: u64) -> f64 {
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(1.0, |power, bit| {
        if exponent >> bit & 1 == 1 { power * power * base } else { power * power }
    })
}
