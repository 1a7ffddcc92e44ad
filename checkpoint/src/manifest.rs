//! The manifest, which lists all other files of a checkpoint. Putting it in place commits the
//! checkpoint.

use std::collections::BTreeMap;
use std::fmt;

use gradmill_common::dtype::{DType, Layout};
use gradmill_common::key::{Key, KeySpec, Mode, Reduce, SLICE_BYTES};
use gradmill_common::table::{PARTITIONS, TableSpec};
use gradmill_common::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::id::{Author, DraftId, Id};
use crate::{Name, damaged};

/// The format that this release writes. Later releases must go on reading all earlier formats.
const FORMAT: u64 = 3;

/// The limit on a manifest's size, which is room for a million keys with names of 150 bytes.
pub(crate) const MAX_BYTES: u64 = 256 << 20;

/// Once a chain has this many deltas, the next save is a full one, whatever was asked for.
pub(crate) const MAX_DELTAS: usize = 128;

const PARTITION_HASH: &str = "splitmix64";

/// The outer object of a manifest's file.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u64,
    /// The checksum of the text of `checkpoint`.
    crc32: u32,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

/// What a checkpoint holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// Orders the checkpoints of a folder, whatever the clocks say.
    pub sequence: u64,
    /// When the checkpoint was saved, in seconds since the start of 1970, in UTC.
    pub saved_at_seconds: u64,
    /// The random id that each `save` draws.
    pub(crate) id: Id,
    /// `None` in format 1, which does not record the origin.
    pub(crate) origin: Option<Origin>,
    pub(crate) slice_bytes: usize,
    pub(crate) partitions: usize,
    pub(crate) partition_hash: String,
    /// For a delta, the full checkpoint and then the deltas before this one. They all have the same
    /// author as this checkpoint.
    #[serde(default)]
    pub bases: Vec<Link>,
    /// What all servers have written.
    pub contents: Contents,
}

/// One checkpoint of a chain. Its files stay under its name even after that name is pruned or given
/// to another checkpoint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Link {
    /// The name under which it was saved.
    pub name: Name,
    /// The id of its save.
    pub id: Id,
}

/// Where a checkpoint was saved, and by whom.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) folder: Id,
    pub(crate) name: Name,
    #[serde(flatten)]
    pub(crate) author: Author,
    /// The ancestors in the author's [`Run`](crate::Run).
    pub(crate) ancestors: BTreeMap<Id, u64>,
}

/// What some servers have written.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    /// The keys, sorted and without repeats.
    pub keys: Vec<SavedKey>,
    pub(crate) files: Vec<FileRecord>,
    /// The pieces of each note, in order, by kind and rank.
    pub(crate) notes: BTreeMap<NoteKind, BTreeMap<u32, Vec<FileRecord>>>,
}

/// What a worker keeps in a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoteKind {
    /// JSON pairs of each key and the round that its schedule sees next.
    Rounds,
    /// The user's own bytes.
    Extra,
    /// The state of a framework's wrapper. Only the lowest rank has one, unless the workers' states
    /// differ.
    Attachment,
    /// What the worker's compressed pushes have left out. No other rank ever loads these.
    Residuals,
}

/// What a manifest records of one file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    /// How many bytes at the start of the file `crc32` covers. A safetensors header has the
    /// checksums of the rest.
    pub(crate) checked_bytes: u64,
    pub(crate) crc32: u32,
}

/// What a checkpoint records of a key. The type, shape and table must be the same for the key to be
/// loaded. Its mode and reduction need not be, and are not recorded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedKey {
    /// The key's name or number.
    pub key: Key,
    /// The type of its elements.
    pub dtype: DType,
    /// The shape of the tensor or, for a table, of one row.
    pub shape: Vec<usize>,
    /// For a table, how its rows start.
    pub table: Option<TableSpec>,
    /// The 16-bit type in which a table was stored, and to which its initial rows are rounded. The
    /// job that loads the table may use another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<DType>,
}

impl SavedKey {
    /// Returns the record for a key of a job.
    pub fn of(KeySpec { key, layout, table, .. }: &KeySpec) -> Self {
        Self {
            key: key.clone(),
            dtype: layout.dtype(),
            shape: layout.shape().into(),
            table: table.map(TableSpec::saved),
            storage: table.and_then(|table| table.storage),
        }
    }

