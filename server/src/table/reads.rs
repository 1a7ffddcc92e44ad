//! Reads the rows of a table, as they are or as they were at a read point. A read never creates a
//! row.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context};
use gradmill_common::storage::Storage;
use gradmill_common::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{ID_BYTES, MAX_ROWS_BYTES, to_records};
use gradmill_proto::data::{Peer, Scan, Scanned};

use super::addressing::Slot;
use super::format::Format;
use super::layers::Totals;
use super::weights::Weights;

impl Weights {
    /// Returns the weights of `ids`. An id that has no row gives its initial weights or, if `zeros`
    /// is set, zeros. For a read at a read point, `layer` is the index of that read point's layer.
    pub(super) fn read(
        &mut self,
        peer: Peer,
        ids: Vec<u64>,
        zeros: bool,
        layer: Option<usize>,
        host: &Storage,
    ) -> Result<Bytes> {
        let slots = self.rows.find_all(&ids);
        let rows = self.read_at(&ids, &slots, zeros, layer, host);
        if let Peer::Worker(rank) = peer {
            self.rows.remember(rank, ids, slots);
        }
        rows
    }

    /// Returns the next rows of a scan with their ids, and the cursor after them, as an encoded
    /// [`Scanned`]. `layer` is as for [`read`](Self::read).
    pub(super) fn scan(&self, scan: Scan, layer: Option<usize>, host: &Storage) -> Result<Bytes> {
        let most = (scan.rows as usize).min(MAX_ROWS_BYTES / (ID_BYTES + self.format.wide_bytes));
        let (slots, mut cursor) = self.rows.scan(scan.cursor, most);
        let mut ids = Vec::from_iter(slots.iter().map(|&slot| self.rows.id(slot)));
        let mut slots = Vec::from_iter(slots.into_iter().map(Some));
        let mut totals = Totals { stored: self.rows.len() as u64, rounds: self.rounds };
        if let Some(earlier) = layer.map(|layer| self.rows.layers.since(layer)) {
            earlier.correct_scan(&mut ids, scan.cursor, &mut cursor, most);
            slots = self.rows.find_all(&ids);
            totals = earlier.totals();
        }
        let records = to_records(&ids, &self.read_at(&ids, &slots, false, layer, host)?).into();
        Ok(Scanned { cursor, stored: totals.stored, rounds: totals.rounds, records }.encode())
    }

    /// Like [`read`](Self::read), for ids whose `slots` have been looked up. The rows are in the
    /// key's own type.
    fn read_at(
        &self,
        ids: &[u64],
        slots: &[Option<Slot>],
        zeros: bool,
        layer: Option<usize>,
        host: &Storage,
    ) -> Result<Bytes> {
        let Format { dtype, wide_bytes, .. } = self.format;
        let mut stored = self.rows_at(slots);
        if let Some(earlier) = layer.map(|layer| self.rows.layers.since(layer)) {
            for (row, &id) in stored.iter_mut().zip(ids) {
                *row = earlier.row(id).unwrap_or(*row);
            }
        }
        let mut rows = host.alloc(ids.len() * wide_bytes)?;
        self.gather(ids, &stored, 0, zeros, rows.bytes_mut()?.chunks_mut(wide_bytes));
        let from = dtype.wide();
        let to = dtype;
        if from != to {
            let mut rounded = host.alloc(rows.size() / from.size() * to.size())?;
            Context::Cpu.device()?.cast(&mut [Cast {
                source: rows.span(),
                from,
                target: rounded.span_mut(),
                to,
            }])?;
            rows = rounded;
        }
        Arc::new(rows).lend()
    }

    pub(super) fn rows_at(&self, slots: &[Option<Slot>]) -> Vec<Option<&[u8]>> {
        slots.iter().map(|slot| Some(self.rows.row((*slot)?))).collect()
    }

    /// Copies each `stored` row, with `state_bytes` of its state, to the start of its target as a
    /// wide row. An id with no row gives its initial weights or, if `zeros` is set, zeros.
    pub(super) fn gather<'a>(
        &self,
        ids: &[u64],
        stored: &[Option<&[u8]>],
        state_bytes: usize,
        zeros: bool,
        targets: impl Iterator<Item = &'a mut [u8]>,
    ) {
        let bytes = self.format.stored_bytes + state_bytes;
        let mut ahead = stored.iter().flatten().map(|row| &row[..bytes]);
        for row in ahead.by_ref().take(LOOKAHEAD) {
            prefetch(row);
        }
        for ((target, row), &id) in targets.zip(stored).zip(ids) {
            prefetch(ahead.next().unwrap_or_default());
            match row {
                Some(row) => self.format.load(row, state_bytes, target),
                None if zeros => target.fill(0),
                None => self.initial.fill(id, &mut target[..self.format.wide_bytes]),
            }
        }
    }
}
