//! A perceptron with one hidden layer, ReLU and a softmax loss.

use gradmill_common::Result;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::{Optimizer, Schedule};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis};
use rand::{Rng, RngExt};
use sha2::{Digest, Sha256};

use super::{Classifier, Dataset};
use crate::{InitOptions, Worker};

const HIDDEN: usize = 256;

const LEARNING_RATE: f64 = 1e-3;

/// The learning rate falls to zero over this final fraction of the rounds, so that the weights
/// settle.
const COOLDOWN: f64 = 0.25;

/// The names of the parameters, in the order of the model's arrays.
const KEYS: [&str; 4] = ["hidden.weight", "hidden.bias", "output.weight", "output.bias"];

/// A worker's copy of the perceptron's weights, and their gradients.
pub(super) struct Mlp {
    /// The parameters, in the order of [`KEYS`]. A layer's matrix has a row for each input.
    pub(super) weights: Vec<NDArray>,
    pub(super) gradients: Vec<NDArray>,
}

impl Mlp {
    /// Initializes the weights as PyTorch's linear layers do: uniformly within ±1/sqrt(fan-in).
    pub(super) fn new(features: usize, classes: usize, rng: &mut impl Rng) -> Result<Self> {
        let mut weights = Vec::new();
        let mut gradients = Vec::new();
        for (inputs, outputs) in [(features, HIDDEN), (HIDDEN, classes)] {
            let bound = 1.0 / (inputs as f32).sqrt();
            for shape in [&[inputs, outputs][..], &[outputs]] {
                let array = NDArray::empty(shape, DType::F32)?;
                array.write(|values| values.fill_with(|| rng.random_range(-bound..bound)))?;
                weights.push(array);
                gradients.push(NDArray::empty(shape, DType::F32)?);
            }
        }
        Ok(Self { weights, gradients })
    }

    /// Returns the most likely class of each row.
    pub(super) fn predict(&self, inputs: ArrayView2<f32>) -> Result<Vec<usize>> {
        let best = |scores: ArrayView1<f32>| {
            (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
        };
        let (_, scores) = self.forward(inputs)?;
        Ok(scores.rows().into_iter().filter_map(best).collect())
    }

    /// Sets the gradients to these rows' contribution to the mean loss of a batch of `batch_size`
    /// rows, and returns the sum of their losses.
    pub(super) fn backward(
        &self,
        inputs: ArrayView2<f32>,
        labels: &[usize],
        batch_size: usize,
    ) -> Result<f64> {
        let (hidden, mut errors) = self.forward(inputs)?;
        let mut loss = 0.0;
        for (mut row, &label) in errors.rows_mut().into_iter().zip(labels) {
            let highest = row.fold(f32::NEG_INFINITY, |highest, &score| highest.max(score));
            let margin = highest - row[label];
            row.mapv_inplace(|score| (score - highest).exp());
            let total = row.sum();
            loss += f64::from(total.ln() + margin);
            row /= total;
            row[label] -= 1.0;
            row /= batch_size as f32;
        }
        self.set_gradients(1, hidden.view(), errors.view())?;

        let mut errors = errors.dot(&matrix(&self.weights[2].read()?, HIDDEN).t());
        errors.zip_mut_with(&hidden, |error, &activation| {
            *error = if activation > 0.0 { *error } else { 0.0 }
        });
        self.set_gradients(0, inputs, errors.view())?;
        Ok(loss)
    }

    /// Returns the hidden activations and the scores.
    fn forward(&self, inputs: ArrayView2<f32>) -> Result<(Array2<f32>, Array2<f32>)> {
        let hidden = self.linear(0, inputs)?.mapv_into(|x| x.max(0.0));
        let scores = self.linear(1, hidden.view())?;
        Ok((hidden, scores))
    }

    fn linear(&self, layer: usize, inputs: ArrayView2<f32>) -> Result<Array2<f32>> {
        let weight = self.weights[2 * layer].read::<f32>()?;
        let bias = self.weights[2 * layer + 1].read::<f32>()?;
        Ok(inputs.dot(&matrix(&weight, inputs.ncols())) + ArrayView1::from(&bias[..]))
    }

    /// Sets the gradients of a layer from its `inputs` and from `errors`, the gradient of its
    /// outputs.
    fn set_gradients(
        &self,
        layer: usize,
        inputs: ArrayView2<f32>,
        errors: ArrayView2<f32>,
    ) -> Result<()> {
        self.gradients[2 * layer].write(|values| {
            let shape = (inputs.ncols(), errors.ncols());
            let mut gradient =
                ArrayViewMut2::from_shape(shape, values).expect("the layer has this shape");
            general_mat_mul(1.0, &inputs.t(), &errors, 0.0, &mut gradient);
        })?;
        self.gradients[2 * layer + 1]
            .write(|values: &mut [f32]| errors.sum_axis(Axis(0)).assign_to(values))
    }
}

fn matrix(values: &[f32], rows: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((rows, values.len() / rows), values).expect("the layer has this shape")
}

/// The perceptron with its weights on the servers.
pub(super) struct MlpClassifier<'a> {
    kv: &'a Worker,
    data: &'a Dataset,
    mlp: Mlp,
}

