//! Reads a checkpoint that has its manifest, and checks all that it reads.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradmill_common::key::{Key, KeySpec, MAX_COMMAND_BYTES};
use gradmill_common::{Error, Result};

use crate::chain::{AllNewer, Newer};
use crate::folder::PARALLEL_REQUESTS;
use crate::id::DraftId;
use crate::listing::manifest_of;
use crate::manifest::{FileRecord, Link, Origin};
use crate::parts::PartFile;
use crate::{Folder, Id, Manifest, Name, NoteKind, Part, Progress, damaged};

/// A checkpoint whose manifest has been read.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Checkpoint {
    pub(crate) folder: Folder,
    pub name: Name,
    pub manifest: Manifest,
    /// It was copied, linked or renamed to where it is, rather than saved there.
    pub is_copy: bool,
}

impl Checkpoint {
    /// Differs from that of any other, even of the same name.
    pub fn id(&self) -> Id {
        self.manifest.id
    }

    /// Who has saved it here. `None` for a copy, and for format 1, so that no run owns those.
    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.manifest.origin.as_ref().filter(|_| !self.is_copy)
    }

    /// Whether it is a delta of the checkpoint with this id, or of one of its deltas.
    pub fn follows(&self, base: Id) -> bool {
        self.manifest.bases.iter().any(|each| each.id == base)
    }

    /// Whether the two were saved by one job, or by jobs that have resumed from each other.
    pub fn shares_run_with(&self, other: &Self) -> bool {
        let run = |checkpoint: &Self| checkpoint.origin().map(|origin| origin.author.run);
        run(self).is_some() && run(self) == run(other)
    }

    /// Hands each part for which `wanted` gives a key to `take`, with the name of its file. It reads only those.
    ///
    /// Of a delta, it reads the whole chain from the newest on, and leaves out what a newer checkpoint has
    /// replaced. So each slice and each row comes once. With `after`, it stops before that base.
    pub async fn read_parts<'a>(
        &self,
        after: Option<Id>,
        progress: &Progress,
        wanted: impl Fn(&Key, usize) -> Option<&'a KeySpec>,
        mut take: impl FnMut(Part, &str) -> Result<()>,
    ) -> Result<()> {
        let mut chain = vec![(self.subfolder(), self.manifest.contents.files.clone())];
        let bases = self.manifest.bases.iter().rev().take_while(|base| Some(base.id) != after);
        let bases = Vec::from_iter(bases.map(|base| self.read_base(base)));
        chain
            .extend(stream::iter(bases).buffered(PARALLEL_REQUESTS).try_collect::<Vec<_>>().await?);
        let sizes = chain.iter().flat_map(|(_, files)| files).map(|file| file.bytes);
        progress.expect(sizes.fold(0, u64::saturating_add));

        let (mut newer, mut whole) = (AllNewer::new(), BTreeSet::<(Key, usize)>::new());
        for (subfolder, files) in &chain {
            let is_open =
                |key: &Key, slice| whole.is_empty() || !whole.contains(&(key.clone(), slice));
            let wanted = |key: &Key, slice| wanted(key, slice).filter(|_| is_open(key, slice));
            let reads =
                Vec::from_iter(files.iter().map(|file| self.read_file(subfolder, file, &wanted)));
            let (mut reads, mut found) =
                (stream::iter(reads).buffered(PARALLEL_REQUESTS), Vec::new());
            for record in files {
                let file = self.folder.show(&format!("{subfolder}/{}", record.name));
                for mut part in reads.try_next().await?.unwrap_or_default() {
                    if !self.manifest.bases.is_empty() {
                        let place = (part.key.clone(), part.slice);
                        found.extend(part.delta.is_none().then(|| place.clone()));
                        part = newer.entry(place).or_default().apply_to(part);
                    }
                    take(part, &file)?;
                }
                progress.advance(record.bytes);
            }
            drop(reads);
            whole.extend(found);
            newer.values_mut().for_each(Newer::end_link);
        }
        Ok(())
    }

    /// The subfolder of a base, and its files.
    async fn read_base(&self, base: &Link) -> Result<(String, Vec<FileRecord>)> {
        let author = self.manifest.origin.as_ref().map(|origin| origin.author);
        let subfolder = format!("{}/{}", base.name, DraftId { author, save: base.id });
        let file = format!("{subfolder}/manifest.json");
        match self.folder.manifest_in(&file).await? {
            Some(manifest) if manifest.id == base.id => Ok((subfolder, manifest.contents.files)),
            _ => Err(Error::Checkpoint(format!(
                "checkpoint {} is a delta that needs {}, but {} is missing",
                self.name,
                base.name,
                self.folder.show(&file)
            ))),
        }
    }

    async fn read_file<'a>(
        &self,
        subfolder: &str,
        record: &FileRecord,
        wanted: &impl Fn(&Key, usize) -> Option<&'a KeySpec>,
    ) -> Result<Vec<Part>> {
        let path = format!("{subfolder}/{}", record.name);
        let header = self.read_checked(&path, record).await?;
        let file = PartFile::decode(self.folder.show(&path), &header, record.bytes)?;
        let parts = file.slices().enumerate();
        let parts = Vec::from_iter(
            parts.filter_map(|(number, (key, slice))| Some((number, wanted(key, slice)?))),
        );
        let ranges = Vec::from_iter(parts.iter().flat_map(|&(number, _)| file.ranges(number)));
        let read = self.folder.read_ranges(&path, &ranges).await?;
        let parts = parts.into_iter().zip(read.as_chunks().0);
        parts.map(|((number, spec), tensors)| file.part(number, spec, tensors.clone())).collect()
    }

    /// The step that the job had come to or, if it had no steps, the most rounds of any key.
    pub async fn step(&self) -> Result<u64> {
        let mut note = Vec::new();
        for piece in 0.. {
            match self.read_note(NoteKind::Rounds, 0, piece).await? {
                bytes if bytes.is_empty() => break,
                bytes => note.extend(bytes),
            }
        }
        let rounds = decode_rounds(&note)?;
        Ok(step_of(rounds.iter().map(|(key, round)| (key, round))))
    }

    /// A piece of a worker's note, or of the lowest rank's if it has none. Past the end it is empty.
    pub async fn read_note(&self, kind: NoteKind, rank: u32, piece: usize) -> Result<Bytes> {
        let by_rank = self.manifest.contents.notes.get(&kind);
        let pieces = by_rank.and_then(|notes| {
            notes.get(&rank).or(notes.values().next().filter(|_| kind != NoteKind::Residuals))
        });
        let Some(record) = pieces.and_then(|pieces| pieces.get(piece)) else {
            return Ok(Bytes::new());
        };
        let path = format!("{}/{}", self.subfolder(), record.name);
        if record.checked_bytes != record.bytes || record.bytes > MAX_COMMAND_BYTES as u64 {
            return Err(damaged(&self.folder.show(&path), "it is no piece of a note"));
        }
        self.read_checked(&path, record).await
    }

    /// The error for a slice that no file holds.
    pub fn lacks(&self, key: &Key, slice: usize) -> Error {
        let manifest = self.folder.show(&manifest_of(&self.name));
        damaged(&manifest, format_args!("none of its files has slice {slice} of key {key}"))
    }

    /// The start of a file, as far as the manifest has its checksum.
    async fn read_checked(&self, path: &str, record: &FileRecord) -> Result<Bytes> {
        let (file, FileRecord { bytes, checked_bytes, crc32, .. }) =
            (self.folder.show(path), record);
        match self.folder.size(path).await? {
            None => return Err(Error::Checkpoint(format!("{file} is missing"))),
            Some(size) if size != *bytes => {
                return Err(damaged(&file, format_args!("it has {size} bytes, not {bytes}")));
            }
            Some(_) => {}
        }
        let start = 0..*checked_bytes.min(bytes);
        let start = self.folder.read_ranges(path, &[start]).await?.pop().unwrap_or_default();
        match crc32fast::hash(&start) == *crc32 {
            true => Ok(start),
            false => Err(damaged(&file, "its checksum is wrong")),
        }
    }

    fn subfolder(&self) -> String {
        format!("{}/{}", self.name, self.manifest.draft())
    }
}

/// Reads a note of [`NoteKind::Rounds`].
pub fn decode_rounds(note: &[u8]) -> Result<Vec<(Key, u64)>> {
    serde_json::from_slice(note).map_err(|error| damaged("the checkpoint's list of rounds", error))
}

/// The number by which users know the version that has these rounds.
pub fn step_of<'a>(rounds: impl Iterator<Item = (&'a Key, &'a u64)>) -> u64 {
    let counts =
        rounds.filter(|(_, round)| **round > 0).map(|(key, &round)| (key.is_clock(), round));
    counts.max().map_or(0, |(_, round)| round)
}
