//! Deltas: when a save may be one, and how a chain of them reads as one checkpoint.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use futures_util::future::try_join;
use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::optim::History;
use gradmill_common::table::ids_in;

use crate::manifest::Link;
use crate::{Author, Folder, Id, Part};

/// A save is a full one, whatever was asked for, once its chain has so many deltas, or once those are so many times
/// as large as the full one that they follow.
pub(crate) const MAX_DELTAS: usize = 128;
const MAX_GROWTH: u64 = 4;

/// A job's latest checkpoint, with all that it needs.
#[derive(Debug, Clone, Default)]
pub struct Chain {
    /// The full checkpoint, and then its deltas. Before the first save there are none.
    pub(crate) links: Vec<Link>,
    full_bytes: u64,
    delta_bytes: u64,
}

/// What the newer checkpoints of a chain have said of one slice or partition.
#[derive(Default)]
pub(crate) struct Newer {
    /// The optimizer and the count of rounds of the newest.
    counts: Option<(Option<History>, u64)>,
    /// The ids that they have written or removed, and those of the checkpoint that is being read.
    superseded: HashSet<u64, foldhash::fast::RandomState>,
    incoming: Vec<u64>,
    /// By number, the sets of candidates that they have changed.
    candidates: BTreeMap<u32, Bytes>,
}

/// By key and slice.
pub(crate) type AllNewer = BTreeMap<(Key, usize), Newer>;

impl Chain {
    /// Whether the next save may be a delta of this.
    pub async fn may_grow(&self, folder: &Folder, author: Author) -> Result<bool> {
        let (Some(full), Some(latest)) = (self.links.first(), self.links.last()) else {
            return Ok(false);
        };
        if self.links.len() > MAX_DELTAS || self.delta_bytes > MAX_GROWTH * self.full_bytes {
            return Ok(false);
        }
        // A script may prune by itself. The commit looks for the other links too, but training waits for this.
        let (full, latest) = (full.manifest(author), latest.manifest(author));
        let (full, latest) = try_join(folder.size(&full), folder.size(&latest)).await?;
        Ok(full.is_some() && latest.is_some())
    }

    /// The checkpoint that the next delta follows.
    pub fn latest(&self) -> Option<Id> {
        self.links.last().map(|link| link.id)
    }

    pub(crate) fn extended(mut self, link: Link, bytes: u64) -> Self {
        *if self.links.is_empty() { &mut self.full_bytes } else { &mut self.delta_bytes } += bytes;
        self.links.push(link);
        self
    }
}

impl Newer {
    /// Takes from a part all that is out of date, and gives it what the newer ones have changed of the rest.
    pub(crate) fn apply_to(&mut self, mut part: Part) -> Part {
        (part.history, part.extras.rounds) =
            *self.counts.get_or_insert((part.history, part.extras.rounds));
        if !self.superseded.is_empty() {
            part.retain_rows(|id| !self.superseded.contains(&id));
        }
        let candidates = std::mem::take(&mut part.extras.candidates);
        let Some(delta) = &mut part.delta else {
            part.extras.candidates = self.patch(candidates);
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

    /// Call between two checkpoints. Within one, an id may be both removed and written anew.
    pub(crate) fn end_link(&mut self) {
        self.superseded.extend(self.incoming.drain(..));
    }

    fn patch(&self, candidates: Bytes) -> Bytes {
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
