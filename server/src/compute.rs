//! Runs the work that the state machine orders: kernels on the engine, and users' hooks on a
//! thread of their own, where they may block or wait for arrays.

use std::sync::{Arc, mpsc};

use bytes::Bytes;
use gradmill_common::device::Device;
use gradmill_common::engine::{Engine, Op};
use gradmill_common::member::Health;
use gradmill_common::protocol::data::SliceId;
use gradmill_common::{Error, Result};

use crate::gather::{Gatherer, Ready};
use crate::hooks::{CommandCall, Hooks};
use crate::service::Inputs;
use crate::share::ShareEvent;
use crate::store::{Job, Store};

/// Small jobs share an operation until they cost this much, as each alone would spend more on the
/// engine, and on waking its threads, than on its arithmetic.
const BUNDLE_BYTES: usize = 512 << 10;

#[derive(Default)]
struct Bundle {
    jobs: Vec<(SliceId, Arc<Store>, Job)>,
    cost: usize,
    priority: i32,
}

type Errand = Box<dyn FnOnce(&Hooks) + Send>;

pub(crate) struct Compute {
    rank: u32,
    hooks: Hooks,
    health: Health,
    errands: mpsc::Sender<Errand>,
    inputs: Inputs,
    /// Only on a GPU. On the CPU a slice is best updated alone, while its sum is still in cache.
    gatherer: Option<Arc<Gatherer>>,
    bundle: Bundle,
}

impl Compute {
    pub(crate) fn new(
        rank: u32,
        device: &'static dyn Device,
        hooks: Hooks,
        health: Health,
        inputs: Inputs,
    ) -> Result<Self> {
        let (errands, queue) = mpsc::channel::<Errand>();
        let theirs = hooks.share();
        // Never joined, so that a hook that hangs cannot keep a failed server from exiting.
        std::thread::Builder::new()
            .name("gm-hooks".into())
            .spawn(move || queue.into_iter().for_each(|errand| errand(&theirs)))
            .map_err(Error::io("start a thread"))?;
        let gatherer = (!device.context().is_host()).then(|| Gatherer::new(device, inputs.clone()));
        Ok(Self { rank, hooks, health, errands, inputs, gatherer, bundle: Bundle::default() })
    }

    /// It may not start before the next [`flush`](Self::flush).
    pub(crate) fn job(&mut self, slice: SliceId, store: Arc<Store>, priority: i32, job: Job) {
        let (cost, has_updater) = (store.cost(&job), self.hooks.has_updater());
        let op = || Op::new("update").essential().in_turn([&store.var]).priority(priority);
        if has_updater && job.wants_updater() {
            self.flush();
            let (errands, inputs) = (self.errands.clone(), self.inputs.clone());
            return Engine::global().push_async(op().touches(0), move |ticket| {
                let _exiting = errands.send(Box::new(move |hooks| {
                    let completion = ticket.start();
                    inputs.computed(store.run(job, Some(hooks)).map(|result| (slice, result)));
                    completion.finish(Ok(()));
                }));
            });
        }
        if let Some(gatherer) =
            self.gatherer.clone().filter(|_| !store.is_table() && !job.only_copies())
        {
            // A copy of this store may be waiting in the bundle.
            if self.bundle.jobs.iter().any(|(other, ..)| *other == slice) {
                self.flush();
            }
            return Engine::global().push_async(op().touches(0), move |ticket| {
                gatherer.add(Ready { slice, store, job, ticket }, priority)
            });
        }
        // A bundle waits for all its stores, and an updater may hold one for long.
        if has_updater
            || priority != self.bundle.priority
            || self.bundle.cost.saturating_add(cost) > BUNDLE_BYTES
        {
            self.flush();
        }
        self.bundle.jobs.push((slice, store, job));
        (self.bundle.cost, self.bundle.priority) =
            (self.bundle.cost.saturating_add(cost), priority);
    }

    pub(crate) fn flush(&mut self) {
        let Bundle { jobs, cost, priority } = std::mem::take(&mut self.bundle);
        if jobs.is_empty() {
            return;
        }
        let op = Op::new("update").in_turn(jobs.iter().map(|(_, store, _)| &store.var));
        let inputs = self.inputs.clone();
        Engine::global().push(op.essential().priority(priority).touches(cost), move || {
            let run =
                |(slice, store, job): (_, Arc<Store>, _)| Some((slice, store.run(job, None)?));
            inputs.computed(jobs.into_iter().filter_map(run));
            Ok(())
        });
    }

    pub(crate) fn command(&self, worker: u32, sequence: u64, id: i32, body: Bytes) {
        let (server, health, inputs) = (self.rank, self.health.clone(), self.inputs.clone());
        let _exiting = self.errands.send(Box::new(move |hooks| {
            let result =
                hooks.command(CommandCall { server, worker, id, body: &body, health: &health });
            let result = result.map_err(|error| error.to_string());
            inputs.event(ShareEvent::Commanded { worker, sequence, result });
        }));
    }
}
