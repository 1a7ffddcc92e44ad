//! A worker of a gradmill job: the store that users call, the gateway for other languages, and the
//! built-in trainer and benchmarks. This crate is internal: depend on `gradmill` instead.
//!
//! A call passes three layers. [`Worker`] checks it and queues it on the engine, behind the work on
//! its arrays. [`client::Client`], a state machine, turns it into requests for buckets and sees
//! them through. The driver moves those to and from the servers.

pub mod bench;
pub mod client;
mod compression_flags;
mod driver;
pub mod gateway;
mod store;
mod threads;
pub mod train;

pub use client::Delivery;
pub use store::{
    Arrays, Ids, InitOptions, KeyList, Keys, Loaded, Notes, Pending, TableOptions, Transfer, Worker,
};
pub use threads::CallName;
