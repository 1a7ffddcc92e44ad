//! Takes the gradients of many sums to the device in one transfer.

use std::ops::Range;

use super::{Gpu, upload};
use crate::Result;
use crate::device::{Context, Sum, Term};
use crate::key::SLICE_BYTES;
use crate::storage::{ALIGNMENT, Block, Span};

/// A cleared alarm for each sum, and then every term that is on the host, each aligned. The copy
/// to pinned memory also decodes a compressed one.
pub(super) struct Staging {
    pinned: Block,
    on_device: Block,
    alarms: Range<usize>,
    terms: Vec<Range<usize>>,
}

impl Staging {
    pub(super) fn new(gpu: &Gpu, sums: &[Sum<'_>]) -> Result<Self> {
        let on_host = sums.iter().flat_map(|sum| {
            let size = sum.total.size() / sum.dtype.wide().size() * sum.dtype.size();
            sum.terms.iter().filter_map(move |term| {
                let bytes = term.elements.on_host().ok()?;
                Some((bytes, term.codec, sum.dtype, term.codec.map_or(bytes.len(), |_| size)))
            })
        });
        let alarms = 0..sums.len() * size_of::<i32>();
        let mut end = alarms.end;
        let place = |(_, _, _, size): (_, _, _, usize)| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + size;
            start..end
        };
        let terms: Vec<_> = on_host.clone().map(place).collect();

        // No two batches are alike, and few sizes make for a small pool.
        let size = end.next_power_of_two().min(end.next_multiple_of(SLICE_BYTES));
        let (on_device, mut pinned) =
            (gpu.storage.alloc(size)?, Context::Pinned.storage()?.alloc(size)?);
        let bytes = pinned.bytes_mut()?;
        bytes[alarms.clone()].fill(0);
        for ((term, codec, dtype, _), range) in on_host.zip(&terms) {
            match codec {
                None => bytes[range.clone()].copy_from_slice(term),
                Some(codec) => codec.decode(dtype, term, &mut bytes[range.clone()]),
            }
        }
        Ok(Self { pinned, on_device, alarms, terms })
    }

    /// An i32 for each sum, which its kernel sets if the total is not finite.
    pub(super) fn alarms(&self) -> Span<'_> {
        self.on_device.span().slice(self.alarms.clone())
    }

    /// The terms of the same sums, as they will lie on the device.
    pub(super) fn terms<'a>(&'a self, sums: &'a [Sum<'_>]) -> Vec<Vec<Term<'a>>> {
        let mut staged = self.terms.iter().map(|range| self.on_device.span().slice(range.clone()));
        let mut moved = |term: &Term<'a>| match term.elements {
            Span::Host(_) => {
                Term { elements: staged.next().unwrap_or(term.elements), codec: None, ..*term }
            }
            Span::Device(_) => *term,
        };
        sums.iter().map(|sum| sum.terms.iter().map(&mut moved).collect()).collect()
    }

    /// Queues the transfer, and lets `work` queue what follows it without waiting for it.
    pub(super) fn upload<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let used = 0..self.terms.last().unwrap_or(&self.alarms).end;
        match self.on_device.span().slice(used.clone()) {
            Span::Device(target) => upload(&[(&self.pinned.bytes()?[used], target)], work),
            Span::Host(_) => unreachable!("a GPU's storage gives device memory"),
        }
    }
}