impl<'a> MlpClassifier<'a> {
    /// Creates the keys on the servers, with a learning rate that is scheduled for `rounds` rounds.
    pub(super) fn start(
        kv: &'a Worker,
        data: &'a Dataset,
        rounds: u64,
        rng: &mut impl Rng,
    ) -> Result<Self> {
        let fraction_left = move |round| 1.0 - round as f64 / rounds as f64;
        let rate = Schedule::from_fn(move |round| {
            LEARNING_RATE * (fraction_left(round) / COOLDOWN).min(1.0)
        });
        let mlp = Mlp::new(data.features, data.classes, rng)?;
        let options = InitOptions::new().optimizer(Optimizer::adam(rate));
        kv.init_with(KEYS, &mlp.weights, options)?;
        Ok(Self { kv, data, mlp })
    }
}

impl Classifier for MlpClassifier<'_> {
    fn learn(&self, rows: &[usize], batch_size: usize) -> Result<f64> {
        let (inputs, labels) = self.data.train.batch(rows, self.data.features);
        let loss = self.mlp.backward(inputs.view(), &labels, batch_size)?;
        self.kv.push(KEYS, &self.mlp.gradients)?;
        Ok(loss)
    }

    fn refresh(&self) -> Result<()> {
        self.kv.pull(KEYS, &self.mlp.weights).map(drop)
    }

    fn classify(&self, rows: &[usize]) -> Result<Vec<usize>> {
        let (inputs, _) = self.data.test.batch(rows, self.data.features);
        self.mlp.predict(inputs.view())
    }

    fn hash(&self, hasher: &mut Sha256) -> Result<()> {
        for array in &self.mlp.weights {
            hasher.update(array.snapshot()?.lend(Context::Cpu)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let model = Mlp::new(3, 4, &mut rng).unwrap();
        let inputs = Array2::from_shape_simple_fn((2, 3), || rng.random_range(-1.0..1.0));
        let mean_loss = || model.backward(inputs.view(), &[3, 0], 2).unwrap() / 2.0;
        for (weights, gradients) in model.weights.iter().zip(&model.gradients) {
            mean_loss();
            let gradient = gradients.to_vec::<f32>().unwrap();
            let steepest = (0..gradient.len())
                .max_by(|&a, &b| gradient[a].abs().total_cmp(&gradient[b].abs()))
                .unwrap();
            let nudge = |by: f32| {
                weights.write(|values: &mut [f32]| values[steepest] += by).unwrap();
                mean_loss()
            };
            let slope = (nudge(0.002) - nudge(-0.004)) / 0.004;
            assert!(
                (slope / f64::from(gradient[steepest]) - 1.0).abs() < 0.02,
                "{slope}, {}",
                gradient[steepest]
            );
        }
    }
}
