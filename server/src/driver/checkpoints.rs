//! Carries out the workers' orders to save and load. While it does, no push is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::order::{COMMITTER, Found, Order, Staged, garbled};
use gradmill_checkpoint::{
    Author, Checkpoint, Contents, Draft, Folder, Id, Location, Name, Part, Run, SavedKey,
};
use gradmill_common::key::Key;
use gradmill_common::optim::StateKind;
use gradmill_common::{Error, Result};
use gradmill_net::{NodeConfig, runtime};
use gradmill_proto::data::{BucketId, KeyId};
use gradmill_proto::job::Job;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use super::inputs::Inputs;
use crate::events::ShardEvent;
use crate::store::{Restored, Store};
use crate::work::Computed;

/// The buckets of a shard.
type Stores = Vec<(BucketId, Arc<Store>)>;

/// A checkpoint that has been read and checked, and is not yet in place.
struct Loading {
    checkpoint: Checkpoint,
    buckets: BTreeMap<BucketId, Restored>,
    /// On the committer, if all keys are loaded: the run that the job then continues.
    run: Option<Run>,
}

/// A worker's order to a shard.
struct Command {
    /// Where the shard hears of it.
    inputs: Inputs,
    worker: u32,
    sequence: u64,
    body: Bytes,
    stores: Stores,
}

/// The way to the thread that does the work. Each shard carries out one order at a time.
#[derive(Clone)]
pub(super) struct Checkpoints(Arc<BTreeMap<u32, UnboundedSender<Command>>>);

/// The one draft that may be committed, with the notes that have come for it.
struct Claim {
    draft: Draft,
    notes: Contents,
}

struct Checkpointer {
    shard: u32,
    shards: u32,
    location: Location,
    keep: Option<NonZeroUsize>,
    /// By worker: the last draft that it has begun here.
    drafts: BTreeMap<u32, Draft>,
    /// On the committer.
    claim: Option<Claim>,
    run: Run,
    staged: Option<Loading>,
    /// By worker: the checkpoint whose notes it is reading, without loading it.
    consulted: BTreeMap<u32, Checkpoint>,
}

impl Checkpoints {
    pub(super) fn start(config: &NodeConfig, job: &Job) -> Result<Self> {
        let (mut queues, mut tasks) = (BTreeMap::new(), Vec::new());
        for shard in 0..job.num_shards() {
            let checkpointer = Checkpointer {
                shard,
                shards: job.num_shards(),
                location: config.checkpoints.clone(),
                keep: config.kept_checkpoints,
                drafts: BTreeMap::new(),
                claim: None,
                run: Run::new(Id(job.id)),
                staged: None,
                consulted: BTreeMap::new(),
            };
            let (commands, queue) = mpsc::unbounded_channel();
            queues.insert(shard, commands);
            tasks.push(checkpointer.serve(queue));
        }
        // Never joined, so that storage which hangs cannot keep a failed server from exiting.
        runtime::spawn("gm-checkpoints", &config.log, async {
            JoinSet::from_iter(tasks).join_all().await
        })?;
        Ok(Self(Arc::new(queues)))
    }

    pub(super) fn order(
        &self,
        shard: u32,
        inputs: Inputs,
        worker: u32,
        sequence: u64,
        body: Bytes,
        stores: Stores,
    ) {
        let _exiting = self.0[&shard].send(Command { inputs, worker, sequence, body, stores });
    }
}

impl Checkpointer {
    async fn serve(mut self, mut queue: UnboundedReceiver<Command>) {
        while let Some(Command { inputs, worker, sequence, body, stores }) = queue.recv().await {
            let result =
                self.obey(worker, body, stores, &inputs).await.map_err(|error| error.to_string());
            inputs.event(ShardEvent::Commanded { worker, sequence, result });
        }
    }

