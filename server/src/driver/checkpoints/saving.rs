//! Writes one shard's part of a checkpoint while training goes on and, on the committer, commits it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::order::garbled;
use gradmill_checkpoint::{
    Author, Contents, Draft, Folder, Id, Location, Name, NoteKind, Notes, Run, SavedKey,
};
use gradmill_common::{Error, Result};
use gradmill_net::NodeConfig;
use gradmill_proto::version::{self, COMMITTER, INTERRUPTED, Note};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::budget::Budget;
use crate::driver::inputs::Inputs;
use crate::events::ShardEvent;
use crate::store::Captured;
use crate::versions::{Milestone, SaveTask, SavedBucket};

pub(super) struct Saver {
    shard: u32,
    shards: u32,
    location: Location,
    keep: Option<NonZeroUsize>,
    budget: Arc<Budget>,
    /// The task that writes the latest draft. Dropping it stops that.
    writing: JoinSet<()>,
    /// On the committer.
    open: Option<Open>,
}

/// What the committer tells all shards of a draft.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    name: Name,
    author: Author,
    /// The checkpoint that it is a delta of.
    base: Option<Id>,
}

/// A draft that may still be committed.
struct Open {
    id: Id,
    plan: Plan,
    /// Once it is needed. Opening an S3 bucket takes time, which training should not wait for.
    draft: Option<Draft>,
    /// Those that are written, or the first error.
    notes: Result<Notes>,
}

/// Tells a shard how far one draft has come.
struct News {
    inputs: Inputs,
    draft: Id,
}

impl Saver {
    pub(super) fn new(shard: u32, shards: u32, config: &NodeConfig, budget: Arc<Budget>) -> Self {
        let (location, keep) = (config.checkpoints.clone(), config.kept_checkpoints);
        Self { shard, shards, location, keep, budget, writing: JoinSet::new(), open: None }
    }

    pub(super) async fn carry_out(
        &mut self,
        id: Id,
        task: SaveTask,
        run: &mut Run,
        inputs: Inputs,
    ) {
        let news = News { inputs, draft: id };
        match task {
            SaveTask::Begin { name, is_delta } => {
                news.tell(Milestone::Begun, self.begin(id, name, is_delta, run).await)
            }
            SaveTask::Write { plan, buckets } => match serde_json::from_slice(&plan) {
                Ok(plan) => self.start_writing(plan, buckets, run, news).await,
                Err(error) => {
                    let error = garbled(error);
                    news.tell(Milestone::Captured, Err(error.clone()));
                    news.tell(Milestone::Written, Err(error));
                }
            },
            SaveTask::Note { rank, note } => {
                self.write_note(id, rank, note).await;
                news.end(Milestone::Noted, Ok(()))
            }
            SaveTask::Commit { trouble } => {
                let committed = self.commit(id, trouble, run).await;
                self.discard(id, committed.is_err()).await;
                news.end(Milestone::Ended, committed)
            }
            SaveTask::Find { name } => news.end(Milestone::Ended, self.find(id, name).await),
            SaveTask::Discard => self.discard(id, true).await,
        }
    }

    async fn begin(
        &mut self,
        id: Id,
        name: String,
        is_delta: bool,
        run: &mut Run,
    ) -> Result<Bytes> {
        let (name, author) = (Name::try_from(name)?, run.author());
        // The stores forget what has changed at each capture, so a delta can follow only the very last draft.
        let chain = std::mem::take(&mut run.chain);
        let is_delta =
            is_delta && chain.may_grow(&Folder::for_writing(&self.location)?, author).await?;
        let plan = Plan { name, author, base: chain.latest().filter(|_| is_delta) };
        let text = serde_json::to_vec(&plan).map_err(garbled)?;
        let notes = Notes::after(if is_delta { chain } else { Default::default() });
        self.open = Some(Open { id, plan, draft: None, notes: Ok(notes) });
        Ok(text.into())
    }

