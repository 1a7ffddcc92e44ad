//! The format of the payloads that workers write for each other, in gathers, bookmarks and notes:
//! one line of JSON, followed by raw bytes.

use bytes::Bytes;
use gradmill_common::{Error, Result};

/// Builds a payload from `head` as one line of JSON, followed by `rest`.
pub(super) fn encode(head: &impl serde::Serialize, rest: &[u8]) -> Result<Bytes> {
    let line = serde_json::to_vec(head).map_err(|error| Error::Protocol(error.to_string()))?;
    Ok([&line[..], b"\n", rest].concat().into())
}

/// Splits a payload that `encode` has built into its head and the rest.
pub(super) fn decode<T: serde::de::DeserializeOwned>(payload: &Bytes) -> Result<(T, Bytes)> {
    let end = payload.iter().position(|&byte| byte == b'\n').map_or(payload.len(), |at| at + 1);
    let head = serde_json::from_slice(&payload[..end]).map_err(|error| {
        Error::Protocol(format!("another worker's message is malformed: {error}"))
    })?;
    Ok((head, payload.slice(end..)))
}
