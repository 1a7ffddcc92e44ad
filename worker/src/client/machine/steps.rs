//! Routes calls and replies to their series, and does the work that a series hands back as a
//! `FollowUp`.

use gradmill_proto::step::{SeriesId, StepReply, Wish};

use super::Client;
use crate::client::series::{Effects, FollowUp, Series};
use crate::client::{CallId, StepCall};

impl Client {
    /// Starts a call on a step. Returns how many things the call must wait for, not counting the
    /// pulls that `meet_needs` adds later.
    pub(super) fn begin_step_call(
        &mut self,
        id: CallId,
        series: SeriesId,
        turn: u64,
        call: StepCall,
    ) -> usize {
        let waits_for_series = matches!(
            call,
            StepCall::Read { .. }
                | StepCall::End { .. }
                | StepCall::Find
                | StepCall::Parts { waits: true, .. }
        );
        let shards = match &call {
            StepCall::Contribute(contributions) => Vec::from_iter(
                contributions.iter().map(|contribution| self.lanes.shard_of(contribution.bucket)),
            ),
            StepCall::End { intent, .. } if intent.proposal.wish != Wish::Interim => {
                self.lanes.repeated_steps.remove(&series.clock);
                Vec::new()
            }
            _ => Vec::new(),
        };
        self.with_series(series, |series, effects| {
            series.set_turn(turn);
            match call {
                StepCall::Contribute(contributions) => {
                    for (shard, contribution) in shards.into_iter().flatten().zip(contributions) {
                        series.contribute(shard, contribution, effects);
                    }
                }
                StepCall::Seal => series.seal(effects),
                StepCall::Preview(items) => series.preview(id, items, effects),
                StepCall::Read { subject, keys, is_current } => {
                    series.read(id, subject, keys, is_current, effects)
                }
                StepCall::End { intent, pulls } => series.end(id, intent, pulls, effects),
                StepCall::Parts { total, finished, waits } => {
                    series.finish_parts(waits.then_some(id), total, finished, effects)
                }
                StepCall::Retract => series.retract(effects),
                StepCall::Find => series.find(id, effects),
            }
        });
        usize::from(waits_for_series)
    }

    pub(super) fn step_reply(
        &mut self,
        shard: u32,
        series: SeriesId,
        attempt: u64,
        reply: StepReply,
    ) {
        self.with_series(series, |series, effects| series.reply(shard, attempt, reply, effects));
        self.meet_needs();
    }

    pub(super) fn resend_steps(&mut self, shard: u32) {
        for id in Vec::from_iter(self.series.keys().copied()) {
            self.with_series(id, |series, effects| series.connected(shard, effects));
        }
    }

    /// Returns each waiting call on a step with each shard that it waits for.
    pub(super) fn awaited_in_steps(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.series.values().flat_map(Series::awaited)
    }

    /// Queues the pulls and finishes the calls that the series have asked for.
    pub(super) fn meet_needs(&mut self) {
        for follow_up in std::mem::take(&mut self.follow_ups) {
            match follow_up {
                FollowUp::Pull(call, items) => {
                    let mut place = 0;
                    let mut parts = 0;
                    for (item, when) in items {
                        let keys = item.keys as usize;
                        parts += self.lanes.exchange(call, place, item, when, &mut self.actions);
                        place += keys;
                    }
                    self.await_more(call, parts);
                }
                FollowUp::Finish(call, output) => self.settle_step(call, output),
            }
        }
    }

    /// Runs `act` on a series, which is created at its first use.
    fn with_series(&mut self, id: SeriesId, act: impl FnOnce(&mut Series, &mut Effects<'_>)) {
        let series = self
            .series
            .entry(id)
            .or_insert_with(|| Series::new(id, self.seniority, self.num_shards));
        act(
            series,
            &mut Effects {
                actions: &mut self.actions,
                follow_ups: &mut self.follow_ups,
                ticket: &mut self.read_ticket,
            },
        );
    }
}
