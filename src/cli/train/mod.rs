//! The built-in trainer: a classifier, trained in synchronous steps on the servers.

mod agreed;
mod data;
mod logistic;
mod losses;
mod mlp;
mod options;
mod resume;

use std::cell::RefCell;
use std::fmt;
use std::time::Instant;

use gradmill_common::{Result, invalid};
use indicatif::{ProgressBar, ProgressStyle};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::agreed::AgreedOptions;
pub use self::data::{DataError, Dataset};
use self::logistic::Logistic;
use self::losses::{Losses, sum_over_workers};
use self::mlp::MlpClassifier;
pub use self::options::{Model, Options};
use self::resume::ResumePoint;
use crate::{Step, Worker};

/// The number of examples in one round, over all workers.
const BATCH: usize = 128;

/// A model whose weights are on the servers.
trait Classifier {
    /// Pushes the gradient of these training rows, and returns the sum of their losses.
    /// `batch_size` is the number of rows in the round, over all workers.
    fn learn(&self, rows: &[usize], batch_size: usize) -> Result<f64>;

    /// Returns the most likely class of each of these test rows.
    fn classify(&self, rows: &[usize]) -> Result<Vec<usize>>;

    /// Feeds all of the model's weights to `hasher`.
    fn hash(&self, hasher: &mut Sha256) -> Result<()>;

    /// Pulls the current weights, for a model that keeps a local copy of them.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }
}

/// The result of a training run.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    test_accuracy: f64,
    /// The mean loss over the last epoch. A worker that joined after the end of that epoch has
    /// none.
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

/// Trains as one worker of the job. Every worker gets the same report, except for the elapsed time.
pub fn run(kv: &Worker, data: &Dataset, options: &Options) -> Result<Report> {
    let start = Instant::now();
    if kv.may_gain_workers() && options.parts.is_none() {
        invalid!("in a job that may gain workers, give --parts, so that they can share each batch");
    }
    let agreed = AgreedOptions::check(kv, data, options)?;
    kv.set_compression(options.compression.read()?)?;
    let mut rng = ChaCha8Rng::seed_from_u64(options.seed);
    let rounds_per_epoch = data.train.len().div_ceil(BATCH) as u64;
    let rounds = u64::from(options.epochs) * rounds_per_epoch;
    let model: Box<dyn Classifier> = match options.model {
        Model::Mlp => Box::new(MlpClassifier::start(kv, data, rounds, &mut rng)?),
        Model::Logistic => Box::new(Logistic::start(kv, data, options)?),
    };

    let resumed = if options.resume {
        ResumePoint::load(kv, &agreed.for_checkpoint())?
    } else {
        ResumePoint::default()
    };
    if resumed.rounds > rounds {
        invalid!(
            "the checkpoint is of round {}, but these --epochs end at {rounds}",
            resumed.rounds
        );
    }
    kv.count_steps_from(resumed.rounds)?;

    let bar = if kv.rank() == 0 { progress_bar(rounds) } else { ProgressBar::hidden() };
    // Every worker has the same seed, and so shuffles the examples into the same order.
    let mut order: Vec<_> = (0..data.train.len()).collect();
    let mut train_loss = None;
    let mut shuffles = 0;
    // With parts, every worker knows the losses of the whole batch. Otherwise it knows only its
    // own.
    let has_all_losses = options.parts.is_some();
    let examples_done = (resumed.rounds % rounds_per_epoch) as usize * BATCH;
    let mut losses = Losses::default();
    if examples_done > 0 && (has_all_losses || kv.rank() == 0) {
        losses = Losses { sum: resumed.loss, examples: examples_done as f64 };
    }
    // The losses are the loop's state, so that a worker that joins later gets them too.
    let state = RefCell::new(losses.to_bytes());
    let mut steps = kv.steps(rounds).state(&state);
    if let Some(parts) = options.parts {
        steps = steps.parts(parts);
    }
    for step in steps {
        let step = step?;
        let epoch = step.number() / rounds_per_epoch + 1;
        let batch_index = (step.number() % rounds_per_epoch) as usize;
        // Each epoch has one shuffle. A worker that starts late repeats those that it has missed.
        for _ in shuffles..epoch {
            order.shuffle(&mut rng);
        }
        shuffles = epoch;
        let rounds_done = step.number() + 1;
        let examples_done = order.len().min((batch_index + 1) * BATCH);
        let batch = &order[batch_index * BATCH..examples_done];
        model.refresh()?;
        losses =
            Losses::from_bytes(&state.borrow()) + learn(kv, &*model, step, batch, options.parts)?;
        step.commit()?;
        bar.set_position(rounds_done);

        let mean = || if has_all_losses { Ok(losses.mean()) } else { losses.mean_over_workers(kv) };
        if options.checkpoint_every.is_some_and(|every| rounds_done % every == 0) {
            ResumePoint {
                rounds: rounds_done,
                loss: mean()? * examples_done as f64,
                options: agreed.for_checkpoint(),
            }
            .save(kv)?;
        }
        if examples_done == order.len() {
            let loss = *train_loss.insert(mean()?);
            let message = format!("epoch {epoch}/{}, loss {loss:.4}", options.epochs);
            if kv.rank() == 0 && bar.is_hidden() {
                tracing::info!("{message}");
            }
            bar.set_message(message);
            losses = Losses::default();
        }
        state.replace(losses.to_bytes());
    }
    bar.finish_and_clear();
    if resumed.rounds == rounds {
        train_loss = Some(resumed.loss / order.len() as f64);
    }

    model.refresh()?;
    let tests: Vec<_> = (0..data.test.len()).collect();
    let mut correct = 0.0;
    // If the job may have lost a worker, each worker evaluates all test examples instead of a
    // share.
    let evaluates_all = kv.survives_worker_loss();
    let own = if evaluates_all { &tests } else { share(&tests, kv.rank(), kv.num_workers()) };
    for batch in own.chunks(BATCH) {
        let guesses = model.classify(batch)?.into_iter().zip(batch);
        correct += guesses.filter(|&(guess, &row)| guess == data.test.label(row)).count() as f64;
    }
    if !evaluates_all {
        [correct] = sum_over_workers(kv, [correct])?;
    }
    let mut hasher = Sha256::new();
    model.hash(&mut hasher)?;
    Ok(Report {
        test_accuracy: correct / tests.len() as f64,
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

/// Pushes the gradient of this worker's share of a batch. Returns the losses of that share or, with
/// parts, of the whole batch.
fn learn(
    kv: &Worker,
    model: &dyn Classifier,
    step: Step<'_>,
    batch: &[usize],
    parts: Option<u32>,
) -> Result<Losses> {
    let Some(parts) = parts else {
        let own = share(batch, kv.rank(), kv.num_workers());
        return Ok(Losses { sum: model.learn(own, batch.len())?, examples: own.len() as f64 });
    };
    for part in step.parts() {
        step.add("loss", model.learn(share(batch, part?, parts), batch.len())?)?;
    }
    Ok(Losses { sum: step.totals()?.values().sum(), examples: batch.len() as f64 })
}

/// Splits `examples` into `shares` nearly equal shares, and returns the one at `index`. A share may
/// be empty if there are more shares than examples.
fn share(examples: &[usize], index: u32, shares: u32) -> &[usize] {
    let bound = |index: u32| examples.len() * index as usize / shares as usize;
    &examples[bound(index)..bound(index + 1)]
}

/// Returns a progress bar, which is drawn only on a terminal.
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
