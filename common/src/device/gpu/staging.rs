//! Uploads the gradients of many sums to the device in one transfer.

use std::ops::Range;

use crate::Result;
use crate::device::{Context, Sum, Term, Transfer};
use crate::key::SLICE_BYTES;
use crate::storage::{ALIGNMENT, Block, Span, Storage};

/// The device's copy of all the terms that were on the host, each at an aligned offset. Compressed
/// terms are decoded as they are copied to pinned memory.
pub(super) struct Staging {
    on_device: Block,
    /// Where each term lies in `on_device`.
    terms: Vec<Range<usize>>,
}

impl Staging {
    /// Queues the transfer to a block from `storage`, the device's pool, and does not wait for it.
    pub(super) fn upload(storage: &Storage, sums: &[Sum<'_>]) -> Result<(Self, Transfer)> {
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

        // Batches vary in size. Rounding up to a few sizes keeps the pools small.
        let size = end.next_power_of_two().min(end.next_multiple_of(SLICE_BYTES));
        let on_device = storage.alloc(size)?;
        let mut pinned = Context::Pinned.storage()?.alloc(size)?;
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

    /// Returns the terms of each sum as they will lie on the device. `sums` must be the sums that
    /// were uploaded.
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
