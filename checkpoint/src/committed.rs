//! Reads a checkpoint that has its manifest, and checks all that it reads.

use bytes::Bytes;
use futures_util::future::try_join_all;
use gradmill_common::key::{Key, KeySpec, MAX_COMMAND_BYTES};
use gradmill_common::{Error, Result};

use crate::folder::PARALLEL_REQUESTS;
use crate::listing::manifest_of;
use crate::manifest::{FileRecord, Origin};
use crate::parts::PartFile;
use crate::{Folder, Id, Manifest, Name, NoteKind, Part, damaged};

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

    /// Hands each part for which `wanted` gives a key to `take`, with the name of its file. It reads
    /// only those, a few files at a time.
    pub async fn read_parts<'a>(
        &self,
        wanted: impl Fn(&Key, usize) -> Option<&'a KeySpec>,
        mut take: impl FnMut(Part, &str) -> Result<()>,
    ) -> Result<()> {
        for records in self.manifest.contents.files.chunks(PARALLEL_REQUESTS) {
            let reads =
                Vec::from_iter(records.iter().map(|record| self.read_file(record, &wanted)));
            for (record, parts) in records.iter().zip(try_join_all(reads).await?) {
                let file = self.folder.show(&self.path(record));
                parts.into_iter().try_for_each(|part| take(part, &file))?;
            }
        }
        Ok(())
    }

    async fn read_file<'a>(
        &self,
        record: &FileRecord,
        wanted: &impl Fn(&Key, usize) -> Option<&'a KeySpec>,
    ) -> Result<Vec<Part>> {
        let (path, header) = (self.path(record), self.read_checked(record).await?);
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

    /// A piece of a worker's note, or of the lowest rank's if it has none. Past the end it is empty.
    pub async fn read_note(&self, kind: NoteKind, rank: u32, piece: usize) -> Result<Bytes> {
        let by_rank = self.manifest.contents.notes.get(&kind);
        let pieces = by_rank.and_then(|notes| notes.get(&rank).or(notes.values().next()));
        match pieces.and_then(|pieces| pieces.get(piece)) {
            Some(record)
                if record.checked_bytes != record.bytes
                    || record.bytes > MAX_COMMAND_BYTES as u64 =>
            {
                Err(damaged(&self.folder.show(&self.path(record)), "it is no piece of a note"))
            }
            Some(record) => self.read_checked(record).await,
            None => Ok(Bytes::new()),
        }
    }

    /// The error for a slice that no file holds.
    pub fn lacks(&self, key: &Key, slice: usize) -> Error {
        let manifest = self.folder.show(&manifest_of(&self.name));
        damaged(&manifest, format_args!("none of its files has slice {slice} of key {key}"))
    }

    /// The start of a file, as far as the manifest has its checksum.
    async fn read_checked(&self, record: &FileRecord) -> Result<Bytes> {
        let (path, FileRecord { bytes, checked_bytes, crc32, .. }) = (self.path(record), record);
        let file = self.folder.show(&path);
        match self.folder.size(&path).await? {
            None => return Err(Error::Checkpoint(format!("{file} is missing"))),
            Some(size) if size != *bytes => {
                return Err(damaged(&file, format_args!("it has {size} bytes, not {bytes}")));
            }
            Some(_) => {}
        }
        let start = 0..*checked_bytes.min(bytes);
        let start = self.folder.read_ranges(&path, &[start]).await?.pop().unwrap_or_default();
        match crc32fast::hash(&start) == *crc32 {
            true => Ok(start),
            false => Err(damaged(&file, "its checksum is wrong")),
        }
    }

    fn path(&self, record: &FileRecord) -> String {
        format!("{}/{}/{}", self.name, self.manifest.draft(), record.name)
    }
}
