//! Where checkpoints are kept.

use std::fmt;
use std::path::PathBuf;

use object_store::path::Path;

/// The value of `GRADMILL_CHECKPOINT_DIR`.
#[derive(Debug, Clone)]
pub enum Location {
    /// A folder in the file system.
    Local(PathBuf),
    /// A prefix in an S3 bucket.
    S3 {
        /// The bucket's name.
        bucket: String,
        /// The prefix of all files, which may be empty.
        prefix: Path,
    },
}

impl Location {
    /// Parses a path or an `s3://` URL. The error says what was expected.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "a folder, or a URL such as s3://bucket/prefix";
        let Some((scheme, rest)) = text.split_once("://") else {
            return Ok(Self::Local(text.into()));
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |each: u8| each.is_ascii_alphanumeric() || b".-_".contains(&each);
        match (scheme, Path::parse(prefix)) {
            ("s3", Ok(prefix)) if !bucket.is_empty() && bucket.bytes().all(is_plain) => {
                Ok(Self::S3 { bucket: bucket.into(), prefix })
            }
            _ => Err(EXPECTED),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}
