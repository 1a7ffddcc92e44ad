//! What a shard keeps so that readers can still read a version after training has moved on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_proto::data::{BucketId, KeyId, Peer};
use gradmill_proto::version::Cut;

use crate::budget::Charge;
use crate::read_point::ReadPoint;

/// The most holds that a shard has at once.
const MAX_HOLDS: usize = 1024;

/// Until a hold is settled, its cut is not known, so it keeps the state before each change of a
/// bucket. It keeps `FEW_CHANGES` states for each bucket, or up to `MANY_CHANGES` while the hold
/// has kept less than `SMALL_BYTES` in all. If shards were further apart than that, the reader must
/// try again.
const FEW_CHANGES: usize = 3;
const MANY_CHANGES: usize = 64;
const SMALL_BYTES: usize = 16 << 20;

const UNKNOWN: &str = "a shard has moved, or its server or its connection was lost";
const OUTRUN: &str = "training has moved on too fast for the shards to agree on a version";

/// Identifies one change of a bucket in the same way on all shards.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Revision {
    Step {
        clock: KeyId,
        attempt: u64,
    },
    Round {
        key: KeyId,
        number: u64,
    },
    /// A change that no other shard has to agree on, such as an asynchronous push.
    Local,
}

/// The state of one key in one bucket, before some change.
#[derive(Debug, Clone)]
pub(crate) enum KeptState {
    Value { bytes: Bytes, _charge: Arc<Charge> },
    Rows(ReadPoint),
}

/// What one shard keeps of a version for a reader.
///
/// Invariant: a settled hold has at most one entry for each key and bucket, and that entry's change
/// is past the hold's cut.
#[derive(Debug)]
pub(crate) struct Hold {
    owner: Peer,
    /// Orders the holds of a shard by their age.
    serial: u64,
    /// The keys that will be read, ascending. An empty list stands for all keys.
    keys: Vec<KeyId>,
    pub(crate) cut: Cut,
    /// Whether the reader has sent the final cut.
    is_settled: bool,
    /// For each key and bucket, the changes since the hold began, each with the state before it.
    /// The state is `None` at the change where the hold reached its limit and stopped keeping them.
    changes: BTreeMap<BucketId, Vec<(Revision, Option<KeptState>)>>,
    kept_bytes: usize,
}

/// All the holds of one shard, by their ids.
#[derive(Debug, Default)]
pub(crate) struct Holds {
    open: BTreeMap<u64, Hold>,
    /// The holds that the shard has ended before their release, each with its owner and the reason.
    ended: BTreeMap<u64, (Peer, String)>,
    serial: u64,
}

impl Revision {
    /// Whether this change belongs to the version that `cut` describes.
    fn is_within(self, cut: &Cut) -> bool {
        match self {
            Self::Step { clock, attempt } => cut.attempts.get(&clock) > Some(&attempt),
            Self::Round { key, number } => cut.rounds.get(&key) > Some(&number),
            Self::Local => false,
        }
    }
}

impl Holds {
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Opens a hold at `cut`, which is how far the shard has come. It does nothing if the id is
    /// already known.
    pub(crate) fn begin(&mut self, id: u64, owner: Peer, keys: Vec<KeyId>, cut: Cut) {
        if self.open.contains_key(&id) || self.ended.contains_key(&id) {
            return;
        }
        self.serial += 1;
        let serial = self.serial;
        let changes = BTreeMap::new();
        let hold = Hold { owner, serial, keys, cut, is_settled: false, changes, kept_bytes: 0 };
        self.open.insert(id, hold);
        if self.open.len() > MAX_HOLDS {
            self.end_oldest(|_| true, &format!("a shard keeps at most {MAX_HOLDS} snapshots"));
        }
    }

    /// Returns an open hold. `Err` says why there is none with this id.
    pub(crate) fn get(&self, id: u64) -> Result<&Hold, String> {
        let reason = || self.ended.get(&id).map_or(UNKNOWN.into(), |(_, reason)| reason.clone());
        self.open.get(&id).ok_or_else(reason)
    }

    /// Moves a hold to its final cut, and drops the states that were kept for other cuts.
    pub(crate) fn settle(&mut self, id: u64, cut: &Cut) {
        let Some(hold) = self.open.get_mut(&id).filter(|hold| !hold.is_settled) else { return };
        hold.cut.merge(cut);
        hold.is_settled = true;
        let mut is_outrun = false;
        for changes in hold.changes.values_mut() {
            let first = first_past(changes, &hold.cut);
            is_outrun |= first.is_err();
            *changes = Vec::from_iter(first.ok().flatten().cloned());
        }
        if is_outrun {
            self.end(id, OUTRUN);
        }
    }

