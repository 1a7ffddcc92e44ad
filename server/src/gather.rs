//! Gathers the jobs of a GPU's slices into batches.
//!
//! A batch stays open until a thread starts on it. So a job that comes alone waits for nothing,
//! and a burst of small ones shares its copies and launches.

use std::sync::Arc;

use gradmill_common::device::Device;
use gradmill_common::engine::{Engine, Op, Property, Ticket};
use gradmill_common::protocol::data::SliceId;
use parking_lot::Mutex;

use crate::service::Inputs;
use crate::store::{self, Job, Store};

/// The size of a batch's slices: enough to spread the cost of its waits, and little enough that
/// one batch's upload overlaps with another's download.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCH_JOBS: usize = 256;

/// A job whose store is free for it.
pub(crate) struct Ready {
    pub(crate) slice: SliceId,
    pub(crate) store: Arc<Store>,
    pub(crate) job: Job,
    pub(crate) ticket: Ticket,
}

#[derive(Default)]
struct Batch {
    jobs: Vec<Ready>,
    bytes: usize,
    priority: i32,
}

/// It holds `None` once it has started.
type SharedBatch = Arc<Mutex<Option<Batch>>>;

pub(crate) struct Gatherer {
    device: &'static dyn Device,
    inputs: Inputs,
    latest: Mutex<SharedBatch>,
}

impl Gatherer {
    pub(crate) fn new(device: &'static dyn Device, inputs: Inputs) -> Arc<Self> {
        Arc::new(Self { device, inputs, latest: Mutex::default() })
    }

    /// A batch has the priority of its first job, so a more urgent one starts another.
    pub(crate) fn add(self: Arc<Self>, ready: Ready, priority: i32) {
        let (mut latest, bytes) = (self.latest.lock(), ready.store.bytes());
        if let Some(open) = &mut *latest.lock()
            && open.priority >= priority
            && open.jobs.len() < MAX_BATCH_JOBS
            && open.bytes + bytes <= MAX_BATCH_BYTES
        {
            open.bytes += bytes;
            return open.jobs.push(ready);
        }
        let batch = Arc::new(Mutex::new(Some(Batch { jobs: vec![ready], bytes, priority })));
        *latest = batch.clone();
        drop(latest);
        // The priority threads are few, which suits three streams.
        let op = Op::new("batch").essential().property(Property::DevicePrioritized);
        Engine::global().push(op.priority(priority), move || {
            let started = batch.lock().take();
            self.run(started.unwrap_or_default().jobs);
            Ok(())
        });
    }

    fn run(&self, batch: Vec<Ready>) {
        let start = |Ready { slice, store, job, ticket }| ((store, job), (slice, ticket.start()));
        let ((stores, jobs), running): ((Vec<_>, Vec<_>), Vec<_>) =
            batch.into_iter().map(start).unzip();
        let results = store::run_all(self.device, stores.iter().map(Arc::as_ref).zip(jobs), None);
        let (slices, completions): (Vec<_>, Vec<_>) = running.into_iter().unzip();
        let results = slices.into_iter().zip(results);
        self.inputs.computed(results.filter_map(|(slice, report)| Some((slice, report?))));
        completions.into_iter().for_each(|completion| completion.finish(Ok(())));
    }
}
