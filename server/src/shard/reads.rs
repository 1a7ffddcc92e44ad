//! Reads that wait for no round. They see the committed state, or the version that a hold keeps.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::data::{BucketId, KeyId, Operation, Outcome, Peer, Request, When};

use super::Shard;
use crate::bucket::Unreadable;
use crate::events::Action;
use crate::pending::PendingRequest;
use crate::versions::KeptState;
use crate::work::RowRequest;

/// The outcome of a read, and its value.
type Answer = (Outcome, Option<Bytes>);

impl Shard {
    /// Takes a reader's request.
    pub(super) fn read(&mut self, peer: Peer, request: Request) {
        let Request::Bucket { bucket: first, keys, ticket, priority, op } = request else { return };
        let pending = PendingRequest::new(ticket, priority, &op, self.context.now);
        let answer = self.start_read(peer, first, keys, &pending, op);
        if let Some((outcome, value)) = answer.unwrap_or_else(|outcome| Some((outcome, None))) {
            self.act(Action::Reply(peer, pending.reply(first, keys, outcome, value)));
        }
    }

    /// Returns the answer to a read, or `None` if a table's store will answer later.
    fn start_read(
        &mut self,
        peer: Peer,
        first: BucketId,
        keys: u32,
        pending: &PendingRequest,
        op: Operation,
    ) -> Result<Option<Answer>, Outcome> {
        let ids = self.find(first, keys, &op).map_err(Outcome::Rejected)?;
        let mut kept = match op.when() {
            Some(&When::Held(id)) => {
                let hold = self.context.holds.get(id);
                let kept =
                    hold.and_then(|hold| hold.kept(first.key..first.key + keys, first.index));
                kept.map_err(Outcome::Expired)?
            }
            Some(_) => BTreeMap::new(),
            None => return Err(Outcome::Rejected("a reader can only pull".into())),
        };
        let (Operation::Rows { verb, payload, magnitude, .. }, Some(bucket)) =
            (op, self.buckets.get(ids[0]))
        else {
            return Ok(Some(self.read_values(&ids, first, keys, pending, &kept)));
        };
        let request =
            RowRequest { peer, ticket: pending.ticket, verb, payload, magnitude, read_point: None };
        let rows = bucket.read_rows(first.key, request, kept.remove(&first.key), &mut self.context);
        Ok(rows.map_err(Outcome::Rejected)?.map(|rows| (Outcome::Done, Some(rows))))
    }

    /// Returns the concatenated values of `keys` keys from `first` on. A key's value comes from
    /// `kept` if it is there, and otherwise from its bucket among `ids`.
    pub(super) fn read_values(
        &self,
        ids: &[BucketId],
        first: BucketId,
        keys: u32,
        pending: &PendingRequest,
        kept: &BTreeMap<KeyId, KeptState>,
    ) -> Answer {
        let wanted = first.key..first.key + keys;
        let mut values = Vec::new();
        for bucket in ids.iter().filter_map(|&id| self.buckets.get(id)) {
            if kept.is_empty() {
                values.push(bucket.read(&wanted, pending));
                continue;
            }
            for key in bucket.keys().filter(|key| wanted.contains(key)) {
                values.push(match kept.get(&key) {
                    Some(KeptState::Value { bytes, .. }) => bucket.encode(bytes.clone(), pending),
                    _ => bucket.read(&(key..key + 1), pending),
                });
            }
        }
        match values.into_iter().collect::<Result<Vec<_>, Unreadable>>() {
            Ok(mut values) if values.len() == 1 => (Outcome::Done, values.pop()),
            Ok(values) => (Outcome::Done, Some(values.concat().into())),
            Err(unreadable) => (unreadable.into(), None),
        }
    }
}
