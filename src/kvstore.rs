//! Opening and closing a store.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_checkpoint::Name;
use gradmill_common::{blocking, invalid};
use gradmill_net::config::var;
use gradmill_net::runtime::TICK;

use crate::embedded::Embedded;
use crate::opened::{self, Opened};
use crate::{Config, Error, HookError, Mode, Result, Role, UpdateCall, Worker};

/// Every spelling of a store type, with its keys' default mode. `None` is the embedded cluster.
const TYPES: [(&str, Option<Mode>); 13] = [
    ("local", None),
    ("device", None),
    ("dist_sync", Some(Mode::Sync)),
    ("dist_async", Some(Mode::Async)),
    ("dist_device_sync", Some(Mode::Sync)),
    ("dist", Some(Mode::Sync)),
    ("dist_sync_device", Some(Mode::Sync)),
    ("dist_device_async", Some(Mode::Async)),
    ("dist_async_device", Some(Mode::Async)),
    ("local_update_cpu", None),
    ("local_allreduce_cpu", None),
    ("local_allreduce_device", None),
    ("nccl", None),
];

/// An open store. It dereferences to a [`Worker`], which has the verbs.
///
/// End it with [`close`](Self::close). Dropping it instead fails the whole job, because that is
/// also what an early return with an error does, and training must not go on as if all were well.
#[derive(Debug)]
pub struct KVStore {
    worker: Worker,
    store_type: &'static str,
    embedded: Option<Embedded>,
    /// What it reads, if it is a reader.
    source: Option<Source>,
}

#[derive(Debug, Clone)]
enum Source {
    /// The job at the address in these settings.
    Job(Config),
    Checkpoint {
        _keeps_alive: Arc<Opened>,
    },
}

impl KVStore {
    /// Opens a store with the settings in the environment.
    ///
    /// | Type | Store |
    /// |---|---|
    /// | `local`, `device` | A cluster of its own inside this process, with this as its only worker. Unless `GRADMILL_DEVICE` is set, `local` keeps to the CPU |
    /// | `dist_sync`, `dist_device_sync` | Joins the job of the `DMLC_*` variables, and returns once all its nodes have |
    /// | `dist_async` | The same, with [`Mode::Async`] as the default for its keys |
    ///
    /// The types with `device` in their name add up a key's several values on the GPU that they are
    /// on, and the others on the CPU. MXNet's other spellings work too, in any case.
    pub fn create(store_type: &str) -> Result<Self> {
        Self::create_with(store_type, &Config::from_env())
    }

