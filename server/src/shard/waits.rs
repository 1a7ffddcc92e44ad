//! Reports who waits for whom at a shard, and which workers have lost their connections to it.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use gradmill_common::node::NodeId;
use gradmill_net::member;
use gradmill_proto::control::{Activity, SchedulerRequest, Wait};
use gradmill_proto::data::Attendance;

use super::Shard;
use super::phase::Phase;
use crate::bucket::{Bucket, Stall};
use crate::events::Action;

impl Shard {
    /// Returns the shard's progress, its parked requests counted in keys, and the longest wait for
    /// each set of waiting and awaited nodes. Buckets at which no wait began before `cutoff` are
    /// left out.
    pub(crate) fn activity(&mut self, now: Instant, cutoff: Instant) -> Activity {
        let mut activity = Activity { progress: self.progress, ..Activity::default() };
        let mut waits = BTreeMap::<_, Wait>::new();
        for bucket in self.buckets.iter_mut() {
            let Some(Stall { waiting, awaited, what, since }) = bucket.stall(cutoff, &self.context)
            else {
                continue;
            };
            for rank in bucket.parked(&self.context) {
                *activity.parked.entry(rank).or_default() += u64::from(bucket.num_keys());
            }
            // The meter would otherwise learn of a long wait only at its end.
            for &rank in &awaited {
                self.context.meter.awaited(rank, since, now);
            }
            let parties = (waiting, awaited);
            let duration = now - since;
            if waits.get(&parties).is_none_or(|longest| duration > longest.duration) {
                let workers = |ranks: &[u32]| ranks.iter().copied().map(NodeId::worker).collect();
                let what = match &bucket.spec().key {
                    key if key.is_transient() => Wait::COLLECTIVE.into(),
                    key => format!("{what} of key {key}"),
                };
                let wait = Wait {
                    waiting: workers(&parties.0),
                    awaited: workers(&parties.1),
                    what,
                    duration,
                };
                waits.insert(parties, wait);
            }
        }
        self.add_step_activity(now, cutoff, &mut activity);
        self.collectives.add_activity(now, cutoff, &mut activity);
        self.with_journal(|journal, scope| journal.add_activity(cutoff, scope, &mut activity));
        for &rank in &self.lingering {
            *activity.parked.entry(rank).or_default() += 1;
        }
        let for_backup = self.logs.awaited().filter(|&(_, since)| since <= cutoff);
        let for_backup = for_backup.map(|(log, since)| Wait {
            duration: now - since,
            waiting: vec![self.node()],
            awaited: vec![log.backup.node],
            what: "the backup of its rounds".into(),
        });
        if self.phase.is_primary() {
            let bytes = self.buckets.iter().map(Bucket::stored_bytes).sum();
            activity.shard_bytes.insert(self.number, bytes);
        }
        activity.waits.extend(waits.into_values().chain(for_backup));
        activity
    }

    /// Whether the shard is not serving, or all workers have been disconnected for too long to come
    /// back.
    pub(crate) fn is_deserted(&self, now: Instant) -> bool {
        self.phase != Phase::Serving || self.disconnected_workers(now).count() == self.workers.len()
    }

    /// In a job that continues after a loss: reports workers that have hung up to the scheduler, so
    /// that the others can soon go on without them. Every shard does this, because a server may be
    /// lost along with the worker.
    pub(super) fn watch_workers(&mut self, now: Instant) {
        let goes_on = self.job.on_worker_loss == OnWorkerLoss::Continue;
        if !goes_on || self.phase != Phase::Serving {
            return;
        }
        // This is a little longer than the scheduler's own wait, which may have started later.
        let grace = Heartbeats::grace_for_worker(self.job.is_elastic()) * 5 / 4;
        for rank in 0..self.workers.len() {
            let worker = &mut self.workers[rank];
            if worker.absent_since.is_some_and(|since| now - since >= grace)
                && std::mem::take(&mut worker.was_connected)
                && matches!(self.context.attendance[rank], Attendance::From { .. })
            {
                let cause = format!("its connections to the scheduler and {} closed", self.node());
                self.ask(SchedulerRequest::Suspect {
                    incarnation: self.job.workers[rank].incarnation,
                    cause,
                });
            }
        }
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Fails the job if a worker has disconnected without leaving, and has not come back in time.
    pub(crate) fn fail_if_worker_lost(&mut self, now: Instant) {
        let is_expected =
            |&rank: &u32| matches!(self.context.attendance[rank as usize], Attendance::From { .. });
        let lost = self.disconnected_workers(now).find(is_expected);
        if let Some(rank) = lost {
            let cause = format!("its connection to {} closed", self.node());
            self.act(Action::Member(member::Event::Fail(Failure::Lost {
                node: NodeId::worker(rank),
                cause,
            })));
        }
    }

    /// The ranks that have been disconnected for longer than a reconnection may take.
    fn disconnected_workers(&self, now: Instant) -> impl Iterator<Item = u32> {
        (0..).zip(&self.workers).filter_map(move |(rank, worker)| {
            (now - worker.absent_since? >= Heartbeats::RECONNECT_GRACE).then_some(rank)
        })
    }
}
