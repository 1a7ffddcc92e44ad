//! Runs the stores' work for one thread. Users' hooks run on a separate thread, where they may
//! block or wait for arrays.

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

/// The device memory that the batches of all of a server's threads may take at once.
const ALL_BATCHES_BYTES: usize = 256 << 20;
/// The bounds on one thread's share of [`ALL_BATCHES_BYTES`]. A batch never waits to be filled: it
/// takes only the work that has already arrived.
const BATCH_BYTES: RangeInclusive<usize> = 4 << 20..=64 << 20;
const MAX_BATCH_BUCKETS: usize = 256;

/// Each report with its shard and bucket.
type Results = SmallVec<[(u32, BucketId, Report); 1]>;

struct QueuedWork {
    shard: u32,
    bucket: BucketId,
    store: Arc<Store>,
    work: Work,
}

/// One thread's queue of work, which keeps the order of each bucket's work.
pub(super) struct Compute {
    /// The size at which a batch is full. It is 0 on the CPU, where a bucket is best updated alone,
    /// while its sum is still in cache.
    batch_bytes: usize,
    queue: VecDeque<QueuedWork>,
    queued_bytes: usize,
    /// For each shard and bucket whose work is running on the hooks' thread, the later work that
    /// waits for it.
    with_updater: BTreeMap<(u32, BucketId), Vec<QueuedWork>>,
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
        self.queue.push_back(QueuedWork { shard, bucket, store, work });
    }

    /// Whether the next batch has room for the work that further requests may bring.
    pub(super) fn wants_more(&self) -> bool {
        self.queued_bytes < self.batch_bytes && self.queue.len() < MAX_BATCH_BUCKETS
    }

    /// Puts a bucket's held-back work at the front of the queue. Call this when the updater has
    /// finished with the bucket.
    pub(super) fn resume(&mut self, shard: u32, bucket: BucketId) {
        for queued in self.with_updater.remove(&(shard, bucket)).into_iter().flatten().rev() {
            self.queued_bytes += queued.store.cost(&queued.work);
            self.queue.push_front(queued);
        }
    }

    /// Runs the oldest work and, on a GPU, the following work that can share its launches. Returns
    /// the results and the work's cost in bytes, or `None` if the queue is empty.
    pub(super) fn run_next(&mut self) -> Option<(Results, usize)> {
        let before = self.queued_bytes;
        let first = self.pop()?;
        let results = if self.batch_bytes > 0 && self.suits_batch(&first) {
            self.run_batch(first)
        } else {
            self.run_alone(first).into_iter().collect()
        };
        Some((results, before - self.queued_bytes))
    }

    fn pop(&mut self) -> Option<QueuedWork> {
        let queued = self.queue.pop_front()?;
        self.queued_bytes -= queued.store.cost(&queued.work);
        Some(queued)
    }

    fn needs_updater(&self, queued: &QueuedWork) -> bool {
        queued.work.wants_updater() && self.hooks.hooks.has_updater()
    }

    fn suits_batch(&self, queued: &QueuedWork) -> bool {
        let is_held_back = self.with_updater.contains_key(&(queued.shard, queued.bucket));
        !(queued.store.is_table()
            || queued.work.only_copies()
            || self.needs_updater(queued)
            || is_held_back)
    }

    /// Runs one piece of work, or passes it to the hooks' thread, or holds it back behind work that
    /// is there.
    fn run_alone(&mut self, queued: QueuedWork) -> Option<(u32, BucketId, Report)> {
        if let Some(waiting) = self.with_updater.get_mut(&(queued.shard, queued.bucket)) {
            waiting.push(queued);
            return None;
        }
        let needs_updater = self.needs_updater(&queued);
        let QueuedWork { shard, bucket, store, work } = queued;
        if !needs_updater {
            return Some((shard, bucket, store.run(work, None)?));
        }
        self.with_updater.insert((shard, bucket), Vec::new());
        let inputs = self.inputs.of_shard(shard);
        self.hooks
            .run(move |hooks| inputs.send(Input::Updated(bucket, store.run(work, Some(hooks)))));
        None
    }

    /// Runs `first` together with the work that follows it in the queue, at most one piece for each
    /// bucket.
    fn run_batch(&mut self, first: QueuedWork) -> Results {
        let mut buckets = BTreeSet::from([(first.shard, first.bucket)]);
        let mut bytes = first.store.cost(&first.work);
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
        let take_apart = |QueuedWork { shard, bucket, store, work }| ((shard, bucket, store), work);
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

/// A handle to the one thread that runs a server's hooks.
#[derive(Clone)]
pub(super) struct HookThread {
    hooks: Arc<Hooks>,
    health: Health,
    calls: mpsc::Sender<HookCall>,
}

impl HookThread {
    pub(super) fn start(hooks: Hooks, health: Health) -> Result<Self> {
        let (calls, queue) = mpsc::channel::<HookCall>();
        let shared = hooks.share();
        // The thread is never joined, so that a hook that hangs cannot keep a failed server from
        // exiting.
        std::thread::Builder::new()
            .name("gm-hooks".into())
            .spawn(move || {
                for call in queue {
                    call(&shared);
                }
            })
            .map_err(Error::io("start a thread"))?;
        Ok(Self { hooks: Arc::new(hooks), health, calls })
    }

    /// Runs the controller on the hooks' thread, and sends the result to `inputs`. `server` is this
    /// server's rank.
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
            inputs.event(ShardEvent::CommandFinished {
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
