//! The built-in trainer: a classifier, trained in synchronous rounds on the servers.

mod agreed;
mod data;
mod logistic;
mod mlp;
mod options;
mod resume;

use std::fmt;
use std::time::Instant;

use gradmill_common::key::Reduce;
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Result, invalid};
use indicatif::{ProgressBar, ProgressStyle};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::agreed::Agreed;
pub use self::data::{DataError, Dataset};
use self::logistic::Logistic;
use self::mlp::Dense;
pub use self::options::{Model, Options};
use self::resume::Position;
use crate::Worker;

/// The examples of one round, over all workers.
const BATCH: usize = 128;

/// A model whose weights are on the servers.
trait Classifier {
    /// Pushes the gradient of these training rows, and returns the sum of their losses. The round
    /// has `examples` rows over all workers.
    fn learn(&self, rows: &[usize], examples: usize) -> Result<f64>;

    /// The keys that it pushes in each round.
    fn keys(&self) -> &[&str];

    /// The likeliest class of each of these test rows.
    fn classify(&self, rows: &[usize]) -> Result<Vec<usize>>;

    fn hash(&self, hasher: &mut Sha256) -> Result<()>;

    /// Fetches whatever weights it keeps between rounds.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }
}

/// The result of a training run.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    test_accuracy: f64,
    /// The mean over the last epoch. A worker that has joined after its end has none.
    train_loss: Option<f64>,
    rounds: u64,
    weights_sha256: String,
    epochs: u32,
    workers: u32,
    servers: u32,
    train_examples: usize,
    test_examples: usize,
    features: usize,
    classes: usize,
    seconds: f64,
}

/// Trains as one worker of the job. Every worker gets the same report, but for its time.
pub fn run(kv: &Worker, data: &Dataset, options: &Options) -> Result<Report> {
    let start = Instant::now();
    let agreed = Agreed::reach(kv, data, options)?;
    kv.set_compression(options.compression.read()?)?;
    let mut rng = ChaCha8Rng::seed_from_u64(options.seed);
    let rounds = u64::from(options.epochs) * data.train.len().div_ceil(BATCH) as u64;
    let model: Box<dyn Classifier> = match options.model {
        Model::Mlp => Box::new(Dense::start(kv, data, rounds, &mut rng)?),
        Model::Logistic => Box::new(Logistic::start(kv, data, options)?),
    };

    let resumed =
        if options.resume { Position::load(kv, &agreed.lasting())? } else { Position::default() };
    if resumed.rounds > rounds {
        invalid!(
            "the checkpoint is of round {}, but these --epochs end at {rounds}",
            resumed.rounds
        );
    }
    let first = kv.resume_round(model.keys())?;
    model.refresh()?;

    let bar = if kv.rank() == 0 { progress_bar(rounds) } else { ProgressBar::hidden() };
    // Every worker shuffles alike, and takes its own share of each batch.
    let mut order: Vec<_> = (0..data.train.len()).collect();
    let (mut train_loss, mut done) = (None, 0);
    for epoch in 1..=options.epochs {
        order.shuffle(&mut rng);
        // Of the examples that this worker knows of: a lost one takes its part of the loss with it.
        let (mut loss, mut counted, mut passed) = (0.0, 0, 0);
        for batch in order.chunks(BATCH) {
            (done, passed) = (done + 1, passed + batch.len());
            bar.inc(1);
            if done == resumed.rounds && done == first && kv.rank() == 0 {
                (loss, counted) = (resumed.loss, passed);
            }
            if done <= first {
                continue;
            }
            loss += model.learn(share(kv, batch), batch.len())?;
            counted += share(kv, batch).len();
            if options.checkpoint_every.is_some_and(|every| done % every == 0) {
                let [loss, counted] = sum_over_workers(kv, [loss, counted as f64])?;
                let loss = loss * (passed as f64 / counted.max(1.0));
                Position { rounds: done, loss, options: agreed.lasting() }.save(kv)?;
            }
        }
        if done < first {
            continue;
        }
        let [loss, counted] = sum_over_workers(kv, [loss, counted as f64])?;
        if counted == 0.0 {
            continue;
        }
        train_loss = Some(loss / counted);
        let message = format!("epoch {epoch}/{}, loss {:.4}", options.epochs, loss / counted);
        if kv.rank() == 0 && bar.is_hidden() {
            tracing::info!("{message}");
        }
        bar.set_message(message);
    }
    bar.finish_and_clear();

    let tests: Vec<_> = (0..data.test.len()).collect();
    let mut correct = 0;
    // If a worker may be missing, each takes them all.
    let own = if kv.survives_workers() { &tests } else { share(kv, &tests) };
    for batch in own.chunks(BATCH) {
        let guesses = model.classify(batch)?.into_iter().zip(batch);
        correct += guesses.filter(|&(guess, &row)| guess == data.test.label(row)).count();
    }
    let [correct, tested] = sum_over_workers(kv, [correct as f64, own.len() as f64])?;
    let mut hasher = Sha256::new();
    model.hash(&mut hasher)?;
    Ok(Report {
        test_accuracy: correct / tested,
        train_loss,
        rounds,
        weights_sha256: hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect(),
        epochs: options.epochs,
        workers: kv.num_workers(),
        servers: kv.num_servers(),
        train_examples: order.len(),
        test_examples: tests.len(),
        features: data.features,
        classes: data.classes,
        seconds: start.elapsed().as_secs_f64(),
    })
}

/// This worker's part of `examples`. It is empty if there are more workers than examples.
fn share<'a>(kv: &Worker, examples: &'a [usize]) -> &'a [usize] {
    let bound = |rank: u32| examples.len() * rank as usize / kv.num_workers() as usize;
    &examples[bound(kv.rank())..bound(kv.rank() + 1)]
}

fn sum_over_workers(kv: &Worker, values: [f64; 2]) -> Result<[f64; 2]> {
    let sums = kv.allreduce(&NDArray::from_slice(&values, &[2])?, Reduce::Sum)?.read::<f64>()?;
    Ok([sums[0], sums[1]])
}

/// It shows only on a terminal.
fn progress_bar(rounds: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} rounds, {eta} left  {msg}");
    ProgressBar::new(rounds).with_style(style.expect("the template is valid"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, seconds, workers, servers, test_accuracy, test_examples, .. } = self;
        writeln!(
            f,
            "trained {rounds} rounds in {seconds:.1} s (workers: {workers}, servers: {servers})"
        )?;
        writeln!(f, "test accuracy: {test_accuracy:.4} on {test_examples} examples")?;
        write!(f, "weights sha256: {}", self.weights_sha256)
    }
}
