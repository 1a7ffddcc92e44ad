//! Opening and closing a store.

use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::{blocking, invalid};
use gradmill_net::config::var;
use gradmill_net::runtime::TICK;

use crate::embedded::Embedded;
use crate::{Config, Error, HookError, Mode, Result, Role, StoreType, UpdateCall, Worker};

/// An open store. It dereferences to a [`Worker`], which has the operations, such as push and pull.
///
/// End a store with [`close`](Self::close). Dropping it instead fails the whole job, because an
/// early return with an error also drops it, and training must not continue as if nothing had
/// happened.
#[derive(Debug)]
pub struct KVStore {
    worker: Worker,
    store_type: &'static str,
    embedded: Option<Embedded>,
    /// The job or checkpoint that this store reads, if it is a reader.
    source: Option<Source>,
}

#[derive(Debug, Clone)]
enum Source {
    /// The job whose scheduler these settings name.
    Job(Config),
    /// A checkpoint, whose embedded cluster must run for as long as it has readers.
    Checkpoint { _keeps_alive: Arc<dyn Debug + Send + Sync> },
}

impl KVStore {
    /// Opens a store with the settings in the environment.
    ///
    /// | Type | Store |
    /// |---|---|
    /// | `local`, `device` | Runs a cluster inside this process, with this store as its only worker. Unless `GRADMILL_DEVICE` is set, `local` uses only the CPU |
    /// | `dist_sync`, `dist_device_sync` | Joins the job that the `DMLC_*` variables describe, and returns once all its nodes have joined |
    /// | `dist_async` | Like `dist_sync`, but keys default to [`Mode::Async`] |
    ///
    /// When a push has several values for one key, the types with `device` in their name add them
    /// up on the GPU that holds them. The other types add them up on the CPU. MXNet's other names
    /// for the types work too, and all names are case-insensitive.
    pub fn create(store_type: &str) -> Result<Self> {
        Self::create_with(store_type, &Config::from_env())
    }

    /// Like [`create`](Self::create), but takes the settings from `config` instead of the
    /// environment.
    pub fn create_with(store_type: &str, config: &Config) -> Result<Self> {
        let StoreType { name: store_type, job_mode: mode, sums_on_device: on_device } =
            store_type.parse()?;
        // Only the types that join a job have a mode, and only those need a role.
        let role = if mode.is_some() { Some(config.role()?) } else { None };
        let (embedded, config) = match role {
            None => {
                let (embedded, config) = Embedded::start(config, on_device)?;
                (Some(embedded), config)
            }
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

    /// Opens the store behind a [`Reader`](crate::Reader) of a job. It refuses every operation but
    /// the pulls.
    #[doc(hidden)]
    pub fn read_only(config: &Config) -> Result<Self> {
        let worker = Worker::join(&config.for_reader()?, Mode::default(), false)?;
        Ok(Self::from_reader(worker, Some(Source::Job(config.clone()))))
    }

    /// Takes a snapshot as a reader. With `after`, first waits until the job is past that step.
    #[doc(hidden)]
    pub fn snapshot(&self, after: Option<u64>, timeout: Option<Duration>) -> Result<Self> {
        if let Some(after) = after {
            self.await_step(after, timeout)?;
        }
        Ok(Self::from_reader(self.worker.snapshot()?, self.source.clone()))
    }

    /// Returns another handle on the same reader.
    #[doc(hidden)]
    pub fn share_reader(&self) -> Self {
        Self::from_reader(self.worker.share_reader(), self.source.clone())
    }

    /// Returns whether this store is a reader whose job has failed.
    #[doc(hidden)]
    pub fn has_lost_job(&self) -> bool {
        self.is_reader()
            && self.failure().is_some_and(|failure| !matches!(failure, Error::Finished))
    }

    /// Waits until this reader's job has failed, and then connects to the next job at the same
    /// address. Returns only once the new job has loaded a checkpoint or taken a step, so that
    /// nobody reads the initial weights from its setup.
    #[doc(hidden)]
    pub fn connect_to_next_job(&self) -> Result<Self> {
        let Some(Source::Job(config)) = &self.source else { return Err(Error::Closed) };
        while !self.has_lost_job() {
            if let Some(error) = self.failure() {
                return Err(error);
            }
            blocking::sleep(TICK)?;
        }
        // The next job has a different name, so the reader must not ask for the old one.
        let config = config.clone().with(var::JOB, "");
        let deadline = Instant::now() + config.for_reader()?.timeout;
        loop {
            let next = Self::read_only(&config);
            match next.and_then(|next| next.await_step(0, None).map(|()| next)) {
                Err(error @ (Error::Interrupted | Error::Finished)) => return Err(error),
                // The scheduler of the failed job may still be running at this address.
                Err(_) if Instant::now() < deadline => blocking::sleep(TICK)?,
                result => return result,
            }
        }
    }

    /// Connects a reader to this store's embedded cluster.
    pub(crate) fn connect_embedded_reader(&self) -> Result<Worker> {
        let embedded = self.embedded.as_ref().ok_or(Error::Closed)?;
        Worker::join(&embedded.reader_config, Mode::default(), false)
    }

    /// Wraps a snapshot of an open checkpoint, and keeps `opened` alive for as long as the
    /// snapshot.
    pub(crate) fn from_checkpoint(snapshot: Worker, opened: Arc<dyn Debug + Send + Sync>) -> Self {
        Self::from_reader(snapshot, Some(Source::Checkpoint { _keeps_alive: opened }))
    }

    fn from_reader(worker: Worker, source: Option<Source>) -> Self {
        Self { worker, store_type: "read_only", embedded: None, source }
    }

    /// Returns the type with which the store was created, in lower case.
    pub fn store_type(&self) -> &str {
        self.store_type
    }

    /// Returns whether this store runs its cluster inside this process.
    #[doc(hidden)]
    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    /// Sets the function that updates every key that has no optimizer and has not opted out, from
    /// the next push on. This works only on an embedded store. The servers of a distributed job get
    /// their updater from [`run_server`](crate::run_server).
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

    /// Leaves the job after this worker's last pushes. Rounds and barriers continue without this
    /// worker.
    ///
    /// Unless [`set_barrier_before_exit`](Worker::set_barrier_before_exit) says otherwise, the call
    /// then waits for the other workers to close, with no timeout. It also returns the error of any
    /// push that no other call has reported.
    pub fn close(self) -> Result<()> {
        let left = self.worker.leave();
        drop(self.worker);
        left.and(self.embedded.map_or(Ok(()), Embedded::wait))
    }

    /// Ends this worker with a failure. Unless `GRADMILL_ON_WORKER_LOSS` says otherwise, the whole
    /// job fails, and every node reports `reason`.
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
