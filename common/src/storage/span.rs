//! Borrowed bytes that may be on any context, and copies between them.

use std::ops::Range;

use super::Storage;
use crate::gpu::{self, Region};
use crate::{Error, Result, invalid};

/// Bytes to read, on the host or on a device.
#[derive(Clone, Copy)]
pub enum Span<'a> {
    /// Bytes in host memory.
    Host(&'a [u8]),
    /// Bytes in a GPU's memory.
    Device(Region<'a>),
}

/// Bytes to write, on the host or on a device.
pub enum SpanMut<'a> {
    /// Bytes in host memory.
    Host(&'a mut [u8]),
    /// Bytes in a GPU's memory.
    Device(Region<'a>),
}

impl<'a> Span<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(region) => region.len(),
        }
    }

    /// Narrows the span to `range`. Panics if the range is out of bounds.
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&bytes[range]),
            Self::Device(region) => Self::Device(region.slice(range)),
        }
    }

    pub(crate) fn on_host(self) -> Result<&'a [u8]> {
        match self {
            Self::Host(bytes) => Ok(bytes),
            Self::Device(region) => Err(not_on_host(region)),
        }
    }

    /// Waits for the queued device work that writes these bytes.
    pub fn wait(self) -> Result<()> {
        match self {
            Self::Host(_) => Ok(()),
            Self::Device(region) => region.wait(),
        }
    }
}

impl<'a> SpanMut<'a> {
    pub(crate) fn as_span(&self) -> Span<'_> {
        match self {
            Self::Host(bytes) => Span::Host(bytes),
            Self::Device(region) => Span::Device(*region),
        }
    }

    /// Narrows the span to `range`. Panics if the range is out of bounds.
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&mut bytes[range]),
            Self::Device(region) => Self::Device(region.slice(range)),
        }
    }

    pub(crate) fn reborrow(&mut self) -> SpanMut<'_> {
        match self {
            Self::Host(bytes) => SpanMut::Host(bytes),
            Self::Device(region) => SpanMut::Device(*region),
        }
    }

    pub(crate) fn on_host(self) -> Result<&'a mut [u8]> {
        match self {
            Self::Host(bytes) => Ok(bytes),
            Self::Device(region) => Err(not_on_host(region)),
        }
    }

    /// Runs `edit` on the bytes or, if they are on a GPU, on a copy that then replaces them.
    pub(crate) fn edit_on_host<T>(self, edit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        if let Self::Host(bytes) = self {
            return Ok(edit(bytes));
        }
        let mut on_host = Storage::host().copy_of(self.as_span())?;
        let output = edit(on_host.bytes_mut()?);
        copy(on_host.span(), self)?;
        Ok(output)
    }

    pub(super) fn zero(self) -> Result<()> {
        match self {
            Self::Host(bytes) => bytes.fill(0),
            Self::Device(region) => gpu::zero(region)?,
        }
        Ok(())
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Host(bytes)
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::Host(bytes)
    }
}

fn not_on_host(region: Region<'_>) -> Error {
    Error::Invalid(format!("the memory is on {}; copy it to the host first", region.context()))
}

/// Copies between any two contexts.
pub fn copy(source: Span<'_>, target: SpanMut<'_>) -> Result<()> {
    copy_all([(source, target)])
}

/// Makes several copies, and waits for the uploads and the downloads in one batch each. A copy
/// within one device is only queued.
pub fn copy_all<'a>(copies: impl IntoIterator<Item = (Span<'a>, SpanMut<'a>)>) -> Result<()> {
    let mut uploads = Vec::new();
    let mut downloads = Vec::new();
    for (source, target) in copies {
        let given = source.len();
        let wanted = target.as_span().len();
        if given != wanted {
            invalid!("cannot copy {given} bytes over {wanted}");
        }
        match (source, target) {
            _ if given == 0 => {}
            (Span::Host(source), SpanMut::Host(target)) => target.copy_from_slice(source),
            (Span::Host(source), SpanMut::Device(target)) => uploads.push((source, target)),
            (Span::Device(source), SpanMut::Host(target)) => downloads.push((source, target)),
            (Span::Device(source), SpanMut::Device(target))
                if source.context() == target.context() =>
            {
                gpu::copy_within(source, target)?
            }
            // A copy between two devices goes through the host.
            (source, target) => copy(Storage::pinned().copy_of(source)?.span(), target)?,
        }
    }
    gpu::upload(&uploads)?;
    gpu::download(&mut downloads)
}