    async fn obey(
        &mut self,
        worker: u32,
        body: Bytes,
        mut stores: Stores,
        inputs: &Inputs,
    ) -> Result<Bytes> {
        let (order, payload) = Order::decode(&body)?;
        let Self { shard, shards, keep, .. } = *self;
        match order {
            Order::Claim { name, draft } => {
                let author = self.run.author();
                self.run.check_may_replace(&Folder::for_writing(&self.location)?, &name).await?;
                let draft = self.open(name, author, draft)?;
                self.claim = Some(Claim { draft, notes: Contents::default() });
                return reply(&author);
            }
            Order::Begin { name, author, draft } => {
                self.drafts.insert(worker, self.open(name, author, draft)?);
            }
            Order::WriteNote { draft: id, kind } => {
                let claim = self.claim.as_mut().filter(|claim| claim.draft.id() == id);
                let Claim { draft, notes } = claim.ok_or_else(interrupted)?;
                draft.write_note(kind, worker, payload, notes).await?
            }
            Order::Write { draft: id } => {
                write(self.draft(worker, id)?, shard, &stores, inputs).await?
            }
            Order::Commit { draft: id } => {
                let claim = self.claim.take_if(|claim| claim.draft.id() == id);
                let Claim { draft, notes } = claim.ok_or_else(interrupted)?;
                draft.commit(notes, shards, &mut self.run, keep.map(usize::from)).await?
            }
            Order::Discard { draft: id } => {
                self.claim.take_if(|claim| claim.draft.id() == id);
                self.draft(worker, id)?.discard().await?
            }
            Order::Stage { name, keys } => {
                let keys = keys.map(BTreeSet::<KeyId>::from_iter);
                stores.retain(|(id, _)| keys.as_ref().is_none_or(|keys| keys.contains(&id.key)));
                return found(self.stage(&name, stores, keys.is_none(), inputs).await);
            }
            Order::Consult { name } => return found(self.consult(worker, &name).await),
            Order::ReadNote { kind, piece, is_staged: false } => {
                let checkpoint = self.consulted.get(&worker).ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::ReadNote { kind, piece, is_staged: true } => {
                let Loading { checkpoint, .. } = self.staged.as_ref().ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::Install => {
                let Loading { mut buckets, run, .. } =
                    self.staged.take().ok_or_else(nothing_staged)?;
                if let Some(run) = run {
                    self.run = run;
                }
                for (id, store) in stores {
                    if let Some(restored) = buckets.remove(&id) {
                        let value = store.install(restored)?;
                        inputs.event(ShardEvent::Computed(id, Computed::Loaded(value).into()));
                    }
                }
            }
            Order::Unstage => self.staged = None,
        }
        Ok(Bytes::new())
    }

    fn open(&self, name: Name, author: Author, id: Id) -> Result<Draft> {
        Draft::new(Folder::for_writing(&self.location)?, name, author, id)
    }

    fn draft(&self, worker: u32, id: Id) -> Result<&Draft> {
        self.drafts.get(&worker).filter(|draft| draft.id() == id).ok_or_else(interrupted)
    }

    /// For a replacement worker, "latest" may also be what the job has resumed from.
    async fn consult(&mut self, worker: u32, name: &Name) -> Result<Found> {
        let folder = Folder::open(&self.location)?;
        let checkpoint = folder.find(name, |each| self.run.includes(each)).await?;
        let found = Found { id: checkpoint.id(), states: Vec::new() };
        self.consulted.insert(worker, checkpoint);
        Ok(found)
    }

    /// A job that loads only some keys borrows them, and does not resume the checkpoint's run.
    async fn stage(
        &mut self,
        name: &Name,
        stores: Stores,
        resumes: bool,
        inputs: &Inputs,
    ) -> Result<Found> {
        self.staged = None;
        let folder = Folder::open(&self.location)?;
        let checkpoint = folder.find(name, |each| self.run.has_saved(each)).await?;
        if name.is_latest() {
            self.run.check_is_latest(&checkpoint)?;
        }
        let mut states = BTreeMap::new();
        let (mut wanted, mut buckets) = (BTreeMap::new(), BTreeMap::<_, Restored>::new());
        let saved = checkpoint.manifest.contents.keys.iter().map(|saved| &saved.key);
        let renamed = BTreeMap::from_iter(
            saved.map(|key| (key.migrated(), key)).filter(|(new, old)| new != *old),
        );
        for (id, store) in &stores {
            let mut ours = SavedKey::of(store.spec());
            if let Some(&old) = renamed
                .get(&ours.key)
                .filter(|_| checkpoint.manifest.contents.key(&ours.key).is_none())
            {
                ours.key = old.clone();
            }
            check_key(&checkpoint, &ours)?;
            wanted.extend(store.slices().map(|slice| ((ours.key.clone(), slice), (*id, store))));
        }
        let mut missing = BTreeSet::from_iter(wanted.keys().cloned());
        let spec = |key: &Key, slice| Some(&**wanted.get(&(key.clone(), slice))?.1.spec());
        let take = |part: Part, file: &str| {
            let place = (part.key.clone(), part.slice);
            let (id, store) = wanted[&place];
            missing.remove(&place);
            inputs.event(ShardEvent::Progressed);
            if part.slice == 0 {
                states.insert(id.key, part.history.map(|history| history.kind()));
            }
            store.restore(&part, file, buckets.entry(id).or_default())
        };
        checkpoint.read_parts(spec, take).await?;
        if let Some((key, slice)) = missing.first() {
            return Err(checkpoint.lacks(key, *slice));
        }

        let run = match resumes && self.shard == COMMITTER {
            true => Some(self.run.resumed_from(&checkpoint).await),
            false => None,
        };
        let id = checkpoint.id();
        self.staged = Some(Loading { checkpoint, buckets, run });
        Ok(Found { id, states: in_ranges(states) })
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

/// The reply that says whether a checkpoint exists.
fn found(result: Result<Found>) -> Result<Bytes> {
    let staged: Staged = match result {
        Err(Error::NoCheckpoint(reason)) => Err(reason),
        other => Ok(other?),
    };
    reply(&staged)
}

fn reply(value: &impl serde::Serialize) -> Result<Bytes> {
    Ok(serde_json::to_vec(value).map_err(garbled)?.into())
}

async fn write(draft: &Draft, shard: u32, stores: &Stores, inputs: &Inputs) -> Result<()> {
    let mut contents = Contents::default();
    contents.keys.extend(stores.iter().map(|(_, store)| SavedKey::of(store.spec())));
    contents.keys.dedup();
    let parts = Vec::from_iter(stores.iter().map(|(_, store)| store.parts())).into_iter().flatten();
    draft.write_parts(shard, parts, &mut contents, || inputs.event(ShardEvent::Progressed)).await?;
    draft.report(shard, &contents).await
}

fn check_key(checkpoint: &Checkpoint, ours: &SavedKey) -> Result<()> {
    let (name, key) = (&checkpoint.name, &ours.key);
    match checkpoint.manifest.contents.key(key) {
        Some(saved) if saved == ours => Ok(()),
        Some(saved) => Err(Error::Checkpoint(format!(
            "key {key} is {saved} in checkpoint {name}, but {ours} in this job"
        ))),
        None => Err(Error::Checkpoint(format!(
            "checkpoint {name} has no key {key}; create that key later, or say which keys to load"
        ))),
    }
}

fn nothing_staged() -> Error {
    Error::Protocol("no checkpoint is being loaded".into())
}

fn interrupted() -> Error {
    Error::Checkpoint("the loss of a node has interrupted this save".into())
}
