//! A checkpoint that is open for reading. Its weights go into an embedded cluster, so that its readers have all the
//! verbs of a job's.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_checkpoint::{Checkpoint, Folder, Id, Location, Name, Part, Progress, SavedKey};
use gradmill_common::blocking;
use gradmill_common::storage::Block;
use gradmill_common::table::ids_in;
use gradmill_net::config::var;
use gradmill_net::log::Log;
use gradmill_net::runtime;

use crate::{
    Config, Context, Error, KVStore, Key, KeySpec, Layout, NDArray, Result, TableOptions, Worker,
};

/// Dense keys are created in batches of about this size.
const BATCH_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(crate) struct Opened {
    /// The one worker of the cluster, and a reader of it. They are there until this is dropped.
    cluster: Option<(KVStore, Worker)>,
    keys: Vec<SavedKey>,
    specs: BTreeMap<Key, KeySpec>,
}

/// What has been read of a dense key.
struct Assembly {
    value: Block,
    /// By slice.
    is_found: Vec<bool>,
}

/// Runs a task that reads files, on a thread of its own.
pub(crate) fn run<T: Send + 'static>(
    log: &Log,
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let thread = runtime::spawn("gm-checkpoints", log, task)?;
    blocking::wait_for_thread(&thread)?;
    runtime::join(thread)
}

pub(crate) async fn find(location: &Location, name: &Name) -> Result<Checkpoint> {
    Folder::open(location)?.find(name, |_| false).await
}

