//! The weights and optimizer state of one bucket, behind one interface for dense keys and tables.
//!
//! A bucket's state machine decides what is to be done and hands out [`Work`]. The driver runs that
//! work on the [`Store`], in order, and passes each [`Report`] back.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::{Id, SavedPart};
use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::table::{ID_BYTES, partitions_in};
use gradmill_common::{Error, Result};
use gradmill_proto::data::RowVerb;
use gradmill_proto::figures::RowCounts;

use crate::dense::{self, Dense};
use crate::hooks::Hooks;
use crate::resources::Resources;
use crate::table::{self, Table};
use crate::work::step::StepWork;
use crate::work::{Closing, Computed, Report, Work};

/// The weights and optimizer state of one bucket.
pub struct Store(Kind);

#[allow(clippy::large_enum_variant, reason = "a store is behind an `Arc` already")]
enum Kind {
    Dense(Dense),
    Table(Table),
}

/// The data that has been read from a checkpoint for one store. It is in host memory, and takes
/// effect only in [`Store::install`].
#[derive(Default)]
pub(crate) struct RestoredContents {
    dense: Option<dense::RestoredTensors>,
    table: Option<table::RestoredWeights>,
}

/// An iterator over the checkpoint parts of a store as it was at a save. Each part is made when it
/// is asked for.
pub(crate) struct CapturedParts {
    store: Arc<Store>,
    draft: Id,
    /// A dense store's capture, until the first call of `next` turns it into `parts`.
    dense: Option<Arc<dense::Capture>>,
    parts: std::vec::IntoIter<SavedPart>,
}

impl Iterator for CapturedParts {
    type Item = Result<SavedPart>;

    fn next(&mut self) -> Option<Result<SavedPart>> {
        match (&self.store.0, self.dense.take()) {
            (Kind::Table(table), _) => return table.next_part(self.draft).transpose(),
            (Kind::Dense(dense), Some(capture)) => match dense.captured_parts(&capture) {
                Ok(parts) => self.parts = parts.into_iter(),
                Err(error) => return Some(Err(error)),
            },
            (Kind::Dense(_), None) => {}
        }
        self.parts.next().map(Ok)
    }
}

impl Drop for CapturedParts {
    fn drop(&mut self) {
        if let Kind::Table(table) = &self.store.0 {
            table.end_capture(self.draft);
        }
    }
}

impl From<Dense> for Store {
    fn from(dense: Dense) -> Self {
        Self(Kind::Dense(dense))
    }
}

impl Store {
    /// Creates an empty store for bucket `index` of a key, in a job that has `shards` shards.
    pub(crate) fn new(
        resources: &Arc<Resources>,
        spec: Arc<KeySpec>,
        index: usize,
        shards: u32,
    ) -> Self {
        Self(match spec.table {
            None => Kind::Dense(Dense::new(resources.clone(), spec, index)),
            Some(_) => {
                let partitions = partitions_in(index, spec.buckets(shards));
                Kind::Table(Table::new(resources, spec, partitions))
            }
        })
    }

    /// Does one piece of work, and returns its report if it is of a kind that has one. If there is
    /// an `updater`, it updates the keys that have no optimizer.
    pub fn run(&self, work: Work, updater: Option<&Hooks>) -> Option<Report> {
        let copied = match (work, &self.0) {
            (Work::Copy { log, rows }, Kind::Table(table)) => table.copy(log, rows),
            (Work::Copy { log, .. }, Kind::Dense(dense)) => dense.copy(log),
            (Work::Overwrite(copied), Kind::Table(table)) => table.overwrite(&copied),
            (Work::Overwrite(copied), Kind::Dense(dense)) => dense.overwrite(&copied),
            (work, Kind::Table(table)) => return table.run(work, updater.is_some()),
            (work, Kind::Dense(dense)) => {
                return dense::run_all([(dense, work)], updater).pop().flatten();
            }
        };
        let broken =
            |error| Computed::Broken(format!("cannot copy key {}: {error}", self.spec().key));
        Some(copied.unwrap_or_else(broken).into())
    }

