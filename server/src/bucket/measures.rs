//! What a bucket tells its shard's [`Meter`](crate::meter::Meter).

use gradmill_proto::figures::RowCounts;

use super::{Bucket, Closed, Context};

impl Bucket {
    /// Before a push of worker `rank` is accepted.
    pub(super) fn measure_push(&mut self, rank: u32, round: u64, context: &mut Context) {
        let own = self.workers.get(rank);
        if let Some(read_at) = own.read_at.filter(|_| !self.spec().mode.has_rounds()) {
            context
                .meter
                .rounds
                .staleness
                .add((self.updates + self.closed.len() as u64).saturating_sub(read_at));
        }
        if let Some(since) = self.open.opened_at.filter(|_| round >= self.open.number) {
            context.meter.awaited(rank, since, context.now);
        }
    }

    /// In `stale` mode, after the push of worker `rank` has let the slowest count move on.
    pub(super) fn measure_stale_pulls(&self, rank: u32, context: &mut Context) {
        let pulls =
            self.workers.unanswered().filter(|(other, asked)| *other != rank && asked.wants_value);
        let waiting = pulls.filter(|(other, _)| {
            self.workers.get(*other).committed == self.workers.get(*other).pushed
        });
        if let Some(since) = waiting.map(|(_, asked)| asked.since).min() {
            context.meter.awaited(rank, since, context.now);
        }
    }

    /// Before the open round closes without some of its workers.
    pub(super) fn measure_quorum(&self, context: &mut Context) {
        let missing = self
            .expected(context)
            .filter(|&rank| self.workers.get(rank).pushed <= self.open.number);
        for rank in Vec::from_iter(missing) {
            context.meter.awaited(rank, self.open.opened_at.unwrap_or(context.now), context.now);
        }
    }

    pub(super) fn measure_commit(&mut self, closed: &Closed, context: &mut Context) {
        self.count_update(context);
        let Context { meter, now, .. } = context;
        meter.rounds.time.add_time(*now - closed.opened_at);
        meter.rounds.update_time.add_time(*now - closed.closed_at);
    }

    pub(super) fn count_update(&mut self, context: &mut Context) {
        let is_collective = self.spec().key.is_transient();
        self.updates += 1;
        context.meter.committed(&mut self.counted_as, is_collective);
    }

    /// `None` unless it is of a table.
    pub(crate) fn row_counts(&self) -> Option<RowCounts> {
        self.store.row_counts()
    }

    /// The host memory of its weights and state.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.store.booked_bytes() as u64
    }
}
