//! Conversions between the generated wire types and [`protocol`](crate::protocol). Whatever comes
//! in is checked here, and a malformed message is an `INVALID_ARGUMENT` that ends its stream.

mod control;
mod data;
mod job;
mod log;
mod optimizer;
mod status;
mod types;

use std::time::Duration;

use tonic::Status;

pub use self::control::encode_to_scheduler;
pub use self::data::{
    Opening, decode_opening, decode_replies, decode_requests, encode_replies, encode_requests,
};

type Result<T> = std::result::Result<T, Status>;

fn malformed(problem: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("malformed message: {problem}"))
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| malformed(format_args!("{name} is missing")))
}

fn decode<W, T: TryFrom<W, Error = Status>>(field: Option<W>, name: &str) -> Result<T> {
    required(field, name)?.try_into()
}

fn decode_all<W, T: TryFrom<W, Error = Status>>(list: Vec<W>) -> Result<Vec<T>> {
    list.into_iter().map(T::try_from).collect()
}

fn encode_all<T, W: From<T>>(list: Vec<T>) -> Vec<W> {
    list.into_iter().map(W::from).collect()
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
