//! Who waits for whom at a share, and which workers it no longer hears.

use std::collections::BTreeMap;
use std::time::Instant;

use gradmill_common::config::Heartbeats;
use gradmill_common::error::Failure;
use gradmill_common::member;
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{Activity, Wait};
use gradmill_common::protocol::data::Attendance;

use super::duty::Duty;
use super::{Action, Share};
use crate::slice::Stall;

impl Share {
    /// Adds its progress, its parked requests, and the longest wait for each set of waiting and
    /// awaited nodes. It leaves out the slices at which no wait began before `cutoff`.
    pub(crate) fn add_activity(&mut self, now: Instant, cutoff: Instant, activity: &mut Activity) {
        activity.progress += self.progress;
        let mut waits = BTreeMap::<_, Wait>::new();
        for slice in self.slices.values() {
            let Some(Stall { waiting, awaited, what, since }) = slice.stall(cutoff, &self.around)
            else {
                continue;
            };
            for rank in slice.parked(&self.around) {
                *activity.parked.entry(rank).or_default() += 1;
            }
            // The meter would otherwise learn of a long wait only at its end.
            awaited.iter().for_each(|&rank| self.around.meter.awaited(rank, since, now));
            let (parties, duration) = ((waiting, awaited), now - since);
            if waits.get(&parties).is_none_or(|longest| duration > longest.duration) {
                let workers = |ranks: &[u32]| ranks.iter().copied().map(NodeId::worker).collect();
                let what = match &slice.spec.key {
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
        let for_backup = self.log.as_ref().and_then(|log| {
            Some(Wait {
                duration: now - log.waiting_since().filter(|&since| since <= cutoff)?,
                waiting: vec![self.node()],
                awaited: vec![log.backup.node],
                what: "the backup of its rounds".into(),
            })
        });
        activity.waits.extend(waits.into_values().chain(for_backup));
    }

    /// Whether no worker has any more to do with it.
    pub(crate) fn is_deserted(&self, now: Instant) -> bool {
        self.duty != Duty::Serving || self.unheard(now).count() == self.workers.len()
    }

    /// Fails the job for a worker that has gone without closing.
    pub(crate) fn judge_workers(&mut self, now: Instant) {
        let is_expected =
            |&rank: &u32| matches!(self.around.attendance[rank as usize], Attendance::From { .. });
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
