//! Writes one shard's part of a checkpoint while training goes on. On the committer, it also begins
//! and commits the draft.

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
use crate::save_task::{Milestone, SaveTask, SavedBucket};
use crate::store::CapturedParts;

/// Carries out one shard's [`SaveTask`]s.
pub(super) struct Saver {
    shard: u32,
    shards: u32,
    location: Location,
    /// How many checkpoints to keep, or `None` for all.
    keep: Option<NonZeroUsize>,
    budget: Arc<Budget>,
    /// The task that writes the latest draft. Dropping the set stops it.
    writing: JoinSet<()>,
    /// On the committer, the draft that may still be committed.
    open: Option<OpenDraft>,
}

/// What the committer tells all shards of a draft.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    name: Name,
    author: Author,
    /// The checkpoint that the draft is a delta of.
    base: Option<Id>,
}

/// A draft that may still be committed.
struct OpenDraft {
    id: Id,
    plan: Plan,
    /// Opened on first use, because opening an S3 bucket takes time that training should not wait
    /// for.
    draft: Option<Draft>,
    /// The notes that have been written, or the error of the first write that failed.
    notes: Result<Notes>,
}

/// Tells a shard which milestones one draft has reached.
struct Reporter {
    inputs: Inputs,
    draft: Id,
}

impl Saver {
    pub(super) fn new(shard: u32, shards: u32, config: &NodeConfig, budget: Arc<Budget>) -> Self {
        let location = config.checkpoints.clone();
        let keep = config.kept_checkpoints;
        Self { shard, shards, location, keep, budget, writing: JoinSet::new(), open: None }
    }

    pub(super) async fn carry_out(
        &mut self,
        id: Id,
        task: SaveTask,
        run: &mut Run,
        inputs: Inputs,
    ) {
        let reporter = Reporter { inputs, draft: id };
        match task {
            SaveTask::Begin { name, is_delta } => {
                reporter.report(Milestone::Begun, self.begin(id, name, is_delta, run).await)
            }
            SaveTask::Write { plan, buckets } => match serde_json::from_slice(&plan) {
                Ok(plan) => self.start_writing(plan, buckets, run, reporter).await,
                Err(error) => {
                    let error = garbled(error);
                    reporter.report(Milestone::Captured, Err(error.clone()));
                    reporter.report(Milestone::Written, Err(error));
                }
            },
            SaveTask::Note { rank, note } => {
                self.write_note(id, rank, note).await;
                reporter.report_status(Milestone::Noted, Ok(()))
            }
            SaveTask::Commit { failure } => {
                let committed = self.commit(id, failure, run).await;
                self.discard(id, committed.is_err()).await;
                reporter.report_status(Milestone::Ended, committed)
            }
            SaveTask::Find { name } => {
                reporter.report_status(Milestone::Ended, self.find(id, name).await)
            }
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
        let name = Name::try_from(name)?;
        let author = run.author();
        // Each capture resets the stores' record of changes, so a delta can be based only on the
        // draft just before it. The chain is taken here, and only a commit puts one back.
        let chain = std::mem::take(&mut run.chain);
        let is_delta =
            is_delta && chain.may_grow(&Folder::for_writing(&self.location)?, author).await?;
        let plan = Plan { name, author, base: chain.latest().filter(|_| is_delta) };
        let text = serde_json::to_vec(&plan).map_err(garbled)?;
        let notes = Notes::after(if is_delta { chain } else { Default::default() });
        self.open = Some(OpenDraft { id, plan, draft: None, notes: Ok(notes) });
        Ok(text.into())
    }

    async fn start_writing(
        &mut self,
        plan: Plan,
        buckets: Vec<SavedBucket>,
        run: &Run,
        reporter: Reporter,
    ) {
        self.writing.shutdown().await;
        let id = reporter.draft;
        let mut contents = Contents::default();
        let specs = Vec::from_iter(buckets.iter().flat_map(|bucket| bucket.specs.clone()));
        let capture = |SavedBucket { store, specs }| store.capture(specs, id, plan.base);
        let captured: Vec<CapturedParts> = buckets.into_iter().map(capture).collect();
        let shard = self.shard;
        let location = self.location.clone();
        let budget = self.budget.clone();
        let run = (shard == COMMITTER).then(|| run.clone());

        // Training replaces every dense tensor, while the capture keeps the old ones. So
        // `Captured`, which lets training go on, is held back while the server is over its memory
        // limit.
        let mut blocks_training = budget.is_overdrawn();
        if !blocks_training {
            reporter.report_status(Milestone::Captured, Ok(()));
        }
        self.writing.spawn(async move {
            let progressed = || {
                reporter.inputs.event(ShardEvent::Progressed);
                if blocks_training && !budget.is_overdrawn() {
                    blocks_training = false;
                    reporter.report_status(Milestone::Captured, Ok(()));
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
            if blocks_training {
                reporter.report_status(Milestone::Captured, Ok(()));
            }
            reporter.report_status(Milestone::Written, written);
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
            let (draft, notes) = open.draft_and_notes(&self.location)?;
            draft.write_note(kind, rank, note.index, note.bytes, notes).await
        };
        if let Err(error) = write.await {
            open.notes = Err(error);
        }
    }

    async fn commit(&mut self, id: Id, failure: Option<String>, run: &mut Run) -> Result<()> {
        let open = self.open.as_mut().filter(|open| open.id == id).ok_or_else(interrupted)?;
        let (draft, notes) = open.draft_and_notes(&self.location)?;
        let keep = self.keep.map(usize::from);
        draft.commit(std::mem::take(notes), self.shards, failure, run, keep).await
    }

    /// Forgets a draft and, if it has `failed`, removes its files.
    async fn discard(&mut self, id: Id, failed: bool) {
        let Some(open) = self.open.take_if(|open| open.id == id).filter(|_| failed) else { return };
        if let Ok(draft) = open.plan.open(&self.location, id) {
            let _only_untidy = draft.discard().await;
        }
    }

    /// Succeeds if the checkpoint `name` is the draft `id`, which an earlier committer has then
    /// committed.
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

impl OpenDraft {
    fn draft_and_notes(&mut self, location: &Location) -> Result<(&Draft, &mut Notes)> {
        let notes = self.notes.as_mut().map_err(|error| error.clone())?;
        let draft = self.draft.take().map_or_else(|| self.plan.open(location, self.id), Ok)?;
        Ok((self.draft.insert(draft), notes))
    }
}

impl Reporter {
    fn report(&self, milestone: Milestone, result: Result<Bytes>) {
        let result = result.map_err(|error| error.to_string());
        self.inputs.event(ShardEvent::SaveProgressed(self.draft.0, milestone, result));
    }

    fn report_status(&self, milestone: Milestone, result: Result<()>) {
        self.report(milestone, result.map(|()| Bytes::new()));
    }
}

fn interrupted() -> Error {
    Error::Checkpoint(INTERRUPTED.into())
}
