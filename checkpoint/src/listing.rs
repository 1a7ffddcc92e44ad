//! Finds the checkpoints of a folder, and tells those that were saved there from copies.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use gradmill_common::{Error, Result};

use crate::folder::PARALLEL_REQUESTS;
use crate::id::{DraftId, Id};
use crate::{Checkpoint, Folder, Location, Manifest, Name};

/// Has an empty file, named `PLACE-ID`, for each id that the folder has had. A manifest with another id was
/// copied in from elsewhere. `PLACE` is a hash of where the folder was, so the files that come along with
/// another folder's checkpoints count for nothing, unless they are all there is: then the folder has moved.
pub(crate) const HIDDEN: &str = ".gradmill-folder";

/// The file there that has the id of the latest save. It spares a follower from listing the folder all the time.
const BEACON: &str = "latest";

/// The checkpoints of a folder.
#[derive(Debug, Default)]
pub struct Listing {
    /// The copies, then those of format 1, and then the others. Each group is oldest first.
    pub whole: Vec<Checkpoint>,
    /// For each whose manifest cannot be read, why.
    pub problems: Vec<Error>,
}

/// The files of one `save`.
pub(crate) struct Subfolder {
    pub(crate) name: Name,
    pub(crate) draft: DraftId,
    /// Whether any checkpoint needs it, as its own or as a base.
    pub(crate) is_needed: bool,
}

impl Folder {
    /// A folder with no manifest is no checkpoint, and is left out.
    pub async fn list(&self) -> Result<Listing> {
        let (ids, mut listing) = (&self.ids().await?.0, Listing::default());
        let read = |name: Name| async move { (self.committed(name.clone(), ids).await, name) };
        let mut manifests = stream::iter(self.names().await?).map(read).buffered(PARALLEL_REQUESTS);
        while let Some((found, name)) = manifests.next().await {
            match found {
                Ok(found) => listing.whole.extend(found),
                Err(_) if self.is_foreign(&name).await => {}
                Err(problem) => listing.problems.push(problem),
            }
        }
        listing
            .whole
            .sort_by_key(|each| (!each.is_copy, each.origin().is_some(), each.manifest.sequence));
        Ok(listing)
    }

    /// The checkpoint of this name. "latest" is the last of those for which `is_own` holds or, if
    /// there are none, the last that was saved in this folder.
    pub async fn find(
        &self,
        name: &Name,
        is_own: impl Fn(&Checkpoint) -> bool,
    ) -> Result<Checkpoint> {
        if !name.is_latest() {
            let file = self.show(&manifest_of(name));
            let missing =
                || Error::NoCheckpoint(format!("there is no checkpoint {name}: {file} is missing"));
            return self.committed(name.clone(), &self.ids().await?.0).await?.ok_or_else(missing);
        }
        let Listing { mut whole, problems } = self.list().await?;
        // It might be the latest, and to go further back in silence would lose work.
        if let Some(problem) = problems.first() {
            return Err(Error::Checkpoint(format!("{problem}. Remove it, or name a checkpoint")));
        }
        if let Some(own) = whole.iter().rposition(is_own) {
            whole.truncate(own + 1);
        }
        let folder = &self.location;
        match whole.pop() {
            None => Err(Error::NoCheckpoint(format!("there is no checkpoint in {folder}"))),
            Some(Checkpoint { is_copy: true, name, .. }) => {
                let reason = format!(
                    "no checkpoint has been saved in {folder}. One that was copied in, as {name} \
                     was, is never the latest; load it by its name"
                );
                // A script that finds no checkpoint usually starts from the beginning, in silence.
                tracing::warn!("{reason}");
                Err(Error::NoCheckpoint(reason))
            }
            Some(latest) => Ok(latest),
        }
    }

    /// Returns an id of the folder, and gives it one if it has none. Two jobs may do that at once.
    pub(crate) async fn claim_id(&self) -> Result<Id> {
        let (mut ids, are_of_this_place) = self.ids().await?;
        if ids.is_empty() {
            ids.push(Id(rand::random()));
        }
        for id in ids.iter().filter(|_| !are_of_this_place) {
            self.write(&format!("{HIDDEN}/{}-{id}", self.place()), Bytes::new()).await?;
        }
        Ok(ids[0])
    }

    /// Bytes that change soon after each save, unless its server is killed just then.
    pub async fn beacon(&self) -> Result<Option<Bytes>> {
        self.read(&format!("{HIDDEN}/{BEACON}")).await
    }

    pub(crate) async fn set_beacon(&self, save: Id) -> Result<()> {
        self.write(&format!("{HIDDEN}/{BEACON}"), save.to_string().into()).await
    }

    /// The subfolders of all saves, but for those behind links.
    pub(crate) async fn draft_subfolders(&self) -> Result<Vec<Subfolder>> {
        let mut names = self.names().await?;
        names.retain(|name| !self.is_link(name));
        let read = |name: Name| async move {
            // In this order, so that a save which commits in between counts as committed.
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

    /// The subfolders that the checkpoint of this name needs. If its manifest cannot be read, it may be any of
    /// these `drafts`.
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
        self.manifest_in(&manifest_of(name)).await
    }

    pub(crate) async fn manifest_in(&self, file: &str) -> Result<Option<Manifest>> {
        let bytes = self.read(file).await?;
        bytes.map(|bytes| Manifest::decode(&self.show(file), &bytes)).transpose()
    }

    async fn committed(&self, name: Name, folder_ids: &[Id]) -> Result<Option<Checkpoint>> {
        let Some(manifest) = self.manifest(&name).await? else { return Ok(None) };
        let has_moved = manifest
            .origin
            .as_ref()
            .is_some_and(|origin| !folder_ids.contains(&origin.folder) || origin.name != name);
        let is_copy = has_moved || self.is_link(&name);
        Ok(Some(Checkpoint { folder: self.clone(), name, manifest, is_copy }))
    }

    /// Also returns whether the folder got them where it is now.
    async fn ids(&self) -> Result<(Vec<Id>, bool)> {
        let parse = |file: &String| {
            let (place, id) = file.split_once('-')?;
            Some((place.parse::<Id>().ok()? == self.place(), id.parse::<Id>().ok()?))
        };
        let all = Vec::from_iter(self.files(HIDDEN).await?.iter().filter_map(parse));
        let has_own = all.iter().any(|&(is_here, _)| is_here);
        Ok((
            all.into_iter().filter(|&(is_here, _)| is_here || !has_own).map(|(_, id)| id).collect(),
            has_own,
        ))
    }

    fn place(&self) -> Id {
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

    /// Whether it is some other program's. A checkpoint of any format has the subfolder of a draft.
    async fn is_foreign(&self, name: &Name) -> bool {
        name.to_string() == "lost+found"
            || self.drafts_of(name).await.is_ok_and(|drafts| drafts.is_empty())
    }
}

pub(crate) fn manifest_of(name: &Name) -> String {
    format!("{name}/manifest.json")
}
