//! Keeps a server that was frozen in mid-commit from changing the folder after the job has gone on
//! without it.
//!
//! Each save has a lease, which is a hidden subfolder. The save puts its manifest in place by
//! renaming it out of that subfolder, and prunes a manifest by renaming it into that subfolder. The
//! next save removes the subfolder, so a late rename fails. S3 has no rename. There, a manifest is
//! copied out of the lease, and the lease is checked before each delete.

use bytes::Bytes;
use gradmill_common::{Error, Result};

use crate::folder::cannot;
use crate::id::DraftId;
use crate::listing::HIDDEN_FOLDER;
use crate::manifest::manifest_path;
use crate::{Checkpoint, Folder, Location, Name};

/// The file whose presence shows that a lease is valid. It is written only once, before any worker
/// can ask for the commit. The subfolder alone would prove nothing, as writing any other file could
/// recreate it.
const TOKEN: &str = "token";

/// The file in which a new manifest waits to be put in place.
const STAGED: &str = "manifest.json";

/// The right of one save to commit and to prune.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lease<'a> {
    pub(crate) folder: &'a Folder,
    pub(crate) draft: DraftId,
}

impl Folder {
    /// Returns the drafts that have a lease.
    pub(crate) async fn leases(&self) -> Result<Vec<DraftId>> {
        let subfolders = self.subfolders(HIDDEN_FOLDER).await?;
        Ok(subfolders.iter().filter_map(|subfolder| DraftId::of_subfolder(subfolder)).collect())
    }
}

impl Lease<'_> {
    pub(crate) async fn open(self) -> Result<()> {
        self.folder.write(&self.path(TOKEN), Bytes::new()).await
    }

    /// Ends the lease. The token is removed first, so a holder that stages a manifest after this
    /// has begun finds no token.
    pub(crate) async fn revoke(self) -> Result<()> {
        self.folder.remove(&self.path(TOKEN)).await?;
        self.folder.remove_all(HIDDEN_FOLDER, &self.draft.to_string()).await
    }

    /// Makes `text` the manifest of the checkpoint `name`, unless the lease was revoked.
    pub(crate) async fn commit(self, name: &Name, text: Bytes) -> Result<()> {
        self.folder.write(&self.path(STAGED), text).await?;
        self.check().await?;
        self.folder.publish(&self.path(STAGED), &manifest_path(name)).await
    }

    /// Removes the manifest of a checkpoint, unless the lease was revoked.
    pub(crate) async fn prune(self, checkpoint: &Checkpoint) -> Result<()> {
        let file = manifest_path(&checkpoint.name);
        if let Location::Local(root) = &self.folder.location {
            let moved = std::fs::rename(root.join(&file), root.join(self.path("pruned")));
            return moved.map_err(|error| cannot("remove", self.folder.full_path(&file), error));
        }
        self.check().await?;
        self.folder.remove(&file).await
    }

    async fn check(self) -> Result<()> {
        let revoked = || Error::Checkpoint("a later save has taken this one's place".into());
        self.folder.size(&self.path(TOKEN)).await?.map(drop).ok_or_else(revoked)
    }

    fn path(self, file: &str) -> String {
        format!("{HIDDEN_FOLDER}/{}/{file}", self.draft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Contents, Draft, Id, Run};

    async fn write(folder: &Folder, run: &Run, name: &str, epoch: u64) -> Draft {
        let name = Name::try_from(name.to_owned()).unwrap();
        let draft = Draft::new(folder.clone(), name, run.author(), Id::of_draft(epoch)).unwrap();
        draft.open_lease(run).await.unwrap();
        draft.report(0, &Contents::default()).await.unwrap();
        draft
    }

    async fn save(folder: &Folder, run: &mut Run, name: &str, epoch: u64) -> Id {
        let draft = write(folder, run, name, epoch).await;
        draft.commit(Default::default(), 1, None, run, None).await.unwrap();
        draft.id()
    }

    #[tokio::test]
    async fn a_committer_that_wakes_after_the_next_save_changes_nothing() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::for_writing(&Location::Local(root.path().into())).unwrap();
        let mut run = Run::new(Id(1));
        let name = Name::try_from("a".to_owned()).unwrap();
        save(&folder, &mut run, "a", 1).await;
        let first = folder.find(&name, |_| false).await.unwrap();

        let mut frozen_run = run.clone();
        let frozen = write(&folder, &run, "b", 1).await;
        let lease = Lease { folder: &folder, draft: frozen.draft_id() };
        let second = save(&folder, &mut run, "a", 2).await;
        let running = write(&folder, &run, "c", 2).await;

        assert!(lease.prune(&first).await.is_err());
        frozen_run.tidy(lease, &name, Vec::new(), None).await.unwrap();
        assert!(lease.commit(&name, "stale".into()).await.is_err());
        assert_eq!(folder.find(&name, |_| false).await.unwrap().id(), second);
        running.commit(Default::default(), 1, None, &mut run, None).await.unwrap();
    }
}
