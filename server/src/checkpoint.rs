//! Carries out the workers' orders to save and load. While it does, no push is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::checkpoint::{
    Author, Checkpoint, Contents, Draft, Folder, Id, Location, Name, Part, Run, SavedKey,
};
use gradmill_common::config::NodeConfig;
use gradmill_common::key::Key;
use gradmill_common::optim::StateKind;
use gradmill_common::protocol::checkpoint::{CLERK, Found, Order, Staged, garbled};
use gradmill_common::protocol::data::{KeyId, SliceId};
use gradmill_common::protocol::job::Job;
use gradmill_common::{Error, Result, runtime};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::service::Inputs;
use crate::share::ShareEvent;
use crate::store::{Computed, Restored, Store};

/// The slices of a server.
type Stores = Vec<(SliceId, Arc<Store>)>;

/// A checkpoint that has been read and checked, and is not yet in place.
struct Loading {
    checkpoint: Checkpoint,
    slices: Vec<(SliceId, Arc<Store>, Restored)>,
    /// On the clerk, if all keys are loaded: the run that the job then continues.
    run: Option<Run>,
}

struct Errand {
    worker: u32,
    sequence: u64,
    body: Bytes,
    stores: Stores,
}

/// The way to the thread that does the work, one order at a time.
pub(crate) struct Checkpoints(UnboundedSender<Errand>);

/// The one draft that may be committed, with the notes that have come for it.
struct Claim {
    epoch: u64,
    draft: Draft,
    notes: Contents,
}

struct Keeper {
    rank: u32,
    servers: u32,
    location: Location,
    keep: Option<NonZeroUsize>,
    inputs: Inputs,
    /// By worker: the last draft that it has begun here.
    drafts: BTreeMap<u32, Draft>,
    /// On the clerk.
    claim: Option<Claim>,
    run: Run,
    staged: Option<Loading>,
    /// By worker: the checkpoint whose notes it is reading, without loading it.
    consulted: BTreeMap<u32, Checkpoint>,
}

impl Checkpoints {
    pub(crate) fn start(
        config: &NodeConfig,
        job: &Job,
        share: u32,
        inputs: Inputs,
    ) -> Result<Self> {
        let keeper = Keeper {
            rank: share,
            servers: job.num_servers(),
            location: config.checkpoints.clone(),
            keep: config.kept_checkpoints,
            inputs,
            drafts: BTreeMap::new(),
            claim: None,
            run: Run::new(Id(job.id)),
            staged: None,
            consulted: BTreeMap::new(),
        };
        let (errands, queue) = mpsc::unbounded_channel();
        // Never joined, so that storage which hangs cannot keep a failed server from exiting.
        runtime::spawn("gm-checkpoints", &config.log, keeper.serve(queue))?;
        Ok(Self(errands))
    }

    pub(crate) fn order(&self, worker: u32, sequence: u64, body: Bytes, stores: Stores) {
        let _exiting = self.0.send(Errand { worker, sequence, body, stores });
    }
}

impl Keeper {
    async fn serve(mut self, mut queue: UnboundedReceiver<Errand>) {
        while let Some(Errand { worker, sequence, body, stores }) = queue.recv().await {
            let result = self.obey(worker, body, stores).await.map_err(|error| error.to_string());
            self.inputs.event(ShareEvent::Commanded { worker, sequence, result });
        }
    }