    /// As [`create`](Self::create), with `config` in place of the environment.
    pub fn create_with(store_type: &str, config: &Config) -> Result<Self> {
        let Some((store_type, mode)) =
            TYPES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(store_type))
        else {
            invalid!(
                "unknown store type {store_type:?}; use local, device, dist_sync, dist_async or dist_device_sync"
            );
        };
        let on_device = store_type.contains("device") || store_type == "nccl";
        let (embedded, config) = match mode.map(|_| config.role()).transpose()? {
            None => Embedded::start(config, on_device)
                .map(|(embedded, config)| (Some(embedded), config))?,
            Some(Role::Worker) => (None, config.for_role(Role::Worker)?),
            Some(role) => {
                return Err(
                    var::ROLE.error(format!("a {role} has no store; call run_server in that role"))
                );
            }
        };
        let worker = Worker::join(&config, mode.unwrap_or_default(), on_device)?;
        Ok(Self { worker, store_type, embedded, source: None })
    }

    /// What a [`Reader`](crate::Reader) holds. It refuses every verb but the pulls.
    #[doc(hidden)]
    pub fn read_only(config: &Config) -> Result<Self> {
        let worker = Worker::join(&config.for_reader()?, Mode::default(), false)?;
        Ok(Self::reading(worker, Some(Source::Job(config.clone()))))
    }

    /// The same for a checkpoint in the folder that `config` names.
    #[doc(hidden)]
    pub fn open_checkpoint(name: &str, config: &Config) -> Result<Self> {
        let (name, location) = (Name::try_from(name.to_owned())?, config.checkpoints()?);
        let config = config.clone();
        opened::run(&config.log("")?, async move {
            let checkpoint = opened::find(&location, &name).await?;
            Opened::load(&checkpoint, &config).await?.view(&checkpoint).await
        })
    }

    /// A reader's snapshot. With `after`, it first waits until the job is past that step.
    #[doc(hidden)]
    pub fn snapshot(&self, after: Option<u64>, timeout: Option<Duration>) -> Result<Self> {
        after.map_or(Ok(()), |after| self.await_step(after, timeout))?;
        Ok(Self::reading(self.worker.snapshot()?, self.source.clone()))
    }

    /// Another handle on the same reader.
    #[doc(hidden)]
    pub fn share_reader(&self) -> Self {
        Self::reading(self.worker.share_reader(), self.source.clone())
    }

    /// Whether this is a reader whose job has failed.
    #[doc(hidden)]
    pub fn has_lost_job(&self) -> bool {
        self.is_reader()
            && self.failure().is_some_and(|failure| !matches!(failure, Error::Finished))
    }

    /// Waits until this reader's job has failed, and connects to the next at the same address. It returns once that
    /// has loaded a checkpoint or taken a step, so that nobody reads the weights of its setup.
    #[doc(hidden)]
    pub fn successor(&self) -> Result<Self> {
        let Some(Source::Job(config)) = &self.source else { return Err(Error::Closed) };
        while !self.has_lost_job() {
            self.failure().map_or_else(|| blocking::sleep(TICK), Err)?;
        }
        // Each job has a name of its own.
        let config = config.clone().with(var::JOB, "");
        let deadline = Instant::now() + config.for_reader()?.timeout;
        loop {
            let next = Self::read_only(&config);
            match next.and_then(|next| next.await_step(0, None).map(|()| next)) {
                Err(error @ (Error::Interrupted | Error::Finished)) => return Err(error),
                // The scheduler of the failed job may still be there.
                Err(_) if Instant::now() < deadline => blocking::sleep(TICK)?,
                result => return result,
            }
        }
    }

    pub(crate) fn read_embedded(&self) -> Result<Worker> {
        Worker::join(&self.embedded.as_ref().ok_or(Error::Closed)?.reader, Mode::default(), false)
    }

    pub(crate) fn of_checkpoint(snapshot: Worker, opened: Arc<Opened>) -> Self {
        Self::reading(snapshot, Some(Source::Checkpoint { _keeps_alive: opened }))
    }

    fn reading(worker: Worker, source: Option<Source>) -> Self {
        Self { worker, store_type: "read_only", embedded: None, source }
    }

    /// The type that it was created with, in lower case.
    pub fn store_type(&self) -> &str {
        self.store_type
    }

    /// Whether its cluster runs inside this process.
    #[doc(hidden)]
    pub fn is_embedded(store_type: &str) -> bool {
        !TYPES.iter().any(|(name, mode)| name.eq_ignore_ascii_case(store_type) && mode.is_some())
    }

    /// Sets the function that updates every key that has no optimizer and has not opted out, from
    /// the next push on. Only for an embedded store: servers get theirs from
    /// [`run_server`](crate::run_server).
    pub fn set_updater(
        &self,
        updater: impl FnMut(UpdateCall<'_>) -> Result<(), HookError> + Send + 'static,
    ) -> Result<()> {
        let Some(embedded) = &self.embedded else {
            invalid!(
                "code is never sent to servers; link the updater into a server program with run_server"
            );
        };
        self.worker.drain()?;
        let _shared = embedded.hooks.share().updater(updater);
        Ok(())
    }

    /// Leaves the job, behind this worker's last pushes. Rounds and barriers go on without it.
    ///
    /// Unless [`set_barrier_before_exit`](Worker::set_barrier_before_exit) says otherwise, it then
    /// waits for the other workers to close, with no timeout. It also returns the error of any
    /// push that no other call has reported.
    pub fn close(self) -> Result<()> {
        let left = self.worker.leave();
        drop(self.worker);
        left.and(self.embedded.map_or(Ok(()), Embedded::wait))
    }

    /// Gives this worker up. Unless `GRADMILL_ON_WORKER_LOSS` says otherwise, that fails the whole
    /// job, and every node reports `reason`.
    pub fn abort(self, reason: impl ToString) {
        self.worker.fail_job(reason.to_string());
    }
}

impl Deref for KVStore {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}
