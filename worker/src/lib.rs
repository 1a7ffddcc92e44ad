//! A worker of a gradmill job: the store that users call. This crate is internal: depend on
//! `gradmill` instead.
//!
//! A call passes through three layers. [`Worker`] checks it and, if it must wait for its arrays,
//! queues it on the engine. [`client::Client`], a state machine, turns it into requests for buckets
//! and tracks them until they are answered. The driver carries those requests and their replies to
//! and from the servers.

pub mod client;
mod driver;
mod store;
mod threads;

pub use client::Delivery;
pub use gradmill_proto::collective::{Reduction, Scalar, Terms};
pub use gradmill_proto::journal::Stage;
pub use gradmill_proto::step::Wish;
pub use store::{
    Arrays, CollectiveBuffers, Ended, Ending, Ids, InheritedState, InitOptions, Iteration, KeyList,
    Keys, Loaded, Loop, Missing, Parts, Pending, PulledRows, RowBatch, RowGradient, RowPlan,
    RowSums, Save, SaveState, Saving, Selection, Series, Step, StepWrite, Steps, TableOptions,
    Totals, Transfer, Worker,
};
pub use threads::{Busy, CallName};
