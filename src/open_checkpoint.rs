//! Opens a checkpoint for reading. Its weights are loaded into an embedded cluster, so that a
//! reader of a checkpoint supports every call that a reader of a job does.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_checkpoint::{Checkpoint, Folder, Id, MAX_READS, Name, Progress, SavedKey, SavedPart};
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

/// An embedded cluster that holds the weights of a checkpoint.
#[derive(Debug)]
pub(crate) struct OpenCheckpoint {
    /// The cluster's only worker, which writes the weights, and a reader of the cluster. This is
    /// `None` only during `drop`.
    cluster: Option<(KVStore, Worker)>,
    keys: Vec<SavedKey>,
    specs: BTreeMap<Key, KeySpec>,
}

/// The value of a dense key, as it is assembled from its slices.
struct Assembly {
    value: Block,
    /// For each slice, whether it has been read.
    is_found: Vec<bool>,
}

/// Runs a task that reads files on a thread of its own, and waits for its result.
pub(crate) fn run<T: Send + 'static>(
    log: &Log,
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let thread = runtime::spawn_for_files("gm-checkpoints", log, task)?;
    blocking::wait_for_thread(&thread)?;
    runtime::join(thread)
}

/// Loads a checkpoint into a new cluster. Returns the checkpoint, the cluster and a store that
/// reads it.
pub(crate) async fn open(
    checkpoint: Checkpoint,
    config: &Config,
) -> Result<(Checkpoint, Arc<OpenCheckpoint>, KVStore)> {
    let opened = OpenCheckpoint::load(&checkpoint, config).await?;
    let store = opened.snapshot(&checkpoint).await?;
    Ok((checkpoint, opened, store))
}

impl KVStore {
    /// Opens a read-only store on a checkpoint in the folder that `config` names.
    #[doc(hidden)]
    pub fn open_checkpoint(name: &str, config: &Config) -> Result<Self> {
        let name = Name::try_from(name.to_owned())?;
        let location = config.checkpoints()?;
        let config = config.clone();
        run(&config.log("")?, async move {
            let folder = Folder::open(&location)?;
            let (_, _, store) =
                folder.read_newest(&name, MAX_READS, |found| open(found, &config)).await?;
            Ok(store)
        })
    }
}

impl OpenCheckpoint {
    /// Loads the weights of a checkpoint into a new embedded cluster. The optimizers' state is left
    /// out.
    pub(crate) async fn load(checkpoint: &Checkpoint, config: &Config) -> Result<Arc<Self>> {
        let keys = checkpoint.manifest.contents.keys.clone();
        let specs =
            keys.iter().map(|key| Ok((key.key.clone(), key.spec()?))).collect::<Result<_>>()?;
        let store = KVStore::create_with("local", &config.clone().with(var::DEVICE, "cpu"))?;
        let reader = store.connect_embedded_reader()?;
        let this = Self { cluster: Some((store, reader)), keys, specs };
        for KeySpec { key, layout, table, .. } in this.specs.values() {
            let Some(table) = table else { continue };
            let mut options = TableOptions::new(layout.elements())
                .dtype(layout.dtype())
                .init(table.init, table.scale)
                .seed(table.seed);
            if let Some(storage) = table.storage {
                options = options.storage(storage);
            }
            this.store().init_table(key, options)?;
        }

        let mut dense = this.read(checkpoint, None).await?.into_iter().peekable();
        while dense.peek().is_some() {
            let mut keys = Vec::new();
            let mut values = Vec::new();
            let mut bytes = 0;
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

    /// Returns whether [`apply`](Self::apply) may be tried with `checkpoint`, given that the
    /// cluster holds the checkpoint with the id `base`.
    pub(crate) fn may_apply(&self, checkpoint: &Checkpoint, base: Id) -> bool {
        checkpoint.follows(base) && checkpoint.manifest.contents.keys == self.keys
    }

    /// Applies the changes from `base` to `checkpoint`. Existing snapshots do not see them. After a
    /// failure the cluster may be partly updated, so only the existing snapshots are still usable.
    pub(crate) async fn apply(&self, checkpoint: &Checkpoint, base: Id) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) =
            self.read(checkpoint, Some(base)).await?.into_iter().unzip();
        if keys.is_empty() {
            Ok(())
        } else {
            self.store().broadcast(keys, &values, &values).map(drop)
        }
    }

    /// Takes a snapshot of the cluster, which must currently hold `checkpoint`.
    pub(crate) async fn snapshot(self: &Arc<Self>, checkpoint: &Checkpoint) -> Result<KVStore> {
        let (_, reader) = self.cluster.as_ref().ok_or(Error::Closed)?;
        let snapshot = reader.snapshot()?.at_step(checkpoint.step().await?);
        Ok(KVStore::from_checkpoint(snapshot, self.clone()))
    }

