//! A checkpoint that is being written.
//!
//! Its files go into a subfolder of their own, so that one of the same name stays whole until the
//! new manifest takes the place of its own.

use bytes::Bytes;

use super::folder::cannot;
use super::listing::manifest_of;
use super::manifest::FileRecord;
use super::{Contents, Folder, Listing, Manifest, Name, NoteKind, Part, damaged, parts};
use crate::{Error, Result};

const PREFIX: &str = "data-";

/// One server's view of it.
#[derive(Debug)]
pub struct Draft {
    folder: Folder,
    name: Name,
    id: u64,
}

fn subfolder(draft: u64) -> String {
    format!("{PREFIX}{draft:016x}")
}

/// Undoes [`subfolder`].
pub(super) fn draft_in(folder: &str) -> Option<u64> {
    u64::from_str_radix(folder.strip_prefix(PREFIX)?, 16).ok().filter(|&id| subfolder(id) == folder)
}

impl Draft {
    /// `id` is drawn at random, and is the same on every server.
    pub fn new(folder: Folder, name: Name, id: u64) -> Result<Self> {
        if folder.is_link(&name) {
            let link = folder.show(&name.to_string());
            return Err(Error::Checkpoint(format!("{link} is a link; save under another name")));
        }
        Ok(Self { folder, name, id })
    }

    /// Writes one file of a server, and adds it to `contents`.
    pub async fn write_parts(
        &self,
        server: u32,
        parts: Vec<Part>,
        contents: &mut Contents,
    ) -> Result<()> {
        let name = format!("server-{server}-{}.safetensors", contents.files.len());
        let (file, header_bytes) =
            parts::encode(&parts).map_err(|error| cannot("write", self.show(&name), error))?;
        drop(parts);
        contents.files.push(self.write(name, file.into(), header_bytes).await?);
        Ok(())
    }

    /// Writes the next piece of a worker's note, and adds it to `contents`.
    pub async fn write_note(
        &self,
        kind: NoteKind,
        rank: u32,
        piece: Bytes,
        contents: &mut Contents,
    ) -> Result<()> {
        let pieces = contents.notes.entry(kind).or_default().entry(rank).or_default();
        let name = format!("worker-{rank}-{kind:?}-{}", pieces.len()).to_lowercase();
        pieces.push(self.write(name, piece.clone(), piece.len()).await?);
        Ok(())
    }

    /// Tells the server that commits what this one has written.
    pub async fn report(&self, server: u32, contents: &Contents) -> Result<()> {
        let name = report_of(server);
        let text = serde_json::to_vec(contents).map_err(|error| cannot("write", &name, error))?;
        self.folder.write(&self.path(&name), text.into()).await
    }

    /// Writes the manifest, from `notes` and the reports of all servers. Then it removes what that
    /// replaces, and all but the last `keep` checkpoints.
    pub async fn commit(
        &self,
        mut notes: Contents,
        servers: u32,
        keep: Option<usize>,
    ) -> Result<()> {
        for server in 0..servers {
            notes.merge(self.take_report(server).await?);
        }
        let Listing { whole: mut earlier, problems } = self.folder.list().await?;
        let next = earlier.last().map_or(0, |last| last.manifest.sequence.saturating_add(1));
        // One that cannot be read just now may be the latest, and the time is past any count.
        let millis = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let sequence = if problems.is_empty() { next } else { next.max(millis) };
        let (manifest, file) = (Manifest::new(sequence, self.id, notes), manifest_of(&self.name));
        let text = manifest.encode().map_err(|error| cannot("write", &file, error))?;
        self.folder.write(&file, text.into()).await?;

        earlier.retain(|old| old.name != self.name && !self.folder.is_link(&old.name));
        earlier.truncate(keep.map_or(0, |keep| (earlier.len() + 1).saturating_sub(keep)));
        let tidy = async {
            self.remove_other_drafts(&self.name).await?;
            for old in earlier {
                self.folder.remove(&manifest_of(&old.name)).await?;
                self.remove_other_drafts(&old.name).await?;
            }
            Ok(())
        };
        tidy.await
            .unwrap_or_else(|error: Error| tracing::warn!("saved {}, but {error}", self.name));
        Ok(())
    }

    /// Removes its files, unless a commit that seemed to fail has taken effect.
    pub async fn discard(&self) -> Result<()> {
        match self.folder.committed(self.name.clone()).await? {
            Some(checkpoint) if checkpoint.manifest.draft == self.id => Ok(()),
            _ => self.folder.remove_all(&self.name, &subfolder(self.id)).await,
        }
    }

    async fn take_report(&self, server: u32) -> Result<Contents> {
        let name = report_of(server);
        let Some(text) = self.folder.read(&self.path(&name)).await? else {
            return Err(Error::Checkpoint(format!(
                "server {server} has written {}, but it is not here; GRADMILL_CHECKPOINT_DIR must \
                 be the same storage on all servers",
                self.show(&name)
            )));
        };
        self.folder.remove(&self.path(&name)).await?;
        serde_json::from_slice(&text).map_err(|error| damaged(&self.show(&name), error))
    }

    /// It touches no folder that a draft could not have made.
    async fn remove_other_drafts(&self, name: &Name) -> Result<()> {
        for folder in self.folder.subfolders(&name.to_string()).await? {
            if draft_in(&folder).is_some_and(|id| id != self.id) {
                self.folder.remove_all(name, &folder).await?;
            }
        }
        Ok(())
    }

    async fn write(&self, name: String, content: Bytes, checked: usize) -> Result<FileRecord> {
        let (bytes, crc32) = (content.len() as u64, crc32fast::hash(&content[..checked]));
        self.folder.write(&self.path(&name), content).await?;
        Ok(FileRecord { name, bytes, checked_bytes: checked as u64, crc32 })
    }

    fn path(&self, file: &str) -> String {
        path_in(&self.name, self.id, file)
    }

    fn show(&self, file: &str) -> String {
        self.folder.show(&self.path(file))
    }
}

pub(super) fn path_in(name: &Name, draft: u64, file: &str) -> String {
    format!("{name}/{}/{file}", subfolder(draft))
}

fn report_of(server: u32) -> String {
    format!("server-{server}.json")
}
