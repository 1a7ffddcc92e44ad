//! The built-in trainer: a classifier, trained in synchronous rounds on the servers.

mod agreed;
mod data;
mod logistic;
mod mlp;
mod resume;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use gradmill_common::codec::Compression;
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
use self::resume::Position;
use crate::Worker;
use crate::compression_flags::CompressionFlags;

/// The examples of one round, over all workers.
const BATCH: usize = 128;

/// What to train.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Model {
    /// A perceptron with one hidden layer, by Adam
    Mlp,
    /// Logistic regression on an embedding table, by FTRL, for any number of sparse features
    Logistic,
}

/// A model whose weights are on the servers.
trait Classifier {
    /// Takes part in a round of `examples` over all workers with these training rows, and returns
    /// the sum of their losses.
    fn learn(&self, rows: &[usize], examples: usize) -> Result<f64>;

    /// Those that it pushes in each round.
    fn keys(&self) -> &[&str];

    /// The likeliest class of each of these test rows.
    fn classify(&self, rows: &[usize]) -> Result<Vec<usize>>;

    fn hash(&self, hasher: &mut Sha256) -> Result<()>;

    /// Fetches whatever weights it keeps between rounds.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }
}

/// What to train on, and for how long.
#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// A LIBSVM file, of which every fifth row is held out, or a folder in the MNIST layout.
    /// The default is built in: "Optical Recognition of Handwritten Digits" by E. Alpaydin and
    /// C. Kaynak (UCI, CC BY 4.0)
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The number of passes over the training examples
    #[arg(long, value_name = "E", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pub epochs: u32,
    /// Fixes the first weights and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// What to train
    #[arg(long, value_enum, default_value_t = Model::Mlp)]
    pub model: Model,
    /// For the logistic model: the L1 penalty, against the sum of all losses [default: 0]
    #[arg(long, value_name = "X", value_parser = penalty)]
    pub l1: Option<f64>,
    /// Its L2 penalty, which is 1/C in scikit-learn [default: 1]
    #[arg(long, value_name = "X", value_parser = penalty)]
    pub l2: Option<f64>,
    /// Save a checkpoint after every N rounds
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub checkpoint_every: Option<u64>,
    /// Go on from the latest checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
    #[command(flatten)]
    compression: CompressionFlags,
}

fn penalty(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..=1e9).contains(x)).ok_or("expected a number from 0 to 1e9")
}

impl Options {
    /// The command-line arguments that give these options.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let data = self
            .data
            .iter()
            .map(|path| OsString::from_iter(["--data=".as_ref(), path.as_os_str()]));
        let penalties = [("l1", self.l1), ("l2", self.l2)];
        let penalties =
            penalties.into_iter().filter_map(|(name, x)| Some(format!("--{name}={}", x?)));
        let model = format!("--model={:?}", self.model).to_lowercase();
        let others = [format!("--epochs={}", self.epochs), format!("--seed={}", self.seed), model];
        let every = self.checkpoint_every.map(|rounds| format!("--checkpoint-every={rounds}"));
        let others = others.into_iter().chain(every).chain(self.resume.then(|| "--resume".into()));
        data.chain(penalties.chain(others).chain(self.compression.to_arguments()).map(Into::into))
            .collect()
    }

    /// Refuses what the model would ignore.
    pub fn check(&self) -> Result<()> {
        if self.model != Model::Logistic && self.l1.or(self.l2).is_some() {
            invalid!("--l1 and --l2 are for --model logistic");
        }
        if self.compression.read()? != Compression::new() && self.model != Model::Mlp {
            invalid!("--push and --pull are for --model mlp, as rows are never compressed");
        }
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
