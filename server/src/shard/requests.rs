//! Dispatches workers' requests on a shard's primary.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::error::Failure;
use gradmill_common::key::KeySpec;
use gradmill_common::node::NodeId;
use gradmill_net::member;
use gradmill_proto::data::{BucketId, Operation, Outcome, Peer, Push, Request};

use super::Shard;
use crate::bucket::Bucket;
use crate::events::Action;
use crate::pending::PendingRequest;
use crate::store::Store;

impl Shard {
    pub(super) fn request(&mut self, rank: u32, request: Request) {
        match request {
            Request::Bucket { bucket: first, keys, ticket, priority, op } => {
                let mut pending = PendingRequest::new(ticket, priority, &op, self.context.now);
                if self.intercept_for_steps(rank, (first, keys), &mut pending, &op) {
                    return;
                }
                let is_exact = self.buckets.get(first).is_some_and(|bucket| {
                    bucket.num_keys() == keys
                        && !bucket.must_split
                        && (keys == 1 || op.supports_runs())
                });
                let result = if is_exact || (keys == 1 && self.buckets.holding(first).is_none()) {
                    self.bucket_request(rank, first, pending, op)
                } else {
                    self.regrouping_request(rank, first, keys, pending, op)
                };
                self.reject(rank, first, keys, pending, result);
            }
            Request::Decision { bucket, round, decision } => {
                if let Some(bucket) = self.buckets.get_mut(bucket) {
                    bucket.decide(Some(rank), round, decision, &mut self.context);
                }
            }
            Request::Step { series, attempt, request } => {
                self.step_request(rank, series, attempt, request)
            }
            Request::Segment(request) => {
                self.progress += 1;
                let storage = &self.resources.host.values;
                let node = NodeId::worker(rank);
                if let Err(reason) =
                    self.collectives.request(rank, request, storage, &mut self.context)
                {
                    self.act(Action::Member(member::Event::Fail(Failure::Aborted {
                        node,
                        reason,
                    })));
                }
            }
            Request::Finished { group, below } => {
                self.collectives.finish(rank, group, below, &mut self.context)
            }
            Request::Journal(request) => {
                self.with_journal(|journal, scope| journal.request(rank, *request, scope))
            }
            Request::Linger => {
                self.lingering.insert(rank);
                self.release_lingering();
            }
            Request::Attend { version, attendance } => self.attend(rank, version, attendance),
            Request::Command { sequence, recipient, body } => {
                self.command(rank, sequence, recipient, body)
            }
            Request::Version(_) | Request::Log { .. } | Request::Fragment(_) => {}
        }
    }

    /// Rejects the request if `result` is an error.
    fn reject(
        &mut self,
        rank: u32,
        first: BucketId,
        keys: u32,
        pending: PendingRequest,
        result: Result<(), String>,
    ) {
        if let Err(reason) = result {
            self.act(Action::Reply(
                Peer::Worker(rank),
                pending.reply(first, keys, Outcome::Rejected(reason), None),
            ));
        }
    }

    /// Takes a request for all the keys of one bucket, or for a key that is not here.
    fn bucket_request(
        &mut self,
        rank: u32,
        id: BucketId,
        pending: PendingRequest,
        op: Operation,
    ) -> Result<(), String> {
        let (bucket, push) = match (self.buckets.get_mut(id), op) {
            (None, Operation::Init { spec, value, state_slots }) => {
                let bucket = self.create(id, spec, value, state_slots)?;
                (self.buckets.insert(bucket), None)
            }
            (bucket, Operation::Remove) => {
                bucket.map_or(Ok(()), |bucket| bucket.check_unused())?;
                self.remove(id, rank, pending);
                return Ok(());
            }
            (None, _) => return Err(self.not_held(id)),
            (Some(bucket), Operation::Rows { verb, payload, magnitude, .. }) => {
                return bucket.request_rows(
                    rank,
                    pending,
                    verb,
                    (payload, magnitude),
                    &mut self.context,
                );
            }
            (Some(bucket), Operation::Push(push)) => (bucket, Some(push)),
            (Some(bucket), _) => (bucket, None),
        };
        bucket.request(rank, pending, push, &mut self.context)
    }

