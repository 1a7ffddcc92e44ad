//! Deltas: when a save may be a delta, and how a chain of deltas is read as one checkpoint.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use futures_util::future::try_join;
use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::optim::History;
use gradmill_common::table::ids_in;

use crate::manifest::{Link, MAX_DELTAS};
use crate::{Author, Folder, Id, SavedPart};

/// The next save is a full one once the deltas together are more than this many times as large as
/// the full checkpoint that they follow.
const MAX_GROWTH: u64 = 4;

/// A job's latest checkpoint, with all the earlier checkpoints that it needs.
#[derive(Debug, Clone, Default)]
pub struct Chain {
    /// The full checkpoint, and then its deltas. Empty before the first save.
    pub(crate) links: Vec<Link>,
    full_bytes: u64,
    delta_bytes: u64,
}

/// What the newer checkpoints of a chain have changed in one slice or partition. A chain is read
/// from its newest checkpoint backwards, so these changes override what is read next.
#[derive(Default)]
pub(crate) struct NewerChanges {
    /// The optimizer's history and the number of rounds, from the newest checkpoint.
    counts: Option<(Option<History>, u64)>,
    /// The ids that the newer checkpoints have written or removed.
    superseded: HashSet<u64, foldhash::fast::RandomState>,
    /// The ids that the checkpoint which is being read has written or removed.
    incoming: Vec<u64>,
    /// The sets of candidates that the newer checkpoints have changed, by number.
    candidates: BTreeMap<u32, Bytes>,
}

/// The newer changes of each key and slice.
pub(crate) type ChangesBySlice = BTreeMap<(Key, usize), NewerChanges>;

impl Chain {
    /// Whether the next save may be a delta of this chain.
    pub async fn may_grow(&self, folder: &Folder, author: Author) -> Result<bool> {
        let (Some(full), Some(latest)) = (self.links.first(), self.links.last()) else {
            return Ok(false);
        };
        if self.links.len() > MAX_DELTAS || self.delta_bytes > MAX_GROWTH * self.full_bytes {
            return Ok(false);
        }
        // A script may have removed checkpoints by itself. Training waits for this check, so it
        // covers only the two ends of the chain. The commit checks all links.
        let full = full.manifest(author);
        let latest = latest.manifest(author);
        let (full, latest) = try_join(folder.size(&full), folder.size(&latest)).await?;
        Ok(full.is_some() && latest.is_some())
    }

    /// Returns the id of the checkpoint that the next delta follows.
    pub fn latest(&self) -> Option<Id> {
        self.links.last().map(|link| link.id)
    }

    /// Returns the chain with one more checkpoint, whose files have this many `bytes`.
    pub(crate) fn extended(mut self, link: Link, bytes: u64) -> Self {
        if self.links.is_empty() {
            self.full_bytes += bytes;
        } else {
            self.delta_bytes += bytes;
        }
        self.links.push(link);
        self
    }
}

impl NewerChanges {
    /// Removes the rows that newer checkpoints have superseded from `part`, and gives it their
    /// counts and candidates. If `part` is itself of a delta, this also records its changes.
    pub(crate) fn apply_to(&mut self, mut part: SavedPart) -> SavedPart {
        let (history, rounds) = *self.counts.get_or_insert((part.history, part.extras.rounds));
        part.history = history;
        part.extras.rounds = rounds;
        if !self.superseded.is_empty() {
            part.retain_rows(|id| !self.superseded.contains(&id));
        }
        let candidates = std::mem::take(&mut part.extras.candidates);
        let Some(delta) = &mut part.delta else {
            part.extras.candidates = self.patch_candidates(candidates);
            return part;
        };
        let mut removed = ids_in(&delta.removed);
        removed.retain(|id| !self.superseded.contains(id));
        delta.removed = removed.iter().flat_map(|id| id.to_le_bytes()).collect();
        self.incoming.extend(removed.into_iter().chain(ids_in(&part.ids)));

        let numbers = std::mem::take(&mut delta.candidate_sets);
        let numbers = numbers.as_chunks().0;
        let size = candidates.len().checked_div(numbers.len()).unwrap_or(0);
        for (&number, set) in numbers.iter().zip(candidates.chunks(size.max(1))) {
            self.candidates.entry(u32::from_le_bytes(number)).or_insert(candidates.slice_ref(set));
        }
        part
    }

    /// Makes the ids of the checkpoint that has just been read supersede those of older ones. This
    /// must wait for the end of the checkpoint, within which an id may be both removed and written
    /// anew.
    pub(crate) fn finish_checkpoint(&mut self) {
        self.superseded.extend(self.incoming.drain(..));
    }

    /// Overwrites the sets that newer checkpoints have changed in a partition's full list of
    /// candidates.
    fn patch_candidates(&self, candidates: Bytes) -> Bytes {
        let mut all = Vec::from(candidates);
        for (&number, set) in &self.candidates {
            let start = number as usize * set.len();
            if let Some(place) = all.get_mut(start..start + set.len()) {
                place.copy_from_slice(set);
            }
        }
        all.into()
    }
}
