//! Finds the checkpoints of a folder, and tells those that were saved there apart from copies.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use gradmill_common::{Error, Result};

use crate::folder::PARALLEL_REQUESTS;
use crate::id::{DraftId, Id};
use crate::manifest::manifest_path;
use crate::{Checkpoint, Folder, Location, Manifest, Name};

/// The subfolder with the folder's own ids, its marker of the latest save and its leases.
///
/// It has an empty file, named `PLACE-ID`, for each id that the folder has had. A manifest with any
/// other id was copied in from elsewhere. `PLACE` is a hash of the folder's location at the time.
/// So id files that were copied in along with another folder's checkpoints are ignored, unless
/// there are no others, which means that the whole folder has moved.
pub(crate) const HIDDEN_FOLDER: &str = ".gradmill-folder";

/// The file in [`HIDDEN_FOLDER`] that has the id of the latest save. A follower polls it, instead
/// of listing the folder all the time.
const LATEST_MARKER: &str = "latest";

/// The checkpoints of a folder.
#[derive(Debug, Default)]
pub struct Listing {
    /// The readable checkpoints: first the copies, then those of format 1, and then the others.
    /// Each group is oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// The error for each checkpoint whose manifest cannot be read.
    pub problems: Vec<Error>,
}

/// The subfolder with the files of one `save`.
pub(crate) struct Subfolder {
    pub(crate) name: Name,
    pub(crate) draft: DraftId,
    /// Whether any checkpoint needs these files, as its own or as those of a base.
    pub(crate) is_needed: bool,
}

impl Folder {
    /// Lists the checkpoints. A subfolder with no manifest is not a checkpoint, and is left out.
    pub async fn list(&self) -> Result<Listing> {
        let ids = &self.ids().await?.0;
        let mut listing = Listing::default();
        let read =
            |name: Name| async move { (self.read_checkpoint(name.clone(), ids).await, name) };
        let mut manifests = stream::iter(self.names().await?).map(read).buffered(PARALLEL_REQUESTS);
        while let Some((found, name)) = manifests.next().await {
            match found {
                Ok(found) => listing.checkpoints.extend(found),
                Err(_) if self.is_foreign(&name).await => {}
                Err(problem) => listing.problems.push(problem),
            }
        }
        listing
            .checkpoints
            .sort_by_key(|each| (!each.is_copy, each.origin().is_some(), each.manifest.sequence));
        Ok(listing)
    }

    /// Finds the checkpoint `name`. "latest" means the last checkpoint for which `is_own` holds or,
    /// if there is none, the last that was saved in this folder.
    pub async fn find(
        &self,
        name: &Name,
        is_own: impl Fn(&Checkpoint) -> bool,
    ) -> Result<Checkpoint> {
        if !name.is_latest() {
            let file = self.full_path(&manifest_path(name));
            let missing =
                || Error::NoCheckpoint(format!("there is no checkpoint {name}: {file} is missing"));
            let (ids, _) = self.ids().await?;
            return self.read_checkpoint(name.clone(), &ids).await?.ok_or_else(missing);
        }
        let Listing { mut checkpoints, problems } = self.list().await?;
        // An unreadable checkpoint might be the latest, and silently going further back would lose
        // work.
        if let Some(problem) = problems.first() {
            return Err(Error::Checkpoint(format!("{problem}. Remove it, or name a checkpoint")));
        }
        if let Some(own) = checkpoints.iter().rposition(is_own) {
            checkpoints.truncate(own + 1);
        }
        let folder = &self.location;
        match checkpoints.pop() {
            None => Err(Error::NoCheckpoint(format!("there is no checkpoint in {folder}"))),
            Some(Checkpoint { is_copy: true, name, .. }) => {
                let reason = format!(
                    "no checkpoint has been saved in {folder}. One that was copied in, as {name} \
                     was, is never the latest; load it by its name"
                );
                // A script that finds no checkpoint usually starts from the beginning, silently.
                tracing::warn!("{reason}");
                Err(Error::NoCheckpoint(reason))
            }
            Some(latest) => Ok(latest),
        }
    }

    /// Returns an id of the folder, and first gives the folder one if it has none. Two jobs may do
    /// that at once, so a folder can have several ids.
    pub(crate) async fn claim_id(&self) -> Result<Id> {
        let (mut ids, are_from_here) = self.ids().await?;
        if ids.is_empty() {
            ids.push(Id(rand::random()));
        }
        if !are_from_here {
            for id in &ids {
                let file = format!("{HIDDEN_FOLDER}/{}-{id}", self.location_hash());
                self.write(&file, Bytes::new()).await?;
            }
        }
        Ok(ids[0])
    }

    /// Returns bytes that change soon after each save, unless the committer is killed just then.
    pub async fn latest_marker(&self) -> Result<Option<Bytes>> {
        self.read(&format!("{HIDDEN_FOLDER}/{LATEST_MARKER}")).await
    }

