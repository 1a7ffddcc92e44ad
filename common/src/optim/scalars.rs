//! The scalars of one update. The conventions differ only in how these scalars are computed, so
//! they all share the same kernels.

use super::{Convention, Rule, Settings};

/// One update of a slice. With `g` the summed gradient and `w` the weight, the kernel's input is
///
/// `G = clamp(scale·g + decay_before_clip·w, ±clip) + decay_after_clip·w + l1·sign(w)`
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct UpdateScalars {
    /// The factor for the gradient. It includes `rescale_grad`, norm clipping and the sign of
    /// `maximize`.
    pub scale: f64,
    /// The weight decay that is added before clipping.
    pub decay_before_clip: f64,
    /// The limit on each element, which is infinite if nothing is clipped.
    pub clip: f64,
    /// The weight decay that is added after clipping.
    pub decay_after_clip: f64,
    /// The coefficient of the L1 regularizer.
    pub l1: f64,
    /// The formula that turns `G` into new weights.
    pub kernel: Kernel,
}

/// An update formula with its scalars. `G` and `w` are defined at [`UpdateScalars`], and all state
/// starts at zero.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kernel {
    /// `w -= rate·G`
    Sgd {
        /// The learning rate.
        rate: f64,
    },
    /// `v = momentum·v + gain·G; w -= rate·v + lookahead·G`
    Momentum {
        /// The share of the velocity that carries over.
        momentum: f64,
        /// The factor for what is added to the velocity.
        gain: f64,
        /// The factor for the velocity `v` in the update of the weight.
        rate: f64,
        /// The learning rate with Nesterov's momentum, and otherwise 0.
        lookahead: f64,
    },
    /// `s += G²; w = keep·w - rate·G / (√(s + eps_inside) + eps_outside)`
    AdaGrad {
        /// The share of the weight that is left after decoupled decay.
        keep: f64,
        /// The learning rate, after `lr_decay`.
        rate: f64,
        /// The term that is added under the square root.
        eps_inside: f64,
        /// The term that is added after the square root.
        eps_outside: f64,
    },
    /// Like `AdaGrad`, but with one `s` for each row of a table, which grows by the mean of `G²`
    /// over the row.
    RowWiseAdaGrad {
        /// The share of the weight that is left after decoupled decay.
        keep: f64,
        /// The learning rate.
        rate: f64,
        /// The term that is added under the square root.
        eps_inside: f64,
        /// The term that is added after the square root.
        eps_outside: f64,
    },
    /// With `s` and `m` the averages of `G²` and, if centered, of `G`:
    /// `v = momentum·v + gain·G / (√(s - m² + eps_inside) + eps_outside)`, and then
    /// `w = clamp(w - rate·v, ±bound)`
    RmsProp {
        /// The decay of the averages.
        alpha: f64,
        /// The term that is added under the square root.
        eps_inside: f64,
        /// The term that is added after the square root.
        eps_outside: f64,
        /// Whether `m` is tracked. Otherwise it is 0.
        centered: bool,
        /// The share of the velocity that carries over, or `None` for no momentum.
        momentum: Option<f64>,
        /// The factor for what is added to the velocity.
        gain: f64,
        /// The factor for the velocity `v` in the update of the weight.
        rate: f64,
        /// The limit on each weight's magnitude, which may be infinite.
        bound: f64,
    },
    /// With `m` and `s` the averages of `G` and `G²`: `w = keep·w - rate·m / (√s + eps)`.
    /// With `amsgrad`, the largest `s` so far takes the place of `s` there.
    Adam {
        /// The decay of `m`.
        beta1: f64,
        /// The decay of `s`.
        beta2: f64,
        /// The share of the weight that is left after decoupled decay.
        keep: f64,
        /// The learning rate, with the bias correction folded in.
        rate: f64,
        /// The term that is added after the square root.
        eps: f64,
        /// Whether to use the largest `s` so far.
        amsgrad: bool,
    },
    /// `z += G - (√(s + G²) - √s)·w / rate; s += G²`, and then
    /// `w = -shrink(z, l1) / ((beta + √s) / rate + l2)`
    Ftrl {
        /// The learning rate.
        rate: f64,
        /// The term that smooths the per-weight learning rate.
        beta: f64,
        /// The threshold of `z` below which a weight is zero.
        l1: f64,
        /// The coefficient of the L2 regularizer.
        l2: f64,
    },
}

