//! Reading a job from outside.

use std::sync::Arc;

use gradmill_common::invalid;
use gradmill_net::Address;
use gradmill_net::config::var;

use crate::{
    Arrays, Config, Ids, KVStore, Key, KeySpec, Keys, Missing, NDArray, Pending, Result, RowBatch,
};

/// Reads the keys of a running job, as an evaluator or a serving process does.
///
/// It has no rank, and holds up no round or barrier. Dropping it, or its death, does nothing to the
/// job. Each slice or partition gives what it has committed when the pull arrives, so **one read can
/// span rounds**, though never within a table's row. Once the job is over, calls fail with
/// [`Error::Finished`](crate::Error::Finished) or with the job's failure.
///
/// ```no_run
/// let reader = gradmill::Reader::connect("scheduler:9091")?;
/// let weights = reader.get("w")?.to_vec::<f32>()?;
/// # Ok::<(), gradmill::Error>(())
/// ```
#[derive(Debug)]
pub struct Reader(KVStore);

impl Reader {
    /// Connects to the scheduler at `host:port`, and returns once its job has started. The token
    /// and the timeout come from the environment.
    pub fn connect(scheduler: &str) -> Result<Self> {
        Self::connect_with(&Self::aim(Config::from_env(), scheduler)?)
    }

    /// Connects to the scheduler that `config` names.
    pub fn connect_with(config: &Config) -> Result<Self> {
        KVStore::read_only(config).map(Self)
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
        self.0.keys()
    }

    /// The shape, type and mode of a key.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        self.0.spec(key)
    }

    /// Reads the keys into `outs`.
    pub fn pull<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<()> {
        self.0.pull(keys, outs).map(drop)
    }

    /// As [`pull`](Self::pull), without waiting. Reading `outs` waits for it.
    pub fn pull_async<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.0.pull_async(keys, outs)
    }

    /// Pulls one key into a new array.
    pub fn get(&self, key: impl Into<Key>) -> Result<NDArray> {
        self.0.get(key)
    }

    /// Reads rows in the order of `ids`.
    pub fn pull_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<()> {
        self.0.pull_rows(keys, ids, outs).map(drop)
    }

    /// As [`pull_rows`](Self::pull_rows), without waiting. Reading `outs` waits for it.
    pub fn pull_rows_async<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.0.pull_rows_async(keys, ids, outs)
    }

    /// Pulls rows of one key into a new array.
    pub fn get_rows(&self, key: impl Into<Key>, ids: &[u64]) -> Result<NDArray> {
        self.0.get_rows(key, ids)
    }

    /// As [`pull_rows`](Self::pull_rows), with a choice of what the ids give that have no row.
    pub fn pull_rows_with<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
        missing: Missing,
    ) -> Result<()> {
        self.0.transfer().missing(missing).pull_rows(keys, ids, outs).map(drop)
    }

    /// How many rows a table has.
    pub fn count_rows(&self, key: impl Into<Key>) -> Result<u64> {
        self.0.count_rows(key)
    }

    /// See [`Worker::scan_rows`](crate::Worker::scan_rows).
    pub fn scan_rows(&self, key: impl Into<Key>) -> impl Iterator<Item = Result<RowBatch>> {
        self.0.scan_rows(key)
    }
}
