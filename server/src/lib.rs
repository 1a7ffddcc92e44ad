//! A server of a gradmill job: it holds slices of the weights, collects each round's pushes, and
//! updates. This crate is internal: depend on `gradmill` instead.
//!
//! [`Server`] is a state machine that decides what happens to each slice, and in which order. It
//! touches no tensor: it hands [`Job`]s to each slice's [`Store`], which [`start`] runs on the
//! engine. Its slices form one share or, with replicas, two: its own, and the backup of another's.

mod checkpoint;
mod compute;
mod exchange;
mod gather;
mod hooks;
mod machine;
mod meter;
mod round;
mod service;
mod share;
mod slice;
mod station;
mod store;
#[cfg(test)]
mod tests;

pub use hooks::{CommandCall, HookError, Hooks, UpdateCall};
pub use machine::{Event, Server};
pub use service::start;
pub use share::{Action, ShareEvent};
pub use store::{Computed, Job, Report, Store};
