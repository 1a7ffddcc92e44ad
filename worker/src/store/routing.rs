//! Where the ids of one call go: each once, to its partition, in pieces that fit a message.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context};
use gradmill_common::dtype::Layout;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::table::{ID_BYTES, PARTITIONS, partition_of, sum_rows};

use crate::client::Piece;

/// What becomes of the rows of an id that is given several times.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeats {
    Add,
    LastWins,
}

#[derive(Debug)]
pub(super) struct Routing {
    /// Of one row.
    layout: Layout,
    /// Each id with its position in the call: by partition, id and position.
    sorted: Vec<(u64, usize)>,
    /// Where each distinct id starts in `sorted`, and then the end.
    starts: Vec<usize>,
    /// The distinct ids of each partition.
    partitions: Vec<Range<usize>>,
}

impl Routing {
    pub(super) fn new(ids: &[u64], layout: Layout) -> Self {
        let mut ends = [0; PARTITIONS];
        ids.iter().for_each(|&id| ends[partition_of(id)] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut sorted = vec![(0, 0); ids.len()];
        for (position, &id) in ids.iter().enumerate() {
            let end = &mut ends[partition_of(id)];
            sorted[*end] = (id, position);
            *end += 1;
        }

        let (mut starts, mut partitions, mut start) =
            (Vec::with_capacity(ids.len() + 1), Vec::new(), 0);
        for end in ends {
            sorted[start..end].sort_unstable();
            let first = starts.len();
            starts
                .extend((start..end).filter(|&at| at == start || sorted[at].0 != sorted[at - 1].0));
            partitions.push(first..starts.len());
            start = end;
        }
        starts.push(ids.len());
        Self { layout, sorted, starts, partitions }
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.layout.bytes()
    }

    /// The positions in the call of the distinct id of this number.
    pub(super) fn positions(&self, distinct: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.group(distinct).iter().map(|&(_, position)| position)
    }

    /// Just the ids, for a pull.
    pub(super) fn requests(&self) -> Vec<Piece> {
        let ids = (0..self.distinct()).flat_map(|distinct| self.group(distinct)[0].0.to_le_bytes());
        self.cut(Vec::from_iter(ids).into(), ID_BYTES)
    }

    /// The ids with their rows.
    pub(super) fn records(&self, rows: &[u8], repeats: Repeats) -> Result<Vec<Piece>> {
        let (cpu, dtype, size) = (Context::Cpu.device()?, self.layout.dtype(), self.row_bytes());
        let row = |position: usize| &rows[position * size..][..size];
        let mut payload = cpu.storage().alloc(self.distinct() * (ID_BYTES + size))?;
        let mut total = cpu.storage().alloc(self.layout.elements() * dtype.wide().size())?;
        for (distinct, record) in payload.bytes_mut()?.chunks_mut(ID_BYTES + size).enumerate() {
            let (group, (id, target)) = (self.group(distinct), record.split_at_mut(ID_BYTES));
            id.copy_from_slice(&group[0].0.to_le_bytes());
            if group.len() == 1 || repeats == Repeats::LastWins {
                target.copy_from_slice(row(group[group.len() - 1].1));
                continue;
            }
            sum_rows(
                dtype,
                self.positions(distinct).map(|position| (row(position), 1.0)),
                total.bytes_mut()?,
            );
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
        Ok(self.cut(Arc::new(payload).lend()?, ID_BYTES + size))
    }

    fn distinct(&self) -> usize {
        self.starts.len() - 1
    }

    fn group(&self, distinct: usize) -> &[(u64, usize)] {
        &self.sorted[self.starts[distinct]..self.starts[distinct + 1]]
    }

    /// A partition that has no id gets no piece.
    fn cut(&self, payload: Bytes, record_bytes: usize) -> Vec<Piece> {
        let (most, mut pieces) = (SLICE_BYTES / (ID_BYTES + self.row_bytes()), Vec::new());
        for (partition, rows) in self.partitions.iter().enumerate() {
            for start in rows.clone().step_by(most) {
                let rows = start..rows.end.min(start + most);
                let payload = payload.slice(rows.start * record_bytes..rows.end * record_bytes);
                pieces.push(Piece { partition, first_row: start, payload });
            }
        }
        pieces
    }
}
