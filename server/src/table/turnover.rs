//! Decides a change's turnover: which ids get a row, and which rows are evicted afterwards.
//!
//! The primary decides and tells its backup. The backup could not work out the same answer, because
//! it has other free memory and another clock, and lacks rows while it is being copied.

use std::time::UNIX_EPOCH;

use gradmill_common::Result;
use gradmill_common::storage::hints::LOOKAHEAD;
use gradmill_common::table::{Expiry, PARTITIONS, partition_of};

use super::addressing::Slot;
use super::sum::Total;
use super::turnover_source::{Cause, TurnoverSource};
use super::weights::Weights;
use crate::work::Turnover;

/// A stamp is the table's clock shifted left by this many bits. The low bits order the changes that
/// are made at the same reading of the clock.
const ORDER_BITS: u32 = 16;

/// Tells the two kinds of clock apart. A clock counts either rounds or the milliseconds since 1970,
/// and only the milliseconds reach this value.
const LEAST_MILLISECONDS: u64 = 1 << 40;

/// In one round, a partition drops at most twice as many expired rows as were pushed to it, plus
/// this many. The rest wait, so that rows which arrived all at once do not stall a round when they
/// expire.
const SPARE_EXPIRIES: usize = 1024;

impl Weights {
    /// Makes one change to the rows in `total`: admits new ids, calls `write`, and then evicts.
    /// `write` gets the slot of each id, or `None` for an id that is left out. This can fail only
    /// on a backup, which cannot leave rows out for lack of memory, and then it has changed
    /// nothing.
    pub(super) fn change_rows(
        &mut self,
        total: &Total,
        cause: Cause,
        source: &mut TurnoverSource<'_>,
        write: impl FnOnce(&mut Self, &[Option<Slot>]) -> Result<()>,
    ) -> Result<()> {
        let ids = &total.ids[..];
        let mut slots = total.slots_in(&self.rows);
        let missing = Vec::from_iter(
            ids.iter().zip(&slots).filter(|(_, slot)| slot.is_none()).map(|(&id, _)| id),
        );
        let mut turnover = match source {
            TurnoverSource::Own(_) => self.admit(&missing, cause),
            TurnoverSource::Primary(sent) => sent.pop_front().unwrap_or_default(),
        };
        // `left_out` is in the same order as `missing`, so one pass matches them up.
        let mut left_out = turnover.left_out.iter().peekable();
        let is_admitted =
            Vec::from_iter(missing.iter().map(|id| left_out.next_if_eq(&id).is_none()));
        self.rows.reserve(is_admitted.iter().filter(|&&is_admitted| is_admitted).count())?;

        if cause == Cause::Push {
            self.rounds += 1;
        }
        self.version += 1;
        if let TurnoverSource::Own(_) = source {
            turnover.stamp = self.now().max(self.latest_stamp.saturating_add(1));
        }
        self.latest_stamp = self.latest_stamp.max(turnover.stamp);
        self.rows.layers.begin_change();
        self.rows.before_writes(ids, &slots);
        self.touch_or_insert(ids, &mut slots, is_admitted, turnover.stamp);
        write(self, &slots)?;
        match source {
            TurnoverSource::Own(decided) => {
                turnover.evicted = self.evict(ids, cause);
                decided.push(turnover);
            }
            TurnoverSource::Primary(_) => {
                self.rows.remove_all(&turnover.evicted);
            }
        }
        self.end_change(ids.len());
        Ok(())
    }

    /// Removes the rows of `ids`. Their counts as candidates start over too.
    pub(super) fn delete(&mut self, ids: &[u64]) {
        self.rows.layers.begin_change();
        self.rows.remove_all(ids);
        for &id in ids {
            self.candidates.forget(id);
        }
        self.version += 1;
        self.end_change(0);
    }

    /// Allocates the memory for the rows that a step would add, given the ids that it pushes and
    /// sets. Returns how many of those rows do not fit.
    pub(super) fn reserve_for(&mut self, pushed: &[u64], set: &[u64]) -> u64 {
        // First assume that every id is new. Looking the ids up is only worth its time on a server
        // that is nearly full.
        let most = pushed.len() + set.len();
        let room = self.rows.reserve_up_to(most);
        if room == most {
            return 0;
        }
        let due = pushed.iter().filter(|&&id| self.candidates.is_due(id));
        let mut ids = Vec::from_iter(due.chain(set).copied());
        ids.sort_unstable();
        ids.dedup();
        let new_rows = self.rows.find_all(&ids).iter().filter(|slot| slot.is_none()).count();
        new_rows.saturating_sub(room) as u64
    }

    /// Returns the stamp for a row from a checkpoint or a primary. A row that has no `saved` stamp,
    /// or one from the other kind of clock, counts as new.
    pub(super) fn adopt_stamp(&self, saved: Option<u64>, now: u64) -> u64 {
        let is_time = |stamp: u64| stamp >> ORDER_BITS >= LEAST_MILLISECONDS;
        saved.filter(|&stamp| is_time(stamp) == is_time(now)).unwrap_or(now)
    }

