//! Who waits for whom at a shard, and which workers it no longer hears.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::Heartbeats;
use gradmill_common::node::NodeId;
use gradmill_net::member;
use gradmill_proto::control::{Activity, Wait};
use gradmill_proto::data::Attendance;

use super::Shard;
use super::duty::Duty;
use crate::bucket::Stall;
use crate::events::Action;

impl Shard {
    /// Its progress, its parked requests counted in keys, and the longest wait for each set of waiting and
    /// awaited nodes. It leaves out the buckets at which no wait began before `cutoff`.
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
            awaited.iter().for_each(|&rank| self.context.meter.awaited(rank, since, now));
            let (parties, duration) = ((waiting, awaited), now - since);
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
        for &rank in &self.lingering {
            *activity.parked.entry(rank).or_default() += 1;
        }
        let for_backup = self.log.as_ref().and_then(|log| {
            Some(Wait {
                duration: now - log.waiting_since().filter(|&since| since <= cutoff)?,
                waiting: vec![self.node()],
                awaited: vec![log.backup.node],
                what: "the backup of its rounds".into(),
            })
        });
        activity.waits.extend(waits.into_values().chain(for_backup));
        activity
    }

    /// Whether no worker has any more to do with it.
    pub(crate) fn is_deserted(&self, now: Instant) -> bool {
        self.duty != Duty::Serving || self.unheard(now).count() == self.workers.len()
    }

    /// Fails the job for a worker that has gone without closing.
    pub(crate) fn judge_workers(&mut self, now: Instant) {
        let is_expected =
            |&rank: &u32| matches!(self.context.attendance[rank as usize], Attendance::From { .. });
        let lost = self.unheard(now).find(is_expected);
        if let Some(rank) = lost {
            let cause = format!("its connection to {} closed", self.node());
            self.act(Action::Member(member::Event::Fail(Failure::Lost {
                node: NodeId::worker(rank),
                cause,
            })));
        }
    }

    fn unheard(&self, now: Instant) -> impl Iterator<Item = u32> {
        (0..).zip(&self.workers).filter_map(move |(rank, worker)| {
            (now - worker.absent_since? >= Heartbeats::RECONNECT_GRACE).then_some(rank)
        })
    }
}
