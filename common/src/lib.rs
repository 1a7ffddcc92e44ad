//! What the roles of gradmill share. This crate is internal: depend on `gradmill` instead.
//!
//! From the bottom up:
//!
//! - [`storage`], [`engine`] and [`ndarray`]: memory, the order of work on it, and tensors.
//! - [`optim`] and [`device`]: what an update is, and the kernels that carry it out.
//! - [`protocol`]: what nodes say to each other. [`net`] puts it on the wire.
//! - [`member`]: a server's or worker's session with the scheduler.

pub mod checkpoint;
pub mod codec;
pub mod config;
pub mod device;
pub mod dtype;
pub mod engine;
pub mod error;
pub mod key;
pub mod log;
pub mod member;
pub mod metrics;
pub mod ndarray;
pub mod net;
pub mod node;
pub mod optim;
pub mod protocol;
pub mod runs;
pub mod runtime;
pub mod storage;
pub mod table;

pub use error::{Error, Result};

/// The same cases on every run, and no file of past failures.
#[cfg(test)]
fn seeded_proptest() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
