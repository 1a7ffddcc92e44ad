//! Supplies tables with zeroed pages of a standard size, which it cuts from huge pages.
//!
//! The first write to fresh memory waits for the kernel to clear it, which on a virtual machine
//! takes over a millisecond for each megabyte. So while tables grow, a thread of the lowest
//! priority touches huge pages before they are needed.

use std::sync::mpsc::{Receiver, sync_channel};

use bytes::{Buf, Bytes, BytesMut};
use gradmill_common::device::Context;
use gradmill_common::storage::hints::{HUGE_PAGE_BYTES, prefer_huge_pages};
use gradmill_common::{Error, Result};

/// The size of a standard page. Many of them share one huge page, which by itself would be too
/// coarse for a small table.
pub(crate) const PAGE_BYTES: usize = 64 << 10;

/// How much address space is allocated at once. It takes memory only as it is used.
const REGION_BYTES: usize = 32 * HUGE_PAGE_BYTES;

/// How many huge pages the thread keeps ready. It starts only once this many have been used, so
/// that a server with small tables has no such thread.
const HUGE_PAGES_AHEAD: usize = 6;

const LOWEST_PRIORITY: i32 = 19;

#[derive(Debug, Default)]
pub(super) struct PageSupply {
    /// Pages that were given back, for reuse. Dropping them would free nothing, because their
    /// neighbours keep their regions alive.
    pub(super) spare: Vec<BytesMut>,
    /// What is left of the latest huge page.
    rest: BytesMut,
    huge_pages_used: usize,
    /// The huge pages that the thread has touched, once it has been started.
    ready: Option<Receiver<BytesMut>>,
    /// The source of huge pages when the thread has none ready.
    untouched: HugePages,
}

/// Cuts aligned huge pages from regions, and holds what is left of the latest region.
#[derive(Debug, Default)]
struct HugePages(BytesMut);

impl PageSupply {
    pub(super) fn take(&mut self) -> Result<BytesMut> {
        if let Some(mut page) = self.spare.pop() {
            page.fill(0);
            return Ok(page);
        }
        if self.rest.is_empty() {
            let ready = self.ready.as_ref().and_then(|ready| ready.try_recv().ok());
            self.rest = match ready {
                Some(page) => page,
                None => self.untouched.take()?,
            };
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

/// Starts the thread that touches huge pages ahead of their use. The thread ends when the receiver
/// is dropped.
fn start_touching() -> Receiver<BytesMut> {
    let (sender, receiver) = sync_channel(HUGE_PAGES_AHEAD - 1);
    let touch = move || {
        // The thread still does its job where its priority cannot be lowered.
        let _ = rustix::process::nice(LOWEST_PRIORITY);
        let mut pages = HugePages::default();
        while let Ok(mut page) = pages.take() {
            // Touch every small page, as the kernel may not have granted a huge one.
            for small in page.chunks_mut(rustix::param::page_size()) {
                small[0] = std::hint::black_box(0);
            }
            if sender.send(page).is_err() {
                return;
            }
        }
    };
    // If the thread cannot be started, `PageSupply::take` uses untouched pages, which is only
    // slower.
    let _ = std::thread::Builder::new().name("gm-pages".into()).spawn(touch);
    receiver
}

/// Allocates `bytes` zeros, and returns an error instead of aborting if there is no memory.
pub(super) fn zeros(bytes: usize) -> Result<BytesMut> {
    let exhausted = |()| Error::OutOfMemory { bytes, context: Context::Cpu };
    Ok(Bytes::from(bytemuck::try_zeroed_vec::<u8>(bytes).map_err(exhausted)?).into())
}
