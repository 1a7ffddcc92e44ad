//! Sparse logistic regression. Each feature's weights are one row of a table, whose id is the
//! feature's index. A worker holds only the rows that its current batch needs.

use gradmill_common::Result;
use gradmill_common::dtype::DType;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::Optimizer;
use sha2::{Digest, Sha256};

use super::data::{Dataset, Examples};
use super::{Classifier, Options};
use crate::{InitOptions, TableOptions, Worker};

/// The names of the tables. The bias is a table of one row, so that it travels in the same round
/// trip as the weights.
const TABLES: [&str; 2] = ["weights", "bias"];

const LEARNING_RATE: f64 = 0.5;

/// How many rows are pulled at a time to hash the weights.
const HASHED_ROWS: usize = 1 << 12;

pub(super) struct Logistic<'a> {
    kv: &'a Worker,
    data: &'a Dataset,
    /// The number of scores, and so of weights in a row. There is one for each class, except that
    /// two classes need only one score, because the first class's score stays 0.
    scores: usize,
}

/// A batch of examples, with the weights of the features that occur in it.
struct Batch {
    /// The ids of the features, in ascending order.
    ids: Vec<u64>,
    weights: Vec<f32>,
    bias: Vec<f32>,
    /// For each example, its features. Each has the offset of its row in `weights`, and its value.
    entries: Vec<Vec<(usize, f32)>>,
}

impl<'a> Logistic<'a> {
    /// Creates the tables on the servers.
    pub(super) fn start(kv: &'a Worker, data: &'a Dataset, options: &Options) -> Result<Self> {
        let scores = if data.classes == 2 { 1 } else { data.classes };
        // FTRL weighs its penalties against the losses of all epochs together, so they are
        // multiplied by the number of epochs.
        let epochs = f64::from(options.epochs);
        let l1 = options.l1.unwrap_or(0.0);
        let l2 = options.l2.unwrap_or(1.0);
        let plain = Optimizer::ftrl(LEARNING_RATE);
        let penalized = plain.clone().l1(epochs * l1).weight_decay(epochs * l2);
        for (table, optimizer) in TABLES.into_iter().zip([penalized, plain.l1(0.0)]) {
            let options = InitOptions::new().optimizer(optimizer);
            kv.init_table(table, TableOptions::new(scores).with(options))?;
        }
        Ok(Self { kv, data, scores })
    }

    /// Pulls the bias, and the weights of the features that occur in these rows of `examples`.
    fn fetch(&self, examples: &Examples, rows: &[usize]) -> Result<Batch> {
        let sparse_rows =
            Vec::from_iter(rows.iter().map(|&row| examples.entries(row, self.data.features)));
        let mut columns =
            Vec::from_iter(sparse_rows.iter().flat_map(|row| row.iter().map(|entry| entry.0)));
        columns.sort_unstable();
        columns.dedup();
        let locate = |&(column, value): &(u32, f32)| {
            (columns.partition_point(|&other| other < column) * self.scores, value)
        };
        let entries = sparse_rows.iter().map(|row| row.iter().map(locate).collect()).collect();

        let ids = Vec::from_iter(columns.iter().map(|&column| self.data.ids[column as usize]));
        let empty = |rows| NDArray::empty(&[rows, self.scores], DType::F32);
        let weights = empty(ids.len())?;
        let bias = empty(1)?;
        self.kv.pull_rows(TABLES, [&ids[..], &[0]], [&weights, &bias])?;
        Ok(Batch { ids, weights: weights.to_vec()?, bias: bias.to_vec()?, entries })
    }

    /// Returns the logarithm of each class's probability for the example with these `entries`.
    fn log_probabilities(&self, batch: &Batch, entries: &[(usize, f32)]) -> Vec<f64> {
        let mut all = vec![0.0; self.data.classes];
        let scores = &mut all[self.data.classes - self.scores..];
        let weighted = entries.iter().map(|&(start, value)| (&batch.weights[start..], value));
        for (weights, value) in weighted.chain([(&batch.bias[..], 1.0)]) {
            for (score, weight) in scores.iter_mut().zip(weights) {
                *score += f64::from(weight * value);
            }
        }
        let largest = all.iter().copied().fold(f64::MIN, f64::max);
        let total = largest + all.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
        all.into_iter().map(|score| score - total).collect()
    }
}

impl Classifier for Logistic<'_> {
    fn learn(&self, rows: &[usize], _: usize) -> Result<f64> {
        let batch = self.fetch(&self.data.train, rows)?;
        let mut weight_gradient = vec![0.0; batch.weights.len()];
        let mut bias_gradient = vec![0.0; self.scores];
        let mut loss = 0.0;
        for (&row, entries) in rows.iter().zip(&batch.entries) {
            let label = self.data.train.label(row);
            let logs = self.log_probabilities(&batch, entries);
            loss -= logs[label];
            let scored = logs.iter().enumerate().skip(self.data.classes - self.scores);
            let errors = Vec::from_iter(
                scored.map(|(class, log)| log.exp() as f32 - f32::from(class == label)),
            );
            let add = |gradient: &mut [f32], value: f32| {
                for (sum, error) in gradient.iter_mut().zip(&errors) {
                    *sum += error * value;
                }
            };
            for &(start, value) in entries {
                add(&mut weight_gradient[start..], value);
            }
            add(&mut bias_gradient, 1.0);
        }
        let as_rows =
            |all: &[f32]| NDArray::from_slice(all, &[all.len() / self.scores, self.scores]);
        self.kv.push_rows(
            TABLES,
            [&batch.ids[..], &[0]],
            [&as_rows(&weight_gradient)?, &as_rows(&bias_gradient)?],
        )?;
        Ok(loss)
    }

    fn classify(&self, rows: &[usize]) -> Result<Vec<usize>> {
        let batch = self.fetch(&self.data.test, rows)?;
        let likeliest = |entries: &Vec<_>| {
            let classes = self.log_probabilities(&batch, entries).into_iter().enumerate();
            classes.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(class, _)| class)
        };
        Ok(batch.entries.iter().map(likeliest).collect())
    }

    fn hash(&self, hasher: &mut Sha256) -> Result<()> {
        let [weights, bias] = TABLES;
        let chunks = self.data.ids.chunks(HASHED_ROWS).map(|ids| (weights, ids));
        for (table, ids) in chunks.chain([(bias, &[0][..])]) {
            for weight in self.kv.get_rows(table, ids)?.read::<f32>()?.iter() {
                hasher.update(weight.to_le_bytes());
            }
        }
        Ok(())
    }
}
