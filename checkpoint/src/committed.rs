//! Reads a committed checkpoint, and checks everything that it reads.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradmill_common::key::{Key, KeySpec, MAX_COMMAND_BYTES};
use gradmill_common::{Error, Result};

use crate::chain::ChangesBySlice;
use crate::folder::PARALLEL_REQUESTS;
use crate::id::DraftId;
use crate::manifest::{FileRecord, Link, Origin, manifest_path};
use crate::parts::PartFile;
use crate::{Folder, Id, Manifest, Name, NoteKind, Progress, SavedPart, damaged};

/// A checkpoint whose manifest has been read.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) folder: Folder,
    /// The name under which the checkpoint was found.
    pub name: Name,
    /// What the checkpoint holds.
    pub manifest: Manifest,
    /// Whether the checkpoint was copied, linked or renamed to where it is, rather than saved
    /// there.
    pub is_copy: bool,
}

impl Checkpoint {
    /// Returns the id of the save, which differs from that of any other, even under the same name.
    pub fn id(&self) -> Id {
        self.manifest.id
    }

    /// Returns who has saved the checkpoint here. It is `None` for a copy and for format 1, so that
    /// no run owns those.
    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.manifest.origin.as_ref().filter(|_| !self.is_copy)
    }

    /// Whether this is a delta whose chain includes the checkpoint with the id `base`.
    pub fn follows(&self, base: Id) -> bool {
        self.manifest.bases.iter().any(|each| each.id == base)
    }

    /// Whether the two checkpoints were saved by one job, or by jobs that have resumed from each
    /// other.
    pub fn shares_run_with(&self, other: &Self) -> bool {
        let run = |checkpoint: &Self| checkpoint.origin().map(|origin| origin.author.run);
        run(self).is_some() && run(self) == run(other)
    }

    /// Reads the parts for which `wanted` returns a spec, and no others. It passes each part to
    /// `take`, with the name of its file.
    ///
    /// For a delta, this reads the whole chain from the newest checkpoint backwards, and leaves out
    /// what a newer checkpoint has replaced. So `take` sees each slice and each row once. If
    /// `after` is given, the read stops before that base.
    pub async fn read_parts<'a>(
        &self,
        after: Option<Id>,
        progress: &Progress,
        wanted: impl Fn(&Key, usize) -> Option<&'a KeySpec>,
        mut take: impl FnMut(SavedPart, &str) -> Result<()>,
    ) -> Result<()> {
        let mut chain = vec![(self.subfolder(), self.manifest.contents.files.clone())];
        let bases = self.manifest.bases.iter().rev().take_while(|base| Some(base.id) != after);
        let bases = Vec::from_iter(bases.map(|base| self.read_base(base)));
        let bases: Vec<_> = stream::iter(bases).buffered(PARALLEL_REQUESTS).try_collect().await?;
        chain.extend(bases);
        let sizes = chain.iter().flat_map(|(_, files)| files).map(|file| file.bytes);
        progress.add_to_total(sizes.fold(0, u64::saturating_add));

        let mut newer = ChangesBySlice::new();
        // The slices and partitions that a newer checkpoint has in full. Older ones skip these.
        let mut whole = BTreeSet::<(Key, usize)>::new();
        for (subfolder, files) in &chain {
            let is_needed =
                |key: &Key, slice| whole.is_empty() || !whole.contains(&(key.clone(), slice));
            let wanted = |key: &Key, slice| wanted(key, slice).filter(|_| is_needed(key, slice));
            let reads =
                Vec::from_iter(files.iter().map(|file| self.read_file(subfolder, file, &wanted)));
            let mut reads = stream::iter(reads).buffered(PARALLEL_REQUESTS);
            let mut found_whole = Vec::new();
            for record in files {
                let file = self.folder.full_path(&format!("{subfolder}/{}", record.name));
                for mut part in reads.try_next().await?.unwrap_or_default() {
                    if !self.manifest.bases.is_empty() {
                        let slice_id = (part.key.clone(), part.slice);
                        if part.delta.is_none() {
                            found_whole.push(slice_id.clone());
                        }
                        part = newer.entry(slice_id).or_default().apply_to(part);
                    }
                    take(part, &file)?;
                }
                progress.advance(record.bytes);
            }
            drop(reads);
            whole.extend(found_whole);
            for changes in newer.values_mut() {
                changes.finish_checkpoint();
            }
        }
        Ok(())
    }

    /// Returns the subfolder of a base, and the records of its files.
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
                self.folder.full_path(&file)
            ))),
        }
    }

    /// Reads the wanted parts of one file.
    async fn read_file<'a>(
        &self,
        subfolder: &str,
        record: &FileRecord,
        wanted: &impl Fn(&Key, usize) -> Option<&'a KeySpec>,
    ) -> Result<Vec<SavedPart>> {
        let path = format!("{subfolder}/{}", record.name);
        let header = self.read_checked(&path, record).await?;
        let file = PartFile::decode(self.folder.full_path(&path), &header, record.bytes)?;
        let parts = file.slices().enumerate();
        let parts = Vec::from_iter(
            parts.filter_map(|(number, (key, slice))| Some((number, wanted(key, slice)?))),
        );
        let ranges = Vec::from_iter(parts.iter().flat_map(|&(number, _)| file.ranges(number)));
        let read = self.folder.read_ranges(&path, &ranges).await?;
        let parts = parts.into_iter().zip(read.as_chunks().0);
        parts.map(|((number, spec), tensors)| file.part(number, spec, tensors.clone())).collect()
    }

    /// Returns the step that the job had reached or, if it took no steps, the largest number of
    /// rounds of any key.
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

    /// Reads a piece of a worker's note. If that worker has no note of this kind, the lowest rank's
    /// note is read instead, except for residuals. A piece past the end is empty.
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
            return Err(damaged(&self.folder.full_path(&path), "it is no piece of a note"));
        }
        self.read_checked(&path, record).await
    }

    /// Returns the error for a slice that no file holds.
    pub fn missing_slice_error(&self, key: &Key, slice: usize) -> Error {
        let manifest = self.folder.full_path(&manifest_path(&self.name));
        damaged(&manifest, format_args!("none of its files has slice {slice} of key {key}"))
    }

    /// Checks a file's size, and then reads and checks the start of the file, as far as the
    /// manifest's checksum covers it.
    async fn read_checked(&self, path: &str, record: &FileRecord) -> Result<Bytes> {
        let file = self.folder.full_path(path);
        let FileRecord { bytes, checked_bytes, crc32, .. } = record;
        match self.folder.size(path).await? {
            None => return Err(Error::Checkpoint(format!("{file} is missing"))),
            Some(size) if size != *bytes => {
                return Err(damaged(&file, format_args!("it has {size} bytes, not {bytes}")));
            }
            Some(_) => {}
        }
        let start = 0..*checked_bytes.min(bytes);
        let start = self.folder.read_ranges(path, &[start]).await?.pop().unwrap_or_default();
        if crc32fast::hash(&start) != *crc32 {
            return Err(damaged(&file, "its checksum is wrong"));
        }
        Ok(start)
    }

    fn subfolder(&self) -> String {
        format!("{}/{}", self.name, self.manifest.draft())
    }
}

/// Decodes a note of [`NoteKind::Rounds`].
pub fn decode_rounds(note: &[u8]) -> Result<Vec<(Key, u64)>> {
    serde_json::from_slice(note).map_err(|error| damaged("the checkpoint's list of rounds", error))
}

/// Returns the number by which users know the version that has these rounds. That is the largest
/// count of any series' clock or, if no series has had a step, of any key.
pub fn step_of<'a>(rounds: impl Iterator<Item = (&'a Key, &'a u64)>) -> u64 {
    let counts =
        rounds.filter(|(_, round)| **round > 0).map(|(key, &round)| (key.is_clock(), round));
    counts.max().map_or(0, |(_, round)| round)
}
