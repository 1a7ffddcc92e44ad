//! The code that gradmill's roles share, apart from networking. This crate is internal: depend on
//! `gradmill` instead.
//!
//! The modules, from the lowest layer up:
//!
//! - [`storage`], [`engine`] and [`ndarray`]: memory, the order of work on it, and tensors.
//! - [`optim`], [`codec`] and [`device`]: optimizers, compression, and the kernels that run them.
//! - [`key`], [`table`] and [`node`]: the keys, embedding tables and processes of a job.

pub mod blocking;
pub mod codec;
pub mod device;
pub mod dtype;
pub mod engine;
pub mod error;
pub mod key;
pub mod liveness;
pub mod ndarray;
pub mod node;
pub mod optim;
pub mod runs;
pub mod storage;
pub mod table;

pub use error::{Error, Result};

/// Returns a proptest configuration that tries the same cases on every run, and writes no file of
/// past failures.
#[cfg(test)]
fn seeded_proptest() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
