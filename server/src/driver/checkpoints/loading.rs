//! Carries out the workers' orders to load a checkpoint into one shard. No push is under way during
//! a load.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gradmill_checkpoint::order::{FindResult, Found, Order, garbled};
use gradmill_checkpoint::{
    Chain, Checkpoint, Folder, Location, Name, Progress, Run, SavedKey, SavedPart,
};
use gradmill_common::key::Key;
use gradmill_common::optim::StateKind;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{BucketId, KeyId};
use gradmill_proto::version::COMMITTER;
use parking_lot::Mutex;

use crate::driver::inputs::Inputs;
use crate::events::ShardEvent;
use crate::store::{RestoredContents, Store};
use crate::work::Computed;

/// The buckets of a shard.
pub(in crate::driver) type Stores = Vec<(BucketId, Arc<Store>)>;

/// The progress of the current load. A server's shards share it for as long as any of them is
/// reading.
pub(super) type SharedProgress = Arc<Mutex<Weak<Progress>>>;

/// A checkpoint that has been read and checked, and is not yet in place.
struct PendingLoad {
    checkpoint: Checkpoint,
    buckets: BTreeMap<BucketId, RestoredContents>,
    /// On the committer, if the load is of all keys: the run that the job then continues.
    run: Option<Run>,
}

/// Carries out one shard's [`Order`]s.
pub(super) struct Loader {
    shard: u32,
    location: Location,
    progress: SharedProgress,
    staged: Option<PendingLoad>,
    /// By rank, the checkpoint whose notes the worker is reading without loading it.
    consulted: BTreeMap<u32, Checkpoint>,
}

impl Loader {
    pub(super) fn new(shard: u32, location: Location, progress: SharedProgress) -> Self {
        Self { shard, location, progress, staged: None, consulted: BTreeMap::new() }
    }