    pub(crate) fn release(&mut self, id: u64) {
        self.open.remove(&id);
        self.ended.remove(&id);
    }

    pub(crate) fn release_all_of(&mut self, peer: Peer) {
        self.open.retain(|_, hold| hold.owner != peer);
        self.ended.retain(|_, (owner, _)| *owner != peer);
    }

    pub(crate) fn end_all(&mut self, reason: &str) {
        for id in Vec::from_iter(self.open.keys().copied()) {
            self.end(id, reason);
        }
    }

    /// Ends the oldest hold that keeps any state, and returns whether there was one.
    pub(crate) fn free_memory(&mut self, reason: &str) -> bool {
        self.end_oldest(|hold| hold.changes.values().any(|each| !each.is_empty()), reason)
    }

    /// Call this before one key of a bucket changes. `keep` returns the key's present state, and is
    /// called for each hold that needs it.
    pub(crate) fn before_change(
        &mut self,
        bucket_id: BucketId,
        revision: Revision,
        mut keep: impl FnMut() -> KeptState,
    ) {
        for hold in self.open.values_mut().filter(|hold| hold.covers(bucket_id.key)) {
            let changes = hold.changes.entry(bucket_id).or_default();
            let may_keep = changes.len() < FEW_CHANGES
                || (changes.len() < MANY_CHANGES && hold.kept_bytes < SMALL_BYTES);
            match changes.last() {
                _ if hold.is_settled && revision.is_within(&hold.cut) => changes.clear(),
                Some(_) if hold.is_settled => {}
                Some((_, None)) => {}
                // No cut can fall between two local changes.
                Some((Revision::Local, _)) if revision == Revision::Local => {}
                _ => {
                    let kept = may_keep.then(&mut keep);
                    if let Some(KeptState::Value { bytes, .. }) = &kept {
                        hold.kept_bytes += bytes.len();
                    }
                    changes.push((revision, kept));
                }
            }
        }
    }

    fn end_oldest(&mut self, is_eligible: impl Fn(&Hold) -> bool, reason: &str) -> bool {
        let eligible = self.open.iter().filter(|(_, hold)| is_eligible(hold));
        let oldest = eligible.min_by_key(|(_, hold)| hold.serial).map(|(&id, _)| id);
        let Some(id) = oldest else { return false };
        self.end(id, reason);
        true
    }

    fn end(&mut self, id: u64, reason: &str) {
        if let Some(hold) = self.open.remove(&id) {
            self.ended.insert(id, (hold.owner, reason.into()));
        }
    }
}

impl Hold {
    fn covers(&self, key: KeyId) -> bool {
        self.keys.is_empty() || self.keys.binary_search(&key).is_ok()
    }

    /// Returns the kept state of each of `keys` that has changed since the hold's cut, in the
    /// bucket with this `index`. The other keys are still as the version has them.
    pub(crate) fn kept(
        &self,
        keys: Range<KeyId>,
        index: u32,
    ) -> Result<BTreeMap<KeyId, KeptState>, String> {
        let mut found = BTreeMap::new();
        let first = BucketId { key: keys.start, index };
        let last = BucketId { key: keys.end.saturating_sub(1).max(keys.start), index };
        for (bucket_id, changes) in self.changes.range(first..=last) {
            if let Some((_, Some(kept))) = first_past(changes, &self.cut)? {
                found.insert(bucket_id.key, kept.clone());
            }
        }
        Ok(found)
    }
}

/// Returns the first change after `cut`, whose kept state is the state at the cut, or `None` if the
/// present state still is. It fails if the hold had stopped keeping states by then.
fn first_past<'a>(
    changes: &'a [(Revision, Option<KeptState>)],
    cut: &Cut,
) -> Result<Option<&'a (Revision, Option<KeptState>)>, String> {
    let within = changes.iter().rposition(|(revision, _)| revision.is_within(cut));
    let first = changes.get(within.map_or(0, |last| last + 1));
    match first.or(changes.last()) {
        Some((_, None)) => Err(OUTRUN.into()),
        _ => Ok(first),
    }
}
