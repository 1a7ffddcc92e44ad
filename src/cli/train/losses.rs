//! Accumulates the training loss over an epoch.

use gradmill_common::key::Reduce;
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Error, Result};

use crate::Worker;

/// A sum of losses, and the number of examples that it covers.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Losses {
    pub(super) sum: f64,
    pub(super) examples: f64,
}

impl Losses {
    pub(super) fn mean(self) -> f64 {
        self.sum / self.examples.max(1.0)
    }

    /// Returns the mean loss over all workers. If a worker is lost during the call, each remaining
    /// worker returns its own mean.
    pub(super) fn mean_over_workers(self, kv: &Worker) -> Result<f64> {
        match sum_over_workers(kv, [self.sum, self.examples]) {
            Err(Error::Collective { .. }) => Ok(self.mean()),
            sums => sums.map(|[sum, examples]| Self { sum, examples }.mean()),
        }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        [self.sum, self.examples].map(f64::to_le_bytes).concat()
    }

    /// Reverses [`to_bytes`](Self::to_bytes). Bytes that do not hold exactly two numbers give no
    /// losses.
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        match bytes.as_chunks().0 {
            &[sum, examples] => {
                Self { sum: f64::from_le_bytes(sum), examples: f64::from_le_bytes(examples) }
            }
            _ => Self::default(),
        }
    }
}

impl std::ops::Add for Losses {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, examples: self.examples + other.examples }
    }
}

pub(super) fn sum_over_workers<const N: usize>(kv: &Worker, values: [f64; N]) -> Result<[f64; N]> {
    let sums = kv.allreduce(&NDArray::from_slice(&values, &[N])?, Reduce::Sum)?.read::<f64>()?;
    Ok(std::array::from_fn(|index| sums[index]))
}
