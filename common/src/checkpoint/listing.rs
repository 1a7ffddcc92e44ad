//! Finds the checkpoints of a folder.

use super::draft::draft_in;
use super::{Checkpoint, Folder, Manifest, Name};
use crate::{Error, Result};

/// The checkpoints of a folder.
#[derive(Debug, Default)]
pub struct Listing {
    /// Oldest first.
    pub whole: Vec<Checkpoint>,
    /// For each whose manifest cannot be read, why.
    pub problems: Vec<Error>,
}

impl Folder {
    /// A folder with no manifest is no checkpoint, and is left out.
    pub async fn list(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        for name in self.subfolders("").await?.into_iter().flat_map(Name::try_from) {
            match self.committed(name.clone()).await {
                Ok(found) => listing.whole.extend(found),
                Err(_) if self.is_foreign(&name).await => {}
                Err(problem) => listing.problems.push(problem),
            }
        }
        listing.whole.sort_by_key(|checkpoint| checkpoint.manifest.sequence);
        Ok(listing)
    }

    /// The checkpoint of this name, or the latest.
    pub async fn find(&self, name: &Name) -> Result<Checkpoint> {
        if !name.is_latest() {
            let file = self.show(&manifest_of(name));
            let missing =
                || Error::NoCheckpoint(format!("there is no checkpoint {name}: {file} is missing"));
            return self.committed(name.clone()).await?.ok_or_else(missing);
        }
        let Listing { mut whole, problems } = self.list().await?;
        // It might be the latest, and to go further back in silence would lose work.
        if let Some(problem) = problems.first() {
            return Err(Error::Checkpoint(format!("{problem}. Remove it, or name a checkpoint")));
        }
        let missing =
            || Error::NoCheckpoint(format!("there is no checkpoint in {}", self.location));
        whole.pop().ok_or_else(missing)
    }

    pub(super) async fn committed(&self, name: Name) -> Result<Option<Checkpoint>> {
        let file = manifest_of(&name);
        let Some(bytes) = self.read(&file).await? else { return Ok(None) };
        let manifest = Manifest::decode(&self.show(&file), &bytes)?;
        Ok(Some(Checkpoint { folder: self.clone(), name, manifest }))
    }

    /// Whether it is some other program's. A checkpoint of any format has the subfolder of a draft.
    async fn is_foreign(&self, name: &Name) -> bool {
        let (name, has_no_draft) =
            (name.to_string(), |all: Vec<String>| all.iter().all(|each| draft_in(each).is_none()));
        name == "lost+found" || self.subfolders(&name).await.is_ok_and(has_no_draft)
    }
}

pub(super) fn manifest_of(name: &Name) -> String {
    format!("{name}/manifest.json")
}
