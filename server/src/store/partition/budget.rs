//! The memory of all tables of a share, and its limit.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use gradmill_common::device::Context;
use gradmill_common::storage::hints::{HUGE_PAGE_BYTES, prefer_huge_pages};
use gradmill_common::{Error, Result};
use parking_lot::Mutex;

/// Pages of this size share huge pages, which would be too coarse for a single partition.
pub(super) const PAGE_BYTES: usize = 64 << 10;

/// Address space, which takes memory only as it is used.
const REGION_BYTES: usize = 32 * HUGE_PAGE_BYTES;

#[derive(Debug)]
pub(crate) struct Budget {
    /// The server's, and this share's part of it.
    limit: usize,
    part: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    used: usize,
    /// What is left of the latest region.
    region: BytesMut,
    /// Pages that were given back. Their neighbours keep their regions alive.
    spare: Vec<BytesMut>,
}

impl Budget {
    pub(crate) fn new(limit: Option<usize>, shares: usize) -> Arc<Self> {
        let limit = limit.unwrap_or(usize::MAX);
        Arc::new(Self { limit, part: limit / shares, state: Mutex::default() })
    }

    /// A page of zeros.
    pub(super) fn take(&self, bytes: usize) -> Result<BytesMut> {
        let mut state = self.state.lock();
        if bytes > self.part - state.used {
            return Err(Error::MemoryLimit { bytes: self.limit });
        }
        let page = if bytes == PAGE_BYTES { state.standard_page()? } else { zeros(bytes)? };
        state.used += bytes;
        Ok(page)
    }

    pub(super) fn give_back(&self, page: BytesMut) {
        let mut state = self.state.lock();
        state.used -= page.len();
        state.spare.extend((page.len() == PAGE_BYTES).then_some(page));
    }
}

impl State {
    fn standard_page(&mut self) -> Result<BytesMut> {
        if let Some(mut page) = self.spare.pop() {
            page.fill(0);
            return Ok(page);
        }
        if self.region.len() < PAGE_BYTES {
            self.region = zeros(REGION_BYTES)?;
            prefer_huge_pages(&mut self.region);
            self.region.advance(self.region.as_ptr().align_offset(HUGE_PAGE_BYTES));
        }
        Ok(self.region.split_to(PAGE_BYTES))
    }
}

fn zeros(bytes: usize) -> Result<BytesMut> {
    let exhausted = |()| Error::OutOfMemory { bytes, context: Context::Cpu };
    Ok(Bytes::from(bytemuck::try_zeroed_vec::<u8>(bytes).map_err(exhausted)?).into())
}
