//! Which ids get a row in a change, and which rows go after it.
//!
//! The primary decides and tells its backup, which could not: it has other memory and another clock, and while
//! it is being copied it lacks rows.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use gradmill_common::Result;
use gradmill_common::storage::hints::LOOKAHEAD;
use gradmill_common::table::{Expiry, PARTITIONS, Retention, partition_of};

use super::rows::Slot;
use super::sum::Total;
use super::weights::Weights;
use crate::work::Turnover;

/// A stamp is the table's clock, with so many low bits that order the changes at one reading of it.
const ORDER_BITS: u32 = 16;

/// A clock counts rounds or the milliseconds since 1970, and only the second comes to this.
const LEAST_MILLISECONDS: u64 = 1 << 40;

/// In one round, a partition drops at most so many expired rows more than twice those that were pushed. The
/// rest wait, so that rows which came all at once do not stall a round when they go.
const SPARE_EXPIRIES: usize = 1024;

/// Where the turnovers of some changes come from.
pub(super) enum Authority<'a> {
    /// This is the primary, which adds each that it has decided.
    Own(Vec<Turnover>),
    /// The primary has sent them. It sends none if every id simply gets a row.
    Primary(&'a mut VecDeque<Turnover>),
}

/// What writes some rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Push,
    /// `set_rows`, which needs no admission and is no round.
    Set,
}

impl Authority<'_> {
    /// How many new rows were left out for lack of memory.
    pub(super) fn refused(&self) -> u64 {
        let Self::Own(decided) = self else { return 0 };
        decided.iter().map(|turnover| turnover.refused).sum()
    }

    /// What a backup must have before it repeats the changes.
    pub(super) fn for_backup(self, retention: &Retention) -> Vec<Turnover> {
        let is_needed = self.refused() > 0 || *retention != Retention::default();
        match self {
            Self::Own(decided) if is_needed => decided,
            _ => Vec::new(),
        }
    }
}

impl Weights {
    /// Makes one change of the rows that a sum has. `write` gets each one's slot, unless it has none.
    /// If this fails, which it can only on a backup, it has changed nothing.
    pub(super) fn change_rows(
        &mut self,
        total: &Total,
        cause: Cause,
        authority: &mut Authority<'_>,
        write: impl FnOnce(&mut Self, &[Option<Slot>]) -> Result<()>,
    ) -> Result<()> {
        let (ids, mut slots) = (&total.ids[..], total.slots_in(&self.rows));
        let missing = Vec::from_iter(
            ids.iter().zip(&slots).filter(|(_, slot)| slot.is_none()).map(|(&id, _)| id),
        );
        let mut turnover = match authority {
            Authority::Own(_) => self.admit(&missing, cause),
            Authority::Primary(sent) => sent.pop_front().unwrap_or_default(),
        };
        let mut left_out = turnover.left_out.iter().peekable();
        let is_admitted =
            Vec::from_iter(missing.iter().map(|id| left_out.next_if_eq(&id).is_none()));
        self.rows.reserve(is_admitted.iter().filter(|&&is_admitted| is_admitted).count())?;

        self.rounds += u64::from(cause == Cause::Push);
        self.version += 1;
        if let Authority::Own(_) = authority {
            turnover.stamp = self.now().max(self.latest_stamp.saturating_add(1));
        }
        self.latest_stamp = self.latest_stamp.max(turnover.stamp);
        self.rows.layers.begin_change();
        self.rows.before_writes(ids, &slots);
        self.seat(ids, &mut slots, is_admitted, turnover.stamp);
        write(self, &slots)?;
        match authority {
            Authority::Own(decided) => {
                turnover.evicted = self.evict(ids, cause);
                decided.push(turnover);
            }
            Authority::Primary(_) => drop(self.rows.remove_all(&turnover.evicted)),
        }
        self.end_change(ids.len());
        Ok(())
    }

    /// An id that is deleted starts over, as a candidate too.
    pub(super) fn delete(&mut self, ids: &[u64]) {
        self.rows.layers.begin_change();
        self.rows.remove_all(ids);
        ids.iter().for_each(|&id| self.candidates.forget(id));
        self.version += 1;
        self.end_change(0);
    }

