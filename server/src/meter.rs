//! What a shard measures of its rounds.

use std::time::{Duration, Instant};

use gradmill_proto::figures::Rounds;

/// Counts a shard's rounds, their durations, and the time spent waiting for each worker.
#[derive(Debug)]
pub(crate) struct Meter {
    pub(crate) rounds: Rounds,
    /// By rank, the time up to which waiting for that worker has been counted. Many buckets wait
    /// for a worker at once, and that time must count only once.
    counted_until: Vec<Instant>,
    /// Whether any round or step of a user's key has been committed. Until then, collectives are
    /// counted in place of steps.
    has_seen_keys: bool,
}

impl Meter {
    pub(crate) fn new(workers: usize, now: Instant) -> Self {
        let rounds = Rounds { awaited: vec![Duration::ZERO; workers], ..Rounds::default() };
        Self { rounds, counted_until: vec![now; workers], has_seen_keys: false }
    }

    /// Records that another worker has waited for worker `rank` from `since` until `now`.
    pub(crate) fn awaited(&mut self, rank: u32, since: Instant, now: Instant) {
        let counted_until = std::mem::replace(&mut self.counted_until[rank as usize], now);
        self.rounds.awaited[rank as usize] += now - since.max(counted_until);
    }

    /// Counts a bucket's round. `last` is the shard's count as of that bucket's previous round. The
    /// count rises only if the bucket has already been counted at the present value, so a step that
    /// updates many keys counts once.
    pub(crate) fn committed(&mut self, last: &mut u64, is_collective: bool) {
        self.has_seen_keys |= !is_collective;
        // A step may have several collectives, so they no longer count once keys do.
        if is_collective && self.has_seen_keys {
            return;
        }
        self.rounds.count = self.rounds.count.max(*last + 1);
        *last = self.rounds.count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_waits_and_the_keys_of_a_step_count_once() {
        let start = Instant::now();
        let mut meter = Meter::new(2, start);
        let at = |seconds| start + Duration::from_secs(seconds);
        for (since, now) in [(1, 3), (2, 4), (1, 4), (9, 10)] {
            meter.awaited(1, at(since), at(now));
        }
        assert_eq!(meter.rounds.awaited, [Duration::ZERO, Duration::from_secs(4)]);

        let mut buckets = [0; 3];
        for bucket in [0, 1, 1, 0, 0, 1, 2, 2] {
            meter.committed(&mut buckets[bucket], false);
        }
        meter.committed(&mut 4, true);
        assert_eq!(meter.rounds.count, 4);
    }
}
