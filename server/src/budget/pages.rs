//! Standard pages of zeros, cut from huge pages.
//!
//! The first write to fresh memory waits for the kernel to clear it, which on a virtual machine takes over a
//! millisecond for each megabyte. So while tables grow, a thread of the lowest priority does that ahead of them.

use std::sync::mpsc::{Receiver, sync_channel};

use bytes::{Buf, Bytes, BytesMut};
use gradmill_common::device::Context;
use gradmill_common::storage::hints::{HUGE_PAGE_BYTES, prefer_huge_pages};
use gradmill_common::{Error, Result};

/// Pages of this size share huge pages, which would be too coarse for a small table.
pub(crate) const PAGE_BYTES: usize = 64 << 10;

/// Address space, which takes memory only as it is used.
const REGION_BYTES: usize = 32 * HUGE_PAGE_BYTES;

/// So many huge pages are made ready ahead of their use, once so many have been used.
const HUGE_PAGES_AHEAD: usize = 6;

const LOWEST_PRIORITY: i32 = 19;

#[derive(Debug, Default)]
pub(super) struct Supply {
    /// Pages that were given back. Their neighbours keep their regions alive.
    pub(super) spare: Vec<BytesMut>,
    /// What is left of the latest huge page.
    rest: BytesMut,
    huge_pages_used: usize,
    /// Those that the thread has made ready, and others for when it has had no time.
    ready: Option<Receiver<BytesMut>>,
    untouched: HugePages,
}

/// What is left of the latest region.
#[derive(Debug, Default)]
struct HugePages(BytesMut);

impl Supply {
    pub(super) fn take(&mut self) -> Result<BytesMut> {
        if let Some(mut page) = self.spare.pop() {
            page.fill(0);
            return Ok(page);
        }
        if self.rest.is_empty() {
            let ready = self.ready.as_ref().and_then(|ready| ready.try_recv().ok());
            self.rest = ready.map_or_else(|| self.untouched.take(), Ok)?;
            self.huge_pages_used += 1;
            if self.huge_pages_used == HUGE_PAGES_AHEAD {
                self.ready = Some(start_touching());
            }
        }
        Ok(self.rest.split_to(PAGE_BYTES))
    }
}

impl HugePages {
    fn take(&mut self) -> Result<BytesMut> {
        if self.0.len() < HUGE_PAGE_BYTES {
            self.0 = zeros(REGION_BYTES)?;
            prefer_huge_pages(&mut self.0);
            self.0.advance(self.0.as_ptr().align_offset(HUGE_PAGE_BYTES));
        }
        Ok(self.0.split_to(HUGE_PAGE_BYTES))
    }
}

/// The thread ends with the receiver.
fn start_touching() -> Receiver<BytesMut> {
    let (sender, receiver) = sync_channel(HUGE_PAGES_AHEAD - 1);
    let touch = move || {
        let _unsupported = rustix::process::nice(LOWEST_PRIORITY);
        let mut pages = HugePages::default();
        while let Ok(mut page) = pages.take() {
            // The kernel may have given it small pages.
            for small in page.chunks_mut(rustix::param::page_size()) {
                small[0] = std::hint::black_box(0);
            }
            if sender.send(page).is_err() {
                return;
            }
        }
    };
    let _only_slower = std::thread::Builder::new().name("gm-pages".into()).spawn(touch);
    receiver
}

pub(super) fn zeros(bytes: usize) -> Result<BytesMut> {
    let exhausted = |()| Error::OutOfMemory { bytes, context: Context::Cpu };
    Ok(Bytes::from(bytemuck::try_zeroed_vec::<u8>(bytes).map_err(exhausted)?).into())
}
