//! Reading a job from outside, or a checkpoint.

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
/// It has no rank, and holds up no round or barrier. Dropping it, or its death, does nothing to the
/// job. Each call reads one step of all that trains in steps, and one round of any other key that has
/// rounds. A [`snapshot`](Self::snapshot) does that for many calls. Once the job is over, calls fail with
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

/// One version of a job. It dereferences to a [`Reader`] that stays there.
///
/// The servers keep what training replaces until this is dropped. If one has no room for that, or a shard moves or
/// loses its server, calls fail with [`Error::SnapshotGone`](crate::Error::SnapshotGone).
#[derive(Debug)]
pub struct Version {
    reader: Reader,
    step: u64,
}

impl Version {
    /// How many steps the job had taken. If it takes none, this is the most rounds of any key.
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
        Self::connect_with(&Self::aim(Config::from_env(), scheduler)?)
    }

    /// Connects to the scheduler that `config` names.
    pub fn connect_with(config: &Config) -> Result<Self> {
        KVStore::read_only(config).map(Self::of)
    }

    /// Reads a checkpoint in `GRADMILL_CHECKPOINT_DIR`, or `"latest"`, into this process. It needs no job.
    pub fn open_checkpoint(name: &str) -> Result<Self> {
        Self::open_checkpoint_with(name, &Config::from_env())
    }

    /// The same with `config` in place of the environment.
    pub fn open_checkpoint_with(name: &str, config: &Config) -> Result<Self> {
        KVStore::open_checkpoint(name, config).map(Self::of)
    }

    /// Lets it outlive its job. If that fails, a call waits for up to `GRADMILL_TIMEOUT` until another job is at the
    /// same address, and then until that has loaded a checkpoint or taken a step.
    #[must_use]
    pub fn reconnecting(self) -> Self {
        Self { reconnects: true, ..self }
    }

    /// The present version, for as many calls as are made on it.
    pub fn snapshot(&self) -> Result<Version> {
        self.version(None, None)
    }

    /// Waits until the job is past `step`, and takes a snapshot. After the `timeout`, if there is one, it fails
    /// with [`Error::NoNewVersion`](crate::Error::NoNewVersion).
    pub fn snapshot_after(&self, step: u64, timeout: Option<Duration>) -> Result<Version> {
        self.version(Some(step), timeout)
    }

    /// `config` with another scheduler.
    #[doc(hidden)]
    pub fn aim(config: Config, scheduler: &str) -> Result<Config> {
        let Ok(Address { host, port: port @ 1.. }) = Address::parse(scheduler.trim()) else {
            invalid!("expected the scheduler's address as host:port, got {scheduler:?}");
        };
        Ok(config.with(var::ROOT_URI, host).with(var::ROOT_PORT, port))
    }

    /// The keys and tables that the workers have created so far, in order.
    pub fn keys(&self) -> Result<Vec<Key>> {
        self.read(|store| store.keys())
    }

    /// The shape, type and mode of a key.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        let key = key.into();
        self.read(|store| store.spec(&key))
    }

    /// Reads the keys into `outs`.
    pub fn pull<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<()> {
        let (keys, outs) = (keys.into_keys(), outs.into_arrays());
        self.read(|store| store.pull(&keys, outs.clone()).map(drop))
    }

    /// As [`pull`](Self::pull), without waiting. Reading `outs` waits for it.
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

    /// As [`pull_rows`](Self::pull_rows), without waiting. Reading `outs` waits for it.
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

    /// As [`pull_rows`](Self::pull_rows), with a choice of what the ids give that have no row.
    pub fn pull_rows_with<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
        missing: Missing,
    ) -> Result<()> {
        let (keys, ids, outs) = (keys.into_keys(), ids.into_ids(), outs.into_arrays());
        self.read(|store| {
            store.transfer().missing(missing).pull_rows(&keys, ids.clone(), outs.clone()).map(drop)
        })
    }

    /// How many rows a table has.
    pub fn count_rows(&self, key: impl Into<Key>) -> Result<u64> {
        let key = key.into();
        self.read(|store| store.count_rows(&key))
    }

    /// See [`Worker::scan_rows`](crate::Worker::scan_rows). That of a snapshot has the rows of its version.
    pub fn scan_rows(&self, key: impl Into<Key>) -> impl Iterator<Item = Result<RowBatch>> {
        let (key, store) = (key.into(), self.store());
        RowBatch::all(move |cursor| store.clone()?.scan_rows_from(&key, cursor))
    }

    fn of(store: KVStore) -> Self {
        Self { store: Mutex::new(Arc::new(store)), reconnects: false }
    }

    fn version(&self, after: Option<u64>, timeout: Option<Duration>) -> Result<Version> {
        let snapshot = self.read(|store| store.snapshot(after, timeout))?;
        Ok(Version { step: snapshot.latest_step()?, reader: Self::of(snapshot) })
    }

    /// Makes a call, and makes it again if its job has failed and it is to reconnect.
    fn read<T>(&self, call: impl Fn(&KVStore) -> Result<T>) -> Result<T> {
        loop {
            let store = self.store()?;
            match call(&store) {
                Err(_) if self.reconnects && store.has_lost_job() => {}
                result => return result,
            }
        }
    }

    fn store(&self) -> Result<Arc<KVStore>> {
        let mut store = self.store.lock();
        if self.reconnects && store.has_lost_job() {
            *store = Arc::new(store.successor()?);
        }
        Ok(store.clone())
    }
}
