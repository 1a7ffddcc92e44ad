//! The flags of `gradmill train`.

use std::ffi::OsString;
use std::path::PathBuf;

use gradmill_common::codec::Compression;
use gradmill_common::{Result, invalid};

use crate::cli::compression_flags::CompressionFlags;

/// What to train.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Model {
    /// A perceptron with one hidden layer, trained by Adam
    Mlp,
    /// Logistic regression on an embedding table, trained by FTRL, for any number of sparse
    /// features
    Logistic,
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
    /// The seed for the initial weights and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// What to train
    #[arg(long, value_enum, default_value_t = Model::Mlp)]
    pub model: Model,
    /// For the logistic model: the L1 penalty, relative to the sum of all losses [default: 0]
    #[arg(long, value_name = "X", value_parser = parse_penalty)]
    pub l1: Option<f64>,
    /// For the logistic model: the L2 penalty, which is 1/C in scikit-learn [default: 1]
    #[arg(long, value_name = "X", value_parser = parse_penalty)]
    pub l2: Option<f64>,
    /// Split each batch into P parts, which the workers share. The weights then do not depend on
    /// how many workers there are, or on which of them are lost
    #[arg(long, value_name = "P", value_parser = clap::value_parser!(u32).range(1..=super::BATCH as i64))]
    pub parts: Option<u32>,
    /// Save a checkpoint after every N rounds
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub checkpoint_every: Option<u64>,
    /// Resume from the latest checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
    #[command(flatten)]
    pub(super) compression: CompressionFlags,
}

fn parse_penalty(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..=1e9).contains(x)).ok_or("expected a number from 0 to 1e9")
}

impl Options {
    /// Returns the command-line arguments that give these options.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::new();
        if let Some(path) = &self.data {
            arguments.push(OsString::from_iter(["--data=".as_ref(), path.as_os_str()]));
        }
        let flags = [
            self.l1.map(|l1| format!("--l1={l1}")),
            self.l2.map(|l2| format!("--l2={l2}")),
            Some(format!("--epochs={}", self.epochs)),
            Some(format!("--seed={}", self.seed)),
            Some(format!("--model={:?}", self.model).to_lowercase()),
            self.parts.map(|parts| format!("--parts={parts}")),
            self.checkpoint_every.map(|rounds| format!("--checkpoint-every={rounds}")),
            self.resume.then(|| "--resume".into()),
        ];
        arguments.extend(flags.into_iter().flatten().map(OsString::from));
        arguments.extend(self.compression.to_arguments().map(OsString::from));
        arguments
    }

    /// Refuses options that the chosen model would ignore.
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
