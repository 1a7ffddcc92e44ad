//! Routes the row ids of one call to the buckets that hold them, and the replies back to the
//! caller's order. Each distinct id is sent once: its repeats are merged before a write, and filled
//! in from the one reply after a pull.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::byte_ranges::{self, Content};
use gradmill_common::device::{Cast, Context, magnitude};
use gradmill_common::dtype::DType;
use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::storage::Storage;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{
    ID_BYTES, MAX_ROWS_BYTES, RowTerm, in_row_order, partition_of, partitions_in, row_order,
    sum_rows,
};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::Form;
use gradmill_proto::magnitude::of_payload;

use crate::client::Piece;

/// How the rows of an id that is given several times are merged.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeats {
    Add,
    LastWins,
}

/// A piece of a push, with the largest magnitude in it.
#[derive(Clone)]
pub(super) struct Packed {
    pub(super) piece: Piece,
    pub(super) magnitude: f64,
}

impl Packed {
    pub(super) fn measure(spec: &KeySpec, piece: Piece) -> Self {
        Self { magnitude: of_payload(spec, Form::Rows, &piece.payload), piece }
    }
}

/// The distinct ids of one key in a call, with their buckets and their positions in the call.
#[derive(Debug)]
pub(super) struct Routing {
    dtype: DType,
    /// The narrower type in which a table stores its weights, if it has one.
    storage: Option<DType>,
    row_bytes: usize,
    /// The distinct ids, in the order in which they travel.
    ids: Vec<u64>,
    /// `None` if the call's ids were already distinct and in that order, as an embedding layer's
    /// are.
    positions: Option<Positions>,
    /// For each bucket of a table, the range of `ids` that it holds. `None` for a dense key.
    buckets: Option<Vec<Range<usize>>>,
}

/// The positions at which each distinct id occurs in a call.
#[derive(Debug)]
struct Positions {
    /// Each id of the call with its position, in the order of `Routing::ids` and then by position.
    sorted: Vec<(u64, usize)>,
    /// The index in `sorted` at which each distinct id starts, followed by `sorted.len()`.
    starts: Vec<usize>,
}

impl Positions {
    fn new(sorted: Vec<(u64, usize)>) -> Self {
        let mut starts = Vec::with_capacity(sorted.len() + 1);
        starts.extend((0..sorted.len()).filter(|&at| at == 0 || sorted[at].0 != sorted[at - 1].0));
        starts.push(sorted.len());
        Self { sorted, starts }
    }

    fn distinct_ids(&self) -> Vec<u64> {
        self.starts[..self.starts.len() - 1].iter().map(|&start| self.sorted[start].0).collect()
    }

    /// Returns the positions of the distinct id with index `distinct`.
    fn of(&self, distinct: usize) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        self.sorted[self.starts[distinct]..self.starts[distinct + 1]].iter().map(|&(_, at)| at)
    }

    /// Returns a position to prefetch, which a loop that has reached `distinct` will need soon.
    fn ahead_of(&self, distinct: usize) -> Option<usize> {
        self.sorted.get(self.starts[distinct] + LOOKAHEAD).map(|&(_, at)| at)
    }
}

impl Routing {
    /// Routes the `given` ids. For a dense key, the caller must have checked that they are within
    /// bounds.
    pub(super) fn new(given: &[u64], spec: &KeySpec, num_shards: u32) -> Self {
        let sorted = if spec.is_table() {
            let is_in_order = given.iter().map(|&id| row_order(id)).is_sorted_by(|a, b| a < b);
            if is_in_order { None } else { Some(in_row_order(given)) }
        } else {
            let mut sorted = Vec::from_iter(given.iter().copied().zip(0..));
            sorted.sort_unstable();
            Some(sorted)
        };
        let positions = sorted.map(Positions::new);
        let ids = positions.as_ref().map_or_else(|| given.to_vec(), Positions::distinct_ids);
        let count = spec.buckets(num_shards);
        let dtype = spec.layout.dtype();
        let first_of = |partition| ids.partition_point(|&id| partition_of(id) < partition);
        let bucket = |index| {
            let partitions = partitions_in(index, count);
            first_of(partitions.start)..first_of(partitions.end)
        };
        Self {
            dtype,
            storage: spec.table.and_then(|table| table.storage),
            row_bytes: spec.row_shape().iter().product::<usize>() * dtype.size(),
            buckets: spec.is_table().then(|| (0..count).map(bucket).collect()),
            positions,
            ids,
        }
    }

