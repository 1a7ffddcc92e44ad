//! What a bucket records in its shard's [`Meter`](crate::meter::Meter).

use gradmill_proto::figures::RowCounts;

use super::{Bucket, ClosedRound, Context};

impl Bucket {
    /// Records how stale a push is, and how long the open round has waited for it. Call this before
    /// the push is accepted.
    pub(super) fn measure_push(&mut self, rank: u32, round: u64, context: &mut Context) {
        let own = self.workers.get(rank);
        if let Some(read_at) = own.read_at.filter(|_| !self.spec().mode.has_rounds()) {
            let updates = self.updates + self.closed.len() as u64;
            context.meter.rounds.staleness.add(updates.saturating_sub(read_at));
        }
        if let Some(since) = self.open.opened_at.filter(|_| round >= self.open.number) {
            context.meter.awaited(rank, since, context.now);
        }
    }

    /// In `stale` mode, records how long other workers' pulls have waited for worker `rank`. Call
    /// this after its push has raised the slowest worker's count.
    pub(super) fn measure_stale_pulls(&self, rank: u32, context: &mut Context) {
        let pulls = self
            .workers
            .unanswered()
            .filter(|(other, pending)| *other != rank && pending.wants_value);
        let waiting = pulls.filter(|(other, _)| {
            self.workers.get(*other).committed == self.workers.get(*other).pushed
        });
        if let Some(since) = waiting.map(|(_, pending)| pending.since).min() {
            context.meter.awaited(rank, since, context.now);
        }
    }

    /// Records the wait for each missing worker. Call this before a round closes on its quorum.
    pub(super) fn measure_quorum(&self, context: &mut Context) {
        let missing = self
            .expected(context)
            .filter(|&rank| self.workers.get(rank).pushed <= self.open.number);
        for rank in Vec::from_iter(missing) {
            context.meter.awaited(rank, self.open.opened_at.unwrap_or(context.now), context.now);
        }
    }

    pub(super) fn measure_commit(&mut self, closed: &ClosedRound, context: &mut Context) {
        self.count_update(context);
        let Context { meter, now, .. } = context;
        meter.rounds.time.add_time(*now - closed.opened_at);
        meter.rounds.update_time.add_time(*now - closed.closed_at);
    }

    pub(super) fn count_update(&mut self, context: &mut Context) {
        let is_collective = self.spec().key.is_transient();
        self.updates += 1;
        context.meter.committed(&mut self.meter_count, is_collective);
    }

    /// Returns `None` unless this is a bucket of a table.
    pub(crate) fn row_counts(&self) -> Option<RowCounts> {
        self.store.row_counts()
    }

    /// The host memory that the bucket's weights and optimizer state take.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.store.booked_bytes() as u64
    }
}
