//! The sum of a table's round: one row for each id that was pushed.
//!
//! The sum is never in memory as a whole, except to be sent to a backup. Whoever needs it adds up a
//! few rows at a time from the pushes, and uses them while they are in the cache.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::squared_norm;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::storage::Storage;
use gradmill_common::table::{RowTerm, ids_in, partition_of, row_order, split_records, sum_rows};
use gradmill_common::{Result, invalid};
use gradmill_proto::log::Payload;

use super::addressing::Slot;
use super::format::wide_bytes;
use super::rows::Rows;
use crate::work::Addend;

/// About how many bytes of rows are summed at a time, so that they stay in the L1 cache.
const BATCH_BYTES: usize = 8 << 10;

/// A round's pushes, and the order in which their rows are added up. An index into `ids` is called
/// a *place*.
pub(super) struct Total {
    /// The distinct ids that were pushed, by partition and ascending within each. The order of a
    /// norm's additions then does not depend on the number of shards.
    pub(super) ids: Vec<u64>,
    /// The element type of the rows in the pushes.
    dtype: DType,
    elements: usize,
    pushes: Vec<Push>,
    /// One term for each pushed row, ordered by place and then by push.
    terms: Vec<Term>,
    divisor: Option<f64>,
}

struct Push {
    rows: Bytes,
    ids: Bytes,
    weight: f64,
}

/// Says that row number `row` of `pushes[push]` is added to the sum for `ids[place]`.
#[derive(Clone, Copy)]
struct Term {
    place: usize,
    push: usize,
    row: usize,
}

impl Total {
    /// Plans the sum of `addends`, whose rows have the layout `row`. The rows of each id are added
    /// in the order of the addends.
    pub(super) fn from_addends(row: &Layout, addends: &[Addend], divisor: Option<f64>) -> Self {
        let mut pushes = Vec::new();
        let mut all = Vec::new();
        for (push, Addend { bytes, weight, .. }) in addends.iter().enumerate() {
            let (rows, ids) = split_records(bytes, row.bytes());
            pushes.push(Push {
                rows: bytes.slice_ref(rows),
                ids: bytes.slice_ref(ids),
                weight: *weight,
            });
            let ids = ids.as_chunks().0.iter().map(|&id| row_order(u64::from_le_bytes(id)));
            all.extend(ids.enumerate().map(|(row, order)| (order, push, row)));
        }
        // Each worker's rows arrive in this order, so the sort only has to merge them. It is
        // stable, which keeps the rows of one id in the order of their pushes.
        all.sort_by_key(|&(order, ..)| order);
        let mut ids = vec![0; all.len()];
        let mut place = 0;
        // The low 64 bits of a row order are the id. The place advances at each new id.
        let mut last_id = all.first().map_or(0, |&(order, ..)| order as u64);
        let term = |&(order, push, row): &(u128, usize, usize)| {
            let id = order as u64;
            place += usize::from(id != last_id);
            last_id = id;
            ids[place] = id;
            Term { place, push, row }
        };
        let terms = Vec::from_iter(all.iter().map(term));
        ids.truncate(place + 1);
        Self { ids, dtype: row.dtype(), elements: row.elements(), pushes, terms, divisor }
    }

    /// Returns the slot of each id in `rows`. If every push has the ids of a remembered read, no
    /// lookup is needed.
    pub(super) fn slots_in(&self, rows: &Rows) -> Vec<Option<Slot>> {
        let recalled = self.pushes.iter().map(|push| rows.recall(&push.ids));
        let Some(recalled) = recalled.collect::<Option<Vec<_>>>() else {
            return rows.find_all(&self.ids);
        };
        let mut slots = vec![None; self.ids.len()];
        for term in &self.terms {
            slots[term.place] = recalled[term.push][term.row];
        }
        slots
    }

    /// Sums the rows in small batches, and calls `visit` with each batch's places and its summed
    /// rows in the wide type.
    pub(super) fn for_each_batch(
        &self,
        visit: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let size = BATCH_BYTES.div_ceil(self.wide_bytes());
        self.for_each_group(self.ids.chunks(size), visit)
    }

    /// The squared norm of the sum in each partition that has pushed rows.
    pub(super) fn squared_norms(&self) -> Vec<f64> {
        let partitions = self.ids.chunk_by(|&a, &b| partition_of(a) == partition_of(b));
        let mut norms = Vec::new();
        let Ok(()) = self.for_each_group::<std::convert::Infallible>(partitions, |_, rows| {
            norms.push(squared_norm(self.dtype.wide(), rows));
            Ok(())
        });
        norms
    }

    /// Returns the whole sum in the form in which a primary sends it to its backup.
    pub(super) fn payload(&self, host: &Storage) -> Result<Payload> {
        let mut rows = host.alloc(self.ids.len() * self.wide_bytes())?;
        let all = rows.bytes_mut()?;
        let size = self.wide_bytes();
        self.for_each_batch(|places, batch| {
            all[places.start * size..places.end * size].copy_from_slice(batch);
            Ok(())
        })?;
        let places = Bytes::copy_from_slice(bytemuck::cast_slice(&self.ids));
        Ok(Payload { places, values: Arc::new(rows).lend()? })
    }

    /// Undoes [`payload`](Self::payload).
    pub(super) fn from_payload(row: &Layout, Payload { places, values }: &Payload) -> Result<Self> {
        let ids = ids_in(places);
        if values.len() != ids.len() * wide_bytes(row)
            || !ids.is_sorted_by(|&a, &b| row_order(a) < row_order(b))
        {
            invalid!("{} bytes are not the rows of {} ascending ids", values.len(), ids.len());
        }
        Ok(Self {
            dtype: row.dtype().wide(),
            elements: row.elements(),
            pushes: vec![Push { rows: values.clone(), ids: places.clone(), weight: 1.0 }],
            terms: (0..ids.len()).map(|place| Term { place, push: 0, row: place }).collect(),
            divisor: None,
            ids,
        })
    }

    /// Sums one group of ids at a time, and calls `visit` with the group's places and its summed
    /// rows. `groups` must be `self.ids`, cut into consecutive pieces.
    fn for_each_group<'a, E>(
        &self,
        groups: impl Iterator<Item = &'a [u64]>,
        mut visit: impl FnMut(Range<usize>, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut scratch = Vec::<u64>::new();
        let mut rest = &self.terms[..];
        let mut start = 0;
        let size = self.elements * self.dtype.size();
        for group in groups {
            let end = start + group.len();
            let bytes = group.len() * self.wide_bytes();
            let (own, later) =
                rest.split_at(rest.iter().take_while(|term| term.place < end).count());
            let terms = own.iter().map(|&Term { place, push, row }| {
                let Push { rows, weight, .. } = &self.pushes[push];
                RowTerm { row: &rows[row * size..][..size], weight: *weight, place: place - start }
            });
            scratch.resize(bytes.div_ceil(size_of::<u64>()), 0);
            let rows = &mut bytemuck::cast_slice_mut(&mut scratch)[..bytes];
            sum_rows(self.dtype, terms, self.divisor, rows);
            visit(start..end, rows)?;
            rest = later;
            start = end;
        }
        Ok(())
    }

    fn wide_bytes(&self) -> usize {
        self.elements * self.dtype.wide().size()
    }
}
