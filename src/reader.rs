//! Reads a running job from outside, or reads a checkpoint.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use gradmill_common::invalid;
use gradmill_net::Address;
use gradmill_net::config::var;
use parking_lot::Mutex;

use crate::{
    Arrays, Config, Ids, KVStore, Key, KeySpec, Keys, Missing, NDArray, Pending, Result, RowBatch,
};

/// Reads the keys of a running job or of a checkpoint, as an evaluator or a serving process does.
///
/// A reader has no rank, and never delays a round or a barrier. Dropping it, or the death of its
/// process, does not affect the job.
///
/// Each call is consistent: all keys that train in steps come from the same step, and any other key
/// that has rounds comes from a single round. A [`snapshot`](Self::snapshot) extends that guarantee
/// over many calls. Once the job is over, calls fail with
/// [`Error::Finished`](crate::Error::Finished) or with the job's failure.
///
/// ```no_run
/// let reader = gradmill::Reader::connect("scheduler:9091")?;
/// let version = reader.snapshot()?;
/// let (weights, rows) = (version.get("w")?, version.get_rows("users", &[42])?);
/// println!("step {}", version.step());
/// # Ok::<(), gradmill::Error>(())
/// ```
#[derive(Debug)]
pub struct Reader {
    store: Mutex<Arc<KVStore>>,
    reconnects: bool,
}

/// One version of a job's keys. It dereferences to a [`Reader`] that always reads this version.
///
/// Until the version is dropped, the servers keep the values that training replaces. If a server
/// has no room for them, or if a shard moves or loses its server, calls fail with
/// [`Error::SnapshotGone`](crate::Error::SnapshotGone).
#[derive(Debug)]
pub struct Version {
    reader: Reader,
    step: u64,
}

impl Version {
    /// Returns how many steps the job had taken at this version. For a job that takes no steps,
    /// returns the highest number of rounds of any key.
    pub fn step(&self) -> u64 {
        self.step
    }
}

impl Deref for Version {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}

impl Reader {
    /// Connects to the scheduler at `host:port`, and returns once its job has started. The token
    /// and the timeout come from the environment.
    pub fn connect(scheduler: &str) -> Result<Self> {
        Self::connect_with(&Self::with_scheduler(Config::from_env(), scheduler)?)
    }

    /// Connects to the scheduler that `config` names.
    pub fn connect_with(config: &Config) -> Result<Self> {
        KVStore::read_only(config).map(Self::new)
    }

    /// Loads a checkpoint from `GRADMILL_CHECKPOINT_DIR` into this process, without any job. `name`
    /// is the checkpoint's name, or `"latest"`.
    pub fn open_checkpoint(name: &str) -> Result<Self> {
        Self::open_checkpoint_with(name, &Config::from_env())
    }

    /// Like [`open_checkpoint`](Self::open_checkpoint), but takes the settings from `config`
    /// instead of the environment.
    pub fn open_checkpoint_with(name: &str, config: &Config) -> Result<Self> {
        KVStore::open_checkpoint(name, config).map(Self::new)
    }

    /// Lets the reader outlive its job. If the job fails, a call waits for up to `GRADMILL_TIMEOUT`
    /// until another job is at the same address. It then waits until the new job has loaded a
    /// checkpoint or taken a step.
    #[must_use]
    pub fn reconnecting(self) -> Self {
        Self { reconnects: true, ..self }
    }

    /// Takes a snapshot of the current version. Every call on the snapshot reads that version.
    pub fn snapshot(&self) -> Result<Version> {
        self.version(None, None)
    }

    /// Waits until the job is past `step`, and takes a snapshot. If a `timeout` is given and passes
    /// first, fails with [`Error::NoNewVersion`](crate::Error::NoNewVersion).
    pub fn snapshot_after(&self, step: u64, timeout: Option<Duration>) -> Result<Version> {
        self.version(Some(step), timeout)
    }

