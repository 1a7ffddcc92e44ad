//! Carries out the workers' orders to save and load. While it does, no push is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::checkpoint::{
    Checkpoint, Contents, Draft, Folder, Location, Name, Part, SavedKey,
};
use gradmill_common::config::NodeConfig;
use gradmill_common::key::Key;
use gradmill_common::protocol::checkpoint::{BUSY, Order, Staged, garbled};
use gradmill_common::protocol::data::{KeyId, SliceId};
use gradmill_common::protocol::job::Job;
use gradmill_common::{Error, Result, runtime};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::service::Inputs;
use crate::share::ShareEvent;
use crate::store::{Computed, Restored, Store};

/// A file is whole in memory, twice, while it is written. S3 must take it in one request.
const FILE_BYTES: usize = 32 << 20;

/// The slices of a server.
type Stores = Vec<(SliceId, Arc<Store>)>;

type StagedSlice = (SliceId, Arc<Store>, Restored);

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
    id: u64,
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
    drafts: BTreeMap<u32, (u64, Draft)>,
    /// On the clerk.
    claim: Option<Claim>,
    staged: Option<(Checkpoint, Vec<StagedSlice>)>,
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
                return Ok(BUSY.into());
            }
            Order::Claim { name, draft: id, epoch, .. } => {
                self.claim = Some(Claim {
                    id,
                    epoch,
                    draft: self.open(name, id)?,
                    notes: Contents::default(),
                })
            }
            Order::Begin { name, draft: id } => {
                drop(self.drafts.insert(worker, (id, self.open(name, id)?)))
            }
            Order::WriteNote { draft: id, kind } => {
                let Claim { draft, notes, .. } =
                    self.claim.as_mut().filter(|claim| claim.id == id).ok_or_else(interrupted)?;
                draft.write_note(kind, worker, payload, notes).await?
            }
            Order::Write { draft: id } => {
                write(self.draft(worker, id)?, rank, &stores, &self.inputs).await?
            }
            Order::Commit { draft: id } => {
                let Claim { draft, notes, .. } =
                    self.claim.take_if(|claim| claim.id == id).ok_or_else(interrupted)?;
                draft.commit(notes, servers, keep.map(usize::from)).await?
            }
            Order::Discard { draft: id } => {
                self.claim.take_if(|claim| claim.id == id);
                self.draft(worker, id)?.discard().await?
            }
            Order::Stage { name, keys } => {
                let keys = keys.map(BTreeSet::<KeyId>::from_iter);
                stores.retain(|(id, _)| keys.as_ref().is_none_or(|keys| keys.contains(&id.key)));
                return found(self.stage(&name, stores).await);
            }
            Order::Consult { name } => {
                let checkpoint = async { Folder::open(&self.location)?.find(&name).await }.await;
                return found(
                    checkpoint
                        .map(|found| self.consulted.entry(worker).insert_entry(found).get().id()),
                );
            }
            Order::ReadNote { kind, piece, is_staged: false } => {
                let checkpoint = self.consulted.get(&worker).ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::ReadNote { kind, piece, is_staged: true } => {
                let (checkpoint, _) = self.staged.as_ref().ok_or_else(nothing_staged)?;
                return checkpoint.read_note(kind, worker, piece).await;
            }
            Order::Install => {
                for (id, store, restored) in self.staged.take().ok_or_else(nothing_staged)?.1 {
                    let value = store.install(restored)?;
                    self.inputs.computed([(id, Computed::Loaded(value).into())]);
                }
            }
            Order::Unstage => self.staged = None,
        }
        Ok(Bytes::new())
    }

    fn open(&self, name: Name, id: u64) -> Result<Draft> {
        Draft::new(Folder::for_writing(&self.location)?, name, id)
    }

    fn draft(&self, worker: u32, id: u64) -> Result<&Draft> {
        self.drafts
            .get(&worker)
            .filter(|(known, _)| *known == id)
            .map(|(_, draft)| draft)
            .ok_or_else(interrupted)
    }

    /// Returns the id of the checkpoint.
    async fn stage(&mut self, name: &Name, stores: Stores) -> Result<u64> {
        self.staged = None;
        let checkpoint = Folder::open(&self.location)?.find(name).await?;
        let (mut wanted, mut found) = (BTreeMap::new(), BTreeMap::new());
        for (id, store) in &stores {
            check_key(&checkpoint, &SavedKey::of(store.spec()))?;
            wanted.insert((store.spec().key.clone(), id.index as usize), (*id, store));
        }
        let spec = |key: &Key, slice| Some(wanted.get(&(key.clone(), slice))?.1.spec());
        let take = |part: Part, file: &str| {
            let (id, store) = wanted[&(part.key.clone(), part.slice)];
            self.inputs.event(ShareEvent::Progressed);
            store.restore(part, file, found.entry(id).or_default())
        };
        checkpoint.read_parts(spec, take).await?;

        let complete = |(id, store): (SliceId, Arc<Store>)| match found.remove(&id).flatten() {
            Some(restored) => Ok((id, store, restored)),
            None => Err(checkpoint.lacks(&store.spec().key, id.index as usize)),
        };
        let slices = stores.into_iter().map(complete).collect::<Result<_>>()?;
        Ok(self.staged.insert((checkpoint, slices)).0.id())
    }
}

/// The reply that says whether a checkpoint exists.
fn found(id: Result<u64>) -> Result<Bytes> {
    let staged: Staged = match id {
        Err(Error::NoCheckpoint(reason)) => Err(reason),
        other => Ok(other?),
    };
    Ok(serde_json::to_vec(&staged).map_err(garbled)?.into())
}

async fn write(draft: &Draft, rank: u32, stores: &Stores, inputs: &Inputs) -> Result<()> {
    let (mut contents, mut parts, mut bytes) = (Contents::default(), Vec::new(), 0);
    for (_, store) in stores {
        let record = SavedKey::of(store.spec());
        if contents.keys.last() != Some(&record) {
            contents.keys.push(record);
        }
        for part in store.parts() {
            let part = part?;
            bytes += part.bytes();
            parts.push(part);
            if bytes >= FILE_BYTES {
                draft.write_parts(rank, std::mem::take(&mut parts), &mut contents).await?;
                inputs.event(ShareEvent::Progressed);
                bytes = 0;
            }
        }
    }
    if !parts.is_empty() {
        draft.write_parts(rank, parts, &mut contents).await?;
    }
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