    pub(crate) async fn set_latest_marker(&self, save: Id) -> Result<()> {
        self.write(&format!("{HIDDEN_FOLDER}/{LATEST_MARKER}"), save.to_string().into()).await
    }

    /// Returns the subfolders of all saves, except for those behind symbolic links.
    pub(crate) async fn draft_subfolders(&self) -> Result<Vec<Subfolder>> {
        let mut names = self.names().await?;
        names.retain(|name| !self.is_link(name));
        let read = |name: Name| async move {
            // The drafts are listed before the manifest is read, so that a save which commits in
            // between counts as committed.
            let drafts = self.drafts_of(&name).await.unwrap_or_default();
            let needed = self.needed_by(&name, &drafts).await;
            (name, drafts, needed)
        };
        let found: Vec<_> =
            stream::iter(names).map(read).buffered(PARALLEL_REQUESTS).collect().await;
        let needed = BTreeSet::from_iter(found.iter().flat_map(|(.., needed)| needed));
        let mut subfolders = Vec::new();
        for (name, drafts, _) in &found {
            for &draft in drafts {
                let is_needed = needed.contains(&draft);
                subfolders.push(Subfolder { name: name.clone(), draft, is_needed });
            }
        }
        Ok(subfolders)
    }

    /// Returns the subfolders that the checkpoint `name` needs. If its manifest cannot be read, it
    /// may need any of these `drafts`, or their bases.
    async fn needed_by(&self, name: &Name, drafts: &[DraftId]) -> Vec<DraftId> {
        if let Ok(manifest) = self.manifest(name).await {
            return manifest.iter().flat_map(Manifest::drafts).collect();
        }
        let mut needed = drafts.to_vec();
        for draft in drafts {
            let copy = self.manifest_in(&format!("{name}/{draft}/manifest.json")).await;
            needed.extend(copy.iter().flatten().flat_map(Manifest::drafts));
        }
        needed
    }

    pub(crate) async fn manifest(&self, name: &Name) -> Result<Option<Manifest>> {
        self.manifest_in(&manifest_path(name)).await
    }

    pub(crate) async fn manifest_in(&self, file: &str) -> Result<Option<Manifest>> {
        let bytes = self.read(file).await?;
        bytes.map(|bytes| Manifest::decode(&self.full_path(file), &bytes)).transpose()
    }

    /// Reads the manifest of the checkpoint `name`. Returns `None` if there is none.
    async fn read_checkpoint(&self, name: Name, folder_ids: &[Id]) -> Result<Option<Checkpoint>> {
        let Some(manifest) = self.manifest(&name).await? else { return Ok(None) };
        let has_moved = manifest
            .origin
            .as_ref()
            .is_some_and(|origin| !folder_ids.contains(&origin.folder) || origin.name != name);
        let is_copy = has_moved || self.is_link(&name);
        Ok(Some(Checkpoint { folder: self.clone(), name, manifest, is_copy }))
    }

    /// Returns the folder's ids, and whether the folder got them at its present location.
    async fn ids(&self) -> Result<(Vec<Id>, bool)> {
        let parse = |file: &String| {
            let (place, id) = file.split_once('-')?;
            Some((place.parse::<Id>().ok()? == self.location_hash(), id.parse::<Id>().ok()?))
        };
        let all = Vec::from_iter(self.files(HIDDEN_FOLDER).await?.iter().filter_map(parse));
        let has_own = all.iter().any(|&(is_here, _)| is_here);
        let valid = all.into_iter().filter(|&(is_here, _)| is_here || !has_own);
        Ok((valid.map(|(_, id)| id).collect(), has_own))
    }

    /// Returns the `PLACE` in the names of the folder's id files.
    fn location_hash(&self) -> Id {
        let location = match &self.location {
            Location::Local(path) => Location::Local(path.canonicalize().unwrap_or(path.clone())),
            other => other.clone(),
        };
        Id(crc32fast::hash(location.to_string().as_bytes()).into())
    }

    async fn names(&self) -> Result<Vec<Name>> {
        Ok(self.subfolders("").await?.into_iter().flat_map(Name::try_from).collect())
    }

    async fn drafts_of(&self, name: &Name) -> Result<Vec<DraftId>> {
        let subfolders = self.subfolders(&name.to_string()).await?;
        Ok(subfolders.iter().filter_map(|subfolder| DraftId::of_subfolder(subfolder)).collect())
    }

    /// Whether the subfolder `name` belongs to some other program. A checkpoint of any format has
    /// the subfolder of a draft in it.
    async fn is_foreign(&self, name: &Name) -> bool {
        name.to_string() == "lost+found"
            || self.drafts_of(name).await.is_ok_and(|drafts| drafts.is_empty())
    }
}
