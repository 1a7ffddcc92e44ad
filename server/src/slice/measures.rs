//! What a slice tells its share's [`Meter`](crate::meter::Meter).

use gradmill_common::key::Mode;

use super::{Closed, Slice, Surroundings};

impl Slice {
    /// Before a push of worker `rank` is accepted.
    pub(super) fn measure_push(&mut self, rank: u32, round: u64, around: &mut Surroundings) {
        let own = &self.seats[rank as usize];
        let waited_since = match self.spec.mode {
            Mode::Stale(bound) => {
                let ahead = self
                    .seats
                    .iter()
                    .filter(|seat| seat.committed.saturating_sub(bound) > own.committed);
                let pulls = ahead.filter_map(|seat| seat.asked).filter(|asked| asked.wants_value);
                pulls.map(|asked| asked.since).min()
            }
            _ => self.open.opened_at.filter(|_| round >= self.open.number),
        };
        waited_since.into_iter().for_each(|since| around.meter.awaited(rank, since, around.now));
        if let Some(read_at) = own.read_at.filter(|_| !self.spec.mode.has_rounds()) {
            around.meter.rounds.staleness.add(self.updates + self.closed.len() as u64 - read_at);
        }
    }

    /// Before the open round closes without some of its workers.
    pub(super) fn measure_quorum(&self, around: &mut Surroundings) {
        let missing = self
            .expected(around)
            .filter(|&rank| self.seats[rank as usize].pushed <= self.open.number);
        for rank in Vec::from_iter(missing) {
            around.meter.awaited(rank, self.open.opened_at.unwrap_or(around.now), around.now);
        }
    }

    pub(super) fn measure_commit(&mut self, closed: &Closed, around: &mut Surroundings) {
        let Surroundings { meter, now, .. } = around;
        self.updates += 1;
        meter.rounds.time.add_time(*now - closed.opened_at);
        meter.rounds.update_time.add_time(*now - closed.closed_at);
        meter.committed(&mut self.counted_as, self.spec.key.is_transient());
    }

    /// The host memory of its weights and state.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.store.booked_bytes() as u64
    }
}