    /// Reads a checkpoint, writes its tables' rows to the cluster, and returns the values of its
    /// dense keys. With a `base`, reads only what has changed since that checkpoint.
    async fn read(&self, checkpoint: &Checkpoint, base: Option<Id>) -> Result<Vec<(Key, NDArray)>> {
        let mut dense = BTreeMap::<Key, Assembly>::new();
        // For each table, one bit for each partition that was found whole, and not only as a delta.
        let mut whole_partitions = BTreeMap::<Key, u64>::new();
        let take_part = |part: SavedPart, _: &str| {
            let spec = &self.specs[&part.key];
            if spec.is_table() {
                *whole_partitions.entry(part.key.clone()).or_default() |=
                    u64::from(part.delta.is_none()) << part.slice;
                return self.write_rows(&part, spec, base.is_some());
            }
            if !dense.contains_key(&part.key) {
                dense.insert(part.key.clone(), self.start_assembly(spec, base.is_some())?);
            }
            dense.get_mut(&part.key).map_or(Ok(()), |assembly| assembly.add(&part, spec))
        };
        let progress = Progress::new(format!("loading {}", checkpoint.name));
        checkpoint.read_parts(base, &progress, |key, _| self.specs.get(key), take_part).await?;

        // A full load must have found every slice and partition.
        if base.is_none() {
            for (key, spec) in &self.specs {
                let is_found = |slice: usize| {
                    if spec.is_table() {
                        whole_partitions.get(key).is_some_and(|found| found >> slice & 1 == 1)
                    } else {
                        dense.get(key).is_some_and(|assembly| assembly.is_found[slice])
                    }
                };
                if let Some(slice) = (0..spec.slices()).find(|&slice| !is_found(slice)) {
                    return Err(checkpoint.missing_slice_error(key, slice));
                }
            }
        }
        let finish = |(key, Assembly { value, .. }): (Key, Assembly)| {
            let array = NDArray::from_block(Arc::new(value), self.specs[&key].layout.clone())?;
            Ok((key, array))
        };
        dense.into_iter().map(finish).collect()
    }

    /// Writes one part of a table to the cluster. An update also deletes the rows that the delta
    /// lists as removed.
    fn write_rows(&self, part: &SavedPart, spec: &KeySpec, is_update: bool) -> Result<()> {
        match &part.delta {
            Some(delta) if is_update && !delta.removed.is_empty() => {
                self.store().delete_rows(&spec.key, &ids_in(&delta.removed)[..])?
            }
            // A server that has taken over a shard does not know which rows were removed, so it
            // saves the partition whole. Such a partition cannot be applied as an update.
            None if is_update => {
                return Err(Error::Checkpoint(format!("table {} was saved whole", spec.key)));
            }
            _ => {}
        }
        if part.shape[0] == 0 {
            return Ok(());
        }
        let dtype = spec.layout.dtype();
        let storage = Context::Cpu.storage()?;
        let layout = Layout::new(&[part.shape[0], part.shape[2]], dtype)?;
        let rows = NDArray::from_block(storage.copy_of(&part.weights(dtype)?[..])?.into(), layout)?;
        self.store().set_rows(&spec.key, &ids_in(&part.ids)[..], &rows)
    }

    /// Starts to assemble a dense key. A delta has only the slices that have changed, so an update
    /// starts from the key's current value.
    fn start_assembly(&self, spec: &KeySpec, is_update: bool) -> Result<Assembly> {
        let storage = Context::Cpu.storage()?;
        let value = if is_update && spec.slices() > 1 {
            storage.copy_of(&self.store().get(&spec.key)?.snapshot()?.lend(Context::Cpu)?[..])?
        } else {
            storage.alloc(spec.layout.bytes())?
        };
        Ok(Assembly { value, is_found: vec![false; spec.slices()] })
    }

    fn store(&self) -> &KVStore {
        &self.cluster.as_ref().expect("it is only taken in `drop`").0
    }
}

impl Assembly {
    fn add(&mut self, part: &SavedPart, spec: &KeySpec) -> Result<()> {
        let weights = part.weights(spec.layout.dtype())?;
        self.value.bytes_mut()?[spec.slice_bytes(part.slice)].copy_from_slice(&weights);
        self.is_found[part.slice] = true;
        Ok(())
    }
}

impl Drop for OpenCheckpoint {
    fn drop(&mut self) {
        if let Some((store, reader)) = self.cluster.take() {
            drop(reader);
            // The cluster holds only a copy of the checkpoint, so an error here loses nothing.
            let _ = store.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_is_pruned_while_it_is_opened_gives_way_to_the_next() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let config = Config::default()
            .with(var::CHECKPOINT_DIR, folder.path().to_str().unwrap())
            .with(var::CHECKPOINT_KEEP, "1");
        let latest = Name::try_from("latest".to_owned())?;
        let job = KVStore::create_with("local", &config)?;
        job.init("w", &NDArray::from_slice(&[1.0_f32], &[1])?)?;
        job.save("first", b"")?;

        let (opened, ..) = run(&config.log("")?, async move {
            let prune_and_open = |found: Checkpoint| {
                if found.name.to_string() == "first" {
                    job.save("second", b"").unwrap();
                }
                open(found, &config)
            };
            Folder::open(&config.checkpoints()?)?.read_newest(&latest, 2, prune_and_open).await
        })?;
        assert_eq!(opened.name.to_string(), "second");
        Ok(())
    }
}