    /// Whether this key can be loaded into `other`.
    pub fn is_compatible_with(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.table) == (other.dtype, &other.shape, other.table)
    }

    /// Returns a spec for this key. Fails if no such key could exist.
    pub fn spec(&self) -> Result<KeySpec> {
        let layout = Layout::new(&self.shape, self.dtype)?;
        let table = self.table.map(|table| TableSpec { storage: self.storage, ..table });
        let spec = KeySpec::new(self.key.clone(), layout, table, Mode::Sync, Reduce::Sum);
        spec.check(1).map(|()| spec)
    }
}

impl fmt::Display for SavedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(table) = &self.table {
            write!(f, "{table} of rows of ")?;
        }
        write!(f, "{} of shape {:?}", self.dtype, self.shape)
    }
}

impl Contents {
    /// Returns the record of `key`, if there is one.
    pub fn key(&self, key: &Key) -> Option<&SavedKey> {
        self.keys.binary_search_by(|each| each.key.cmp(key)).ok().map(|index| &self.keys[index])
    }

    /// Returns the total size of all files.
    pub fn bytes(&self) -> u64 {
        self.records().fold(0, |total, file| total.saturating_add(file.bytes))
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &FileRecord> {
        self.files.iter().chain(self.notes.values().flat_map(BTreeMap::values).flatten())
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.keys.extend(other.keys);
        self.keys.sort_by(|a, b| a.key.cmp(&b.key));
        self.keys.dedup();
        self.files.extend(other.files);
        self.notes.extend(other.notes);
    }
}

impl Link {
    /// Returns the path of the copy of this checkpoint's manifest that lies with its files.
    pub(crate) fn manifest(&self, author: Author) -> String {
        format!("{}/{}/manifest.json", self.name, DraftId { author: Some(author), save: self.id })
    }
}

impl Manifest {
    pub(crate) fn new(
        sequence: u64,
        id: Id,
        origin: Origin,
        bases: Vec<Link>,
        contents: Contents,
    ) -> Self {
        Self {
            sequence,
            saved_at_seconds: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            id,
            origin: Some(origin),
            slice_bytes: SLICE_BYTES,
            partitions: PARTITIONS,
            partition_hash: PARTITION_HASH.into(),
            bases,
            contents,
        }
    }

    /// Returns the subfolder that holds this checkpoint's files.
    pub(crate) fn draft(&self) -> DraftId {
        DraftId { author: self.origin.as_ref().map(|origin| origin.author), save: self.id }
    }

    /// Returns the subfolders of this checkpoint's bases, and then its own.
    pub(crate) fn drafts(&self) -> impl Iterator<Item = DraftId> {
        let ids = self.bases.iter().map(|base| base.id).chain([self.id]);
        ids.map(|save| DraftId { save, ..self.draft() })
    }

    pub(crate) fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let checkpoint = &*serde_json::value::to_raw_value(self)?;
        let crc32 = crc32fast::hash(checkpoint.get().as_bytes());
        serde_json::to_vec(&Envelope { format: FORMAT, crc32, checkpoint })
    }

    pub(crate) fn decode(file: &str, bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let unreadable = |error| damaged(file, error);
        let Version { format } = serde_json::from_slice(bytes).map_err(unreadable)?;
        if !(1..=FORMAT).contains(&format) {
            return Err(Error::Checkpoint(format!(
                "{file} has format {format}, but this gradmill reads formats 1 to {FORMAT}; \
                 upgrade it"
            )));
        }
        let Envelope { crc32, checkpoint, .. } =
            serde_json::from_slice(bytes).map_err(unreadable)?;
        if crc32 != crc32fast::hash(checkpoint.get().as_bytes()) {
            return Err(damaged(file, "its checksum is wrong"));
        }
        let manifest: Self = serde_json::from_str(checkpoint.get()).map_err(unreadable)?;
        let division = (manifest.slice_bytes, manifest.partitions, &*manifest.partition_hash);
        if division != (SLICE_BYTES, PARTITIONS, PARTITION_HASH) {
            return Err(damaged(file, "its slices or partitions are not those of its format"));
        }
        let max_bases = if manifest.origin.is_some() { MAX_DELTAS } else { 0 };
        if manifest.bases.len() > max_bases {
            return Err(damaged(file, "it has more bases than a checkpoint can"));
        }
        Ok(manifest)
    }
}

/// Returns the path of the manifest of the checkpoint `name`, within its folder.
pub(crate) fn manifest_path(name: &Name) -> String {
    format!("{name}/manifest.json")
}