    /// The present reading of the table's clock, as the lowest stamp that a change could get.
    pub(super) fn now(&self) -> u64 {
        let clock = match self.retention.expire_after {
            Some(Expiry::Time(_)) => UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            _ => self.rounds,
        };
        clock.saturating_mul(1 << ORDER_BITS)
    }

    /// Decides which of the `missing` ids get a row, and allocates the memory for those.
    fn admit(&mut self, missing: &[u64], cause: Cause) -> Turnover {
        let is_due = |(index, &id): (usize, &u64)| {
            if let Some(&ahead) = missing.get(index + LOOKAHEAD) {
                self.candidates.prefetch(ahead);
            }
            cause == Cause::Set || self.candidates.is_due(id)
        };
        let are_due = Vec::from_iter(missing.iter().enumerate().map(is_due));
        let wanted = are_due.iter().filter(|&&is_due| is_due).count();
        let mut room = self.rows.reserve_up_to(wanted);
        let mut turnover = Turnover { refused: (wanted - room) as u64, ..Turnover::default() };
        self.counts.admitted += room as u64;
        self.counts.refused += turnover.refused;
        for (&id, is_due) in missing.iter().zip(are_due) {
            if is_due && room > 0 {
                room -= 1;
            } else {
                turnover.left_out.push(id);
            }
        }
        turnover
    }

    /// Gives the existing rows of `ids` the new `stamp`, inserts the admitted ids with their
    /// initial weights, and counts the others as candidates. `is_admitted` has one entry for each
    /// id that has no slot, and `slots` gets those of the new rows.
    fn touch_or_insert(
        &mut self,
        ids: &[u64],
        slots: &mut [Option<Slot>],
        is_admitted: Vec<bool>,
        stamp: u64,
    ) {
        let mut is_admitted = is_admitted.into_iter();
        let mut initial = self.format.scratch(0, 1);
        let initial = &mut bytemuck::cast_slice_mut(&mut initial)[..self.format.wide_bytes];
        for (index, &id) in ids.iter().enumerate() {
            if let (Some(ages), Some(&Some(ahead))) =
                (self.rows.ages(), slots.get(index + LOOKAHEAD))
            {
                ages.prefetch(ahead);
            }
            if let Some(None) = slots.get(index + LOOKAHEAD) {
                self.rows.prefetch_chain(ids[index + LOOKAHEAD]);
            }
            match slots[index] {
                Some(slot) => self.rows.touch(slot, id, stamp),
                None if is_admitted.next() == Some(true) => {
                    self.candidates.forget(id);
                    let slot = self.rows.insert(id, stamp);
                    slots[index] = Some(slot);
                    self.initial.fill(id, initial);
                    self.format.store(initial, None, self.rows.row_mut(slot));
                }
                None => self.candidates.count(id),
            }
        }
    }

    /// After a change of these `ids`, removes the oldest rows of each partition that is over its
    /// cap, and the rows that have expired. Only a push makes rows expire. Returns the ids of the
    /// removed rows.
    fn evict(&mut self, ids: &[u64], cause: Cause) -> Vec<u64> {
        if !self.retention.keeps_ages() {
            return Vec::new();
        }
        self.rows.sort_by_age();
        let mut allowed = [SPARE_EXPIRIES; PARTITIONS];
        for &id in ids {
            allowed[partition_of(id)] += 2;
        }
        let lifetime = match (cause, self.retention.expire_after) {
            (Cause::Push, Some(Expiry::Rounds(rounds))) => rounds,
            (Cause::Push, Some(Expiry::Time(time))) => {
                time.as_millis().try_into().unwrap_or(u64::MAX)
            }
            (Cause::Set, _) | (_, None) => u64::MAX,
        };
        let clock = self.now() >> ORDER_BITS;
        let mut evicted = Vec::new();
        for partition in self.partitions.clone() {
            let cap = self.retention.cap_of(partition);
            let most = evicted.len() + allowed[partition];
            while let Some(ages) = self.rows.ages()
                && let Some((slot, rows)) = ages.oldest(partition)
            {
                let has_expired =
                    || clock.saturating_sub(ages.stamp(slot) >> ORDER_BITS) >= lifetime;
                let must_go = rows > cap || (has_expired() && evicted.len() < most);
                if !must_go {
                    break;
                }
                evicted.push(self.rows.id(slot));
                self.rows.remove(slot);
            }
        }
        self.counts.evicted += evicted.len() as u64;
        evicted
    }

    /// Finishes a change of `changed` rows. Gives back spare memory, but keeps enough that the next
    /// change of this size needs no new pages. Also gives up a capture that has outgrown the
    /// budget, which fails its save.
    fn end_change(&mut self, changed: usize) {
        self.rows.shrink(2 * changed + self.rows.len() / 32);
        self.rows.layers.end_change();
        self.rows.capture.take_if(|capture| capture.is_too_large());
    }
}
