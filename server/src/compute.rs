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
use crate::machine::Event;
use crate::service::Inputs;
use crate::store::{Job, Store};

type Errand = Box<dyn FnOnce(&Hooks) + Send>;

pub(crate) struct Compute {
    rank: u32,
    hooks: Hooks,
    health: Health,
    errands: mpsc::Sender<Errand>,
    inputs: Inputs,
    /// Only on a GPU. On the CPU a slice is best updated alone, while its sum is still in cache.
    gatherer: Option<Arc<Gatherer>>,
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
        let theirs = hooks.clone();
        // Never joined, so that a hook that hangs cannot keep a failed server from exiting.
        std::thread::Builder::new()
            .name("gm-hooks".into())
            .spawn(move || queue.into_iter().for_each(|errand| errand(&theirs)))
            .map_err(Error::io("start a thread"))?;
        let gatherer = (!device.context().is_host()).then(|| Gatherer::new(device, inputs.clone()));
        Ok(Self { rank, hooks, health, errands, inputs, gatherer })
    }

    pub(crate) fn job(&self, slice: SliceId, store: Arc<Store>, priority: i32, job: Job) {
        let op = Op::new("update").essential().in_turn([&store.var]).priority(priority);
        let needs_hooks = job.wants_updater() && self.hooks.has_updater();
        if let Some(gatherer) = self.gatherer.clone().filter(|_| !needs_hooks && !store.is_table())
        {
            return Engine::global().push_async(op.touches(0), move |ticket| {
                gatherer.add(Ready { slice, store, job, ticket }, priority)
            });
        }
        let op = op.touches(store.cost(&job));
        let inputs = self.inputs.clone();
        // The result is sent while the operation still holds the store, so results keep their order.
        let run = move |hooks: Option<&Hooks>| {
            if let Some(computed) = store.run(job, hooks) {
                inputs.event(Event::Computed(slice, computed));
            }
            Ok(())
        };
        if !needs_hooks {
            return Engine::global().push(op, || run(None));
        }
        let errands = self.errands.clone();
        Engine::global().push_async(op, move |ticket| {
            let _exiting = errands.send(Box::new(|hooks| {
                let completion = ticket.start();
                completion.finish(run(Some(hooks)));
            }));
        });
    }

    pub(crate) fn command(&self, worker: u32, sequence: u64, id: i32, body: Bytes) {
        let (server, health, inputs) = (self.rank, self.health.clone(), self.inputs.clone());
        let _exiting = self.errands.send(Box::new(move |hooks| {
            let result =
                hooks.command(CommandCall { server, worker, id, body: &body, health: &health });
            let result = result.map_err(|error| error.to_string());
            inputs.event(Event::Commanded { worker, sequence, result });
        }));
    }
}