    async fn start_writing(
        &mut self,
        plan: Plan,
        buckets: Vec<SavedBucket>,
        run: &Run,
        news: News,
    ) {
        self.writing.shutdown().await;
        let (id, mut contents) = (news.draft, Contents::default());
        let specs = Vec::from_iter(buckets.iter().flat_map(|bucket| bucket.specs.clone()));
        let capture = |SavedBucket { store, specs }| store.capture(specs, id, plan.base);
        let captured: Vec<Captured> = buckets.into_iter().map(capture).collect();
        let (shard, location, budget) = (self.shard, self.location.clone(), self.budget.clone());
        let run = (shard == COMMITTER).then(|| run.clone());

        // Training would replace every dense tensor. It waits while the server has no room for the old ones.
        let mut holds_training = budget.is_overdrawn();
        if !holds_training {
            news.end(Milestone::Captured, Ok(()));
        }
        self.writing.spawn(async move {
            let progressed = || {
                news.inputs.event(ShardEvent::Progressed);
                if holds_training && !budget.is_overdrawn() {
                    holds_training = false;
                    news.end(Milestone::Captured, Ok(()));
                }
            };
            let write = async {
                let draft = plan.open(&location, id)?;
                if let Some(run) = &run {
                    draft.open_lease(run).await?;
                }
                contents.keys.extend(specs.iter().map(|spec| SavedKey::of(spec)));
                contents.keys.dedup();
                let parts = captured.into_iter().flatten();
                draft.write_parts(shard, parts, &mut contents, progressed).await?;
                draft.report(shard, &contents).await
            };
            let written = write.await;
            if holds_training {
                news.end(Milestone::Captured, Ok(()));
            }
            news.end(Milestone::Written, written);
        });
    }

    async fn write_note(&mut self, id: Id, rank: u32, note: Note) {
        let Some(open) = self.open.as_mut().filter(|open| open.id == id) else { return };
        let kind = match note.kind() {
            version::NoteKind::Rounds => NoteKind::Rounds,
            version::NoteKind::Attachment => NoteKind::Attachment,
            version::NoteKind::Residuals => NoteKind::Residuals,
            version::NoteKind::Extra | version::NoteKind::Unspecified => NoteKind::Extra,
        };
        let write = async {
            let (draft, notes) = open.parts(&self.location)?;
            draft.write_note(kind, rank, note.index, note.bytes, notes).await
        };
        if let Err(error) = write.await {
            open.notes = Err(error);
        }
    }

    async fn commit(&mut self, id: Id, trouble: Option<String>, run: &mut Run) -> Result<()> {
        let open = self.open.as_mut().filter(|open| open.id == id).ok_or_else(interrupted)?;
        let (draft, notes) = open.parts(&self.location)?;
        let keep = self.keep.map(usize::from);
        draft.commit(std::mem::take(notes), self.shards, trouble, run, keep).await
    }

    /// Forgets a draft and, if it has `failed`, removes its files.
    async fn discard(&mut self, id: Id, failed: bool) {
        let Some(open) = self.open.take_if(|open| open.id == id).filter(|_| failed) else { return };
        if let Ok(draft) = open.plan.open(&self.location, id) {
            let _only_untidy = draft.discard().await;
        }
    }

    async fn find(&self, id: Id, name: String) -> Result<()> {
        let found = Folder::open(&self.location)?.find(&Name::try_from(name)?, |_| false).await;
        found.ok().filter(|found| found.id() == id).map(drop).ok_or_else(interrupted)
    }
}

impl Plan {
    fn open(&self, location: &Location, id: Id) -> Result<Draft> {
        Draft::new(Folder::for_writing(location)?, self.name.clone(), self.author, id)
    }
}

impl Open {
    fn parts(&mut self, location: &Location) -> Result<(&Draft, &mut Notes)> {
        let notes = self.notes.as_mut().map_err(|error| error.clone())?;
        let draft = self.draft.take().map_or_else(|| self.plan.open(location, self.id), Ok)?;
        Ok((self.draft.insert(draft), notes))
    }
}

impl News {
    fn tell(&self, milestone: Milestone, result: Result<Bytes>) {
        let result = result.map_err(|error| error.to_string());
        self.inputs.event(ShardEvent::Saved(self.draft.0, milestone, result));
    }

    fn end(&self, milestone: Milestone, result: Result<()>) {
        self.tell(milestone, result.map(|()| Bytes::new()));
    }
}

fn interrupted() -> Error {
    Error::Checkpoint(INTERRUPTED.into())
}
