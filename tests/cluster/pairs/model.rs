//! A model of one key, computed in f64 from the formulas in the docs.

use gradmill::{Codec, DType, NDArray, Optimizer};

const LR: f64 = 0.125;
const EPS: f64 = 1e-3;
const MOMENTUM: f64 = 0.5;
const DECAY: f64 = 0.25;
const CLIP_NORM: f64 = 20.0;
/// The threshold of the two-bit codec.
pub const THRESHOLD: f64 = 1.0;

/// The number of elements in a row.
pub const DIM: usize = 128;

/// A table that evicts drops a row after this many updates without a push.
pub const ROW_LIFETIME: u32 = 2;

/// The key's optimizer. With `None`, the sum of a round's pushes replaces the value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    None,
    Momentum,
    Clipped,
    Nesterov,
    AdaGrad,
    RmsProp,
    Adam,
    AdamW,
    Ftrl,
}

impl Rule {
    pub fn optimizer(self) -> Option<Optimizer> {
        Some(match self {
            Self::None => return None,
            Self::Momentum => Optimizer::sgd(LR).momentum(MOMENTUM),
            Self::Clipped => Optimizer::sgd(LR).clip_norm(CLIP_NORM),
            Self::Nesterov => Optimizer::nesterov(LR).momentum(MOMENTUM),
            Self::AdaGrad => Optimizer::adagrad(LR).eps(EPS),
            Self::RmsProp => Optimizer::rmsprop(LR).eps(EPS),
            Self::Adam => Optimizer::adam(LR).eps(EPS),
            Self::AdamW => Optimizer::adamw(LR).eps(EPS).weight_decay(DECAY),
            Self::Ftrl => Optimizer::ftrl(LR),
        })
    }

    /// Returns the new weight at step `t`. `m` and `v` are the element's state.
    fn apply(self, w: f64, g: f64, [m, v]: &mut [f64; 2], t: i32) -> f64 {
        match self {
            Self::None => g,
            Self::Clipped => w - LR * g,
            Self::Momentum | Self::Nesterov => {
                *m = MOMENTUM * *m + g;
                w - LR * if self == Self::Momentum { *m } else { g + MOMENTUM * *m }
            }
            Self::AdaGrad | Self::RmsProp => {
                *v = if self == Self::AdaGrad { *v + g * g } else { 0.99 * *v + 0.01 * g * g };
                w - LR * g / (v.sqrt() + EPS)
            }
            Self::Adam | Self::AdamW => {
                *m = 0.9 * *m + 0.1 * g;
                *v = 0.999 * *v + 0.001 * g * g;
                let m = *m / (1.0 - 0.9_f64.powi(t));
                let v = *v / (1.0 - 0.999_f64.powi(t));
                let decay = if self == Self::AdamW { LR * DECAY } else { 0.0 };
                w * (1.0 - decay) - LR * m / (v.sqrt() + EPS)
            }
            Self::Ftrl => {
                *m += g - ((*v + g * g).sqrt() - v.sqrt()) * w / LR;
                *v += g * g;
                -m.signum() * (m.abs() - 0.01).max(0.0) * LR / (1.0 + v.sqrt())
            }
        }
    }
}

/// The elements of one push. Those that the push leaves out are `None`.
pub type Gradient = Vec<Option<f64>>;

#[derive(Clone)]
pub struct Model {
    rule: Rule,
    pub weights: Vec<f64>,
    state: Vec<[f64; 2]>,
    updates: u32,
    evicts: bool,
    /// For each element, the number of the last update that had a gradient for it.
    last_pushed: Vec<u32>,
}

impl Model {
    pub fn new(rule: Rule, weights: Vec<f64>, evicts: bool) -> Self {
        let state = vec![[0.0; 2]; weights.len()];
        Self { rule, state, updates: 0, evicts, last_pushed: vec![0; weights.len()], weights }
    }

    /// Applies the sum of these pushes.
    pub fn update(&mut self, pushes: &[Gradient]) {
        let sum = |at: usize| pushes.iter().filter_map(|push| push[at]).reduce(|a, b| a + b);
        let sums = Vec::from_iter((0..self.weights.len()).filter_map(|at| Some((at, sum(at)?))));
        let norm = sums.iter().map(|(_, g)| g * g).sum::<f64>().sqrt();
        let scale =
            if self.rule == Rule::Clipped { (CLIP_NORM / (norm + 1e-6)).min(1.0) } else { 1.0 };
        self.updates += 1;
        for (at, g) in sums {
            let (weight, state) = (self.weights[at], &mut self.state[at]);
            self.weights[at] = self.rule.apply(weight, scale * g, state, self.updates as i32);
            self.last_pushed[at] = self.updates;
        }
        for (at, last_pushed) in self.last_pushed.iter().enumerate() {
            if self.evicts && self.updates - last_pushed >= ROW_LIFETIME {
                self.weights[at] = 0.0;
                self.state[at] = [0.0; 2];
            }
        }
    }
}

/// Returns a dense gradient as the servers see it after encoding and decoding. The codecs have
/// tests of their own, so the model calls the real ones.
pub fn round_trip(codec: Codec, dtype: DType, gradient: &[f64], residual: &mut [f32]) -> Vec<f64> {
    let array = NDArray::from_slice(gradient, &[gradient.len()]).unwrap().cast(dtype).unwrap();
    let mut bytes = array.snapshot().unwrap().lend(gradmill::Context::Cpu).unwrap().to_vec();
    let mut coded = vec![0; codec.bytes(gradient.len())];
    codec.encode(dtype, &bytes, THRESHOLD as f32, residual, &mut coded);
    codec.decode(dtype, &coded, &mut bytes);
    let block = gradmill::Context::Cpu.storage().unwrap().copy_of(&bytes[..]).unwrap();
    let arrived = NDArray::from_block(block.into(), array.layout().clone()).unwrap();
    arrived.cast(DType::F64).unwrap().to_vec().unwrap()
}
