//! The flags with which `train` and `bench` compress.

use gradmill_common::Result;
use gradmill_common::codec::{Codec, Compression};

/// What pushes and pulls travel as.
#[derive(Debug, Clone, Copy, PartialEq, clap::Args)]
pub struct CompressionFlags {
    /// Compress gradients: fp16, bf16, int8, 2bit or 1bit
    #[arg(long, value_name = "CODEC")]
    push: Option<Codec>,
    /// Compress weights: fp16 or bf16
    #[arg(long, value_name = "CODEC")]
    pull: Option<Codec>,
    /// The step of 2bit [default: 0.5]
    #[arg(long, value_name = "X")]
    threshold: Option<f64>,
}

impl CompressionFlags {
    /// What they ask for, if that makes sense.
    pub fn read(self) -> Result<Compression> {
        let compression =
            Compression::new().push(self.push).pull(self.pull).threshold(self.threshold);
        compression.check().map(|()| compression)
    }

    pub(crate) fn to_arguments(self) -> impl Iterator<Item = String> {
        let push = self.push.map(|codec| format!("--push={codec}"));
        let pull = self.pull.map(|codec| format!("--pull={codec}"));
        push.into_iter().chain(pull).chain(self.threshold.map(|step| format!("--threshold={step}")))
    }
}
