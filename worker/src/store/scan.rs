//! Counting and listing the rows that a table has.

use std::ops::Range;
use std::sync::Arc;

use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::engine::Op;
use gradmill_common::key::Key;
use gradmill_common::ndarray::NDArray;
use gradmill_common::table::{ID_BYTES, ids_in, split_records};
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::{RowVerb, Scan, Scanned};

use super::caller::{Caller, KeptArrivals};
use super::{Pending, Worker};
use crate::client::{Call, Piece, RowItem, RowWork};

/// The approximate size of a batch. It is kept small because a server's thread serves nothing else
/// while it collects one.
const BATCH_BYTES: usize = 1 << 20;

/// One batch of a table's rows, from a scan.
#[derive(Debug)]
#[non_exhaustive]
pub struct RowBatch {
    /// The ids of the rows, in no particular order.
    pub ids: Vec<u64>,
    /// One row for each id.
    pub rows: NDArray,
    /// The cursor from which [`Worker::scan_rows_from`] continues, or `None` if this is the last
    /// batch.
    pub next: Option<u64>,
}

impl RowBatch {
    /// Iterates over the non-empty batches of a scan. `from` returns the batch at a cursor.
    #[doc(hidden)]
    pub fn all(from: impl Fn(u64) -> Result<Self>) -> impl Iterator<Item = Result<Self>> {
        let mut next = Some(0);
        let batch = move || {
            let batch = from(next.take()?);
            next = batch.as_ref().ok().and_then(|batch| batch.next);
            Some(batch)
        };
        std::iter::from_fn(batch)
            .filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.ids.is_empty()))
    }
}

/// These calls see all of this worker's earlier pushes.
impl Worker {
    /// Returns how many rows a table has. An id that has only been read, or is not admitted yet,
    /// has no row.
    pub fn count_rows(&self, key: impl Into<Key>) -> Result<u64> {
        let counts = self.counts_of(&key.into())?;
        Ok(counts.iter().fold(0, |total, bucket| total.saturating_add(bucket.stored)))
    }

    /// Returns how many rounds and steps a table has applied, including those before a `load`.
    #[doc(hidden)]
    pub fn count_rounds(&self, key: &Key) -> Result<u64> {
        Ok(self.counts_of(key)?.iter().map(|bucket| bucket.rounds).max().unwrap_or(0))
    }

    /// Iterates over all rows of a table, in batches. Training may continue meanwhile: a row that
    /// exists throughout the scan is returned exactly once, with the value that it has when its
    /// batch is read.
    pub fn scan_rows(&self, key: impl Into<Key>) -> impl Iterator<Item = Result<RowBatch>> {
        let key = key.into();
        RowBatch::all(move |cursor| self.scan_rows_from(&key, cursor))
    }

    /// Returns one batch of [`scan_rows`](Self::scan_rows), which may be empty. The first `cursor`
    /// is 0, and a cursor stays valid for the rest of this job.
    pub fn scan_rows_from(&self, key: impl Into<Key>, cursor: u64) -> Result<RowBatch> {
        let key = key.into();
        // A cursor combines the index of a bucket with a cursor within that bucket.
        let bucket = (cursor / Scan::END) as usize;
        let spec = self.spec(&key)?;
        let buckets = spec.buckets(self.driver.job.num_shards());
        let size = spec.layout.bytes();
        if bucket >= buckets {
            invalid!("{cursor} is no cursor of table {key}");
        }
        let scan =
            Scan { cursor: cursor % Scan::END, rows: BATCH_BYTES.div_ceil(ID_BYTES + size) as u64 };
        let scanned = self.scan(&key, bucket..bucket + 1, scan)?.pop().ok_or_else(malformed)?;
        let (rows, ids) = split_records(&scanned.records, size);
        let ids = ids_in(ids);
        let layout = Layout::new(&[ids.len(), spec.layout.elements()], spec.layout.dtype())?;
        let rows = NDArray::from_block(Arc::new(Context::Cpu.storage()?.copy_of(rows)?), layout)?;
        let next = bucket as u64 * Scan::END + scanned.cursor.min(Scan::END);
        Ok(RowBatch { ids, rows, next: (next < buckets as u64 * Scan::END).then_some(next) })
    }

    /// Asks each bucket of a table for its counts, with a scan of no rows.
    fn counts_of(&self, key: &Key) -> Result<Vec<Scanned>> {
        let buckets = self.spec(key)?.buckets(self.driver.job.num_shards());
        self.scan(key, 0..buckets, Scan { cursor: 0, rows: 0 })
    }

    fn scan(&self, key: &Key, buckets: Range<usize>, scan: Scan) -> Result<Vec<Scanned>> {
        let keys = std::slice::from_ref(key);
        let catalog = self.catalog_with(keys)?;
        let entry = catalog.entry(key)?;
        if !entry.spec.is_table() {
            invalid!("key {key} is no table");
        }
        catalog.check_not_held(keys)?;
        let pieces = buckets.map(|bucket| Piece { bucket, bytes: 0..0, payload: scan.encode() });
        let item = RowItem {
            key: entry.id,
            priority: 0,
            work: RowWork::Plain(RowVerb::Scan, pieces.collect()),
        };
        let (resolver, pending) = Pending::new(self, None);
        let kept = KeptArrivals::default();
        let caller = Caller::new(resolver, false, None).keeping(vec![kept.clone()]);
        self.submit(Op::new("scan").in_turn([&entry.turn]).touches(0), caller, || {
            Call::Rows(vec![item])
        });
        drop(catalog);
        pending.output()?;
        let arrivals = std::mem::take(&mut *kept.lock());
        arrivals
            .into_iter()
            .map(|reply| Scanned::decode(reply.value).ok_or_else(malformed))
            .collect()
    }
}

fn malformed() -> Error {
    Error::Protocol("a scan of rows has no sound reply".into())
}
