//! Optimizers as typed data.
//!
//! An [`Optimizer`] is what a user sets. For each push the worker turns it into plain [`Settings`],
//! which travel with the gradient. From the settings, the server computes the [`UpdateScalars`] of
//! one step, which a device then runs.

mod bounds;
mod exact_sum;
mod history;
mod optimizer;
mod resolve;
mod scalars;
mod schedule;
mod settings;

pub use self::bounds::safe_weights;
pub use self::exact_sum::ExactSum;
pub use self::history::{History, StateKind};
pub use self::optimizer::Optimizer;
pub use self::scalars::{Kernel, UpdateScalars};
pub use self::schedule::Schedule;
pub use self::settings::{Convention, Rule, Settings};
