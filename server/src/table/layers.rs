//! Keeps the weights that rows had at earlier points, so that readers can see an old version of a
//! table.
//!
//! Rows are updated in place, so the table copies each one aside before it changes. A *layer* holds
//! the copies that are made from one [`ReadPoint`] to the next. To read an id at a read point, look
//! in that read point's layer and then in each later one. If none has the id, its row has not
//! changed.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::addressing::scan_order;
use crate::read_point::{ReadPoint, WeakReadPoint};

/// A layer builds its index only after more than this many changes, or when it is read. Until then
/// it just appends to a log, and most layers are dropped before that.
const CHANGES_PER_INDEXING: usize = 4;

/// The rough overhead of an id in a layer, besides its row.
const BYTES_PER_ID: usize = 32;

/// What is about to happen to a row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowChange {
    Inserted,
    Written,
    Removed,
}

/// A table's number of rows and number of rounds.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub(super) stored: u64,
    pub(super) rounds: u64,
}

/// The old weights of the rows that have changed between one read point and the next.
struct Layer {
    read_point: WeakReadPoint,
    /// The table's totals at the read point.
    totals: Totals,
    /// The changes of rows that are not in `index` yet. Their old weights follow `indexed_bytes` in
    /// `rows`, in this order.
    log: Vec<(u64, RowChange)>,
    /// How many changes of the table have begun since the index was last updated.
    unindexed_changes: usize,
    /// The old weights, one row after the other.
    rows: Vec<u8>,
    /// Where in `rows` the first copy of each id's row starts, or `None` if the id had no row.
    index: HashMap<u64, Option<usize>>,
    /// The length of the start of `rows` that `index` covers.
    indexed_bytes: usize,
    /// The ids whose rows have been removed, as `(scan_order(id), id)`.
    removed: BTreeSet<(u64, u64)>,
}

/// All layers of a table, oldest first.
pub(super) struct Layers {
    all: Vec<Layer>,
    /// The size of a row's weights, as they are stored.
    row_bytes: usize,
}

/// A view of the table as it was at one read point.
#[derive(Clone, Copy)]
pub(super) struct PastView<'a> {
    /// The read point's layer and all later ones.
    layers: &'a [Layer],
    row_bytes: usize,
}

impl Layers {
    pub(super) fn new(row_bytes: usize) -> Self {
        Self { all: Vec::new(), row_bytes }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Starts a new layer at `read_point`.
    pub(super) fn start_layer(&mut self, read_point: WeakReadPoint, totals: Totals) {
        // Reuse the buffers of a layer that has just been dropped. In a job that waits for
        // replacements, each step has a layer of about the same size, and this spares touching
        // fresh memory for it.
        let (mut log, mut rows) = self.prune().map(|old| (old.log, old.rows)).unwrap_or_default();
        log.shrink_to(2 * log.len());
        rows.shrink_to(2 * rows.len());
        log.clear();
        rows.clear();
        self.all.push(Layer {
            read_point,
            totals,
            log,
            unindexed_changes: 0,
            rows,
            index: HashMap::default(),
            indexed_bytes: 0,
            removed: BTreeSet::new(),
        });
    }

    /// Call before each change of some rows.
    pub(super) fn begin_change(&mut self) {
        self.prune();
        if let Some(last) = self.all.last_mut() {
            last.unindexed_changes += 1;
            if last.unindexed_changes > CHANGES_PER_INDEXING {
                last.update_index(self.row_bytes);
            }
        }
    }

    /// Sets a row aside in the newest layer before it changes. `row` is the row as it is stored, or
    /// empty if it is about to be inserted.
    #[inline]
    pub(super) fn record(&mut self, id: u64, change: RowChange, row: &[u8]) {
        if let Some(last) = self.all.last_mut() {
            last.log.push((id, change));
            last.rows.extend_from_slice(&row[..row.len().min(self.row_bytes)]);
        }
    }

    /// Call after each change, to charge the newest layer's memory to the budget.
    pub(super) fn end_change(&self) {
        if let Some(last) = self.all.last() {
            last.charge();
        }
    }

    /// Returns the index of the read point's layer, and brings the indexes of that layer and all
    /// later ones up to date. Returns `None` if the table has been replaced since the read point.
    pub(super) fn at(&mut self, read_point: &ReadPoint) -> Option<usize> {
        self.prune();
        let starts_here = |layer: &Layer| layer.read_point.refers_to(read_point);
        let first = self.all.iter().position(starts_here)?;
        for layer in &mut self.all[first..] {
            layer.update_index(self.row_bytes);
        }
        Some(first)
    }

    /// Returns the view at a read point. `first` is what [`at`](Self::at) has just returned for
    /// that read point.
    pub(super) fn since(&self, first: usize) -> PastView<'_> {
        PastView { layers: &self.all[first..], row_bytes: self.row_bytes }
    }

