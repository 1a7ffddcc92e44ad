//! Which checkpoints of a folder belong to a job, and which of them it removes.
//!
//! A run is a job together with the jobs that it has resumed from. Several runs may share a folder,
//! and two jobs may even resume from the same checkpoint. So a job owns what it has saved itself,
//! and what each of its ancestors had saved up to the checkpoint that the next one resumed from.

use std::collections::{BTreeMap, BTreeSet};

use super::id::{Author, DraftId, Id};
use super::listing::{Subfolder, manifest_of};
use super::{Checkpoint, Folder, Name};
use crate::Result;

/// What a job knows of its run.
#[derive(Debug, Clone)]
pub struct Run {
    author: Author,
    /// For each job that this one descends from, the sequence number of its last checkpoint that
    /// is part of this run.
    ancestors: BTreeMap<Id, u64>,
    /// The unfinished saves of this run that were in the folder when the job resumed. Any that
    /// begins later is that of a job which is still alive.
    abandoned: BTreeSet<DraftId>,
}

impl Run {
    /// The run of a job that has not loaded a checkpoint. It is named after that job.
    pub fn new(job: Id) -> Self {
        Self {
            author: Author { run: job, job },
            ancestors: BTreeMap::new(),
            abandoned: BTreeSet::new(),
        }
    }

    /// What this job's saves are marked with.
    pub fn author(&self) -> Author {
        self.author
    }

    /// The run that this job is part of once it has loaded `checkpoint`.
    pub async fn resumed_from(&self, checkpoint: &Checkpoint) -> Self {
        let job = self.author.job;
        let Some(origin) = checkpoint.origin() else { return Self::new(job) };
        let (run, mut ancestors) = (origin.author.run, origin.ancestors.clone());
        ancestors.insert(origin.author.job, checkpoint.manifest.sequence);

        // A folder that cannot be listed only stays untidy, which must not fail the load.
        let subfolders = checkpoint.folder.draft_subfolders().await.unwrap_or_default();
        let abandoned = subfolders.into_iter().filter(|subfolder| {
            !subfolder.is_committed && subfolder.draft.author.is_some_and(|other| other.run == run)
        });
        let abandoned = abandoned.map(|subfolder| subfolder.draft).collect();
        Self { author: Author { run, job }, ancestors, abandoned }
    }

    /// Whether this very job has saved `checkpoint`.
    pub fn has_saved(&self, checkpoint: &Checkpoint) -> bool {
        checkpoint.origin().is_some_and(|origin| origin.author.job == self.author.job)
    }

    /// Whether `checkpoint` is part of this run.
    pub fn includes(&self, checkpoint: &Checkpoint) -> bool {
        let last = checkpoint.origin().and_then(|origin| self.ancestors.get(&origin.author.job));
        self.has_saved(checkpoint) || last.is_some_and(|&last| checkpoint.manifest.sequence <= last)
    }

    /// Brings the ancestors up to date for the next manifest, and returns them.
    pub(super) fn ancestors_among(&mut self, checkpoints: &[Checkpoint]) -> BTreeMap<Id, u64> {
        // A backup that has taken over did not see the load, but the job's manifests record it.
        let own = checkpoints.iter().rfind(|checkpoint| self.has_saved(checkpoint));
        for (&job, &last) in own.and_then(Checkpoint::origin).iter().flat_map(|own| &own.ancestors)
        {
            self.ancestors.entry(job).or_insert(last);
        }
        // A job that has no checkpoint left is forgotten, so that manifests do not grow for ever.
        let origins = checkpoints.iter().filter_map(Checkpoint::origin);
        let jobs = BTreeSet::from_iter(origins.map(|origin| origin.author.job));
        let ancestors = self.ancestors.iter().filter(|(job, _)| jobs.contains(job));
        ancestors.map(|(&job, &last)| (job, last)).collect()
    }

    /// Follows the commit of `saved`. It removes all but the last `keep` of this run's checkpoints,
    /// the files that `saved` has replaced, and what unfinished saves of this run have left.
    /// `earlier` is the folder's listing from before the commit.
    pub(super) async fn tidy(
        &mut self,
        folder: &Folder,
        saved: &Name,
        mut earlier: Vec<Checkpoint>,
        keep: Option<usize>,
    ) -> Result<()> {
        earlier.retain(|checkpoint| checkpoint.name != *saved && self.includes(checkpoint));
        let surplus = keep.map_or(0, |keep| (earlier.len() + 1).saturating_sub(keep));
        // One file that cannot be removed must not keep all the others there.
        let mut outcome = Ok(());
        for checkpoint in &earlier[..surplus] {
            outcome = outcome.and(folder.remove(&manifest_of(&checkpoint.name)).await);
            self.abandoned.insert(checkpoint.manifest.draft());
        }

        let subfolders = folder.draft_subfolders().await?;
        self.abandoned.retain(|draft| subfolders.iter().any(|each| each.draft == *draft));
        for Subfolder { name, draft, is_committed } in subfolders {
            let is_own = draft.author.is_some_and(|author| author.job == self.author.job);
            if !is_committed && (name == *saved || is_own || self.abandoned.contains(&draft)) {
                outcome = outcome.and(folder.remove_all(&name, &draft.to_string()).await);
            }
        }
        outcome
    }
}
