//! Takes contributions to their buckets, and has those add up what they can.

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use gradmill_net::member;
use gradmill_proto::data::{BucketId, Peer, Reply, Request};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, Contribution, SeriesId, StepReply, StepRequest};

use super::{Shard, expects};
use crate::events::Action;
use crate::step::{Member, Stage};

impl Shard {
    pub(super) fn contribute(&mut self, rank: u32, id: SeriesId, contribution: Box<Contribution>) {
        let Contribution { sequence, bucket: first, keys, part, content, .. } = *contribution;
        let series = &self.series[&id];
        if series.open.members[&rank].has(sequence) {
            return;
        }
        // Its first sender was lost, and other shards may lack it.
        if part.is_some_and(|part| series.open.parts.has(part)) {
            return self.hear_member(rank, id, |member| member.receive(sequence));
        }
        let (attempt, found) = (series.standing.attempt, self.buckets.covering(first, keys));
        let Some(found) = found.filter(|_| keys == 1 || content.suits_runs()) else {
            return self.refuse_contribution(rank, self.not_held(first));
        };
        let is_exact = self
            .buckets
            .get(first)
            .is_some_and(|bucket| bucket.num_keys() == keys && !bucket.must_split);
        if !is_exact && !self.split(found) {
            let request = StepRequest::Contribute(contribution);
            return self.put_off.push_back((rank, Request::Step { series: id, attempt, request }));
        }
        let each = || (first.key..first.key + keys).map(BucketId::of_key);
        let added = match is_exact || keys == 1 || self.join(&Vec::from_iter(each())) {
            true => self.add_to_bucket(rank, id, *contribution),
            false => self.add_to_each(rank, id, *contribution),
        };
        match added {
            Ok(()) => self.hear_member(rank, id, |member| member.receive(sequence)),
            Err(reason) => self.refuse_contribution(rank, reason),
        }
    }

    /// Gives each key of a run its part.
    fn add_to_each(
        &mut self,
        rank: u32,
        id: SeriesId,
        mut run: Contribution,
    ) -> Result<(), String> {
        for bucket in (run.bucket.key..run.bucket.key + run.keys).map(BucketId::of_key) {
            let spec = self.buckets.get(bucket).ok_or_else(|| self.not_held(bucket))?.spec();
            let payload = run.payload.split_to(spec.layout.bytes().min(run.payload.len()));
            let mut content = run.content;
            // Only the key that has a NaN must be blamed for it.
            if let Content::Gradient { form, magnitude: largest @ f64::INFINITY, .. } = &mut content
            {
                *largest = of_payload(spec, *form, &payload);
            }
            self.add_to_bucket(
                rank,
                id,
                Contribution { bucket, keys: 1, content, payload, ..run },
            )?;
        }
        Ok(())
    }

    fn add_to_bucket(
        &mut self,
        rank: u32,
        id: SeriesId,
        contribution: Contribution,
    ) -> Result<(), String> {
        let (place, is_of_part) = (contribution.bucket, contribution.part.is_some());
        let Some(bucket) = self.buckets.get_mut(place).filter(|bucket| bucket.exists()) else {
            return Err(self.not_held(place));
        };
        bucket.contribute(id, rank, contribution, &mut self.context)?;
        let open = &mut self.series.entry(id).or_default().open;
        open.buckets.insert(place);
        open.has_seen_parts |= is_of_part;
        self.add_up(id, place);
        Ok(())
    }

    /// No correct worker sends such a thing, and a step cannot go on without it.
    fn refuse_contribution(&mut self, rank: u32, reason: String) {
        let reason = format!("{} cannot take its contribution to a step: {reason}", self.node());
        self.act(Action::Member(member::Event::Fail(Failure::Aborted {
            node: NodeId::worker(rank),
            reason,
        })));
    }

    /// Changes what is known of a member, and goes on if that has sealed it or made it ready.
    pub(super) fn hear_member(
        &mut self,
        rank: u32,
        id: SeriesId,
        change: impl FnOnce(&mut Member),
    ) {
        let (open, now) = (&mut self.series.entry(id).or_default().open, self.context.now);
        let member = open.members.entry(rank).or_default();
        let (was_sealed, was_ready) = (member.is_sealed(), member.intent().is_some());
        change(member);
        if let Some(intent) = member.intent().filter(|_| !was_ready) {
            (open.ready, open.quorum) = (open.ready + 1, open.quorum.or(intent.quorum));
        }
        let (is_newly_sealed, finished) =
            (member.is_sealed() && !was_sealed, member.take_whole_parts());
        if is_newly_sealed {
            self.context.meter.awaited(rank, open.since.unwrap_or(now), now);
        }
        if let Some(finished) = &finished {
            open.parts.add(finished, self.job.workers[rank as usize].incarnation);
            let (attempt, reply) =
                (self.series[&id].standing.attempt, StepReply::HasParts(finished.len() as u32));
            self.act(Action::Reply(Peer::Worker(rank), Reply::Step { series: id, attempt, reply }));
        }
        if is_newly_sealed || finished.is_some() {
            self.add_up_all(id);
        }
    }

    /// Goes on after a change in whom steps wait for.
    pub(in crate::shard) fn reconsider_steps(&mut self) {
        for id in Vec::from_iter(self.series.keys().copied()) {
            let open = &mut self.series.entry(id).or_default().open;
            (open.sealed_below, open.ready_below) = (0, 0);
            for &place in &open.buckets {
                self.buckets.get_mut(place).into_iter().for_each(|bucket| bucket.unsettle(id));
            }
            self.add_up_all(id);
            self.stirred.insert(id);
        }
    }

    fn add_up_all(&mut self, id: SeriesId) {
        for place in self.series[&id].open.buckets.clone() {
            self.add_up(id, place);
        }
    }

    /// One worker's own step is added up when it is prepared, as there is nobody to wait for.
    fn add_up(&mut self, id: SeriesId, place: BucketId) {
        let (series, Some(bucket)) = (&self.series[&id], self.buckets.get_mut(place)) else {
            return;
        };
        if id.owner.is_none() && matches!(series.open.stage, Stage::Gathering) {
            let parts = &series.open.parts;
            // The first contribution to a part may pass the news of how many there are.
            let sources = match parts.total() {
                None if series.open.has_seen_parts => return,
                total => total.unwrap_or(self.context.num_workers()),
            };
            let awaits = |attendance: &_, source| match parts.total() {
                Some(_) => !parts.has(source),
                None => {
                    expects(attendance, id, series, source) && !series.open.is_sealed_by(source)
                }
            };
            bucket.add_up(id, sources, awaits, &mut self.context);
            self.answer_pulls(id, place);
        }
    }
}
