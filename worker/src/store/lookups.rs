//! Pulls and pushes of rows for embedding layers, which avoid copying rows through the caller's
//! arrays.
//!
//! A layer routes its distinct ids once, into a [`RowPlan`]. It reads their rows in the buffers in
//! which they arrived, and sums their gradients directly in the memory that the push sends. On one
//! host, both are memory that is shared with the server.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::engine::Op;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::storage::{Block, Storage};
use gradmill_common::table::{ID_BYTES, split_records};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::RowVerb;

use super::caller::KeptArrivals;
use super::routing::{Packed, Repeats, Routing};
use super::row_calls::Verb;
use super::{Pending, Transfer, Worker};
use crate::client::{Call, RowItem, RowWork};

/// The distinct ids of a lookup in one table, divided among the table's buckets.
pub struct RowPlan {
    spec: Arc<KeySpec>,
    routing: Routing,
    num_shards: u32,
    /// The storage from which the gradients are allocated.
    storage: Storage,
}

/// The rows of a plan. They can be read once their pull is over.
pub struct PulledRows {
    plan: Arc<RowPlan>,
    arrivals: KeptArrivals,
}

/// The gradients of a plan's rows, while they are being summed.
pub struct RowSums {
    plan: Arc<RowPlan>,
    /// For each bucket, the payload of its push: the rows, followed by their ids.
    blocks: Vec<Block>,
}

/// The gradients of some distinct ids, in the form in which a push sends them.
pub struct RowGradient {
    spec: Arc<KeySpec>,
    packed: Vec<Packed>,
}

impl Worker {
    /// Routes `ids` to the buckets of table `key`. The plan has each id once, in `row_order`.
    /// Planning is cheapest if `ids` is already in that form.
    #[doc(hidden)]
    pub fn plan_rows(&self, key: &Key, ids: &[u64]) -> Result<Arc<RowPlan>> {
        let spec = self.spec(key)?;
        let num_shards = self.driver.job.num_shards();
        if !spec.is_table() {
            invalid!("key {key} is no table");
        }
        let routing = Routing::new(ids, &spec, num_shards);
        let storage = self.driver.sharing.gradients.clone();
        Ok(Arc::new(RowPlan { spec, routing, num_shards, storage }))
    }
}

impl RowPlan {
    /// Returns the distinct ids, in the order of their rows.
    pub fn ids(&self) -> &[u64] {
        self.routing.ids()
    }

    /// Returns the range of [`ids`](Self::ids) that each bucket holds.
    pub fn buckets(&self) -> &[Range<usize>] {
        self.routing.buckets()
    }

    /// Returns the size of one row.
    pub fn row_bytes(&self) -> usize {
        self.spec.layout.bytes()
    }

    /// Allocates a gradient of zero for each row.
    pub fn zeros(self: &Arc<Self>) -> Result<RowSums> {
        let records = |bucket: &Range<usize>| {
            let mut block = self.storage.alloc(bucket.len() * (self.row_bytes() + ID_BYTES))?;
            let (rows, ids) = block.bytes_mut()?.split_at_mut(bucket.len() * self.row_bytes());
            rows.fill(0);
            ids.copy_from_slice(bytemuck::cast_slice(&self.ids()[bucket.clone()]));
            Ok(block)
        };
        let blocks = self.buckets().iter().map(records).collect::<Result<_>>()?;
        Ok(RowSums { plan: self.clone(), blocks })
    }
}

impl PulledRows {
    /// Returns the rows of each bucket of the plan. The bytes may have any alignment.
    pub fn buckets(&self) -> Result<Vec<Bytes>> {
        let mut arrivals = self.arrivals.lock();
        let size = self.plan.row_bytes();
        arrivals.sort_by_key(|arrival| arrival.bytes.start);
        let mut rest = &arrivals[..];
        let of_bucket = |bucket: &Range<usize>| {
            let count = rest.partition_point(|arrival| arrival.bytes.start < bucket.end * size);
            let rows = match rest.split_off(..count).unwrap_or_default() {
                [only] => only.value.clone(),
                several => {
                    Vec::from_iter(several.iter().map(|piece| &piece.value[..])).concat().into()
                }
            };
            if rows.len() != bucket.len() * size {
                invalid!("the rows of table {} have not arrived", self.plan.spec.key);
            }
            Ok(rows)
        };
        self.plan.buckets().iter().map(of_bucket).collect()
    }
}

impl RowSums {
    /// Returns the gradient rows of each bucket of the plan.
    pub fn buckets_mut(&mut self) -> Result<Vec<&mut [u8]>> {
        let sizes = self.plan.buckets().iter().map(|bucket| bucket.len() * self.plan.row_bytes());
        let blocks = self.blocks.iter_mut().zip(sizes);
        blocks.map(|(block, size)| Ok(&mut block.bytes_mut()?[..size])).collect()
    }

