//! A checkpoint that is being written.
//!
//! Its files go into a subfolder of their own, so that one of the same name stays whole until the
//! new manifest takes the place of its own.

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
    Chain, Contents, Folder, Listing, Manifest, Name, NoteKind, Part, Run, damaged, parts,
};

/// A file is closed once it has this size. It is whole in memory while it is written.
const FILE_BYTES: usize = 16 << 20;

/// One server's view of it.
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
    /// The checkpoints that it is a delta of.
    chain: Chain,
    /// By kind, rank and index.
    pieces: BTreeMap<(NoteKind, u32, u32), FileRecord>,
}

impl Notes {
    /// For a delta of `chain` or, if that is empty, for a full checkpoint.
    pub fn after(chain: Chain) -> Self {
        Self { chain, pieces: BTreeMap::new() }
    }
}

impl Draft {
    /// `id` is drawn at random, and is the same on every server.
    pub fn new(folder: Folder, name: Name, author: Author, id: Id) -> Result<Self> {
        if folder.is_link(&name) {
            let link = folder.show(&name.to_string());
            return Err(Error::Checkpoint(format!("{link} is a link; save under another name")));
        }
        Ok(Self { folder, name, author, id })
    }

    /// The id that it was made with.
    pub fn id(&self) -> Id {
        self.id
    }

    /// For the committer, before anybody can ask for the commit. It takes the leases of earlier saves away.
    pub async fn open_lease(&self, run: &Run) -> Result<()> {
        run.check_may_replace(&self.folder, &self.name).await?;
        self.lease().open().await?;
        for draft in self.folder.leases().await? {
            if run.is_over(draft, self.lease()) {
                // A bucket may allow no deletes at all, and then nothing is ever pruned either.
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
        mut parts: impl Iterator<Item = Result<Part>>,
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
                    .map_err(|error| cannot("write", self.show(&name), error))?;
                writes.push_back(self.write(name, pieces));
                // This starts the write, which then runs beside the copying of the next file.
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

    /// Writes a piece of a worker's note, and adds it to `notes`. Its `index` orders it among the worker's.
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

    /// Tells the shard that commits what this one has written.
    pub async fn report(&self, shard: u32, contents: &Contents) -> Result<()> {
        let name = report_of(shard);
        let text = serde_json::to_vec(contents).map_err(|error| cannot("write", &name, error))?;
        self.folder.write(&self.path(&name), text.into()).await
    }

    /// Writes the manifest, from `notes` and the reports of all shards. Then it tidies the folder, and keeps only
    /// the last `keep` checkpoints of `run`. `trouble` is the error if a report is missing.
    pub async fn commit(
        &self,
        Notes { chain, pieces }: Notes,
        shards: u32,
        trouble: Option<String>,
        run: &mut Run,
        keep: Option<usize>,
    ) -> Result<()> {
        let mut contents = Contents::default();
        for ((kind, rank, _), record) in pieces {
            contents.notes.entry(kind).or_default().entry(rank).or_default().push(record);
        }
        let reports = stream::iter(0..shards).map(|shard| self.take_report(shard, &trouble));
        for report in reports.buffered(PARALLEL_REQUESTS).try_collect::<Vec<_>>().await? {
            contents.merge(report);
        }
        let folder = self.folder.claim_id().await?;
        let listing = self.folder.list().await?;
        let ancestors = run.ancestors_among(&listing.whole);
        let origin = Origin { folder, name: self.name.clone(), author: self.author, ancestors };
        self.check_is_whole(&contents, &chain).await?;

        let (link, bytes) = (Link { name: self.name.clone(), id: self.id }, contents.bytes());
        let (sequence, file) = (next_sequence(&listing), link.manifest(self.author));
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

        let announced = self.folder.set_beacon(self.id).await;
        let tidied = run.tidy(self.lease(), &self.name, listing.whole, keep).await;
        if let Err(error) = announced.and(tidied).and(self.lease().revoke().await) {
            tracing::warn!("saved {}, but {error}", self.name);
        }
        Ok(())
    }

    /// Removes its files, unless a commit that seemed to fail has taken effect.
    pub async fn discard(&self) -> Result<()> {
        self.lease().revoke().await?;
        match self.folder.manifest(&self.name).await? {
            Some(manifest) if manifest.id == self.id => Ok(()),
            _ => {
                self.folder.remove_all(&self.name.to_string(), &self.subfolder().to_string()).await
            }
        }
    }

    async fn take_report(&self, shard: u32, trouble: &Option<String>) -> Result<Contents> {
        let name = report_of(shard);
        let Some(text) = self.folder.read(&self.path(&name)).await? else {
            return Err(Error::Checkpoint(trouble.clone().unwrap_or_else(|| {
                format!(
                    "shard {shard} has written {}, but it is not here; GRADMILL_CHECKPOINT_DIR must \
                     be the same storage on all servers",
                    self.show(&name)
                )
            })));
        };
        // A bucket may allow no deletes at all. The report then stays, and does no harm.
        let _refused = self.folder.remove(&self.path(&name)).await;
        serde_json::from_slice(&text).map_err(|error| damaged(&self.show(&name), error))
    }

    /// Another job that saves under the same name removes this draft, and a user may remove that or a base.
    async fn check_is_whole(&self, contents: &Contents, chain: &Chain) -> Result<()> {
        let own = contents.records().map(|record| self.path(&record.name));
        let files =
            Vec::from_iter(own.chain(chain.links.iter().map(|base| base.manifest(self.author))));
        let check = |file: String| async move {
            self.folder.size(&file).await?.map(drop).ok_or_else(|| {
                let file = self.folder.show(&file);
                Error::Checkpoint(format!("the checkpoint needs {file}, which was removed"))
            })
        };
        stream::iter(files).map(check).buffered(PARALLEL_REQUESTS).try_collect().await
    }

    /// The file's checksum is that of its first piece.
    async fn write(&self, name: String, pieces: Vec<Bytes>) -> Result<FileRecord> {
        let (checked_bytes, crc32) = (pieces[0].len() as u64, crc32fast::hash(&pieces[0]));
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.folder.write_all(&self.path(&name), pieces).await?;
        Ok(FileRecord { name, bytes, checked_bytes, crc32 })
    }

    fn lease(&self) -> Lease<'_> {
        Lease { folder: &self.folder, draft: self.subfolder() }
    }

    pub(crate) fn subfolder(&self) -> DraftId {
        DraftId { author: Some(self.author), save: self.id }
    }

    fn path(&self, file: &str) -> String {
        format!("{}/{}/{file}", self.name, self.subfolder())
    }

    fn show(&self, file: &str) -> String {
        self.folder.show(&self.path(file))
    }
}

/// Takes the parts of one file. Returns `None` if there are no more.
fn next_file(parts: &mut impl Iterator<Item = Result<Part>>) -> Result<Option<Vec<Part>>> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < FILE_BYTES
        && let Some(part) = parts.next().transpose()?
    {
        bytes += part.bytes();
        batch.push(part);
    }
    Ok((!batch.is_empty()).then_some(batch))
}

fn next_sequence(Listing { whole, problems }: &Listing) -> u64 {
    let last = whole.last().filter(|last| last.origin().is_some());
    let next = last.map_or(0, |last| last.manifest.sequence.saturating_add(1));
    // A manifest that cannot be read just now may be the latest. The time is past any count.
    let millis = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    if problems.is_empty() { next } else { next.max(millis) }
}

fn report_of(shard: u32) -> String {
    format!("shard-{shard}.json")
}
