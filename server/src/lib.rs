//! A server of a gradmill job: it holds buckets of the weights, collects each round's pushes, and
//! updates the weights. This crate is internal: depend on `gradmill` instead.
//!
//! Each of a server's threads runs one [`Server`], a state machine that decides what happens to the
//! buckets of its shards, and in which order. The state machine does no I/O and runs no kernel: it
//! hands out [`Work`] for each bucket's [`Store`]. The driver, which [`start`] creates, runs that
//! work and moves the messages.

mod bucket;
mod budget;
mod collective;
mod dense;
mod driver;
mod events;
mod guard;
mod hooks;
mod journal;
mod machine;
mod meter;
mod pending;
mod read_point;
mod replication;
mod resources;
mod save_task;
mod shard;
mod step;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod versions;
mod work;

pub use driver::start;
pub use events::{Action, Event, GraceTimer, ShardEvent};
pub use hooks::{CommandCall, HookError, Hooks, UpdateCall};
pub use machine::Server;
pub use resources::Pools;
pub use save_task::{Milestone, SaveTask, SavedBucket};
pub use store::Store;
pub use work::{Computed, Report, Work};