    pub(super) fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// Returns the range of `ids` that each bucket holds, or an empty slice if the key is not a
    /// table.
    pub(super) fn buckets(&self) -> &[Range<usize>] {
        self.buckets.as_deref().unwrap_or_default()
    }

    /// Maps a reply to the call's array. `bytes` is the range of the concatenated distinct rows
    /// that the reply holds, and may start or end within a row. Returns pairs of a range within the
    /// reply and an offset in the array to copy it to.
    pub(super) fn places(&self, bytes: Range<usize>) -> Vec<(Range<usize>, usize)> {
        let Some(positions) = &self.positions else { return vec![(0..bytes.len(), bytes.start)] };
        let mut distinct = bytes.start / self.row_bytes;
        let mut offset_in_row = bytes.start % self.row_bytes;
        let mut start = 0;
        let mut places = Vec::with_capacity(bytes.len() / self.row_bytes);
        while start < bytes.len() {
            let end = bytes.len().min(start + self.row_bytes - offset_in_row);
            for position in positions.of(distinct) {
                places.push((start..end, position * self.row_bytes + offset_in_row));
            }
            distinct += 1;
            offset_in_row = 0;
            start = end;
        }
        places
    }

    /// Copies `value`, which holds the range `bytes` of the concatenated distinct rows, to every
    /// place in `output` where the call asked for those rows. Returns the number of bytes written.
    pub(super) fn scatter(&self, bytes: Range<usize>, value: &[u8], output: &mut [u8]) -> usize {
        let size = self.row_bytes;
        let (Some(positions), Some(_)) = (&self.positions, &self.buckets) else {
            let places = self.places(bytes);
            for (part, offset) in &places {
                output[*offset..][..part.len()].copy_from_slice(&value[part.clone()]);
            }
            return places.iter().map(|(part, _)| part.len()).sum();
        };
        // The pieces of a table have whole rows.
        let distinct = bytes.start / size..bytes.end / size;
        for (row, distinct) in value.chunks_exact(size).zip(distinct.clone()) {
            if let Some(ahead) = positions.ahead_of(distinct) {
                prefetch(&output[ahead * size..][..size]);
            }
            for position in positions.of(distinct) {
                output[position * size..][..size].copy_from_slice(row);
            }
        }
        (positions.starts[distinct.end] - positions.starts[distinct.start]) * size
    }

    /// Returns the requests of a pull or a delete, which name the rows and carry no values.
    pub(super) fn requests(&self) -> Vec<Piece> {
        let Some(buckets) = &self.buckets else { return self.cut_ranges(&[], Content::Bounds) };
        let request = |(bucket, distinct): (usize, Range<usize>)| {
            let payload = Bytes::copy_from_slice(bytemuck::cast_slice(&self.ids[distinct.clone()]));
            self.piece(bucket, distinct, payload)
        };
        cut(buckets, self.most_rows()).map(request).collect()
    }

    /// Returns the requests of a push or a `set_rows`, which hold a merged copy of `rows`. For a
    /// table, the copies are allocated from `storage`.
    pub(super) fn records(
        &self,
        rows: &[u8],
        repeats: Repeats,
        storage: &Storage,
    ) -> Result<Vec<Piece>> {
        let Some(buckets) = &self.buckets else {
            let mut merged = Context::Cpu.storage()?.alloc(self.ids.len() * self.row_bytes)?;
            self.merge(0..self.ids.len(), rows, repeats, merged.bytes_mut()?)?;
            return Ok(self.cut_ranges(merged.bytes()?, Content::Data));
        };
        if repeats == Repeats::LastWins
            && let Some(storage) = self.storage
        {
            let largest = magnitude(self.dtype, [rows]);
            if largest.is_finite() && largest > storage.largest() {
                invalid!(
                    "a row has {largest:e}, which its table's storage of {storage} cannot hold"
                );
            }
        }
        let records = |(bucket, distinct): (usize, Range<usize>)| {
            let mut block = storage.alloc(distinct.len() * (self.row_bytes + ID_BYTES))?;
            let (merged, ids) = block.bytes_mut()?.split_at_mut(distinct.len() * self.row_bytes);
            self.merge(distinct.clone(), rows, repeats, merged)?;
            ids.copy_from_slice(bytemuck::cast_slice(&self.ids[distinct.clone()]));
            Ok(self.piece(bucket, distinct, Arc::new(block).lend()?))
        };
        // A round takes one push from each worker for each bucket, so a push is never split,
        // however large it is.
        let most = if repeats == Repeats::Add { usize::MAX } else { self.most_rows() };
        cut(buckets, most).map(records).collect()
    }

