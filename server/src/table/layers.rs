//! The weights that rows had at earlier points, for readers.
//!
//! Rows are updated in place, so the table copies each one aside before it changes. A *layer* has those copies from one
//! [`Mark`] to the next. The table at a mark is the present one, but for the ids that this or a later layer has.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::rows::scan_order;
use crate::budget::{Budget, Charge};

/// A layer is only a log of changes until it has had so many, or is read. Most layers are gone by then.
const CHANGES_PER_INDEXING: usize = 4;

/// What an id takes in a layer besides its row, roughly.
const BYTES_PER_ID: usize = 32;

/// A point in a table's history. The table can be read as it was there for as long as the mark lives.
#[derive(Debug, Clone)]
pub struct Mark(Arc<Charge>);

/// A mark that keeps nothing alive.
#[derive(Debug, Clone)]
pub struct WeakMark(Weak<Charge>);

/// What is about to happen to a row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Inserted,
    Written,
    Removed,
}

/// What a table has in all.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub(super) stored: u64,
    pub(super) rounds: u64,
}

struct Layer {
    mark: WeakMark,
    totals: Totals,
    /// The changes that `index` does not have yet. Their rows are the last of `rows`, in this order.
    log: Vec<(u64, Fate)>,
    unindexed_changes: usize,
    rows: Vec<u8>,
    /// Where in `rows` the first copy of each id's row starts, or `None` if the id had no row.
    index: HashMap<u64, Option<usize>>,
    indexed_bytes: usize,
    /// The ids that have lost a row, in the order of a scan.
    removed: BTreeSet<(u64, u64)>,
}

/// Oldest first.
pub(super) struct Layers {
    all: Vec<Layer>,
    /// The size of a row's weights, as they are stored.
    row_bytes: usize,
}

/// The layers that show the table as it was at one mark.
#[derive(Clone, Copy)]
pub(super) struct Earlier<'a>(&'a [Layer], usize);

impl Mark {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self(Arc::new(budget.charge(0)))
    }

    pub(crate) fn downgrade(&self) -> WeakMark {
        WeakMark(Arc::downgrade(&self.0))
    }
}

