//! The payloads of a scan, which goes through the rows of one bucket of a table.
//!
//! The order of a scan depends on the ids alone. So a scan can continue at another server, and
//! returns each row that exists throughout exactly once. All numbers are 8 bytes, little-endian.

use bytes::{Buf, BufMut, Bytes};

/// The payload of a scan request.
#[derive(Debug, Clone, Copy)]
pub struct Scan {
    /// 0 to start, and after that the cursor of the previous reply.
    pub cursor: u64,
    /// About how many rows the reply should have. With 0, the reply has only the counts.
    pub rows: u64,
}

/// The value of the reply to a [`Scan`].
#[derive(Debug, Clone)]
pub struct Scanned {
    /// The cursor for the next request, or [`Scan::END`] after the last row.
    pub cursor: u64,
    /// How many rows the bucket has in all.
    pub stored: u64,
    /// How many rounds the bucket has applied.
    pub rounds: u64,
    /// The rows that were found, with their ids.
    pub records: Bytes,
}

impl Scan {
    /// The cursor after the last row.
    pub const END: u64 = 1 << 32;

    /// Encodes this as a request's payload.
    pub fn encode(self) -> Bytes {
        [self.cursor, self.rows].map(u64::to_le_bytes).concat().into()
    }

    /// Decodes a request's payload. Returns `None` if it is too short.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { cursor: bytes.try_get_u64_le().ok()?, rows: bytes.try_get_u64_le().ok()? })
    }
}

impl Scanned {
    /// Encodes this as a reply's value.
    pub fn encode(self) -> Bytes {
        let mut bytes = [self.cursor, self.stored, self.rounds].map(u64::to_le_bytes).concat();
        bytes.put(self.records);
        bytes.into()
    }

    /// Decodes a reply's value. Returns `None` if it is too short.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut number = || bytes.try_get_u64_le().ok();
        Some(Self { cursor: number()?, stored: number()?, rounds: number()?, records: bytes })
    }
}
