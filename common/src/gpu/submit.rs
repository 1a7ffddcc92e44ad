//! Safe functions that queue work on a GPU.
//!
//! Device memory outlives its work because an [`Allocation`](super::Allocation) waits before it is
//! freed, and [`Streams`](super::streams::Streams) orders the work on it. Host memory has no such
//! guard, so each safe function here waits for its transfer.

#![allow(unsafe_code)]

use super::driver::{Command, Stream};
use super::{Gpu, Region};
use crate::Result;

/// Uploads each source to its target, which has the same size, and waits for all the uploads.
pub(crate) fn upload(uploads: &[(&[u8], Region<'_>)]) -> Result<()> {
    let mut transfers = PendingTransfers { stream: Stream::Upload, marks: Vec::new() };
    for uploads in uploads.chunk_by(|a, b| a.1.context() == b.1.context()) {
        let gpu = uploads[0].1.gpu();
        let targets = Vec::from_iter(uploads.iter().map(|each| each.1));
        let commands = uploads.iter().map(|(source, target)| {
            assert_eq!(source.len(), target.len());
            Command::Upload {
                source: source.as_ptr(),
                target: target.address(),
                bytes: source.len(),
            }
        });
        // SAFETY: the sources stay borrowed until `transfers` has waited, even in a panic.
        let mark = unsafe { gpu.submit(Stream::Upload, &[], &targets, commands)? };
        transfers.marks.push((gpu, mark));
    }
    transfers.wait()
}

/// Downloads each source to its target, which has the same size, and waits for all the downloads.
pub(crate) fn download(downloads: &mut [(Region<'_>, &mut [u8])]) -> Result<()> {
    let mut transfers = PendingTransfers { stream: Stream::Download, marks: Vec::new() };
    for downloads in downloads.chunk_by_mut(|a, b| a.0.context() == b.0.context()) {
        let sources = Vec::from_iter(downloads.iter().map(|each| each.0));
        let commands = downloads.iter_mut().map(|(source, target)| {
            assert_eq!(source.len(), target.len());
            let bytes = target.len();
            let target = target.as_mut_ptr();
            Command::Download { source: source.address(), target, bytes }
        });
        let gpu = sources[0].gpu();
        // SAFETY: the targets stay borrowed until `transfers` has waited, even in a panic.
        let mark = unsafe { gpu.submit(Stream::Download, &sources, &[], commands)? };
        transfers.marks.push((gpu, mark));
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
    /// Queues `commands` on `stream`, and returns their mark.
    ///
    /// # Safety
    /// The commands must use no device memory but the regions in `reads` and `writes`, which must
    /// be on this device. Their host memory must stay valid until the submission has run.
    pub(crate) unsafe fn submit<'a>(
        &self,
        stream: Stream,
        reads: &[Region<'_>],
        writes: &[Region<'_>],
        commands: impl IntoIterator<Item = Command<'a>>,
    ) -> Result<u64> {
        let reads = Vec::from_iter(reads.iter().map(|region| region.fences()));
        let writes = Vec::from_iter(writes.iter().map(|region| region.fences()));
        // The commands are built first, so that nothing can panic once some of them are queued.
        let commands = Vec::from_iter(commands);
        // SAFETY: the caller vouches for the memory, and `streams` for the order of work on it.
        let enqueue = |command| unsafe { self.driver.enqueue(stream, command) };
        self.check(
            self.streams
                .submit(stream, &reads, &writes, || commands.into_iter().try_for_each(enqueue)),
        )
    }
}

/// Transfers that are under way on the same stream of one or more devices. Dropping this waits for
/// them.
pub(crate) struct PendingTransfers {
    pub(crate) stream: Stream,
    pub(crate) marks: Vec<(&'static Gpu, u64)>,
}

impl PendingTransfers {
    /// Waits for every transfer, even after one has failed, and returns the first error.
    fn wait(&mut self) -> Result<()> {
        let waits =
            self.marks.drain(..).map(|(gpu, mark)| gpu.check(gpu.streams.wait(self.stream, mark)));
        waits.fold(Ok(()), Result::and)
    }
}

impl Drop for PendingTransfers {
    fn drop(&mut self) {
        // A drop cannot return an error, and often an earlier error is already being returned.
        let _ = self.wait();
    }
}
