//! A worker of a gradmill job: the store that users call. This crate is internal: depend on `gradmill`
//! instead.
//!
//! A call passes three layers. [`Worker`] checks it and, if it must wait for its arrays, queues it on the
//! engine. [`client::Client`], a state machine, turns it into requests for buckets and sees them through.
//! The driver moves those to and from the servers.

pub mod client;
mod driver;
mod store;
mod threads;

pub use client::Delivery;
pub use store::{
    Arrays, Ids, InitOptions, KeyList, Keys, Loaded, Notes, Pending, TableOptions, Transfer, Worker,
};
pub use threads::{Busy, CallName};
