//! A checkpoint that is being written.
//!
//! A draft's files go into a subfolder of their own, so an older checkpoint of the same name stays
//! whole until the new manifest replaces the old one.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::poll_immediate;
use futures_util::stream::FuturesOrdered;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradmill_common::{Error, Result};

use crate::folder::{PARALLEL_REQUESTS, cannot};
use crate::id::{Author, DraftId, Id};
use crate::lease::Lease;
use crate::manifest::{self, FileRecord, Link, Origin};
use crate::{
    Chain, Contents, Folder, Listing, Manifest, Name, NoteKind, Run, SavedPart, damaged, parts,
};

/// No more parts are added to a file once it has this size. A whole file is in memory while it is
/// written.
const FILE_BYTES: usize = 16 << 20;

/// One server's view of a checkpoint that is being written.
#[derive(Debug)]
pub struct Draft {
    folder: Folder,
    name: Name,
    author: Author,
    id: Id,
}

/// What the committer has of a draft besides the shards' files.
#[derive(Debug, Default)]
pub struct Notes {
    /// The checkpoints that the draft is a delta of.
    chain: Chain,
    /// The files with the pieces of the workers' notes, by kind, rank and index.
    pieces: BTreeMap<(NoteKind, u32, u32), FileRecord>,
}

impl Notes {
    /// Returns empty notes for a delta of `chain` or, if `chain` is empty, for a full checkpoint.
    pub fn after(chain: Chain) -> Self {
        Self { chain, pieces: BTreeMap::new() }
    }
}

impl Draft {
    /// Returns a draft of the checkpoint `name`. `id` is drawn at random for each save, and is the
    /// same on every server.
    pub fn new(folder: Folder, name: Name, author: Author, id: Id) -> Result<Self> {
        if folder.is_link(&name) {
            let link = folder.full_path(&name.to_string());
            return Err(Error::Checkpoint(format!("{link} is a link; save under another name")));
        }
        Ok(Self { folder, name, author, id })
    }

    /// Returns the id of the save.
    pub fn id(&self) -> Id {
        self.id
    }

    /// Creates this draft's lease, and revokes the leases of earlier saves. The committer must call
    /// this before any worker can ask for the commit.
    pub async fn open_lease(&self, run: &Run) -> Result<()> {
        run.check_may_replace(&self.folder, &self.name).await?;
        self.lease().open().await?;
        for draft in self.folder.leases().await? {
            if run.is_over(draft, self.lease()) {
                // An S3 bucket may forbid all deletes. The old lease then stays, but its holder
                // cannot prune anything either.
                let _refused = Lease { draft, ..self.lease() }.revoke().await;
            }
        }
        Ok(())
    }

    /// Writes all parts of a shard, several files at a time, and adds the files to `contents`.
    /// It calls `progressed` after each file.
    pub async fn write_parts(
        &self,
        shard: u32,
        mut parts: impl Iterator<Item = Result<SavedPart>>,
        contents: &mut Contents,
        mut progressed: impl FnMut(),
    ) -> Result<()> {
        let mut writes = FuturesOrdered::new();
        loop {
            while writes.len() < PARALLEL_REQUESTS
                && let Some(batch) = next_file(&mut parts)?
            {
                let number = contents.files.len() + writes.len();
                let name = format!("shard-{shard}-{number}.safetensors");
                let pieces = parts::encode(&batch)
                    .map_err(|error| cannot("write", self.full_path(&name), error))?;
                writes.push_back(self.write(name, pieces));
                // This starts the write, which then runs while the next file is being copied.
                if let Some(done) = poll_immediate(writes.try_next()).await {
                    contents.files.extend(done?);
                    progressed();
                }
            }
            match writes.try_next().await? {
                Some(record) => contents.files.push(record),
                None => return Ok(()),
            }
            progressed();
        }
    }

    /// Writes a piece of a worker's note, and adds it to `notes`. `index` orders the piece among
    /// that worker's pieces.
    pub async fn write_note(
        &self,
        kind: NoteKind,
        rank: u32,
        index: u32,
        piece: Bytes,
        notes: &mut Notes,
    ) -> Result<()> {
        let name = format!("worker-{rank}-{kind:?}-{index}").to_lowercase();
        notes.pieces.insert((kind, rank, index), self.write(name, vec![piece]).await?);
        Ok(())
    }

    /// Writes a file that tells the committer what this shard has written.
    pub async fn report(&self, shard: u32, contents: &Contents) -> Result<()> {
        let name = report_name(shard);
        let text = serde_json::to_vec(contents).map_err(|error| cannot("write", &name, error))?;
        self.folder.write(&self.path(&name), text.into()).await
    }