    /// Carries out the order that is encoded in `body`, and returns the reply.
    pub(super) async fn carry_out(
        &mut self,
        worker: u32,
        body: Bytes,
        mut stores: Stores,
        run: &mut Run,
        inputs: &Inputs,
    ) -> Result<Bytes> {
        match Order::decode(&body)? {
            Order::Stage { name, keys, is_strict, optional } => {
                let optional = BTreeSet::from_iter(optional);
                let is_required = |key| is_strict && !optional.contains(&key);
                let keys = keys.map(BTreeSet::<KeyId>::from_iter);
                stores.retain(|(id, _)| keys.as_ref().is_none_or(|keys| keys.contains(&id.key)));
                // A job that loads only some keys does not continue the checkpoint's run.
                let resumes = keys.is_none() && self.shard == COMMITTER;
                return encode_found(
                    self.stage(&name, stores, is_required, resumes, run, inputs).await,
                );
            }
            Order::Consult { name } => return encode_found(self.consult(worker, &name, run).await),
            Order::ReadNote { kind, piece, is_staged: false } => {
                let checkpoint = self.consulted.get(&worker).ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::ReadNote { kind, piece, is_staged: true } => {
                let PendingLoad { checkpoint, .. } =
                    self.staged.as_ref().ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::Install => {
                let mut loading = self.staged.take().ok_or_else(nothing_staged)?;
                run.chain = Chain::default();
                if let Some(resumed) = loading.run {
                    *run = resumed;
                }
                for (id, store) in stores {
                    if let Some(restored) = loading.buckets.remove(&id) {
                        let value = store.install(restored)?;
                        inputs.event(ShardEvent::Computed(id, Computed::Loaded(value).into()));
                    }
                }
            }
            Order::Unstage => self.staged = None,
        }
        Ok(Bytes::new())
    }

    /// Finds a checkpoint so that `worker` can read its notes. This serves replacement workers, so
    /// "latest" may also be the checkpoint that the job has resumed from.
    async fn consult(&mut self, worker: u32, name: &Name, run: &Run) -> Result<Found> {
        let folder = Folder::open(&self.location)?;
        let checkpoint = folder.find(name, |each| run.includes(each)).await?;
        let found = Found { id: checkpoint.id(), states: Vec::new() };
        self.consulted.insert(worker, checkpoint);
        Ok(found)
    }

    /// Reads and checks the shard's part of a checkpoint, and keeps it in memory without changing
    /// any store. A key that the checkpoint lacks is passed over unless it `is_required`.
    async fn stage(
        &mut self,
        name: &Name,
        stores: Stores,
        is_required: impl Fn(KeyId) -> bool,
        resumes: bool,
        run: &Run,
        inputs: &Inputs,
    ) -> Result<Found> {
        self.staged = None;
        let folder = Folder::open(&self.location)?;
        let checkpoint = folder.find(name, |each| run.has_saved(each)).await?;
        if name.is_latest() {
            run.check_is_latest(&checkpoint)?;
        }
        let contents = &checkpoint.manifest.contents;
        let mut states = BTreeMap::new();
        let mut wanted = BTreeMap::new();
        let mut buckets = BTreeMap::<_, RestoredContents>::new();
        let saved = contents.keys.iter().map(|saved| &saved.key);
        let renamed = BTreeMap::from_iter(
            saved.map(|key| (key.migrated(), key)).filter(|(new, old)| new != *old),
        );
        for (id, store) in &stores {
            let mut ours = SavedKey::of(store.spec());
            if let Some(&old) = renamed.get(&ours.key).filter(|_| contents.key(&ours.key).is_none())
            {
                ours.key = old.clone();
            }
            if is_required(id.key) || contents.key(&ours.key).is_some() {
                check_key(&checkpoint, &ours)?;
                wanted
                    .extend(store.slices().map(|slice| ((ours.key.clone(), slice), (*id, store))));
            }
        }
        let mut missing = BTreeSet::from_iter(wanted.keys().cloned());
        let spec = |key: &Key, slice| Some(&**wanted.get(&(key.clone(), slice))?.1.spec());
        let take = |part: SavedPart, file: &str| {
            let place = (part.key.clone(), part.slice);
            let (id, store) = wanted[&place];
            if part.delta.is_none() {
                missing.remove(&place);
            }
            inputs.event(ShardEvent::Progressed);
            if part.slice == 0 {
                states.insert(id.key, part.history.map(|history| history.kind()));
            }
            store.restore(&part, file, buckets.entry(id).or_default())
        };
        checkpoint.read_parts(None, &self.progress_of(&checkpoint), spec, take).await?;
        if let Some((key, slice)) = missing.first() {
            return Err(checkpoint.missing_slice_error(key, *slice));
        }

        let run = if resumes { Some(run.resumed_from(&checkpoint).await) } else { None };
        let id = checkpoint.id();
        self.staged = Some(PendingLoad { checkpoint, buckets, run });
        Ok(Found { id, states: in_ranges(states) })
    }

    fn progress_of(&self, checkpoint: &Checkpoint) -> Arc<Progress> {
        let mut shared = self.progress.lock();
        let new = || Arc::new(Progress::new(format!("loading {}", checkpoint.name)));
        let progress = shared.upgrade().unwrap_or_else(new);
        *shared = Arc::downgrade(&progress);
        progress
    }
}

/// Joins the keys that have consecutive ids and the same kind of state.
fn in_ranges(states: BTreeMap<KeyId, Option<StateKind>>) -> Vec<(Range<KeyId>, Option<StateKind>)> {
    let mut ranges: Vec<(Range<KeyId>, _)> = Vec::new();
    for (key, state) in states {
        let next = key.saturating_add(1);
        match ranges.last_mut() {
            Some((keys, last)) if keys.end == key && *last == state => keys.end = next,
            _ => ranges.push((key..next, state)),
        }
    }
    ranges.truncate(Found::MAX_STATES);
    ranges
}

/// Encodes the reply to a search for a checkpoint. A missing checkpoint is an ordinary reply, and
/// not an error.
fn encode_found(result: Result<Found>) -> Result<Bytes> {
    let staged: FindResult = match result {
        Err(Error::NoCheckpoint(reason)) => Err(reason),
        other => Ok(other?),
    };
    Ok(serde_json::to_vec(&staged).map_err(garbled)?.into())
}

fn check_key(checkpoint: &Checkpoint, ours: &SavedKey) -> Result<()> {
    let name = &checkpoint.name;
    let key = &ours.key;
    match checkpoint.manifest.contents.key(key) {
        Some(saved) if saved.is_compatible_with(ours) => Ok(()),
        Some(saved) => Err(Error::Checkpoint(format!(
            "key {key} is {saved} in checkpoint {name}, but {ours} in this job"
        ))),
        None => Err(Error::Checkpoint(format!(
            "checkpoint {name} has no key {key}; create that key later, say which keys to load, or load with \
             strict=False"
        ))),
    }
}

fn nothing_staged() -> Error {
    Error::Protocol("no checkpoint is being loaded".into())
}