    async fn obey(&mut self, worker: u32, body: Bytes, mut stores: Stores) -> Result<Bytes> {
        let (order, payload) = Order::decode(&body)?;
        let Self { rank, servers, keep, .. } = *self;
        match order {
            Order::Claim { epoch, yields: true, .. }
                if self.claim.as_ref().is_some_and(|other| other.epoch >= epoch) =>
            {
                return reply(&None::<Author>);
            }
            Order::Claim { name, draft, epoch, .. } => {
                let author = self.run.author();
                let draft = self.open(name, author, draft)?;
                self.claim = Some(Claim { epoch, draft, notes: Contents::default() });
                return reply(&Some(author));
            }
            Order::Begin { name, author, draft } => {
                self.drafts.insert(worker, self.open(name, author, draft)?);
            }
            Order::WriteNote { draft: id, kind } => {
                let claim = self.claim.as_mut().filter(|claim| claim.draft.id() == id);
                let Claim { draft, notes, .. } = claim.ok_or_else(interrupted)?;
                draft.write_note(kind, worker, payload, notes).await?
            }
            Order::Write { draft: id } => {
                write(self.draft(worker, id)?, rank, &stores, &self.inputs).await?
            }
            Order::Commit { draft: id } => {
                let claim = self.claim.take_if(|claim| claim.draft.id() == id);
                let Claim { draft, notes, .. } = claim.ok_or_else(interrupted)?;
                draft.commit(notes, servers, &mut self.run, keep.map(usize::from)).await?
            }
            Order::Discard { draft: id } => {
                self.claim.take_if(|claim| claim.draft.id() == id);
                self.draft(worker, id)?.discard().await?
            }
            Order::Stage { name, keys } => {
                let keys = keys.map(BTreeSet::<KeyId>::from_iter);
                stores.retain(|(id, _)| keys.as_ref().is_none_or(|keys| keys.contains(&id.key)));
                return found(self.stage(&name, stores, keys.is_none()).await);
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
                let Loading { slices, run, .. } = self.staged.take().ok_or_else(nothing_staged)?;
                if let Some(run) = run {
                    self.run = run;
                }
                for (id, store, restored) in slices {
                    let value = store.install(restored)?;
                    self.inputs.computed([(id, Computed::Loaded(value).into())]);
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
    async fn stage(&mut self, name: &Name, stores: Stores, resumes: bool) -> Result<Found> {
        self.staged = None;
        let folder = Folder::open(&self.location)?;
        let checkpoint = folder.find(name, |each| self.run.has_saved(each)).await?;
        let mut states = BTreeMap::new();
        let (mut wanted, mut found) = (BTreeMap::new(), BTreeMap::new());
        for (id, store) in &stores {
            check_key(&checkpoint, &SavedKey::of(store.spec()))?;
            wanted.insert((store.spec().key.clone(), id.index as usize), (*id, store));
        }
        let spec = |key: &Key, slice| Some(wanted.get(&(key.clone(), slice))?.1.spec());
        let take = |part: Part, file: &str| {
            let (id, store) = wanted[&(part.key.clone(), part.slice)];
            self.inputs.event(ShareEvent::Progressed);
            if part.slice == 0 {
                states.insert(id.key, part.history.map(|history| history.kind()));
            }
            store.restore(part, file, found.entry(id).or_default())
        };
        checkpoint.read_parts(spec, take).await?;

        let complete = |(id, store): (SliceId, Arc<Store>)| match found.remove(&id).flatten() {
            Some(restored) => Ok((id, store, restored)),
            None => Err(checkpoint.lacks(&store.spec().key, id.index as usize)),
        };
        let slices = stores.into_iter().map(complete).collect::<Result<_>>()?;
        let run = match resumes && self.rank == CLERK {
            true => Some(self.run.resumed_from(&checkpoint).await),
            false => None,
        };
        let id = checkpoint.id();
        self.staged = Some(Loading { checkpoint, slices, run });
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

async fn write(draft: &Draft, rank: u32, stores: &Stores, inputs: &Inputs) -> Result<()> {
    let mut contents = Contents::default();
    contents.keys.extend(stores.iter().map(|(_, store)| SavedKey::of(store.spec())));
    contents.keys.dedup();
    let parts = Vec::from_iter(stores.iter().map(|(_, store)| store.parts())).into_iter().flatten();
    draft.write_parts(rank, parts, &mut contents, || inputs.event(ShareEvent::Progressed)).await?;
    draft.report(rank, &contents).await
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