    /// Turns the sums into a gradient that can be pushed.
    pub fn finish(self) -> Result<RowGradient> {
        let RowPlan { spec, routing, .. } = &*self.plan;
        let mut packed = Vec::new();
        for (bucket, (ids, block)) in routing.buckets().iter().zip(self.blocks).enumerate() {
            if !ids.is_empty() {
                let piece = routing.piece(bucket, ids.clone(), Arc::new(block).lend()?);
                packed.push(Packed::measure(spec, piece));
            }
        }
        Ok(RowGradient { spec: spec.clone(), packed })
    }
}

impl RowGradient {
    /// Merges the gradients of several plans of one table. `rows` holds the plans' gradients one
    /// after the other, and the rows of an id that is in several plans are added.
    pub fn new(plans: &[&RowPlan], rows: &[u8]) -> Result<Self> {
        let ids = Vec::from_iter(plans.iter().map(|plan| plan.ids())).concat();
        let Some(RowPlan { spec, num_shards, storage, .. }) =
            plans.first().filter(|plan| rows.len() == ids.len() * plan.row_bytes())
        else {
            invalid!("{} bytes are not the rows of {} ids", rows.len(), ids.len());
        };
        let pieces = Routing::new(&ids, spec, *num_shards).records(rows, Repeats::Add, storage)?;
        let packed = pieces.into_iter().map(|piece| Packed::measure(spec, piece)).collect();
        Ok(Self { spec: spec.clone(), packed })
    }

    /// Returns the gradient's rows in chunks, in the order of their ids.
    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let size = self.spec.layout.bytes();
        self.packed.iter().map(move |packed| split_records(&packed.piece.payload, size).0)
    }
}

impl Transfer<'_> {
    /// Like `pull_rows_async`, but leaves the rows in the buffers in which they arrive.
    #[doc(hidden)]
    pub fn pull_planned(self, plans: &[Arc<RowPlan>]) -> Result<(Pending, Vec<PulledRows>)> {
        let keys = Vec::from_iter(plans.iter().map(|plan| plan.spec.key.clone()));
        let catalog = self.admit(&keys, false, false)?;
        let entries = keys.iter().map(|key| catalog.entry(key)).collect::<Result<Vec<_>>>()?;
        let mut items = Vec::new();
        let mut pulled = Vec::new();
        let mut bytes = 0;
        for (entry, plan) in entries.iter().zip(plans) {
            let work = RowWork::Plain(RowVerb::Pull, plan.routing.requests());
            items.push(RowItem { key: entry.id, priority: self.highest_priority(), work });
            pulled.push(PulledRows { plan: plan.clone(), arrivals: KeptArrivals::default() });
            bytes += plan.ids().len() * plan.row_bytes();
        }
        let claim = self.worker.backlog.claim(keys.len(), bytes);
        let (caller, pending, _) = self.handles(&catalog, &keys, claim, false, false);
        let caller = caller.keeping(pulled.iter().map(|rows| rows.arrivals.clone()).collect());
        let op = Op::new("pull rows").in_turn(entries.iter().map(|entry| &entry.turn));
        self.worker.submit(op.touches(0), caller, || Call::Rows(items));
        Ok((pending, pulled))
    }

    /// Like `push_rows`. The tables must be distinct, and the weight must be above 0.
    #[doc(hidden)]
    pub fn push_gradients(self, gradients: &[&RowGradient]) -> Result<()> {
        let keys = Vec::from_iter(gradients.iter().map(|gradient| gradient.spec.key.clone()));
        let mut catalog = self.admit(&keys, true, true)?;
        let indices = keys.iter().map(|key| catalog.index(key)).collect::<Result<Vec<_>>>()?;
        catalog.check_not_held(&keys)?;
        catalog.check_has_resumed()?;
        if let Some(series) = self.series() {
            drop(catalog);
            let packed = gradients.iter().map(|gradient| gradient.packed.clone()).collect();
            return self.packed_in_step(&series, &indices, packed, Verb::Push);
        }
        let updates = catalog.updates(indices.iter().map(|&index| catalog.at(index)))?;

        let mut items = Vec::new();
        for ((&index, update), gradient) in indices.iter().zip(updates).zip(gradients) {
            let pieces = gradient.packed.iter().map(|packed| packed.piece.clone()).collect();
            let push = self.take_turn(&mut catalog, [index].into_iter(), update);
            let work = RowWork::Push(push, Some(Ok(pieces)));
            let key = catalog.at(index).id;
            let priority = self.highest_priority();
            items.push(RowItem { key, priority, work });
        }
        let bytes = gradients.iter().flat_map(|gradient| gradient.rows()).map(<[u8]>::len).sum();
        let claim = self.worker.backlog.claim(keys.len(), bytes);
        let (caller, ..) = self.handles(&catalog, &keys, claim, false, true);
        let op = Op::new("push rows").in_turn(indices.iter().map(|&index| &catalog.at(index).turn));
        self.worker.submit(op.touches(0), caller, || Call::Rows(items));
        Ok(())
    }
}
