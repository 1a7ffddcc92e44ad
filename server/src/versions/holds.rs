//! What a shard keeps so that readers can still read a version after training has moved on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_proto::data::{BucketId, KeyId, Peer};
use gradmill_proto::version::Cut;

use crate::budget::Charge;
use crate::table::Mark;

/// The most holds that a shard has at once.
const MAX_HOLDS: usize = 1024;

/// Until a hold is settled, it keeps the state before each of a bucket's first few changes, or before more of
/// them while those are small. Shards that were further apart than that make the reader try again.
const FEW_CHANGES: usize = 3;
const MANY_CHANGES: usize = 64;
const SMALL_BYTES: usize = 16 << 20;

const UNKNOWN: &str = "a shard has moved, or its server or its connection was lost";
const OUTRUN: &str = "training has moved on too fast for the shards to agree on a version";

/// One change of a bucket, by the name that it has on all shards.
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
    /// One that no other shard has to agree with, such as an asynchronous push.
    Local,
}

/// The state of one key in one bucket, before some change.
#[derive(Debug, Clone)]
pub(crate) enum Kept {
    Value { bytes: Bytes, _charge: Arc<Charge> },
    Rows(Mark),
}

/// Invariant: a settled hold has at most one entry for each key and bucket, whose change is past its cut.
#[derive(Debug)]
pub(crate) struct Hold {
    owner: Peer,
    /// Orders the holds of a shard by their age.
    serial: u64,
    /// Ascending. With none, it is for all.
    keys: Vec<KeyId>,
    pub(crate) cut: Cut,
    is_settled: bool,
    /// The changes since it began, each with the state before it. That is `None` where it has stopped keeping them.
    changes: BTreeMap<BucketId, Vec<(Revision, Option<Kept>)>>,
    kept_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Holds {
    open: BTreeMap<u64, Hold>,
    /// Those that the shard has ended, with their owners and the reason.
    ended: BTreeMap<u64, (Peer, String)>,
    serial: u64,
}

impl Revision {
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

    /// `cut` is how far the shard has come. It does nothing if the hold is known.
    pub(crate) fn begin(&mut self, id: u64, owner: Peer, keys: Vec<KeyId>, cut: Cut) {
        if self.open.contains_key(&id) || self.ended.contains_key(&id) {
            return;
        }
        self.serial += 1;
        let (serial, changes) = (self.serial, BTreeMap::new());
        let hold = Hold { owner, serial, keys, cut, is_settled: false, changes, kept_bytes: 0 };
        self.open.insert(id, hold);
        if self.open.len() > MAX_HOLDS {
            self.end_oldest(|_| true, &format!("a shard keeps at most {MAX_HOLDS} snapshots"));
        }
    }

    /// `Err` says why there is none.
    pub(crate) fn get(&self, id: u64) -> Result<&Hold, String> {
        let reason = || self.ended.get(&id).map_or(UNKNOWN.into(), |(_, reason)| reason.clone());
        self.open.get(&id).ok_or_else(reason)
    }

    /// Moves the hold to its final cut, and drops what it has kept for any other.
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

    /// Ends the oldest that keeps anything, and returns whether there was one.
    pub(crate) fn free_memory(&mut self, reason: &str) -> bool {
        self.end_oldest(|hold| hold.changes.values().any(|each| !each.is_empty()), reason)
    }

    /// Call before a change of one key in a bucket. `keep` gives its present state, for the holds that need it.
    pub(crate) fn before_change(
        &mut self,
        place: BucketId,
        revision: Revision,
        mut keep: impl FnMut() -> Kept,
    ) {
        for hold in self.open.values_mut().filter(|hold| hold.covers(place.key)) {
            let changes = hold.changes.entry(place).or_default();
            let may_keep = changes.len() < FEW_CHANGES
                || (changes.len() < MANY_CHANGES && hold.kept_bytes < SMALL_BYTES);
            match changes.last() {
                _ if hold.is_settled && revision.is_within(&hold.cut) => changes.clear(),
                Some(_) if hold.is_settled => {}
                Some((_, None)) => {}
                // No cut falls between two of these.
                Some((Revision::Local, _)) if revision == Revision::Local => {}
                _ => {
                    let kept = may_keep.then(&mut keep);
                    if let Some(Kept::Value { bytes, .. }) = &kept {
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
        oldest.inspect(|&id| self.end(id, reason)).is_some()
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

    /// Those of these keys, in the bucket of this `index`, whose present state is not that of the version.
    pub(crate) fn kept(
        &self,
        keys: Range<KeyId>,
        index: u32,
    ) -> Result<BTreeMap<KeyId, Kept>, String> {
        let (mut found, first) = (BTreeMap::new(), BucketId { key: keys.start, index });
        let last = BucketId { key: keys.end.saturating_sub(1).max(keys.start), index };
        for (place, changes) in self.changes.range(first..=last) {
            if let Some((_, Some(kept))) = first_past(changes, &self.cut)? {
                found.insert(place.key, kept.clone());
            }
        }
        Ok(found)
    }
}

/// The change that has replaced the state at `cut`, unless that is still the present one.
fn first_past<'a>(
    changes: &'a [(Revision, Option<Kept>)],
    cut: &Cut,
) -> Result<Option<&'a (Revision, Option<Kept>)>, String> {
    let within = changes.iter().rposition(|(revision, _)| revision.is_within(cut));
    let first = changes.get(within.map_or(0, |last| last + 1));
    match first.or(changes.last()) {
        Some((_, None)) => Err(OUTRUN.into()),
        _ => Ok(first),
    }
}
