//! A round of a dense key in which only rows were pushed.
//!
//! The elements that any push touches are packed into a small dense tensor, which the usual kernels
//! sum and update. The others get no decay and no momentum.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::runs::{self, Content};
use gradmill_common::storage::{Block, Storage, copy};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::Form;

use super::Dense;
use crate::work::Addend;

/// Ascending runs of a slice's elements.
#[derive(Clone)]
pub(super) struct Touched(Vec<Range<usize>>);

/// The touched parts of a slice's tensors.
pub(super) struct Packed {
    pub(super) touched: Touched,
    pub(super) weights: Block,
    /// It holds the sum, and then the new weights.
    pub(super) fresh: Block,
    pub(super) state: Vec<Block>,
}

impl Touched {
    pub(super) fn all(store: &Dense) -> Self {
        Self(Vec::from_iter(std::iter::once(0..store.elements())))
    }

    pub(super) fn by(addends: &[Addend], store: &Dense) -> Self {
        let size = store.dtype().size();
        let all = addends.iter().flat_map(|addend| runs::read(&addend.bytes, Content::Data));
        let mut all = Vec::from_iter(all.map(|(run, _)| run.start / size..run.end / size));
        all.sort_unstable_by_key(|run| run.start);
        Self(runs::join(all))
    }

    /// As runs of the slice's bytes.
    pub(super) fn encode(&self, store: &Dense) -> Bytes {
        self.places(store.dtype().size()).flat_map(|(run, _)| runs::header(&run)).collect()
    }

    /// Undoes [`encode`](Self::encode).
    pub(super) fn decode(bounds: &[u8], store: &Dense) -> Result<Self> {
        let size = store.dtype().size();
        if !runs::fit(bounds, Content::Bounds, store.bytes, size) {
            invalid!("these are no runs of the slice");
        }
        Ok(Self(
            runs::read(bounds, Content::Bounds)
                .map(|(run, _)| run.start / size..run.end / size)
                .collect(),
        ))
    }

    pub(super) fn elements(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Turns a push of rows into one of every touched element, with zeros where it has none.
    pub(super) fn spread(&self, addend: &mut Addend, store: &Dense) -> Result<()> {
        let size = store.dtype().size();
        let (mut dense, mut places) =
            (store.resources.host.private.zeroed(self.elements() * size)?, self.places(size));
        let mut place = places.next();
        for (run, data) in runs::read(&addend.bytes, Content::Data) {
            if place.as_ref().is_some_and(|(whole, _)| whole.end < run.end) {
                place = places.find(|(whole, _)| run.end <= whole.end);
            }
            if let Some((whole, packed)) = &place {
                let start = packed.start + run.start - whole.start;
                dense.bytes_mut()?[start..][..data.len()].copy_from_slice(data);
            }
        }
        (addend.bytes, addend.form) = (Arc::new(dense).lend()?, Form::Dense);
        Ok(())
    }

    /// The touched part of one of the slice's wide tensors, in a block of `storage`.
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

    /// The bytes of each run in the slice, and in the packed tensor.
    fn places(&self, size: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.0.iter().scan(0, move |end, run| {
            let start = std::mem::replace(end, *end + run.len() * size);
            Some((run.start * size..run.end * size, start..*end))
        })
    }
}
