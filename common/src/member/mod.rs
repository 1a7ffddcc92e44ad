//! A server's or worker's session with the scheduler.

mod health;
mod machine;
mod monitor;
mod session;

pub use self::health::Health;
pub use self::machine::{Action, Event, Member, Notice};
pub use self::monitor::Monitor;
pub use self::session::Session;
