//! What nodes say to each other, as the state machines see it.
//!
//! The `.proto` files are the reference for these messages, and their comments are not repeated
//! here. The types differ from the generated ones in that a value has been checked.
#![allow(missing_docs)]

pub mod checkpoint;
pub mod control;
pub mod data;
pub mod job;
pub mod log;
pub mod magnitude;
pub mod status;
