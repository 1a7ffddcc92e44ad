//! Takes the gradients of many sums to the device in one transfer.

use std::ops::Range;

use super::{Gpu, Transfer};
use crate::Result;
use crate::device::{Context, Sum, Term};
use crate::key::SLICE_BYTES;
use crate::storage::{ALIGNMENT, Block, Span};

/// Every term that is on the host, each aligned. The copy to pinned memory also decodes a compressed one.
pub(super) struct Staging {
    on_device: Block,
    terms: Vec<Range<usize>>,
}

impl Staging {
    /// Queues the transfer, and does not wait for it.
    pub(super) fn upload(gpu: &Gpu, sums: &[Sum<'_>]) -> Result<(Self, Transfer)> {
        let on_host = sums.iter().flat_map(|sum| {
            let size = sum.total.size() / sum.dtype.wide().size() * sum.dtype.size();
            sum.terms.iter().filter_map(move |term| {
                let bytes = term.elements.on_host().ok()?;
                Some((bytes, term.codec, sum.dtype, term.codec.map_or(bytes.len(), |_| size)))
            })
        });
        let mut end = 0_usize;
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
        for ((term, codec, dtype, _), range) in on_host.zip(&terms) {
            match codec {
                None => bytes[range.clone()].copy_from_slice(term),
                Some(codec) => codec.decode(dtype, term, &mut bytes[range.clone()]),
            }
        }
        let transfer = match on_device.span().slice(0..end) {
            Span::Device(target) if end > 0 => Transfer::start(pinned, target)?,
            _ => Transfer::default(),
        };
        Ok((Self { on_device, terms }, transfer))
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
}
