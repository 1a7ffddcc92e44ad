//! The safe ways to queue work.
//!
//! Device memory outlives its work because an [`Allocation`](super::Allocation) waits before it is
//! freed, and [`Streams`](super::streams::Streams) orders the work on it. Host memory has no such
//! guard, so a function here either waits for its transfer or owns the memory until that is over.

#![allow(unsafe_code)]

use super::driver::{Command, Stream};
use super::{Gpu, Region};
use crate::Result;
use crate::storage::Block;

/// An upload that may still be under way. Dropping it waits for that, which costs nothing once the host
/// has waited for any work that follows from it.
#[derive(Default)]
pub struct Transfer {
    // The fields are dropped in this order.
    _queued: Option<Transfers>,
    _source: Option<Block>,
}

impl Transfer {
    /// Queues an upload of as much of `source` as `target` takes.
    pub(super) fn start(source: Block, target: Region<'_>) -> Result<Self> {
        let (gpu, bytes) = (target.gpu(), &source.bytes()?[..target.len()]);
        let command = Command::Upload {
            source: bytes.as_ptr(),
            target: target.address(),
            bytes: bytes.len(),
        };
        // SAFETY: the block's memory does not move with it, and is freed only after the wait.
        let mark = unsafe { gpu.submit(Stream::Upload, &[], &[target], [command])? };
        Ok(Self {
            _queued: Some(Transfers(Stream::Upload, vec![(gpu, mark)])),
            _source: Some(source),
        })
    }
}

impl std::fmt::Debug for Transfer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transfer")
    }
}

/// Uploads, and waits for that. Both sides of each have the same size.
pub(crate) fn upload(uploads: &[(&[u8], Region<'_>)]) -> Result<()> {
    let mut transfers = Transfers(Stream::Upload, Vec::new());
    for uploads in uploads.chunk_by(|a, b| a.1.context() == b.1.context()) {
        let (gpu, targets) =
            (uploads[0].1.gpu(), Vec::from_iter(uploads.iter().map(|each| each.1)));
        let commands = uploads.iter().map(|(source, target)| {
            assert_eq!(source.len(), target.len());
            Command::Upload {
                source: source.as_ptr(),
                target: target.address(),
                bytes: source.len(),
            }
        });
        // SAFETY: the sources stay borrowed until `transfers` has waited, even in a panic.
        transfers.1.push((gpu, unsafe { gpu.submit(Stream::Upload, &[], &targets, commands)? }));
    }
    transfers.wait()
}

/// Downloads, and waits for that. Both sides of each have the same size.
pub(crate) fn download(downloads: &mut [(Region<'_>, &mut [u8])]) -> Result<()> {
    let mut transfers = Transfers(Stream::Download, Vec::new());
    for downloads in downloads.chunk_by_mut(|a, b| a.0.context() == b.0.context()) {
        let sources = Vec::from_iter(downloads.iter().map(|each| each.0));
        let commands = downloads.iter_mut().map(|(source, target)| {
            assert_eq!(source.len(), target.len());
            let (bytes, target) = (target.len(), target.as_mut_ptr());
            Command::Download { source: source.address(), target, bytes }
        });
        let gpu = sources[0].gpu();
        // SAFETY: the targets stay borrowed until `transfers` has waited, even in a panic.
        transfers.1.push((gpu, unsafe { gpu.submit(Stream::Download, &sources, &[], commands)? }));
    }
    transfers.wait()
}

/// Queues a copy between two regions of one size on one device.
pub(crate) fn copy_within(source: Region<'_>, target: Region<'_>) -> Result<()> {
    assert_eq!((source.context(), source.len()), (target.context(), target.len()));
    let bytes = source.len();
    let command = Command::Copy { source: source.address(), target: target.address(), bytes };
    // SAFETY: the command stays within the two regions.
    unsafe { target.gpu().submit(Stream::Compute, &[source], &[target], [command]).map(drop) }
}

/// Queues filling a region with zeros.
pub(crate) fn zero(target: Region<'_>) -> Result<()> {
    let bytes = target.len();
    let command = (bytes > 0).then_some(Command::Zero { target: target.address(), bytes });
    // SAFETY: the command stays within the region.
    unsafe { target.gpu().submit(Stream::Compute, &[], &[target], command).map(drop) }
}

impl Gpu {
    /// Returns the mark of the work.
    ///
    /// # Safety
    /// The commands use no device memory but the regions named, which are on this device, and
    /// their host memory stays valid until the mark.
    pub(super) unsafe fn submit<'a>(
        &self,
        stream: Stream,
        reads: &[Region<'_>],
        writes: &[Region<'_>],
        commands: impl IntoIterator<Item = Command<'a>>,
    ) -> Result<u64> {
        let reads = Vec::from_iter(reads.iter().map(|region| region.fences()));
        let writes = Vec::from_iter(writes.iter().map(|region| region.fences()));
        // Made first, so that nothing can panic once some are queued.
        let commands = Vec::from_iter(commands);
        // SAFETY: the caller vouches for the memory, and `streams` for the order of work on it.
        let enqueue = |command| unsafe { self.driver.enqueue(stream, command) };
        self.check(
            self.streams
                .submit(stream, &reads, &writes, || commands.into_iter().try_for_each(enqueue)),
        )
    }
}

/// Transfers under way on one stream of each device. Dropping it waits for them.
struct Transfers(Stream, Vec<(&'static Gpu, u64)>);

impl Transfers {
    fn wait(&mut self) -> Result<()> {
        let waits = self.1.drain(..).map(|(gpu, mark)| gpu.check(gpu.streams.wait(self.0, mark)));
        waits.fold(Ok(()), Result::and)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        let _an_earlier_error_is_on_its_way = self.wait();
    }
}
