//! The code that gradmill's roles share, apart from networking. This crate is internal: depend on
//! `gradmill` instead.
//!
//! The modules, from the lowest layer up:
//!
//! - [`dtype`], `simd` and [`codec`]: element types, vectorized loops and compression.
//! - `context`, [`node`], [`table`] and [`key`]: the devices, processes, embedding tables and keys
//!   of a job. [`initial_rows`] computes the rows that a table has not stored.
//! - [`error`]: the errors, which carry values of all those types. The types therefore have their
//!   fallible methods in `parse` and [`validate`].
//! - `gpu` and [`storage`]: the drivers of GPUs, and pooled memory.
//! - [`optim`] and [`device`]: optimizers, and the back ends that run kernels.
//! - [`engine`] and [`ndarray`]: the order of work on memory, and tensors.

pub mod blocking;
pub mod byte_ranges;
pub mod codec;
mod context;
pub mod device;
pub mod dtype;
pub mod engine;
pub mod error;
mod gpu;
pub mod initial_rows;
pub mod key;
pub mod liveness;
pub mod ndarray;
pub mod node;
pub mod optim;
mod parse;
mod simd;
pub mod storage;
pub mod table;
pub mod validate;

pub use error::{Error, Result};

/// Returns a proptest configuration that tries the same cases on every run, and writes no file of
/// past failures.
#[cfg(test)]
fn seeded_proptest() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
