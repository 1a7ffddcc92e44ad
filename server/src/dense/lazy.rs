//! Lazy updates: a round of a dense key in which the workers pushed only some rows.
//!
//! The elements that any push touches are packed into a small dense tensor, which the usual kernels
//! sum and update. Untouched elements get no weight decay and no momentum.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::byte_ranges::{self, Content};
use gradmill_common::storage::{Block, Storage, copy};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::Form;

use super::Dense;
use crate::work::Addend;

/// The elements of a slice that a round touches, as ascending ranges.
#[derive(Clone)]
pub(super) struct TouchedRanges(Vec<Range<usize>>);

/// The touched elements of a slice's weights and state, packed into small tensors.
pub(super) struct PackedTensors {
    pub(super) touched: TouchedRanges,
    pub(super) weights: Block,
    /// Holds the sum before the update, and the new weights after it.
    pub(super) new_weights: Block,
    pub(super) state: Vec<Block>,
}

impl TouchedRanges {
    pub(super) fn all(store: &Dense) -> Self {
        Self(Vec::from_iter(std::iter::once(0..store.elements())))
    }

    /// The elements that any of these pushes of rows touches.
    pub(super) fn by_addends(addends: &[Addend], store: &Dense) -> Self {
        let size = store.dtype().size();
        let all = addends.iter().flat_map(|addend| byte_ranges::read(&addend.bytes, Content::Data));
        let mut all = Vec::from_iter(all.map(|(range, _)| range.start / size..range.end / size));
        all.sort_unstable_by_key(|range| range.start);
        Self(byte_ranges::join(all))
    }

    /// Encodes the ranges for a backup, as byte ranges of the slice.
    pub(super) fn encode(&self, store: &Dense) -> Bytes {
        self.places(store.dtype().size())
            .flat_map(|(range, _)| byte_ranges::header(&range))
            .collect()
    }

    /// Undoes [`encode`](Self::encode).
    pub(super) fn decode(bounds: &[u8], store: &Dense) -> Result<Self> {
        let size = store.dtype().size();
        if !byte_ranges::is_valid(bounds, Content::Bounds, store.bytes, size) {
            invalid!("these are no runs of the slice");
        }
        Ok(Self(
            byte_ranges::read(bounds, Content::Bounds)
                .map(|(range, _)| range.start / size..range.end / size)
                .collect(),
        ))
    }

    pub(super) fn elements(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Turns a push of rows into one of every touched element, with zeros where it has none.
    pub(super) fn spread(&self, addend: &mut Addend, store: &Dense) -> Result<()> {
        let size = store.dtype().size();
        let mut dense = store.resources.host.private.zeroed(self.elements() * size)?;
        let mut places = self.places(size);
        // Both lists of ranges ascend, and each range of the push lies inside one touched range.
        let mut place = places.next();
        for (range, data) in byte_ranges::read(&addend.bytes, Content::Data) {
            if place.as_ref().is_some_and(|(whole, _)| whole.end < range.end) {
                place = places.find(|(whole, _)| range.end <= whole.end);
            }
            if let Some((whole, packed)) = &place {
                let start = packed.start + range.start - whole.start;
                dense.bytes_mut()?[start..][..data.len()].copy_from_slice(data);
            }
        }
        addend.bytes = Arc::new(dense).lend()?;
        addend.form = Form::Dense;
        Ok(())
    }

    /// Packs the touched elements of `whole`, one of the slice's wide tensors, into a new block of
    /// `storage`.
    pub(super) fn gather(&self, whole: &Block, store: &Dense, storage: &Storage) -> Result<Block> {
        let size = store.dtype().wide().size();
        let mut block = storage.alloc(self.elements() * size)?;
        for (from, to) in self.places(size) {
            copy(whole.span().slice(from), block.span_mut().slice(to))?;
        }
        Ok(block)
    }

    /// Undoes [`gather`](Self::gather).
    pub(super) fn scatter(&self, packed: &Block, whole: &mut Block, store: &Dense) -> Result<()> {
        self.places(store.dtype().wide().size())
            .try_for_each(|(to, from)| copy(packed.span().slice(from), whole.span_mut().slice(to)))
    }

    /// For each range, its byte range in the slice and its byte range in the packed tensor. `size`
    /// is the size of an element.
    fn places(&self, size: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.0.iter().scan(0, move |end, range| {
            let start = std::mem::replace(end, *end + range.len() * size);
            Some((range.start * size..range.end * size, start..*end))
        })
    }
}