    /// Writes the manifest, from the notes and the reports of all shards. Then it tidies the
    /// folder, and keeps only the last `keep` checkpoints of `run`. If a report is missing,
    /// `failure` is used as the error.
    pub async fn commit(
        &self,
        Notes { chain, pieces }: Notes,
        shards: u32,
        failure: Option<String>,
        run: &mut Run,
        keep: Option<usize>,
    ) -> Result<()> {
        let mut contents = Contents::default();
        for ((kind, rank, _), record) in pieces {
            contents.notes.entry(kind).or_default().entry(rank).or_default().push(record);
        }
        let reports = stream::iter(0..shards).map(|shard| self.take_report(shard, &failure));
        for report in reports.buffered(PARALLEL_REQUESTS).try_collect::<Vec<_>>().await? {
            contents.merge(report);
        }
        let folder = self.folder.claim_id().await?;
        let listing = self.folder.list().await?;
        let ancestors = run.ancestors_among(&listing.checkpoints);
        let origin = Origin { folder, name: self.name.clone(), author: self.author, ancestors };
        self.check_is_whole(&contents, &chain).await?;

        let link = Link { name: self.name.clone(), id: self.id };
        let bytes = contents.bytes();
        let sequence = next_sequence(&listing);
        let file = link.manifest(self.author);
        let manifest = Manifest::new(sequence, self.id, origin, chain.links.clone(), contents);
        let text = Bytes::from(manifest.encode().map_err(|error| cannot("write", &file, error))?);
        if text.len() as u64 > manifest::MAX_BYTES {
            return Err(Error::Checkpoint(format!(
                "the manifest would have more than {} bytes; use fewer keys, or shorter names",
                manifest::MAX_BYTES
            )));
        }
        self.folder.write(&file, text.clone()).await?;
        self.lease().commit(&self.name, text).await?;
        run.chain = chain.extended(link, bytes);

        let announced = self.folder.set_latest_marker(self.id).await;
        let tidied = run.tidy(self.lease(), &self.name, listing.checkpoints, keep).await;
        if let Err(error) = announced.and(tidied).and(self.lease().revoke().await) {
            tracing::warn!("saved {}, but {error}", self.name);
        }
        Ok(())
    }

    /// Removes the draft's files, unless a commit that seemed to fail has taken effect.
    pub async fn discard(&self) -> Result<()> {
        self.lease().revoke().await?;
        match self.folder.manifest(&self.name).await? {
            Some(manifest) if manifest.id == self.id => Ok(()),
            _ => self.folder.remove_all(&self.name.to_string(), &self.draft_id().to_string()).await,
        }
    }

    /// Reads a shard's report, and removes it.
    async fn take_report(&self, shard: u32, failure: &Option<String>) -> Result<Contents> {
        let name = report_name(shard);
        let Some(text) = self.folder.read(&self.path(&name)).await? else {
            return Err(Error::Checkpoint(failure.clone().unwrap_or_else(|| {
                format!(
                    "shard {shard} has written {}, but it is not here; GRADMILL_CHECKPOINT_DIR \
                     must be the same storage on all servers",
                    self.full_path(&name)
                )
            })));
        };
        // An S3 bucket may forbid all deletes. The report then stays, and does no harm.
        let _refused = self.folder.remove(&self.path(&name)).await;
        serde_json::from_slice(&text).map_err(|error| damaged(&self.full_path(&name), error))
    }

    /// Checks that the draft's files and the manifests of its bases still exist. Another job that
    /// saves under the same name removes this draft, and a user may remove the draft or a base.
    async fn check_is_whole(&self, contents: &Contents, chain: &Chain) -> Result<()> {
        let own = contents.records().map(|record| self.path(&record.name));
        let files =
            Vec::from_iter(own.chain(chain.links.iter().map(|base| base.manifest(self.author))));
        let check = |file: String| async move {
            self.folder.size(&file).await?.map(drop).ok_or_else(|| {
                let file = self.folder.full_path(&file);
                Error::Checkpoint(format!("the checkpoint needs {file}, which was removed"))
            })
        };
        stream::iter(files).map(check).buffered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Writes one file of the draft. The checksum in the returned record covers only the first
    /// piece.
    async fn write(&self, name: String, pieces: Vec<Bytes>) -> Result<FileRecord> {
        let checked_bytes = pieces[0].len() as u64;
        let crc32 = crc32fast::hash(&pieces[0]);
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.folder.write_all(&self.path(&name), pieces).await?;
        Ok(FileRecord { name, bytes, checked_bytes, crc32 })
    }

    fn lease(&self) -> Lease<'_> {
        Lease { folder: &self.folder, draft: self.draft_id() }
    }

    pub(crate) fn draft_id(&self) -> DraftId {
        DraftId { author: Some(self.author), save: self.id }
    }

    fn path(&self, file: &str) -> String {
        format!("{}/{}/{file}", self.name, self.draft_id())
    }

    fn full_path(&self, file: &str) -> String {
        self.folder.full_path(&self.path(file))
    }
}

/// Takes the parts of one file. Returns `None` if there are no more.
fn next_file(
    parts: &mut impl Iterator<Item = Result<SavedPart>>,
) -> Result<Option<Vec<SavedPart>>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while bytes < FILE_BYTES
        && let Some(part) = parts.next().transpose()?
    {
        bytes += part.bytes();
        batch.push(part);
    }
    Ok((!batch.is_empty()).then_some(batch))
}

/// Returns the sequence number that orders a new checkpoint after all those in the folder.
fn next_sequence(Listing { checkpoints, problems }: &Listing) -> u64 {
    let last = checkpoints.last().filter(|last| last.origin().is_some());
    let next = last.map_or(0, |last| last.manifest.sequence.saturating_add(1));
    // A manifest that cannot be read just now may be the latest. In that case the time in
    // milliseconds is used, which is larger than any count of saves.
    let millis = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    if problems.is_empty() { next } else { next.max(millis) }
}

fn report_name(shard: u32) -> String {
    format!("shard-{shard}.json")
}
