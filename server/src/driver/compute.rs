//! Does the stores' work for one thread. Users' hooks run on a thread of their own, where they may block
//! or wait for arrays.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use gradmill_common::device::Device;
use gradmill_common::{Error, Result};
use gradmill_net::member::Health;
use gradmill_proto::data::BucketId;
use smallvec::SmallVec;

use super::inputs::{Input, Inputs};
use crate::dense;
use crate::events::ShardEvent;
use crate::hooks::{CommandCall, Hooks};
use crate::store::Store;
use crate::work::{Report, Work};

/// The device memory that the batches of all of a server's threads may take at once, and the least and
/// the most for one. A batch has only what has come by then, so work that comes alone waits for nothing.
const ALL_BATCHES_BYTES: usize = 256 << 20;
const BATCH_BYTES: RangeInclusive<usize> = 4 << 20..=64 << 20;
const MAX_BATCH_BUCKETS: usize = 256;

/// Each report with its shard and bucket.
type Results = SmallVec<[(u32, BucketId, Report); 1]>;

struct Queued {
    shard: u32,
    bucket: BucketId,
    store: Arc<Store>,
    work: Work,
}

pub(super) struct Compute {
    /// It is 0 on the CPU, where a bucket is best updated alone, while its sum is still in cache.
    batch_bytes: usize,
    queue: VecDeque<Queued>,
    queued_bytes: usize,
    /// By shard and bucket, for those that are with the updater: the work that has come for them since.
    with_updater: BTreeMap<(u32, BucketId), Vec<Queued>>,
    hooks: HookThread,
    inputs: Inputs,
}

impl Compute {
    pub(super) fn new(
        device: &dyn Device,
        threads: usize,
        hooks: HookThread,
        inputs: Inputs,
    ) -> Self {
        let share = (ALL_BATCHES_BYTES / threads).clamp(*BATCH_BYTES.start(), *BATCH_BYTES.end());
        let batch_bytes = if device.context().is_host() { 0 } else { share };
        Self {
            batch_bytes,
            queue: VecDeque::new(),
            queued_bytes: 0,
            with_updater: BTreeMap::new(),
            hooks,
            inputs,
        }
    }

    pub(super) fn add(&mut self, shard: u32, bucket: BucketId, store: Arc<Store>, work: Work) {
        self.queued_bytes += store.cost(&work);
        self.queue.push_back(Queued { shard, bucket, store, work });
    }

    /// Whether the next batch has room for the work that further requests may bring.
    pub(super) fn wants_more(&self) -> bool {
        self.queued_bytes < self.batch_bytes && self.queue.len() < MAX_BATCH_BUCKETS
    }

    /// Call when the updater is done with a bucket.
    pub(super) fn resume(&mut self, shard: u32, bucket: BucketId) {
        for queued in self.with_updater.remove(&(shard, bucket)).into_iter().flatten().rev() {
            self.queued_bytes += queued.store.cost(&queued.work);
            self.queue.push_front(queued);
        }
    }

    /// Does the oldest work, and on a GPU what can share its launches. Returns the results, and the bytes
    /// that it took.
    pub(super) fn run_next(&mut self) -> Option<(Results, usize)> {
        let before = self.queued_bytes;
        let first = self.pop()?;
        let results = match self.batch_bytes > 0 && self.suits_batch(&first) {
            true => self.run_batch(first),
            false => self.run_alone(first).into_iter().collect(),
        };
        Some((results, before - self.queued_bytes))
    }

    fn pop(&mut self) -> Option<Queued> {
        self.queue
            .pop_front()
            .inspect(|queued| self.queued_bytes -= queued.store.cost(&queued.work))
    }

    fn needs_updater(&self, queued: &Queued) -> bool {
        queued.work.wants_updater() && self.hooks.hooks.has_updater()
    }

    fn suits_batch(&self, queued: &Queued) -> bool {
        let is_held_back = self.with_updater.contains_key(&(queued.shard, queued.bucket));
        !(queued.store.is_table()
            || queued.work.only_copies()
            || self.needs_updater(queued)
            || is_held_back)
    }

    fn run_alone(&mut self, queued: Queued) -> Option<(u32, BucketId, Report)> {
        if let Some(waiting) = self.with_updater.get_mut(&(queued.shard, queued.bucket)) {
            waiting.push(queued);
            return None;
        }
        let (needs_updater, Queued { shard, bucket, store, work }) =
            (self.needs_updater(&queued), queued);
        if !needs_updater {
            return Some((shard, bucket, store.run(work, None)?));
        }
        self.with_updater.insert((shard, bucket), Vec::new());
        let inputs = self.inputs.of_shard(shard);
        self.hooks
            .run(move |hooks| inputs.send(Input::Updated(bucket, store.run(work, Some(hooks)))));
        None
    }

    fn run_batch(&mut self, first: Queued) -> Results {
        let (mut buckets, mut bytes) =
            (BTreeSet::from([(first.shard, first.bucket)]), first.store.cost(&first.work));
        let mut batch = vec![first];
        while let Some(next) = self.queue.front()
            && bytes < self.batch_bytes
            && batch.len() < MAX_BATCH_BUCKETS
            && self.suits_batch(next)
            && buckets.insert((next.shard, next.bucket))
        {
            bytes += next.store.cost(&next.work);
            batch.extend(self.pop());
        }
        let take_apart = |Queued { shard, bucket, store, work }| ((shard, bucket, store), work);
        let (places, work): (Vec<_>, Vec<_>) = batch.into_iter().map(take_apart).unzip();
        let reports = dense::run_all(
            places.iter().filter_map(|(.., store)| store.as_dense()).zip(work),
            None,
        );
        places
            .iter()
            .zip(reports)
            .filter_map(|(&(shard, bucket, _), report)| Some((shard, bucket, report?)))
            .collect()
    }
}

type HookCall = Box<dyn FnOnce(&Hooks) + Send>;

/// The way to the one thread that runs a server's hooks.
#[derive(Clone)]
pub(super) struct HookThread {
    hooks: Arc<Hooks>,
    health: Health,
    calls: mpsc::Sender<HookCall>,
}

impl HookThread {
    pub(super) fn start(hooks: Hooks, health: Health) -> Result<Self> {
        let ((calls, queue), theirs) = (mpsc::channel::<HookCall>(), hooks.share());
        // Never joined, so that a hook that hangs cannot keep a failed server from exiting.
        std::thread::Builder::new()
            .name("gm-hooks".into())
            .spawn(move || queue.into_iter().for_each(|call| call(&theirs)))
            .map_err(Error::io("start a thread"))?;
        Ok(Self { hooks: Arc::new(hooks), health, calls })
    }

    /// Runs the controller in the name of `server`, and tells `inputs` of the result.
    pub(super) fn command(
        &self,
        inputs: Inputs,
        server: u32,
        worker: u32,
        sequence: u64,
        id: i32,
        body: Bytes,
    ) {
        let health = self.health.clone();
        self.run(move |hooks| {
            let result =
                hooks.command(CommandCall { server, worker, id, body: &body, health: &health });
            inputs.event(ShardEvent::Commanded {
                worker,
                sequence,
                result: result.map_err(|error| error.to_string()),
            });
        });
    }

    fn run(&self, call: impl FnOnce(&Hooks) + Send + 'static) {
        let _exiting = self.calls.send(Box::new(call));
    }
}
