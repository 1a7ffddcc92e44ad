//! The state of steps, whose protocol `step.proto` describes.
//!
//! A shard has a [`Series`] for each loop or optimizer, and a bucket has a [`Gathering`] for each
//! attempt that has touched it. `shard::steps` and `bucket::steps` act on them.

mod gathering;
mod parts;
mod series;
pub(crate) mod work;

pub(crate) use self::gathering::{Gathering, Source};
pub(crate) use self::series::{Attempt, Member, Roster, Series, Stage, WaitingPull, roster_hash};
