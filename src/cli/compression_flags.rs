//! The compression flags that `train` and `bench` share.

use gradmill_common::Result;
use gradmill_common::codec::{Codec, Compression};

/// The codecs for pushes and pulls.
#[derive(Debug, Clone, Copy, PartialEq, clap::Args)]
pub struct CompressionFlags {
    /// Compress gradients: fp16, bf16, int8, 2bit or 1bit
    #[arg(long, value_name = "CODEC")]
    push: Option<Codec>,
    /// Compress weights: fp16 or bf16
    #[arg(long, value_name = "CODEC")]
    pull: Option<Codec>,
    /// The threshold of the 2bit codec [default: 0.5]
    #[arg(long, value_name = "X")]
    threshold: Option<f64>,
}

impl CompressionFlags {
    /// Returns the compression that the flags ask for, or an error if the combination is invalid.
    pub fn read(self) -> Result<Compression> {
        let compression =
            Compression::new().push(self.push).pull(self.pull).threshold(self.threshold);
        compression.check().map(|()| compression)
    }

    /// Returns the command-line arguments that give these flags.
    pub(crate) fn to_arguments(self) -> impl Iterator<Item = String> {
        let push = self.push.map(|codec| format!("--push={codec}"));
        let pull = self.pull.map(|codec| format!("--pull={codec}"));
        let threshold = self.threshold.map(|threshold| format!("--threshold={threshold}"));
        [push, pull, threshold].into_iter().flatten()
    }
}