impl Layers {
    pub(super) fn new(row_bytes: usize) -> Self {
        Self { all: Vec::new(), row_bytes }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Starts a layer.
    pub(super) fn mark(&mut self, mark: WeakMark, totals: Totals) {
        // Under `wait` each step has a layer of about the same size, whose memory need not be touched anew.
        let (mut log, mut rows) = self.prune().map(|old| (old.log, old.rows)).unwrap_or_default();
        log.shrink_to(2 * log.len());
        rows.shrink_to(2 * rows.len());
        log.clear();
        rows.clear();
        self.all.push(Layer {
            mark,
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

    /// `row` is how it is stored now, and is empty if it is about to be inserted.
    #[inline]
    pub(super) fn record(&mut self, id: u64, fate: Fate, row: &[u8]) {
        if let Some(last) = self.all.last_mut() {
            last.log.push((id, fate));
            last.rows.extend_from_slice(&row[..row.len().min(self.row_bytes)]);
        }
    }

    /// Call after each change.
    pub(super) fn end_change(&self) {
        self.all.last().into_iter().for_each(Layer::charge);
    }

    /// `None` if the table has been replaced since.
    pub(super) fn at(&mut self, mark: &Mark) -> Option<usize> {
        self.prune();
        let is_it = |layer: &Layer| layer.mark.0.as_ptr() == Arc::as_ptr(&mark.0);
        let first = self.all.iter().position(is_it)?;
        self.all[first..].iter_mut().for_each(|layer| layer.update_index(self.row_bytes));
        Some(first)
    }

    /// `first` is what [`at`](Self::at) has just returned.
    pub(super) fn since(&self, first: usize) -> Earlier<'_> {
        Earlier(&self.all[first..], self.row_bytes)
    }

    /// Adds each layer whose mark is gone to the one before it, or drops it if it is the first. Returns one of them.
    fn prune(&mut self) -> Option<Layer> {
        let mut spare = None;
        while let Some(at) = self.all.iter().position(|layer| layer.mark.0.strong_count() == 0) {
            let gone = self.all.remove(at);
            if let Some(before) = at.checked_sub(1).map(|before| &mut self.all[before]) {
                before.absorb(&gone, self.row_bytes);
            }
            spare = Some(gone);
        }
        spare
    }
}

impl Layer {
    /// Keeps only the first copy of each row.
    fn update_index(&mut self, row_bytes: usize) {
        let mut next = self.indexed_bytes;
        for (id, fate) in self.log.drain(..) {
            let start = next;
            next += if fate == Fate::Inserted { 0 } else { row_bytes };
            match (self.index.entry(id), fate) {
                (Entry::Vacant(entry), Fate::Inserted) => drop(entry.insert(None)),
                (Entry::Vacant(entry), _) => {
                    self.rows.copy_within(start..next, self.indexed_bytes);
                    entry.insert(Some(self.indexed_bytes));
                    self.indexed_bytes += row_bytes;
                }
                // A row that has come and gone leaves no trace, so a stream of new ids cannot fill the memory.
                (Entry::Occupied(entry), Fate::Removed) if entry.get().is_none() => {
                    entry.remove();
                    continue;
                }
                (Entry::Occupied(_), _) => {}
            }
            if fate == Fate::Removed {
                self.removed.insert((scan_order(id), id));
            }
        }
        self.rows.truncate(self.indexed_bytes);
        self.unindexed_changes = 0;
    }

    /// Takes the changes of the layer that has followed it.
    fn absorb(&mut self, later: &Self, row_bytes: usize) {
        for (&id, start) in &later.index {
            let was_removed = later.removed.contains(&(scan_order(id), id));
            self.log.push((id, start.map_or(Fate::Inserted, |_| Fate::Written)));
            if let Some(start) = *start {
                self.rows.extend_from_slice(&later.rows[start..][..row_bytes]);
                self.removed.extend(was_removed.then(|| (scan_order(id), id)));
            }
        }
        self.log.extend_from_slice(&later.log);
        self.rows.extend_from_slice(&later.rows[later.indexed_bytes..]);
        self.update_index(row_bytes);
        self.charge();
    }

    fn charge(&self) {
        if let Some(charge) = self.mark.0.upgrade() {
            let ids = self.index.len() + self.log.len() + self.removed.len();
            charge.set(self.rows.len() + ids * BYTES_PER_ID);
        }
    }
}

impl<'a> Earlier<'a> {
    pub(super) fn totals(self) -> Totals {
        self.0[0].totals
    }

    /// `None` if the id is as it was. Otherwise its stored weights, if it had a row.
    pub(super) fn row(self, id: u64) -> Option<Option<&'a [u8]>> {
        let Self(layers, row_bytes) = self;
        layers.iter().find_map(|layer| {
            Some(layer.index.get(&id)?.map(|start| &layer.rows[start..][..row_bytes]))
        })
    }

    /// Turns the `ids` that a scan has met between two cursors into those that had rows there. If many more than
    /// `most` have been removed, it moves the `end` forward.
    pub(super) fn correct_scan(self, ids: &mut Vec<u64>, start: u64, end: &mut u64, most: usize) {
        for layer in self.0.iter().filter(|_| start < *end).collect::<Vec<_>>() {
            if let Some(&(order, _)) = layer.removed.range((start, 0)..(*end, 0)).nth(most) {
                *end = order + 1;
            }
            ids.extend(layer.removed.range((start, 0)..(*end, 0)).map(|&(_, id)| id));
        }
        ids.retain(|&id| scan_order(id) < *end && self.row(id) != Some(None));
        ids.sort_unstable();
        ids.dedup();
    }
}
