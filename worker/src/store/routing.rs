//! Where the ids of one call go: each once, to the bucket that has it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{Cast, Context, magnitude};
use gradmill_common::dtype::DType;
use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::runs::{self, Content};
use gradmill_common::storage::Block;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{
    ID_BYTES, MAX_ROWS_BYTES, PARTITIONS, partition_of, partitions_in, sum_rows,
};
use gradmill_common::{Result, invalid};

use crate::client::Piece;

/// What becomes of the rows of an id that is given several times.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeats {
    Add,
    LastWins,
}

#[derive(Debug)]
pub(super) struct Routing {
    dtype: DType,
    storage: Option<DType>,
    row_bytes: usize,
    /// Each id with its position in the call: by partition, id and position.
    sorted: Vec<(u64, usize)>,
    /// Where each distinct id starts in `sorted`, and then the end.
    starts: Vec<usize>,
    /// The distinct ids of each bucket of a table.
    buckets: Option<Vec<Range<usize>>>,
}

impl Routing {
    /// The ids of a dense key are within its bounds.
    pub(super) fn new(ids: &[u64], spec: &KeySpec, num_shards: u32) -> Self {
        let is_table = spec.table.is_some();
        let bin = |id| if is_table { partition_of(id) } else { 0 };
        let mut ends = [0; PARTITIONS];
        ids.iter().for_each(|&id| ends[bin(id)] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut sorted = vec![(0, 0); ids.len()];
        for (position, &id) in ids.iter().enumerate() {
            let end = &mut ends[bin(id)];
            sorted[*end] = (id, position);
            *end += 1;
        }

        let mut start = 0;
        for end in ends {
            sorted[std::mem::replace(&mut start, end)..end].sort_unstable();
        }
        let mut starts = Vec::with_capacity(ids.len() + 1);
        starts.extend((0..ids.len()).filter(|&at| at == 0 || sorted[at].0 != sorted[at - 1].0));
        starts.push(ids.len());
        let dtype = spec.layout.dtype();
        let row_bytes = spec.row_shape().iter().product::<usize>() * dtype.size();
        let count = spec.buckets(num_shards);
        let first_of = |partition: usize| {
            let before = partition.checked_sub(1).map_or(0, |last| ends[last]);
            starts.partition_point(|&start| start < before)
        };
        let bucket = |index| {
            let partitions = partitions_in(index, count);
            first_of(partitions.start)..first_of(partitions.end)
        };
        let buckets = is_table.then(|| (0..count).map(bucket).collect());
        Self {
            dtype,
            storage: spec.table.and_then(|table| table.storage),
            row_bytes,
            sorted,
            starts,
            buckets,
        }
    }

    /// For some bytes of the distinct rows, which may start and end within a row: each part of
    /// them, with each offset in the call's array where it belongs.
    pub(super) fn places(&self, bytes: Range<usize>) -> Vec<(Range<usize>, usize)> {
        let (mut distinct, mut within) =
            (bytes.start / self.row_bytes, bytes.start % self.row_bytes);
        let (mut start, mut places) = (0, Vec::with_capacity(bytes.len() / self.row_bytes));
        while start < bytes.len() {
            let end = bytes.len().min(start + self.row_bytes - within);
            for &(_, position) in self.group(distinct) {
                places.push((start..end, position * self.row_bytes + within));
            }
            (distinct, within, start) = (distinct + 1, 0, end);
        }
        places
    }

    /// Copies `value`, which has these `bytes` of the distinct rows, to its places in the call's `output`.
    /// Returns the number of bytes written.
    pub(super) fn scatter(&self, bytes: Range<usize>, value: &[u8], output: &mut [u8]) -> usize {
        let size = self.row_bytes;
        if self.buckets.is_none() {
            let places = self.places(bytes);
            for (part, offset) in &places {
                output[*offset..][..part.len()].copy_from_slice(&value[part.clone()]);
            }
            return places.iter().map(|(part, _)| part.len()).sum();
        }
        // The pieces of a table have whole rows.
        let distinct = bytes.start / size..bytes.end / size;
        for (row, distinct) in value.chunks_exact(size).zip(distinct.clone()) {
            if let Some(&(_, ahead)) = self.sorted.get(self.starts[distinct] + LOOKAHEAD) {
                prefetch(&output[ahead * size..][..size]);
            }
            for &(_, position) in self.group(distinct) {
                output[position * size..][..size].copy_from_slice(row);
            }
        }
        (self.starts[distinct.end] - self.starts[distinct.start]) * size
    }

    /// What a pull sends.
    pub(super) fn requests(&self) -> Vec<Piece> {
        match &self.buckets {
            Some(buckets) => {
                let ids = Vec::from_iter(self.ids().map(u64::to_le_bytes)).into_flattened();
                self.cut_records(buckets, ids.into(), ID_BYTES, self.most_rows())
            }
            None => self.cut_runs(&[], Content::Bounds),
        }
    }

    /// What a push or a `set_rows` sends. It is a copy of `rows`.
    pub(super) fn records(&self, rows: &[u8], repeats: Repeats) -> Result<Vec<Piece>> {
        let Some(buckets) = &self.buckets else {
            return Ok(self.cut_runs(self.merge(rows, repeats, 0)?.bytes()?, Content::Data));
        };
        if let Some(storage) = self.storage.filter(|_| repeats == Repeats::LastWins) {
            let largest = magnitude(self.dtype, [rows]);
            if largest.is_finite() && largest > storage.largest() {
                invalid!(
                    "a row has {largest:e}, which its table's storage of {storage} cannot hold"
                );
            }
        }
        let (mut payload, size) = (self.merge(rows, repeats, ID_BYTES)?, ID_BYTES + self.row_bytes);
        for (record, id) in payload.bytes_mut()?.chunks_mut(size).zip(self.ids()) {
            record[..ID_BYTES].copy_from_slice(&id.to_le_bytes());
        }
        // A round takes one push of each worker for each bucket, however large.
        let most = if repeats == Repeats::Add { usize::MAX } else { self.most_rows() };
        Ok(self.cut_records(buckets, Arc::new(payload).lend()?, size, most))
    }

    /// A row for each distinct id, with `gap` bytes before it.
    fn merge(&self, rows: &[u8], repeats: Repeats, gap: usize) -> Result<Block> {
        let (cpu, dtype, size) = (Context::Cpu.device()?, self.dtype, self.row_bytes);
        let row = |position: usize| &rows[position * size..][..size];
        let mut merged = cpu.storage().alloc(self.ids().len() * (gap + size))?;
        let mut total = cpu.storage().alloc(size / dtype.size() * dtype.wide().size())?;
        for (distinct, record) in merged.bytes_mut()?.chunks_mut((gap + size).max(1)).enumerate() {
            let (group, target) = (self.group(distinct), &mut record[gap..]);
            if let Some(&(_, ahead)) = self.sorted.get(self.starts[distinct] + LOOKAHEAD) {
                prefetch(row(ahead));
            }
            if group.len() == 1 || repeats == Repeats::LastWins {
                target.copy_from_slice(row(group[group.len() - 1].1));
                continue;
            }
            sum_rows(dtype, group.iter().map(|&(_, at)| (row(at), 1.0)), total.bytes_mut()?);
            match dtype == dtype.wide() {
                true => target.copy_from_slice(total.bytes()?),
                false => cpu.cast(&mut [Cast {
                    source: total.span(),
                    from: dtype.wide(),
                    target: target.into(),
                    to: dtype,
                }])?,
            }
        }
        Ok(merged)
    }

    /// The distinct ones.
    fn ids(&self) -> impl ExactSizeIterator<Item = u64> {
        self.starts[..self.starts.len() - 1].iter().map(|&start| self.sorted[start].0)
    }

    fn group(&self, distinct: usize) -> &[(u64, usize)] {
        &self.sorted[self.starts[distinct]..self.starts[distinct + 1]]
    }

    /// The most rows that one request may read or set.
    fn most_rows(&self) -> usize {
        MAX_ROWS_BYTES / (ID_BYTES + self.row_bytes)
    }

    /// Cuts records of this `size` into pieces of at `most` so many. A bucket that has no id gets no piece.
    fn cut_records(
        &self,
        buckets: &[Range<usize>],
        payload: Bytes,
        size: usize,
        most: usize,
    ) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (bucket, rows) in buckets.iter().enumerate() {
            for start in rows.clone().step_by(most) {
                let end = rows.end.min(start.saturating_add(most));
                let bytes = start * self.row_bytes..end * self.row_bytes;
                pieces.push(Piece {
                    bucket,
                    bytes,
                    payload: payload.slice(start * size..end * size),
                });
            }
        }
        pieces
    }

    /// One piece for each slice that has any of the rows.
    fn cut_runs(&self, merged: &[u8], content: Content) -> Vec<Piece> {
        let starts = self.ids().map(|id| id as usize * self.row_bytes);
        let (mut pieces, mut done) = (Vec::<(usize, Range<usize>, Vec<u8>)>::new(), 0);
        for mut run in runs::join(starts.map(|start| start..start + self.row_bytes)) {
            while !run.is_empty() {
                let (slice, start) = (run.start / SLICE_BYTES, run.start % SLICE_BYTES);
                let length = run.len().min(SLICE_BYTES - start);
                let same_slice = pieces.pop_if(|(last, ..)| *last == slice);
                let (_, bytes, mut payload) = same_slice.unwrap_or((slice, done..done, Vec::new()));
                payload.extend(runs::header(&(start..start + length)));
                if content == Content::Data {
                    payload.extend(&merged[done..][..length]);
                }
                (done, run.start) = (done + length, run.start + length);
                pieces.push((slice, bytes.start..done, payload));
            }
        }
        let piece =
            |(bucket, bytes, payload)| Piece { bucket, bytes, payload: Bytes::from(payload) };
        pieces.into_iter().map(piece).collect()
    }
}