    /// Takes the memory for the rows that a step would add, and returns how many of them do not fit.
    pub(super) fn reserve_for(&mut self, pushed: &[u64], set: &[u64]) -> u64 {
        // Looking them up is only worth its time on a server that is nearly full.
        let most = pushed.len() + set.len();
        let room = self.rows.reserve_up_to(most);
        if room == most {
            return 0;
        }
        let due = pushed.iter().filter(|&&id| self.candidates.is_due(id));
        let mut ids = Vec::from_iter(due.chain(set).copied());
        ids.sort_unstable();
        ids.dedup();
        self.rows.find_all(&ids).iter().filter(|slot| slot.is_none()).count().saturating_sub(room)
            as u64
    }

    /// The stamp for a row from a checkpoint. One with none, or by the other kind of clock, counts as new.
    pub(super) fn adopt_stamp(&self, saved: Option<u64>, now: u64) -> u64 {
        let is_time = |stamp: u64| stamp >> ORDER_BITS >= LEAST_MILLISECONDS;
        saved.filter(|&stamp| is_time(stamp) == is_time(now)).unwrap_or(now)
    }

    /// The least stamp that a change could have now.
    pub(super) fn now(&self) -> u64 {
        let clock = match self.retention.expire_after {
            Some(Expiry::Time(_)) => UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            _ => self.rounds,
        };
        clock.saturating_mul(1 << ORDER_BITS)
    }

    /// Decides about the ids that have no row, and takes the memory for those that get one.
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
            match is_due && room > 0 {
                true => room -= 1,
                false => turnover.left_out.push(id),
            }
        }
        turnover
    }

    /// Makes the rows the newest, and adds those that are admitted. `is_admitted` is for each that has no slot.
    fn seat(
        &mut self,
        ids: &[u64],
        slots: &mut [Option<Slot>],
        is_admitted: Vec<bool>,
        stamp: u64,
    ) {
        let (mut is_admitted, mut initial) = (is_admitted.into_iter(), self.scratch(0, 1));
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
                    let slot = *slots[index].insert(self.rows.insert(id, stamp));
                    self.initial.fill(id, initial);
                    self.format.store(initial, None, self.rows.row_mut(slot));
                }
                None => self.candidates.count(id),
            }
        }
    }

    /// Drops the rows that are over a cap or have expired, after a change of these `ids`. Returns theirs.
    fn evict(&mut self, ids: &[u64], cause: Cause) -> Vec<u64> {
        if !self.retention.keeps_ages() {
            return Vec::new();
        }
        self.rows.sort_by_age();
        let mut allowed = [SPARE_EXPIRIES; PARTITIONS];
        ids.iter().for_each(|&id| allowed[partition_of(id)] += 2);
        let lifetime = match self.retention.expire_after.filter(|_| cause == Cause::Push) {
            Some(Expiry::Rounds(rounds)) => rounds,
            Some(Expiry::Time(time)) => time.as_millis().try_into().unwrap_or(u64::MAX),
            None => u64::MAX,
        };
        let (clock, mut evicted) = (self.now() >> ORDER_BITS, Vec::new());
        for partition in self.partitions.clone() {
            let (cap, most) =
                (self.retention.cap_of(partition), evicted.len() + allowed[partition]);
            while let Some(ages) = self.rows.ages()
                && let Some((slot, rows)) = ages.oldest(partition)
                && (rows > cap
                    || (clock.saturating_sub(ages.stamp(slot) >> ORDER_BITS) >= lifetime
                        && evicted.len() < most))
            {
                evicted.push(self.rows.id(slot));
                self.rows.remove(slot);
            }
        }
        self.counts.evicted += evicted.len() as u64;
        evicted
    }

    /// Gives back memory, but keeps enough that the next change of this size takes no new pages.
    fn end_change(&mut self, changed: usize) {
        self.rows.shrink(2 * changed + self.rows.len() / 32);
        self.rows.layers.end_change();
        self.rows.capture.take_if(|capture| capture.is_too_large());
    }
}