    /// Fills `merged` with one row for each of these `distinct` ids, from the call's `rows`.
    fn merge(
        &self,
        distinct: Range<usize>,
        rows: &[u8],
        repeats: Repeats,
        merged: &mut [u8],
    ) -> Result<()> {
        let cpu = Context::Cpu.device()?;
        let dtype = self.dtype;
        let size = self.row_bytes;
        let Some(positions) = &self.positions else {
            merged.copy_from_slice(&rows[distinct.start * size..distinct.end * size]);
            return Ok(());
        };
        let row = |position: usize| &rows[position * size..][..size];
        let mut total = cpu.storage().alloc(size / dtype.size() * dtype.wide().size())?;
        for (distinct, target) in distinct.zip(merged.chunks_mut(size.max(1))) {
            prefetch(positions.ahead_of(distinct).map_or(&[][..], row));
            let mut group = positions.of(distinct);
            if (group.len() == 1 || repeats == Repeats::LastWins)
                && let Some(last) = group.next_back()
            {
                target.copy_from_slice(row(last));
                continue;
            }
            let terms = group.map(|at| RowTerm { row: row(at), weight: 1.0, place: 0 });
            sum_rows(dtype, terms, None, total.bytes_mut()?);
            if dtype == dtype.wide() {
                target.copy_from_slice(total.bytes()?);
            } else {
                cpu.cast(&mut [Cast {
                    source: total.span(),
                    from: dtype.wide(),
                    target: target.into(),
                    to: dtype,
                }])?;
            }
        }
        Ok(())
    }

    /// Returns the maximum number of rows that one request may read or set.
    fn most_rows(&self) -> usize {
        MAX_ROWS_BYTES / (ID_BYTES + self.row_bytes)
    }

    pub(super) fn piece(&self, bucket: usize, distinct: Range<usize>, payload: Bytes) -> Piece {
        Piece {
            bucket,
            bytes: distinct.start * self.row_bytes..distinct.end * self.row_bytes,
            payload,
        }
    }

    /// Returns one piece for each slice of a dense key that holds any of the rows. A piece lists
    /// the byte ranges that it touches in its slice. With `Content::Data`, each range is followed
    /// by its values from `merged`.
    fn cut_ranges(&self, merged: &[u8], content: Content) -> Vec<Piece> {
        let starts = self.ids.iter().map(|&id| id as usize * self.row_bytes);
        // Each piece has its slice, its bytes of the distinct rows, and its payload.
        let mut pieces = Vec::<(usize, Range<usize>, Vec<u8>)>::new();
        let mut done = 0;
        for mut range in byte_ranges::join(starts.map(|start| start..start + self.row_bytes)) {
            while !range.is_empty() {
                let slice = range.start / SLICE_BYTES;
                let start = range.start % SLICE_BYTES;
                let length = range.len().min(SLICE_BYTES - start);
                let same_slice = pieces.pop_if(|(last, ..)| *last == slice);
                let (_, bytes, mut payload) = same_slice.unwrap_or((slice, done..done, Vec::new()));
                payload.extend(byte_ranges::header(&(start..start + length)));
                if content == Content::Data {
                    payload.extend(&merged[done..][..length]);
                }
                done += length;
                range.start += length;
                pieces.push((slice, bytes.start..done, payload));
            }
        }
        let piece =
            |(bucket, bytes, payload)| Piece { bucket, bytes, payload: Bytes::from(payload) };
        pieces.into_iter().map(piece).collect()
    }
}

/// Splits the ids of each bucket into ranges of at most `most` ids, and yields each range with its
/// bucket. A bucket without ids yields nothing.
fn cut(buckets: &[Range<usize>], most: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    buckets.iter().enumerate().flat_map(move |(bucket, ids)| {
        let piece = move |start: usize| (bucket, start..ids.end.min(start.saturating_add(most)));
        ids.clone().step_by(most).map(piece)
    })
}
