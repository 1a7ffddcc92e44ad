//! A checkpoint that is being written.
//!
//! Its files go into a subfolder of their own, so that one of the same name stays whole until the
//! new manifest takes the place of its own.

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::FuturesOrdered;
use gradmill_common::{Error, Result};

use crate::folder::{PARALLEL_REQUESTS, cannot};
use crate::id::{Author, DraftId, Id};
use crate::listing::manifest_of;
use crate::manifest::{FileRecord, Origin};
use crate::{Contents, Folder, Listing, Manifest, Name, NoteKind, Part, Run, damaged, parts};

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

    /// Writes all parts of a shard, several files at a time, and adds the files to `contents`.
    /// It calls `progressed` after each file.
    pub async fn write_parts(
        &self,
        shard: u32,
        mut parts: impl Iterator<Item = Result<Part>>,
        contents: &mut Contents,
        progressed: impl Fn(),
    ) -> Result<()> {
        let mut writes = FuturesOrdered::new();
        loop {
            while writes.len() < PARALLEL_REQUESTS
                && let Some(batch) = next_file(&mut parts)?
            {
                let number = contents.files.len() + writes.len();
                let name = format!("shard-{shard}-{number}.safetensors");
                let (file, header_bytes) = parts::encode(&batch)
                    .map_err(|error| cannot("write", self.show(&name), error))?;
                writes.push_back(self.write(name, file.into(), header_bytes));
            }
            match writes.try_next().await? {
                Some(record) => contents.files.push(record),
                None => return Ok(()),
            }
            progressed();
        }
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

    /// Tells the shard that commits what this one has written.
    pub async fn report(&self, shard: u32, contents: &Contents) -> Result<()> {
        let name = report_of(shard);
        let text = serde_json::to_vec(contents).map_err(|error| cannot("write", &name, error))?;
        self.folder.write(&self.path(&name), text.into()).await
    }

    /// Writes the manifest, from `notes` and the reports of all shards. Then it tidies the folder,
    /// and keeps only the last `keep` checkpoints of `run`.
    pub async fn commit(
        &self,
        notes: Contents,
        shards: u32,
        run: &mut Run,
        keep: Option<usize>,
    ) -> Result<()> {
        let mut contents = notes;
        for shard in 0..shards {
            contents.merge(self.take_report(shard).await?);
        }
        let folder = self.folder.claim_id().await?;
        let listing = self.folder.list().await?;
        let ancestors = run.ancestors_among(&listing.whole);
        let origin = Origin { folder, name: self.name.clone(), author: self.author, ancestors };
        self.check_is_whole(&contents).await?;

        let manifest = Manifest::new(next_sequence(&listing), self.id, origin, contents);
        let file = manifest_of(&self.name);
        let text = manifest.encode().map_err(|error| cannot("write", &file, error))?;
        self.folder.write(&file, text.into()).await?;

        if let Err(error) = run.tidy(&self.folder, &self.name, listing.whole, keep).await {
            tracing::warn!("saved {}, but {error}", self.name);
        }
        Ok(())
    }

    /// Removes its files, unless a commit that seemed to fail has taken effect.
    pub async fn discard(&self) -> Result<()> {
        match self.folder.manifest(&self.name).await? {
            Some(manifest) if manifest.id == self.id => Ok(()),
            _ => self.folder.remove_all(&self.name, &self.subfolder().to_string()).await,
        }
    }

    async fn take_report(&self, shard: u32) -> Result<Contents> {
        let name = report_of(shard);
        let Some(text) = self.folder.read(&self.path(&name)).await? else {
            return Err(Error::Checkpoint(format!(
                "shard {shard} has written {}, but it is not here; GRADMILL_CHECKPOINT_DIR must \
                 be the same storage on all servers",
                self.show(&name)
            )));
        };
        // A bucket may allow no deletes at all. The report then stays, and does no harm.
        let _refused = self.folder.remove(&self.path(&name)).await;
        serde_json::from_slice(&text).map_err(|error| damaged(&self.show(&name), error))
    }

    /// Another job that saves under the same name removes this draft, and so may a user.
    async fn check_is_whole(&self, contents: &Contents) -> Result<()> {
        let check = async |record: &FileRecord| {
            let size = self.folder.size(&self.path(&record.name)).await?;
            size.map(drop).ok_or_else(|| {
                let file = self.show(&record.name);
                Error::Checkpoint(format!("{file} was removed before the save was complete"))
            })
        };
        for records in Vec::from_iter(contents.records()).chunks(PARALLEL_REQUESTS) {
            let checks = Vec::from_iter(records.iter().map(|record| check(record)));
            futures_util::future::try_join_all(checks).await?;
        }
        Ok(())
    }

    async fn write(&self, name: String, content: Bytes, checked: usize) -> Result<FileRecord> {
        let (bytes, crc32) = (content.len() as u64, crc32fast::hash(&content[..checked]));
        self.folder.write(&self.path(&name), content).await?;
        Ok(FileRecord { name, bytes, checked_bytes: checked as u64, crc32 })
    }

    fn subfolder(&self) -> DraftId {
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
