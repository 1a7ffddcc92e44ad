//! The scheduler of a gradmill job. It assigns ranks, watches the nodes' liveness, runs barriers,
//! registers keys, and decides which servers hold each shard. No gradient passes through it. This
//! crate is internal: depend on `gradmill` instead.
//!
//! [`Scheduler`] is a state machine that owns no socket and no clock, and [`start`] drives it.

mod barrier;
mod dashboard;
mod machine;
mod placement;
mod registry;
mod roster;
mod service;
mod shards;
#[cfg(test)]
mod tests;

pub use machine::{Action, Event, Scheduler};
pub use roster::Link;
pub use service::start;
