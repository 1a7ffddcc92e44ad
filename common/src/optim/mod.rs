//! Optimizers as typed data.
//!
//! An [`Optimizer`] is what a user sets. For each push the worker turns it into plain [`Settings`],
//! which travel with the gradient. From the settings, the server computes the scalars of one
//! [`Step`], which a device then runs.

mod exact_sum;
mod history;
mod optimizer;
mod reach;
mod resolve;
mod schedule;
mod settings;
mod step;

pub use self::exact_sum::ExactSum;
pub use self::history::{History, StateKind};
pub use self::optimizer::Optimizer;
pub use self::reach::safe_weights;
pub use self::schedule::Schedule;
pub use self::settings::{Convention, Rule, Settings};
pub use self::step::{Kernel, Step};
