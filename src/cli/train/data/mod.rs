//! Labelled examples, from the files that users bring.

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

/// The perceptron's first layer is dense: at this many features it takes 256 MiB.
const MAX_DENSE_FEATURES: usize = 1 << 18;

/// More distinct labels than this are values to regress on, not classes.
const MAX_CLASSES: usize = 10_000;

/// Why data cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DataError {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("{}:{line}: {problem}", path.display())]
    Line { path: PathBuf, line: usize, problem: String },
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
    /// For each column, its index in the file.
    pub(super) ids: Vec<u64>,
    pub(super) train: Examples,
    pub(super) test: Examples,
}

#[derive(Debug, PartialEq)]
pub(super) struct Examples {
    labels: Vec<usize>,
    inputs: Inputs,
}

/// Kept as compact as in the file. Only a batch at a time is made dense.
#[derive(Debug, PartialEq)]
enum Inputs {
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
        let kind = path.metadata().map_err(DataError::io(path))?;
        if kind.is_dir() {
            idx::read(path)
        } else if kind.is_file() {
            libsvm::read(path, open(path)?, model)
        } else {
            Err(DataError::file(
                path,
                "every worker reads the data, so it must be a file or a folder",
            ))
        }
    }

    /// Tells this from other data, by its features, its labels and its first example.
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

    /// The columns of a row that are not zero, with their values.
    pub(super) fn entries(&self, row: usize, features: usize) -> Cow<'_, [(u32, f32)]> {
        match &self.inputs {
            Inputs::Sparse(sparse) => Cow::Borrowed(&sparse[row]),
            Inputs::Pixels(pixels) => {
                let lit = (0..)
                    .zip(&pixels[row * features..][..features])
                    .filter(|(_, pixel)| **pixel > 0);
                lit.map(|(column, &pixel)| (column, brightness(pixel))).collect()
            }
        }
    }

    /// The inputs and labels of these rows.
    pub(super) fn batch(&self, rows: &[usize], features: usize) -> (Array2<f32>, Vec<usize>) {
        let mut batch = Array2::zeros((rows.len(), features));
        for (mut dense, &row) in batch.rows_mut().into_iter().zip(rows) {
            match &self.inputs {
                Inputs::Pixels(pixels) => {
                    let pairs = dense.iter_mut().zip(&pixels[row * features..]);
                    pairs.for_each(|(input, &pixel)| *input = brightness(pixel));
                }
                Inputs::Sparse(sparse) => {
                    sparse[row].iter().for_each(|&(column, value)| dense[column as usize] = value)
                }
            }
        }
        (batch, rows.iter().map(|&row| self.labels[row]).collect())
    }
}

fn brightness(pixel: u8) -> f32 {
    f32::from(pixel) / 255.0
}

/// Opens a file, gzipped or not. Its name is no guide: browsers unpack a download and keep `.gz`.
fn open(path: &Path) -> Result<Box<dyn BufRead>, DataError> {
    let mut file = BufReader::new(File::open(path).map_err(DataError::io(path))?);
    let gzipped = file.fill_buf().map_err(DataError::io(path))?.starts_with(&[0x1f, 0x8b]);
    Ok(if gzipped { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) })
}
