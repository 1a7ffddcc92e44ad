//! A scan goes through one bucket of a table in an order that depends on the ids alone. So it can go on at
//! another server, and meets each row that stays exactly once. Numbers are 8 bytes, little-endian.

use bytes::{Buf, BufMut, Bytes};

/// The payload of a request.
#[derive(Debug, Clone, Copy)]
pub struct Scan {
    /// 0 at first, and then that of the last reply.
    pub cursor: u64,
    /// The reply has about so many rows. With 0 it has only the counts.
    pub rows: u64,
}

/// The value of its reply.
#[derive(Debug, Clone)]
pub struct Scanned {
    /// [`Scan::END`] after the last row.
    pub cursor: u64,
    /// How many rows the bucket has in all, and how many rounds it has applied.
    pub stored: u64,
    pub rounds: u64,
    pub records: Bytes,
}

impl Scan {
    pub const END: u64 = 1 << 32;

    pub fn encode(self) -> Bytes {
        [self.cursor, self.rows].map(u64::to_le_bytes).concat().into()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { cursor: bytes.try_get_u64_le().ok()?, rows: bytes.try_get_u64_le().ok()? })
    }
}

impl Scanned {
    pub fn encode(self) -> Bytes {
        let mut bytes = [self.cursor, self.stored, self.rounds].map(u64::to_le_bytes).concat();
        bytes.put(self.records);
        bytes.into()
    }

    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut number = || bytes.try_get_u64_le().ok();
        Some(Self { cursor: number()?, stored: number()?, rounds: number()?, records: bytes })
    }
}
