//! What the conversions of all messages have in common. Whatever comes in is checked, and a malformed
//! message is an `INVALID_ARGUMENT` that ends its stream.

pub(crate) mod bucket;
pub(crate) mod optimizer;
pub(crate) mod types;

use std::time::Duration;

use tonic::Status;

pub(crate) type Result<T> = std::result::Result<T, Status>;

pub(crate) fn malformed(problem: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("malformed message: {problem}"))
}

pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| malformed(format_args!("{name} is missing")))
}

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

/// For the last arm of a match on an enum that users may not match exhaustively, and so neither may this
/// crate. The value is one of our own, and never a peer's.
pub(crate) fn unlisted(value: impl std::fmt::Debug) -> ! {
    unreachable!("{value:?} has no form on the wire")
}