    /// Returns `config` with the scheduler's address set to `scheduler`, which is `host:port`.
    #[doc(hidden)]
    pub fn with_scheduler(config: Config, scheduler: &str) -> Result<Config> {
        let Ok(Address { host, port: port @ 1.. }) = Address::parse(scheduler.trim()) else {
            invalid!("expected the scheduler's address as host:port, got {scheduler:?}");
        };
        Ok(config.with(var::ROOT_URI, host).with(var::ROOT_PORT, port))
    }

    /// Returns the keys and tables that the workers have created so far, in order.
    pub fn keys(&self) -> Result<Vec<Key>> {
        self.read(|store| store.keys())
    }

    /// Returns the shape, type and mode of a key.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        let key = key.into();
        self.read(|store| store.spec(&key))
    }

    /// Reads the keys into `outs`.
    pub fn pull<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<()> {
        let keys = keys.into_keys();
        let outs = outs.into_arrays();
        self.read(|store| store.pull(&keys, outs.clone()).map(drop))
    }

    /// Like [`pull`](Self::pull), but does not wait. Reading `outs` waits for the pull to finish.
    pub fn pull_async<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.store()?.pull_async(keys, outs)
    }

    /// Pulls one key into a new array.
    pub fn get(&self, key: impl Into<Key>) -> Result<NDArray> {
        let key = key.into();
        self.read(|store| store.get(&key))
    }

    /// Reads rows in the order of `ids`.
    pub fn pull_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<()> {
        self.pull_rows_with(keys, ids, outs, Missing::default())
    }

    /// Like [`pull_rows`](Self::pull_rows), but does not wait. Reading `outs` waits for the pull to
    /// finish.
    pub fn pull_rows_async<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.store()?.pull_rows_async(keys, ids, outs)
    }

    /// Pulls rows of one key into a new array.
    pub fn get_rows(&self, key: impl Into<Key>, ids: &[u64]) -> Result<NDArray> {
        let key = key.into();
        self.read(|store| store.get_rows(&key, ids))
    }

    /// Like [`pull_rows`](Self::pull_rows), but `missing` chooses the result for ids that have no
    /// row.
    pub fn pull_rows_with<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
        missing: Missing,
    ) -> Result<()> {
        let keys = keys.into_keys();
        let ids = ids.into_ids();
        let outs = outs.into_arrays();
        self.read(|store| {
            store.transfer().missing(missing).pull_rows(&keys, ids.clone(), outs.clone()).map(drop)
        })
    }

    /// Returns how many rows a table has.
    pub fn count_rows(&self, key: impl Into<Key>) -> Result<u64> {
        let key = key.into();
        self.read(|store| store.count_rows(&key))
    }

    /// See [`Worker::scan_rows`](crate::Worker::scan_rows). On a snapshot, the scan returns the
    /// rows of the snapshot's version.
    pub fn scan_rows(&self, key: impl Into<Key>) -> impl Iterator<Item = Result<RowBatch>> {
        let key = key.into();
        let store = self.store();
        RowBatch::all(move |cursor| store.clone()?.scan_rows_from(&key, cursor))
    }

    fn new(store: KVStore) -> Self {
        Self { store: Mutex::new(Arc::new(store)), reconnects: false }
    }

    fn version(&self, after: Option<u64>, timeout: Option<Duration>) -> Result<Version> {
        let snapshot = self.read(|store| store.snapshot(after, timeout))?;
        Ok(Version { step: snapshot.latest_step()?, reader: Self::new(snapshot) })
    }

    /// Runs `call` on the store. A reconnecting reader repeats the call on the next job if its own
    /// job has failed.
    fn read<T>(&self, call: impl Fn(&KVStore) -> Result<T>) -> Result<T> {
        loop {
            let store = self.store()?;
            match call(&store) {
                Err(_) if self.reconnects && store.has_lost_job() => {}
                result => return result,
            }
        }
    }

    /// Returns the current store. A reconnecting reader whose job has failed first waits for the
    /// next job.
    fn store(&self) -> Result<Arc<KVStore>> {
        let mut store = self.store.lock();
        if self.reconnects && store.has_lost_job() {
            *store = Arc::new(store.connect_to_next_job()?);
        }
        Ok(store.clone())
    }
}