    /// Merges each layer whose read point has been dropped into the layer before it, or discards it
    /// if it is the oldest. Returns one of the removed layers, so that its buffers can be reused.
    fn prune(&mut self) -> Option<Layer> {
        let mut spare = None;
        while let Some(at) = self.all.iter().position(|layer| layer.read_point.is_dropped()) {
            let gone = self.all.remove(at);
            if at > 0 {
                self.all[at - 1].absorb(&gone, self.row_bytes);
            }
            spare = Some(gone);
        }
        spare
    }
}

impl Layer {
    /// Moves the log into the index, and compacts `rows` so that it keeps only the first copy of
    /// each row.
    fn update_index(&mut self, row_bytes: usize) {
        let mut next = self.indexed_bytes;
        for (id, change) in self.log.drain(..) {
            let start = next;
            next += if change == RowChange::Inserted { 0 } else { row_bytes };
            match (self.index.entry(id), change) {
                (Entry::Vacant(entry), RowChange::Inserted) => {
                    entry.insert(None);
                }
                (Entry::Vacant(entry), _) => {
                    self.rows.copy_within(start..next, self.indexed_bytes);
                    entry.insert(Some(self.indexed_bytes));
                    self.indexed_bytes += row_bytes;
                }
                // A row that has come and gone leaves no trace, so a stream of new ids cannot fill
                // the memory.
                (Entry::Occupied(entry), RowChange::Removed) if entry.get().is_none() => {
                    entry.remove();
                    continue;
                }
                (Entry::Occupied(_), _) => {}
            }
            if change == RowChange::Removed {
                self.removed.insert((scan_order(id), id));
            }
        }
        self.rows.truncate(self.indexed_bytes);
        self.unindexed_changes = 0;
    }

    /// Merges the next layer, `later`, into this one.
    fn absorb(&mut self, later: &Self, row_bytes: usize) {
        for (&id, start) in &later.index {
            let was_removed = later.removed.contains(&(scan_order(id), id));
            let Some(start) = *start else {
                self.log.push((id, RowChange::Inserted));
                continue;
            };
            self.log.push((id, RowChange::Written));
            self.rows.extend_from_slice(&later.rows[start..][..row_bytes]);
            if was_removed {
                self.removed.insert((scan_order(id), id));
            }
        }
        self.log.extend_from_slice(&later.log);
        self.rows.extend_from_slice(&later.rows[later.indexed_bytes..]);
        self.update_index(row_bytes);
        self.charge();
    }

    /// Sets the read point's charge to this layer's size.
    fn charge(&self) {
        if let Some(charge) = self.read_point.charge() {
            let ids = self.index.len() + self.log.len() + self.removed.len();
            charge.set(self.rows.len() + ids * BYTES_PER_ID);
        }
    }
}

impl<'a> PastView<'a> {
    pub(super) fn totals(self) -> Totals {
        self.layers[0].totals
    }

    /// Looks up an id at the read point. Returns `None` if its row has not changed since,
    /// `Some(None)` if it had no row, and otherwise the weights as they were stored.
    pub(super) fn row(self, id: u64) -> Option<Option<&'a [u8]>> {
        let Self { layers, row_bytes } = self;
        layers.iter().find_map(|layer| {
            Some(layer.index.get(&id)?.map(|start| &layer.rows[start..][..row_bytes]))
        })
    }

    /// Turns the `ids` that a scan of the present table has found between the cursors `start` and
    /// `end` into the ids that had rows there at the read point. If a layer has more than `most`
    /// removed rows in that range, `end` is lowered to keep the reply small.
    pub(super) fn correct_scan(self, ids: &mut Vec<u64>, start: u64, end: &mut u64, most: usize) {
        if start < *end {
            for layer in self.layers {
                if let Some(&(order, _)) = layer.removed.range((start, 0)..(*end, 0)).nth(most) {
                    *end = order + 1;
                }
                ids.extend(layer.removed.range((start, 0)..(*end, 0)).map(|&(_, id)| id));
            }
        }
        ids.retain(|&id| scan_order(id) < *end && self.row(id) != Some(None));
        ids.sort_unstable();
        ids.dedup();
    }
}