impl Opened {
    /// Reads all of a checkpoint but its optimizers' state.
    pub(crate) async fn load(checkpoint: &Checkpoint, config: &Config) -> Result<Arc<Self>> {
        let keys = checkpoint.manifest.contents.keys.clone();
        let specs =
            keys.iter().map(|key| Ok((key.key.clone(), key.spec()?))).collect::<Result<_>>()?;
        let store = KVStore::create_with("local", &config.clone().with(var::DEVICE, "cpu"))?;
        let reader = store.read_embedded()?;
        let this = Self { cluster: Some((store, reader)), keys, specs };
        for KeySpec { key, layout, table, .. } in this.specs.values() {
            let Some(table) = table else { continue };
            let options = TableOptions::new(layout.elements()).dtype(layout.dtype());
            let options = options.init(table.init, table.scale).seed(table.seed);
            this.store()
                .init_table(key, table.storage.into_iter().fold(options, TableOptions::storage))?;
        }

        let mut dense = this.read(checkpoint, None).await?.into_iter().peekable();
        while dense.peek().is_some() {
            let (mut keys, mut values, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < BATCH_BYTES
                && let Some((key, value)) = dense.next()
            {
                bytes += value.layout().bytes();
                keys.push(key);
                values.push(value);
            }
            this.store().init(keys, &values)?;
        }
        Ok(Arc::new(this))
    }

    /// Whether [`apply`](Self::apply) may be tried with `checkpoint`, if this has the one with the id `base`.
    pub(crate) fn may_apply(&self, checkpoint: &Checkpoint, base: Id) -> bool {
        checkpoint.follows(base) && checkpoint.manifest.contents.keys == self.keys
    }

    /// Makes the changes since `base`. Snapshots do not see them. If it fails, only those are of any use.
    pub(crate) async fn apply(&self, checkpoint: &Checkpoint, base: Id) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) =
            self.read(checkpoint, Some(base)).await?.into_iter().unzip();
        if keys.is_empty() {
            Ok(())
        } else {
            self.store().broadcast(keys, &values, &values).map(drop)
        }
    }

    /// A snapshot of what it has now, which is `checkpoint`.
    pub(crate) async fn view(self: &Arc<Self>, checkpoint: &Checkpoint) -> Result<KVStore> {
        let (_, reader) = self.cluster.as_ref().ok_or(Error::Closed)?;
        let snapshot = reader.snapshot()?.at_step(checkpoint.step().await?);
        Ok(KVStore::of_checkpoint(snapshot, self.clone()))
    }

    /// Writes the rows of the tables, and returns the dense keys. With a `base`, it is only what has changed since.
    async fn read(&self, checkpoint: &Checkpoint, base: Option<Id>) -> Result<Vec<(Key, NDArray)>> {
        let mut dense = BTreeMap::<Key, Assembly>::new();
        let mut whole_partitions = BTreeMap::<Key, u64>::new();
        let take = |part: Part, _: &str| {
            let spec = &self.specs[&part.key];
            if spec.is_table() {
                *whole_partitions.entry(part.key.clone()).or_default() |=
                    u64::from(part.delta.is_none()) << part.slice;
                return self.write_rows(&part, spec, base.is_some());
            }
            if !dense.contains_key(&part.key) {
                dense.insert(part.key.clone(), self.assembly(spec, base.is_some())?);
            }
            dense.get_mut(&part.key).map_or(Ok(()), |assembly| assembly.add(&part, spec))
        };
        let progress = Progress::new(format!("loading {}", checkpoint.name));
        checkpoint.read_parts(base, &progress, |key, _| self.specs.get(key), take).await?;

        for (key, spec) in self.specs.iter().filter(|_| base.is_none()) {
            let is_found = |slice: usize| match spec.is_table() {
                true => whole_partitions.get(key).is_some_and(|found| found >> slice & 1 == 1),
                false => dense.get(key).is_some_and(|assembly| assembly.is_found[slice]),
            };
            if let Some(slice) = (0..spec.slices()).find(|&slice| !is_found(slice)) {
                return Err(checkpoint.lacks(key, slice));
            }
        }
        let finish = |(key, Assembly { value, .. }): (Key, Assembly)| {
            let array = NDArray::from_block(Arc::new(value), self.specs[&key].layout.clone())?;
            Ok((key, array))
        };
        dense.into_iter().map(finish).collect()
    }

    fn write_rows(&self, part: &Part, spec: &KeySpec, is_update: bool) -> Result<()> {
        match &part.delta {
            Some(delta) if is_update && !delta.removed.is_empty() => {
                self.store().delete_rows(&spec.key, &ids_in(&delta.removed)[..])?
            }
            // A server that has taken a shard over does not know which of its rows have gone.
            None if is_update => {
                return Err(Error::Checkpoint(format!("table {} was saved whole", spec.key)));
            }
            _ => {}
        }
        if part.shape[0] == 0 {
            return Ok(());
        }
        let (dtype, storage) = (spec.layout.dtype(), Context::Cpu.storage()?);
        let layout = Layout::new(&[part.shape[0], part.shape[2]], dtype)?;
        let rows = NDArray::from_block(storage.copy_of(&part.weights(dtype)?[..])?.into(), layout)?;
        self.store().set_rows(&spec.key, &ids_in(&part.ids)[..], &rows)
    }

    /// A delta has only the slices that have changed, so an update starts from the present value.
    fn assembly(&self, spec: &KeySpec, is_update: bool) -> Result<Assembly> {
        let storage = Context::Cpu.storage()?;
        let value = match is_update && spec.slices() > 1 {
            true => storage
                .copy_of(&self.store().get(&spec.key)?.snapshot()?.lend(Context::Cpu)?[..])?,
            false => storage.alloc(spec.layout.bytes())?,
        };
        Ok(Assembly { value, is_found: vec![false; spec.slices()] })
    }

    fn store(&self) -> &KVStore {
        &self.cluster.as_ref().expect("it is only taken in `drop`").0
    }
}

impl Assembly {
    fn add(&mut self, part: &Part, spec: &KeySpec) -> Result<()> {
        let weights = part.weights(spec.layout.dtype())?;
        self.value.bytes_mut()?[spec.slice_bytes(part.slice)].copy_from_slice(&weights);
        self.is_found[part.slice] = true;
        Ok(())
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some((store, reader)) = self.cluster.take() {
            drop(reader);
            let _nothing_is_lost = store.close();
        }
    }
}
