//! Decides which checkpoints of a folder belong to a job, and which of them the job removes.
//!
//! A run is a job together with the jobs that it has resumed from. Several runs may share a folder,
//! and two jobs may even resume from the same checkpoint. So a job owns what it has saved itself,
//! and what each of its ancestors had saved up to the checkpoint that the next job resumed from.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::{Error, Result};

use crate::id::{Author, DraftId, Id};
use crate::lease::Lease;
use crate::listing::Subfolder;
use crate::{Chain, Checkpoint, Folder, Name};

/// What a job knows of its run.
#[derive(Debug, Clone)]
pub struct Run {
    author: Author,
    /// For each job that this one descends from, the sequence number of its last checkpoint that
    /// is part of this run.
    ancestors: BTreeMap<Id, u64>,
    /// The drafts whose files may be removed once no checkpoint needs them. At first, these are the
    /// unfinished saves of this run that were in the folder when the job resumed. A save that
    /// begins later belongs to a job that is still alive.
    abandoned: BTreeSet<DraftId>,
    /// When this job started, in seconds since 1970, as in a manifest.
    started_at_seconds: u64,
    /// The name under which this job has last saved.
    last_saved: Option<Name>,
    /// The chain of this job's last save. It is empty if the job has since loaded a checkpoint or
    /// begun another save.
    pub chain: Chain,
}

impl Run {
    /// Returns the run of a job that has not loaded a checkpoint. The run takes the id of that job.
    pub fn new(job: Id) -> Self {
        Self {
            author: Author { run: job, job },
            ancestors: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            started_at_seconds: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            last_saved: None,
            chain: Chain::default(),
        }
    }

    /// Returns the ids that this job's saves are marked with.
    pub fn author(&self) -> Author {
        self.author
    }

    /// Returns the run that this job is part of once it has loaded `checkpoint`.
    pub async fn resumed_from(&self, checkpoint: &Checkpoint) -> Self {
        let job = self.author.job;
        let fresh = Self {
            started_at_seconds: self.started_at_seconds,
            last_saved: self.last_saved.clone(),
            ..Self::new(job)
        };
        let Some(origin) = checkpoint.origin() else { return fresh };
        let run = origin.author.run;
        let mut ancestors = origin.ancestors.clone();
        ancestors.insert(origin.author.job, checkpoint.manifest.sequence);

        // If the folder cannot be listed, leftover files merely stay. That must not fail the load.
        let subfolders = checkpoint.folder.draft_subfolders().await.unwrap_or_default();
        let unneeded = subfolders.into_iter().filter(|each| !each.is_needed).map(|each| each.draft);
        let abandoned = unneeded.chain(checkpoint.folder.leases().await.unwrap_or_default());
        let abandoned =
            abandoned.filter(|draft| draft.author.is_some_and(|other| other.run == run));
        let abandoned = abandoned.collect();
        Self { author: Author { run, job }, ancestors, abandoned, ..fresh }
    }

    /// Refuses to take `found` as "latest" if this job has saved a checkpoint, but `found` is
    /// another job's.
    pub fn check_is_latest(&self, found: &Checkpoint) -> Result<()> {
        match &self.last_saved {
            Some(name) if !self.has_saved(found) => Err(Error::Checkpoint(format!(
                "this job's latest checkpoint, {name}, has been removed or replaced by another \
                 job's; name the one to load"
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses to replace the checkpoint of a job that runs at the same time as this one. An
    /// earlier job's checkpoint may be replaced, as a script that is run again expects.
    pub async fn check_may_replace(&self, folder: &Folder, name: &Name) -> Result<()> {
        // A checkpoint that cannot be read is of no use to anybody, so it may be replaced.
        let Ok(old) = folder.find(name, |_| false).await else { return Ok(()) };
        match old.origin() {
            Some(_) if self.includes(&old) => Ok(()),
            Some(_) if old.manifest.saved_at_seconds > self.started_at_seconds => {
                Err(Error::Checkpoint(format!(
                    "another job has saved {} since this one started; give each job its own \
                     GRADMILL_CHECKPOINT_DIR, or its own names",
                    folder.full_path(&name.to_string())
                )))
            }
            _ => {
                tracing::warn!(
                    "{name} is about to replace the checkpoint of that name from another run"
                );
                Ok(())
            }
        }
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
    pub(crate) fn ancestors_among(&mut self, checkpoints: &[Checkpoint]) -> BTreeMap<Id, u64> {
        // A backup that has taken over did not see the load, but the job's manifests record it.
        let own = checkpoints.iter().rfind(|checkpoint| self.has_saved(checkpoint));
        if let Some(origin) = own.and_then(Checkpoint::origin) {
            for (&job, &last) in &origin.ancestors {
                self.ancestors.entry(job).or_insert(last);
            }
        }
        // A job that has no checkpoint left is forgotten, so that manifests do not grow for ever.
        let origins = checkpoints.iter().filter_map(Checkpoint::origin);
        let jobs = BTreeSet::from_iter(origins.map(|origin| origin.author.job));
        let ancestors = self.ancestors.iter().filter(|(job, _)| jobs.contains(job));
        ancestors.map(|(&job, &last)| (job, last)).collect()
    }

    /// Whether `draft` belongs to a save that was over, or given up, before the save with this
    /// lease began.
    pub(crate) fn is_over(&self, draft: DraftId, lease: Lease<'_>) -> bool {
        draft.precedes(lease.draft) || self.abandoned.contains(&draft)
    }

    /// Tidies the folder after the commit of `saved`. `earlier` is the folder's listing from before
    /// the commit.
    ///
    /// This prunes all but the last `keep` of this run's checkpoints. It then removes their files,
    /// the files that `saved` has replaced, and what unfinished saves of this run have left, except
    /// for any that a delta still needs.
    pub(crate) async fn tidy(
        &mut self,
        lease: Lease<'_>,
        saved: &Name,
        mut earlier: Vec<Checkpoint>,
        keep: Option<usize>,
    ) -> Result<()> {
        self.last_saved = Some(saved.clone());
        let replaced = earlier.iter().find(|checkpoint| checkpoint.name == *saved);
        if let Some(replaced) = replaced {
            self.abandoned.extend(replaced.manifest.drafts());
        }
        earlier.retain(|checkpoint| checkpoint.name != *saved && self.includes(checkpoint));
        let surplus = keep.map_or(0, |keep| (earlier.len() + 1).saturating_sub(keep));
        // A file that cannot be removed must not prevent the removal of the others.
        let mut outcome = Ok(());
        for checkpoint in &earlier[..surplus] {
            outcome = outcome.and(lease.prune(checkpoint).await);
            self.abandoned.extend(checkpoint.manifest.drafts());
        }

        let subfolders = lease.folder.draft_subfolders().await?;
        self.abandoned.retain(|draft| subfolders.iter().any(|each| each.draft == *draft));
        for Subfolder { name, draft, is_needed } in subfolders {
            let is_replaced = name == *saved && draft.author.is_none();
            if !is_needed && (is_replaced || self.is_over(draft, lease)) {
                let removed = lease.folder.remove_all(&name.to_string(), &draft.to_string()).await;
                outcome = outcome.and(removed);
            }
        }
        outcome
    }
}
