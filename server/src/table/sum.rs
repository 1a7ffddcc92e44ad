//! The sum of a table's round: one row for each id that was pushed.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::{Context, Sum, squared_norm};
use gradmill_common::dtype::Layout;
use gradmill_common::storage::{Block, Storage};
use gradmill_common::table::{ID_BYTES, ids_in, partition_of, records, row_order, sum_rows};
use gradmill_common::{Result, invalid};
use gradmill_proto::log::Payload;

use crate::work::Addend;

pub(super) struct Total {
    /// By partition, and ascending within each. The order of a norm's additions then does not depend on
    /// the number of shards.
    pub(super) ids: Vec<u64>,
    /// In the wide type.
    pub(super) rows: Arc<Block>,
}

/// The size of a row with this layout, in the wide type.
pub(super) fn wide_bytes(row: &Layout) -> usize {
    row.elements() * row.dtype().wide().size()
}

impl Total {
    /// Adds up the rows of each id, in the order of `addends`. Each has the layout `row`.
    pub(super) fn of(
        row: &Layout,
        addends: &[Addend],
        divisor: Option<f64>,
        host: &Storage,
    ) -> Result<Self> {
        let bytes: usize = addends.iter().map(|addend| addend.bytes.len()).sum();
        let mut all = Vec::with_capacity(bytes / (ID_BYTES + row.bytes()));
        for Addend { bytes, weight, .. } in addends {
            all.extend(
                records(bytes, row.bytes()).map(|(id, values)| (row_order(id), values, *weight)),
            );
        }
        // Each worker's rows come in this order, so the sort only has to merge them.
        all.sort_by_key(|&(order, ..)| order);
        let mut ids = Vec::from_iter(all.iter().map(|&(order, ..)| order as u64));
        ids.dedup();
        let mut rows = host.alloc(ids.len() * wide_bytes(row))?;
        for (total, group) in
            rows.bytes_mut()?.chunks_mut(wide_bytes(row)).zip(all.chunk_by(|a, b| a.0 == b.0))
        {
            sum_rows(row.dtype(), group.iter().map(|&(_, values, weight)| (values, weight)), total);
        }
        if divisor.is_some() {
            Context::Cpu.device()?.sum(&mut [Sum {
                resume: true,
                divisor,
                ..Sum::of(row.dtype(), [], &mut rows)
            }])?;
        }
        Ok(Self { ids, rows: Arc::new(rows) })
    }

    /// That of each partition which has rows.
    pub(super) fn squared_norms(&self, row: &Layout) -> Vec<f64> {
        let mut rest = self.rows.bytes().unwrap_or_default();
        let partitions = self.ids.chunk_by(|&a, &b| partition_of(a) == partition_of(b));
        let norm = |ids: &[u64]| {
            squared_norm(
                row.dtype().wide(),
                rest.split_off(..ids.len() * wide_bytes(row)).unwrap_or_default(),
            )
        };
        partitions.map(norm).collect()
    }

    /// What a primary sends its backup.
    pub(super) fn payload(&self) -> Result<Payload> {
        let places = Bytes::copy_from_slice(bytemuck::cast_slice(&self.ids));
        Ok(Payload { places, values: self.rows.clone().lend()? })
    }

    /// Undoes [`payload`](Self::payload).
    pub(super) fn received(
        row: &Layout,
        Payload { places, values }: &Payload,
        host: &Storage,
    ) -> Result<Self> {
        let ids = ids_in(places);
        if values.len() != ids.len() * wide_bytes(row)
            || !ids.is_sorted_by(|&a, &b| row_order(a) < row_order(b))
        {
            invalid!("{} bytes are not the rows of {} ascending ids", values.len(), ids.len());
        }
        Ok(Self { ids, rows: Arc::new(host.copy_of(&values[..])?) })
    }
}
