//! A server's or worker's session with the scheduler.
//!
//! [`Member`] is the state machine, and [`Session`] is its driver. [`Health`] keeps what the
//! scheduler has said about the other nodes, and [`Monitor`] keeps the node's own figures.

mod health;
mod machine;
mod monitor;
mod running;
mod session;

pub use self::health::Health;
pub use self::machine::{Action, Event, Member, Notice};
pub use self::monitor::Monitor;
pub use self::running::Running;
pub use self::session::Session;