impl Settings {
    /// How many blocks of state a step with these settings uses.
    pub fn state_slots(&self) -> usize {
        UpdateScalars::new(self, 1, true, 1.0).state_slots()
    }
}

impl UpdateScalars {
    /// The largest number of [`state_slots`](Self::state_slots) that any kernel has.
    pub const MAX_STATE_SLOTS: usize = 3;

    /// Computes the scalars of step `number`, counted from 1. `stateless` says that no state has
    /// been built up yet, and `scale` is an extra factor for the gradient, such as that of norm
    /// clipping.
    pub fn new(settings: &Settings, number: u64, stateless: bool, scale: f64) -> Self {
        let Settings { rule, convention, lr, weight_decay: decay, .. } = *settings;
        let is_torch = convention == Convention::Torch;
        let is_mxnet = convention == Convention::MxNet;
        // PyTorch applies the rate to the velocity; the others put it into the velocity.
        let (gain, rate) = if is_torch { (1.0, lr) } else { (lr, 1.0) };
        // PyTorch adds epsilon outside the square root, and the others inside. This returns the
        // pair `(inside, outside)`.
        let split_eps = |eps| if is_torch { (0.0, eps) } else { (eps, 0.0) };
        // The share of a weight that is left after decoupled weight decay.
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
                keep: keep(is_mxnet),
                rate: lr / (1.0 + (number - 1) as f64 * lr_decay),
                eps_inside: split_eps(eps).0 + initial_accumulator_value,
                eps_outside: split_eps(eps).1,
            },
            Rule::RowWiseAdaGrad { eps } => {
                let (eps_inside, eps_outside) = split_eps(eps);
                Kernel::RowWiseAdaGrad { keep: keep(is_mxnet), rate: lr, eps_inside, eps_outside }
            }
            Rule::RmsProp { alpha, eps, momentum, centered, clip_weights } => Kernel::RmsProp {
                alpha,
                eps_inside: split_eps(eps).0,
                eps_outside: split_eps(eps).1,
                centered,
                momentum: (momentum != 0.0).then_some(momentum),
                gain,
                rate,
                bound: clip_weights.unwrap_or(f64::INFINITY),
            },
            Rule::Adam { beta1, beta2, eps, decoupled, amsgrad } => {
                let correction = (1.0 - power(beta2, number)).sqrt();
                let rate = lr * correction / (1.0 - power(beta1, number));
                let eps = if is_mxnet { eps } else { eps * correction };
                Kernel::Adam { beta1, beta2, keep: keep(decoupled), rate, eps, amsgrad }
            }
            // FTRL divides by its rate. A rate of zero is meant to freeze the weights.
            Rule::Ftrl { .. } if (lr as f32) < f32::MIN_POSITIVE => Kernel::Sgd { rate: 0.0 },
            Rule::Ftrl { beta } => Kernel::Ftrl { rate: lr, beta, l1: settings.l1, l2: decay },
        };
        let (decay_before_clip, decay_after_clip) = match rule {
            Rule::Adam { decoupled: true, .. } | Rule::Ftrl { .. } => (0.0, 0.0),
            Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. } if is_mxnet => (0.0, 0.0),
            Rule::Adam { .. } | Rule::RmsProp { .. } if is_mxnet => (decay, 0.0),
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

/// Raises `base` to a power by repeated squaring. Unlike `powi`, plain products round the same way
/// on every platform.
fn power(base: f64, exponent: u64) -> f64 {
    let mut power = 1.0;
    for bit in (0..u64::BITS - exponent.leading_zeros()).rev() {
        power *= power;
        if (exponent >> bit) & 1 == 1 {
            power *= base;
        }
    }
    power
}
