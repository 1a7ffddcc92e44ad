//! Reads labelled examples from a user's files.

mod idx;
mod libsvm;

use std::borrow::Cow;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use ndarray::Array2;

use super::Model;

/// The most features that the perceptron accepts. Its first layer is dense, and takes 256 MiB at
/// this size.
const MAX_DENSE_FEATURES: usize = 1 << 18;

/// The most distinct labels that a file may have. With more, the labels are probably targets for
/// regression and not classes.
const MAX_CLASSES: usize = 10_000;

/// The reason why a data set cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DataError {
    /// A file or folder cannot be read.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The error from reading it.
        source: io::Error,
    },
    /// A file or folder is unusable as a whole.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// One line of a text file is unusable.
    #[error("{}:{line}: {problem}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// The line's number, counted from 1.
        line: usize,
        /// What is wrong with the line.
        problem: String,
    },
}

impl DataError {
    fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { path: path.into(), source }
    }

    fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.into(), problem: problem.into() }
    }
}

/// Training and test examples, with features scaled to at most 1 and classes counted from 0.
#[derive(Debug, PartialEq)]
pub struct Dataset {
    pub(super) features: usize,
    pub(super) classes: usize,
    /// For each column, the index that its feature has in the file.
    pub(super) ids: Vec<u64>,
    pub(super) train: Examples,
    pub(super) test: Examples,
}

#[derive(Debug, PartialEq)]
pub(super) struct Examples {
    labels: Vec<usize>,
    inputs: Inputs,
}

/// The inputs of the examples, kept as compact as they are in the file. Only one batch at a time is
/// made dense.
#[derive(Debug, PartialEq)]
enum Inputs {
    /// The pixels of all images, one image after another.
    Pixels(Vec<u8>),
    /// Each row's columns and values.
    Sparse(Vec<Vec<(u32, f32)>>),
}

impl Dataset {
    /// Reads a folder in the MNIST layout, a LIBSVM file or, with `None`, the built-in digits.
    pub fn load(path: Option<&Path>, model: Model) -> Result<Self, DataError> {
        let Some(path) = path else {
            return libsvm::read(
                Path::new("digits"),
                &include_bytes!("../../../../data/digits.libsvm")[..],
                model,
            );
        };
        let metadata = path.metadata().map_err(DataError::io(path))?;
        if metadata.is_dir() {
            idx::read(path)
        } else if metadata.is_file() {
            libsvm::read(path, open(path)?, model)
        } else {
            Err(DataError::file(
                path,
                "every worker reads the data, so it must be a file or a folder",
            ))
        }
    }

    /// Returns a hash of the features, the labels and the first example, which tells this data set
    /// from others.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.train.labels, &self.test.labels, &self.ids).hash(&mut hasher);
        for (column, value) in self.train.entries(0, self.features).iter() {
            (column, value.to_bits()).hash(&mut hasher);
        }
        hasher.finish()
    }
}

impl Examples {
    pub(super) fn len(&self) -> usize {
        self.labels.len()
    }

    pub(super) fn label(&self, row: usize) -> usize {
        self.labels[row]
    }

    /// Returns the nonzero columns of a row, with their values.
    pub(super) fn entries(&self, row: usize, features: usize) -> Cow<'_, [(u32, f32)]> {
        match &self.inputs {
            Inputs::Sparse(sparse) => Cow::Borrowed(&sparse[row]),
            Inputs::Pixels(pixels) => {
                let nonzero = (0..)
                    .zip(&pixels[row * features..][..features])
                    .filter(|(_, pixel)| **pixel > 0);
                nonzero.map(|(column, &pixel)| (column, brightness(pixel))).collect()
            }
        }
    }

    /// Returns the inputs of these rows as a dense matrix, and their labels.
    pub(super) fn batch(&self, rows: &[usize], features: usize) -> (Array2<f32>, Vec<usize>) {
        let mut batch = Array2::zeros((rows.len(), features));
        for (mut dense, &row) in batch.rows_mut().into_iter().zip(rows) {
            match &self.inputs {
                Inputs::Pixels(pixels) => {
                    for (input, &pixel) in dense.iter_mut().zip(&pixels[row * features..]) {
                        *input = brightness(pixel);
                    }
                }
                Inputs::Sparse(sparse) => {
                    for &(column, value) in &sparse[row] {
                        dense[column as usize] = value;
                    }
                }
            }
        }
        (batch, rows.iter().map(|&row| self.labels[row]).collect())
    }
}

fn brightness(pixel: u8) -> f32 {
    f32::from(pixel) / 255.0
}

/// Opens a file, and decompresses it if it is gzipped. The content decides and not the name,
/// because browsers may unpack a download and keep its `.gz`.
fn open(path: &Path) -> Result<Box<dyn BufRead>, DataError> {
    let mut file = BufReader::new(File::open(path).map_err(DataError::io(path))?);
    let gzipped = file.fill_buf().map_err(DataError::io(path))?.starts_with(&[0x1f, 0x8b]);
    Ok(if gzipped { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) })
}
