//! The state of steps, whose protocol `step.proto` describes.
//!
//! A shard has a [`Series`] for each loop or optimizer, and a bucket has a [`Gathering`] for each
//! attempt that has touched it. `shard::steps` and `bucket::steps` act on them.

mod gathering;
mod parts;
mod roster;
mod series;

pub(crate) use self::gathering::Gathering;
pub(crate) use self::parts::ArrivedParts;
pub(crate) use self::roster::{Roster, roster_hash};
pub(crate) use self::series::{Attempt, Contributor, Series, Stage, WaitingPull};
