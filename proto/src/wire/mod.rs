//! Helpers for the conversions of all messages. Everything that comes in is checked, and a
//! malformed message ends its stream with `INVALID_ARGUMENT`.

pub(crate) mod optimizer;
pub(crate) mod types;

use std::time::Duration;

use serde::{Serialize, Serializer};
use tonic::Status;

pub(crate) type Result<T> = std::result::Result<T, Status>;

pub(crate) fn malformed(problem: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("malformed message: {problem}"))
}

pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| malformed(format_args!("{name} is missing")))
}

/// Converts a field that must be present. `name` is for the error.
pub(crate) fn decode<W, T: TryFrom<W, Error = Status>>(field: Option<W>, name: &str) -> Result<T> {
    required(field, name)?.try_into()
}

pub(crate) fn decode_all<W, T: TryFrom<W, Error = Status>>(list: Vec<W>) -> Result<Vec<T>> {
    list.into_iter().map(T::try_from).collect()
}

pub(crate) fn encode_all<T, W: From<T>>(list: Vec<T>) -> Vec<W> {
    list.into_iter().map(W::from).collect()
}

pub(crate) fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Serializes a duration as a number of seconds.
pub(crate) fn seconds<S: Serializer>(
    duration: &Duration,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(serializer)
}

/// Panics, in the wildcard arm of a match on a `#[non_exhaustive]` enum of another crate. A peer
/// cannot cause this, because the value always comes from this process.
pub(crate) fn unlisted(value: impl std::fmt::Debug) -> ! {
    unreachable!("{value:?} has no form on the wire")
}