    pub(crate) fn as_dense(&self) -> Option<&Dense> {
        if let Kind::Dense(dense) = &self.0 { Some(dense) } else { None }
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.0, Kind::Table(_))
    }

    pub(crate) fn row_counts(&self) -> Option<RowCounts> {
        if let Kind::Table(table) = &self.0 { Some(table.row_counts()) } else { None }
    }

    /// The spec of the bucket's first key.
    pub(crate) fn spec(&self) -> &Arc<KeySpec> {
        match &self.0 {
            Kind::Dense(dense) => &dense.spec,
            Kind::Table(table) => &table.spec,
        }
    }

    /// The index of a dense key's slice, or a table's range of partitions, as checkpoints number
    /// them.
    pub(crate) fn slices(&self) -> Range<usize> {
        match &self.0 {
            Kind::Dense(dense) => dense.index..dense.index + 1,
            Kind::Table(table) => table.partitions.clone(),
        }
    }

    /// The size of the bucket's value on the wire, or 0 for a table.
    pub(crate) fn bytes(&self) -> usize {
        self.as_dense().map_or(0, |dense| dense.bytes)
    }

    /// Estimates how many bytes `work` goes through, and so how much memory it takes while it runs.
    /// The driver limits its queue and its batches by this figure.
    pub(crate) fn cost(&self, work: &Work) -> usize {
        match (work, &self.0) {
            (Work::Fold(addends) | Work::Close(_, Closing { addends, .. }), Kind::Dense(dense)) => {
                (1 + addends.len()) * dense.bytes
            }
            // An init counts many times over, to keep batches of inits small. Each batch checks
            // only once that the device has room left for the rounds of other keys.
            (Work::Init { .. }, Kind::Dense(dense)) => 32 * dense.bytes,
            (Work::Step(_, StepWork::Add { addends, .. }), Kind::Dense(dense)) => {
                (1 + addends.len()) * dense.bytes
            }
            (_, Kind::Dense(dense)) => dense.bytes,
            (Work::Rows(request), Kind::Table(table)) => match request.verb {
                RowVerb::Scan => SLICE_BYTES,
                RowVerb::Set => request.payload.len(),
                _ => request.payload.len() / ID_BYTES * table.spec.layout.bytes(),
            },
            (Work::Close(_, closing), _) => {
                closing.addends.iter().map(|addend| addend.bytes.len()).sum()
            }
            (Work::ReadPoint(_), _) => 0,
            (Work::Redo(change), _) => change.payload.values.len(),
            _ => SLICE_BYTES,
        }
    }

    /// The host memory that this store has booked in its server's budget.
    pub(crate) fn booked_bytes(&self) -> usize {
        match &self.0 {
            Kind::Dense(dense) => dense.account.bytes(),
            Kind::Table(table) => table.account.bytes(),
        }
    }

    /// Captures the store's present contents for the checkpoint `draft`. For a delta, it captures
    /// only what has changed since the checkpoint `base`. `specs` describe the bucket's keys.
    pub(crate) fn capture(
        self: Arc<Self>,
        specs: Vec<Arc<KeySpec>>,
        draft: Id,
        base: Option<Id>,
    ) -> CapturedParts {
        let dense = match &self.0 {
            Kind::Dense(dense) => dense.capture(specs, draft, base),
            Kind::Table(table) => {
                table.capture(draft, base);
                None
            }
        };
        CapturedParts { store: self, draft, dense, parts: Vec::new().into_iter() }
    }

    /// Adds one `part` of a checkpoint to `read`. The caller has checked that the part fits the
    /// key. `file` is where it came from, for error messages.
    pub(crate) fn restore(
        &self,
        part: &SavedPart,
        file: &str,
        read: &mut RestoredContents,
    ) -> Result<()> {
        match &self.0 {
            Kind::Dense(dense) => dense.restore(part, file, &mut read.dense),
            Kind::Table(table) => table.restore(part, file, &mut read.table),
        }
    }

    /// Replaces the store's contents with what has been read, and returns the new value, which is
    /// empty for a table. If all parts have been read, only a lack of memory or a failure of the
    /// device can make this fail.
    pub(crate) fn install(&self, restored: RestoredContents) -> Result<Bytes> {
        match (&self.0, restored) {
            (Kind::Dense(dense), RestoredContents { dense: Some(restored), .. }) => {
                dense.install(restored)
            }
            (Kind::Table(table), RestoredContents { table: Some(restored), .. }) => {
                table.install(restored);
                Ok(Bytes::new())
            }
            _ => Err(Error::Uninitialized),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store(key {}, slices {:?})", self.spec().key, self.slices())
    }
}
