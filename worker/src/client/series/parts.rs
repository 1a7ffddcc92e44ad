//! Tells the shards which parts of a step this worker has finished, and tracks which shards have
//! confirmed that they have them.

use gradmill_proto::step::{Contribution, Parts, StepRequest};

use super::{Effects, FollowUp, Series};
use crate::client::{CallId, StepOutput};

/// The parts of the open step that this worker has finished.
#[derive(Debug)]
pub(super) struct OwnParts {
    total: u32,
    finished: Vec<u32>,
    /// The state of the finished parts on each shard.
    shards: Vec<PartsOnShard>,
    /// The call that waits until every shard has the finished parts.
    pub(super) waiting: Option<CallId>,
}

#[derive(Debug)]
struct PartsOnShard {
    /// How many contributions of the finished parts go to this shard.
    contributions: u64,
    /// Whether the shard has confirmed in this attempt that it has them all.
    has_all: bool,
}

impl Series {
    /// Tells the shards which parts this worker has finished. The caller must not have contributed
    /// to any other part yet.
    pub(in crate::client) fn finish_parts(
        &mut self,
        waiting: Option<CallId>,
        total: u32,
        finished: Vec<u32>,
        effects: &mut Effects<'_>,
    ) {
        let unconfirmed = |kept: &Vec<Contribution>| PartsOnShard {
            contributions: kept.len() as u64,
            has_all: false,
        };
        let shards = self.contributions.iter().map(unconfirmed).collect();
        let earlier = self.parts.replace(OwnParts { total, finished, shards, waiting });
        // An earlier call can only still be waiting if its caller was interrupted.
        if let Some(abandoned) = earlier.and_then(|parts| parts.waiting) {
            effects.follow_ups.push(FollowUp::Finish(abandoned, StepOutput::default()));
        }
        for shard in self.shards() {
            self.send_parts(shard, effects);
        }
        self.settle_parts(effects);
    }

    /// Finishes a waiting `Parts` call once every shard has this worker's parts, or once the step
    /// turns out to be over.
    pub(super) fn settle_parts(&mut self, effects: &mut Effects<'_>) {
        let is_repeat = self.is_repeat();
        let may_send = self.may_send();
        let Some(OwnParts { shards, waiting, .. }) = &mut self.parts else { return };
        let have_arrived = may_send && shards.iter().all(|on_shard| on_shard.has_all);
        if (have_arrived || is_repeat)
            && let Some(call) = waiting.take()
        {
            let attempt = (!is_repeat).then_some(self.attempt);
            effects
                .follow_ups
                .push(FollowUp::Finish(call, StepOutput { attempt, ..StepOutput::default() }));
        }
    }

    pub(super) fn send_parts(&self, shard: u32, effects: &mut Effects<'_>) {
        if self.may_send()
            && let Some(parts) = self.parts_on(shard)
        {
            self.send(shard, StepRequest::Parts(parts), effects);
        }
    }

    pub(super) fn parts_on(&self, shard: u32) -> Option<Parts> {
        let OwnParts { total, finished, shards, .. } = self.parts.as_ref()?;
        Some(Parts {
            sent: shards[shard as usize].contributions,
            total: *total,
            finished: finished.clone(),
        })
    }
}

impl OwnParts {
    /// Records that `shard` has `count` of this worker's parts.
    pub(super) fn confirm(&mut self, shard: u32, count: u32) {
        self.shards[shard as usize].has_all |= count as usize == self.finished.len();
    }

    /// Forgets all confirmations, which hold for one attempt only.
    pub(super) fn forget_confirmations(&mut self) {
        for on_shard in &mut self.shards {
            on_shard.has_all = false;
        }
    }

    /// Returns the waiting call, if there is one, with each shard that has yet to confirm.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let lacking = (0..).zip(&self.shards).filter(|(_, on_shard)| !on_shard.has_all);
        lacking.filter_map(|(shard, _)| Some((self.waiting?, shard)))
    }
}