    /// Takes a request whose keys are not exactly those of one bucket. A pull is answered at once
    /// if it can be, and a push joins the keys into one bucket if it can. Otherwise each key gets
    /// its part of the request, and answers by itself.
    fn regrouping_request(
        &mut self,
        rank: u32,
        first: BucketId,
        keys: u32,
        pending: PendingRequest,
        op: Operation,
    ) -> Result<(), String> {
        let peer = Peer::Worker(rank);
        let ids = self.find(first, keys, &op)?;
        let Self { buckets, context, .. } = self;
        if matches!(op, Operation::Pull { .. })
            && ids.iter().all(|&id| {
                buckets.get_mut(id).is_some_and(|bucket| bucket.is_readable(peer, context))
            })
        {
            let (outcome, value) = self.read_values(&ids, first, keys, &pending, &BTreeMap::new());
            self.act(Action::Reply(peer, pending.reply(first, keys, outcome, value)));
            return Ok(());
        }
        if !self.split(ids) {
            let PendingRequest { ticket, priority, .. } = pending;
            self.postponed
                .push_back((rank, Request::Bucket { bucket: first, keys, ticket, priority, op }));
            return Ok(());
        }
        let ids = Vec::from_iter((first.key..first.key + keys).map(BucketId::of_key));
        if keys == 1 || (matches!(op, Operation::Push(_)) && self.join(&ids)) {
            return self.bucket_request(rank, first, pending, op);
        }
        let buckets = ids.iter().filter_map(|&id| self.buckets.get(id));
        let sizes = Vec::from_iter(buckets.map(|bucket| bucket.spec().layout.bytes()));
        if let Operation::Push(Push { gradient: Some(gradient), .. }) = &op
            && gradient.len() != sizes.iter().sum::<usize>()
        {
            return Err(format!("{} bytes are no gradient of these {keys} keys", gradient.len()));
        }
        let mut start = 0;
        for (id, size) in ids.into_iter().zip(sizes) {
            let result = self.bucket_request(rank, id, pending, op.narrow(start..start + size));
            self.reject(rank, id, 1, pending, result);
            start += size;
        }
        Ok(())
    }

    /// Returns the buckets that a request is for, or why it is invalid.
    pub(super) fn find(
        &self,
        first: BucketId,
        keys: u32,
        op: &Operation,
    ) -> Result<Vec<BucketId>, String> {
        if keys != 1 && !op.supports_runs() {
            return Err(format!("this request cannot be for {keys} keys"));
        }
        self.buckets
            .covering(first, keys)
            .filter(|ids| !ids.is_empty())
            .ok_or_else(|| self.not_held(first))
    }

    /// Checks a new bucket's spec and value, and starts to create it. The caller inserts it.
    pub(super) fn create(
        &mut self,
        id: BucketId,
        spec: Arc<KeySpec>,
        value: Bytes,
        state_slots: u32,
    ) -> Result<Bucket, String> {
        spec.check(self.context.num_workers()).map_err(|error| error.to_string())?;
        let index = id.index as usize;
        let shards = self.job.num_shards();
        if index >= spec.buckets(shards) || value.len() != spec.slice_bytes(index).len() {
            return Err(format!("{} has no bucket {index} of {} bytes", spec.layout, value.len()));
        }
        let holder = self.buckets.holding(BucketId::of_key(id.key));
        if holder.is_some_and(|bucket| bucket.num_keys() > 1) {
            return Err(format!("key {} has the id of another", spec.key));
        }
        let store = Store::new(&self.resources, spec, index, shards);
        Ok(Bucket::new(id, store, value, state_slots, &mut self.context))
    }

    pub(super) fn not_held(&self, id: BucketId) -> String {
        format!("{} does not hold bucket {}", self.node(), id.index)
    }
}
