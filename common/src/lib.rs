//! What the roles of gradmill share, short of the network. This crate is internal: depend on `gradmill`
//! instead.
//!
//! From the bottom up:
//!
//! - [`storage`], [`engine`] and [`ndarray`]: memory, the order of work on it, and tensors.
//! - [`optim`], [`codec`] and [`device`]: what an update is, and the kernels that carry it out.
//! - [`key`], [`table`] and [`node`]: what a job consists of.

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

/// The same cases on every run, and no file of past failures.
#[cfg(test)]
fn seeded_proptest() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
