//! Keeps a server that was frozen in mid-commit from changing the folder once the job has gone on without it.
//!
//! Each save has a lease, which is a hidden subfolder. The manifests that it puts in place come out of that
//! folder, and those that it prunes go into it, each by one rename. The next save removes the folder, and so a late
//! rename fails. S3 has no rename: there a manifest is copied out of the lease, and the lease is checked before a
//! delete.

use bytes::Bytes;
use gradmill_common::{Error, Result};

use crate::folder::cannot;
use crate::id::DraftId;
use crate::listing::{HIDDEN, manifest_of};
use crate::{Checkpoint, Folder, Location, Name};

/// It is written once, before anybody can ask for the commit. Writing any other file could bring the folder back.
const TOKEN: &str = "token";

const STAGED: &str = "manifest.json";

#[derive(Debug, Clone, Copy)]
pub(crate) struct Lease<'a> {
    pub(crate) folder: &'a Folder,
    pub(crate) draft: DraftId,
}

impl Folder {
    /// The drafts that have a lease.
    pub(crate) async fn leases(&self) -> Result<Vec<DraftId>> {
        let subfolders = self.subfolders(HIDDEN).await?;
        Ok(subfolders.iter().filter_map(|subfolder| DraftId::of_subfolder(subfolder)).collect())
    }
}

impl Lease<'_> {
    pub(crate) async fn open(self) -> Result<()> {
        self.folder.write(&self.path(TOKEN), Bytes::new()).await
    }

    /// The token goes first. So a holder that stages a manifest after this has begun finds no token.
    pub(crate) async fn revoke(self) -> Result<()> {
        self.folder.remove(&self.path(TOKEN)).await?;
        self.folder.remove_all(HIDDEN, &self.draft.to_string()).await
    }

    /// Makes `text` the manifest of this name.
    pub(crate) async fn commit(self, name: &Name, text: Bytes) -> Result<()> {
        self.folder.write(&self.path(STAGED), text).await?;
        self.check().await?;
        self.folder.publish(&self.path(STAGED), &manifest_of(name)).await
    }

    /// Removes the manifest of a checkpoint.
    pub(crate) async fn prune(self, checkpoint: &Checkpoint) -> Result<()> {
        let file = manifest_of(&checkpoint.name);
        if let Location::Local(root) = &self.folder.location {
            let moved = std::fs::rename(root.join(&file), root.join(self.path("pruned")));
            return moved.map_err(|error| cannot("remove", self.folder.show(&file), error));
        }
        self.check().await?;
        self.folder.remove(&file).await
    }

    async fn check(self) -> Result<()> {
        let revoked = || Error::Checkpoint("a later save has taken this one's place".into());
        self.folder.size(&self.path(TOKEN)).await?.map(drop).ok_or_else(revoked)
    }

    fn path(self, file: &str) -> String {
        format!("{HIDDEN}/{}/{file}", self.draft)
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
        let (mut run, name) = (Run::new(Id(1)), Name::try_from("a".to_owned()).unwrap());
        save(&folder, &mut run, "a", 1).await;
        let first = folder.find(&name, |_| false).await.unwrap();

        let mut frozen_run = run.clone();
        let frozen = write(&folder, &run, "b", 1).await;
        let lease = Lease { folder: &folder, draft: frozen.subfolder() };
        let second = save(&folder, &mut run, "a", 2).await;
        let running = write(&folder, &run, "c", 2).await;

        assert!(lease.prune(&first).await.is_err());
        frozen_run.tidy(lease, &name, Vec::new(), None).await.unwrap();
        assert!(lease.commit(&name, "stale".into()).await.is_err());
        assert_eq!(folder.find(&name, |_| false).await.unwrap().id(), second);
        running.commit(Default::default(), 1, None, &mut run, None).await.unwrap();
    }
}
