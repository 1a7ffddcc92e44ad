//! Routes contributions to their buckets, and has the buckets add up the gradients whose turn has
//! come.

use gradmill_common::error::Failure;
use gradmill_common::node::NodeId;
use gradmill_net::member;
use gradmill_proto::data::{BucketId, Request};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, Contribution, SeriesId, StepRequest};

use super::{Shard, expects};
use crate::events::Action;
use crate::step::{Contributor, Stage};

impl Shard {
    pub(super) fn contribute(&mut self, rank: u32, id: SeriesId, contribution: Box<Contribution>) {
        let Contribution { sequence, bucket: first, keys, part, content, .. } = *contribution;
        let series = &self.series[&id];
        if series.open.contributors[&rank].has(sequence) {
            return;
        }
        // The shard already has this part from a worker that was lost. It is being sent again
        // because other shards may lack it.
        if part.is_some_and(|part| series.open.parts.has(part)) {
            return self.update_contributor(rank, id, |contributor| contributor.receive(sequence));
        }
        let attempt = series.progress.attempt;
        let found = self.buckets.covering(first, keys);
        let Some(found) = found.filter(|_| keys == 1 || content.supports_runs()) else {
            return self.refuse_contribution(rank, self.not_held(first));
        };
        let is_exact = self
            .buckets
            .get(first)
            .is_some_and(|bucket| bucket.num_keys() == keys && !bucket.must_split);
        if !is_exact && !self.split(found) {
            let request = StepRequest::Contribute(contribution);
            return self
                .postponed
                .push_back((rank, Request::Step { series: id, attempt, request }));
        }
        let each = || (first.key..first.key + keys).map(BucketId::of_key);
        let added = if is_exact || keys == 1 || self.join(&Vec::from_iter(each())) {
            self.add_to_bucket(rank, id, *contribution)
        } else {
            self.add_to_each(rank, id, *contribution)
        };
        match added {
            Ok(()) => {
                self.update_contributor(rank, id, |contributor| contributor.receive(sequence))
            }
            Err(reason) => self.refuse_contribution(rank, reason),
        }
    }

    /// Cuts a contribution to a run of keys into one for each key's bucket.
    pub(super) fn add_to_each(
        &mut self,
        rank: u32,
        id: SeriesId,
        mut run: Contribution,
    ) -> Result<(), String> {
        for bucket in (run.bucket.key..run.bucket.key + run.keys).map(BucketId::of_key) {
            let spec = self.buckets.get(bucket).ok_or_else(|| self.not_held(bucket))?.spec();
            let payload = run.payload.split_to(spec.layout.bytes().min(run.payload.len()));
            let mut content = run.content;
            // The magnitude covers the whole run. If it is not finite, scan each key, so that only
            // the key with the bad element is blamed.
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

    pub(super) fn add_to_bucket(
        &mut self,
        rank: u32,
        id: SeriesId,
        contribution: Contribution,
    ) -> Result<(), String> {
        let bucket_id = contribution.bucket;
        let is_of_part = contribution.part.is_some();
        let Some(bucket) = self.buckets.get_mut(bucket_id).filter(|bucket| bucket.exists()) else {
            return Err(self.not_held(bucket_id));
        };
        bucket.contribute(id, rank, contribution, &mut self.context)?;
        let open = &mut self.series.entry(id).or_default().open;
        open.buckets.insert(bucket_id);
        open.has_seen_parts |= is_of_part;
        self.add_up(id, bucket_id);
        Ok(())
    }

    /// Fails the job because of an invalid contribution. No correct worker sends one, and the step
    /// cannot go on without it.
    fn refuse_contribution(&mut self, rank: u32, reason: String) {
        let reason = format!("{} cannot take its contribution to a step: {reason}", self.node());
        self.act(Action::Member(member::Event::Fail(Failure::Aborted {
            node: NodeId::worker(rank),
            reason,
        })));
    }

    /// Applies `change` to a contributor of the open attempt, and acts on any seal, intent or finished
    /// parts that have thereby become complete.
    pub(super) fn update_contributor(
        &mut self,
        rank: u32,
        id: SeriesId,
        change: impl FnOnce(&mut Contributor),
    ) {
        let open = &mut self.series.entry(id).or_default().open;
        let now = self.context.now;
        let contributor = open.contributors.entry(rank).or_default();
        let was_sealed = contributor.is_sealed();
        let was_ready = contributor.intent().is_some();
        change(contributor);
        if let Some(intent) = contributor.intent().filter(|_| !was_ready) {
            open.ready += 1;
            open.quorum = open.quorum.or(intent.quorum);
        }
        let is_newly_sealed = contributor.is_sealed() && !was_sealed;
        let finished = contributor.take_whole_parts();
        if is_newly_sealed {
            self.context.meter.awaited(rank, open.since.unwrap_or(now), now);
        }
        if let Some(finished) = &finished {
            open.parts.add(finished, self.job.workers[rank as usize].incarnation);
            let count = open.unconfirmed_parts.entry(rank).or_default();
            *count = (*count).max(finished.len() as u32);
        }
        if is_newly_sealed || finished.is_some() {
            self.add_up_all(id);
        }
    }

    /// Checks every open attempt again, after a change in which workers steps wait for.
    pub(in crate::shard) fn reconsider_steps(&mut self) {
        for id in Vec::from_iter(self.series.keys().copied()) {
            let open = &mut self.series.entry(id).or_default().open;
            open.sealed_below = 0;
            open.ready_below = 0;
            for &bucket_id in &open.buckets {
                if let Some(bucket) = self.buckets.get_mut(bucket_id) {
                    bucket.unsettle(id);
                }
            }
            self.add_up_all(id);
            self.series_to_advance.insert(id);
        }
    }

    fn add_up_all(&mut self, id: SeriesId) {
        for bucket_id in self.series[&id].open.buckets.clone() {
            self.add_up(id, bucket_id);
        }
    }

    /// Has one bucket add the gradients whose turn has come. A series that belongs to one worker
    /// waits for nobody, so its gradients are added only when the step is prepared.
    fn add_up(&mut self, id: SeriesId, bucket_id: BucketId) {
        let series = &self.series[&id];
        let Some(bucket) = self.buckets.get_mut(bucket_id) else { return };
        if id.owner.is_none() && matches!(series.open.stage, Stage::Gathering) {
            let parts = &series.open.parts;
            // A part's contribution may arrive before the message that gives the number of parts.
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
            if self.job.is_replicated && parts.total().is_some() {
                bucket.copy_sum(id, &mut self.context);
            }
            self.answer_pulls(id, bucket_id);
        }
    }
}
