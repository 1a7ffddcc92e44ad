//! Reads that are answered at once from the committed state. They come from readers, and from
//! workers whose range of keys is not exactly that of one bucket. The bucket keeps no pending
//! request for them, so they delay nobody.

use std::ops::Range;

use bytes::Bytes;
use gradmill_proto::data::{KeyId, Peer, RowVerb};

use super::value::{Unreadable, Value};
use super::{Bucket, Context};
use crate::pending::{PendingRequest, Subject};
use crate::versions::KeptState;
use crate::work::{RowRequest, Work};

impl Bucket {
    /// Returns the value that a request about `subject` reads: the latest, or the previous one.
    pub(super) fn value_for(&self, subject: Subject) -> Option<&Value> {
        match subject {
            Subject::Before(round) if round < self.rounds() => {
                self.previous.as_ref().or(self.value.as_ref())
            }
            Subject::BeforeStep => self.previous.as_ref().or(self.value.as_ref()),
            _ => self.value.as_ref(),
        }
    }

    /// Whether a pull by `peer` can be answered now. If so, a worker is recorded as having read.
    pub(crate) fn is_readable(&mut self, peer: Peer, context: &Context) -> bool {
        let Peer::Worker(rank) = peer else { return true };
        let is_readable =
            self.exists() && !self.must_split && !self.is_too_far_ahead(rank, context);
        if is_readable {
            self.workers.get_mut(rank).read_at = Some(self.updates);
        }
        is_readable
    }

    /// Returns the value of those `keys` that this bucket has.
    pub(crate) fn read(
        &self,
        keys: &Range<KeyId>,
        pending: &PendingRequest,
    ) -> Result<Bytes, Unreadable> {
        let value = self.value_for(pending.subject).ok_or(Unreadable::NoValue)?;
        match self.bytes_of(keys) {
            bytes if bytes.len() == value.exact.len() => value.get(pending.codec),
            bytes => value.narrow(bytes).get(pending.codec),
        }
    }

    /// Converts an earlier value of one of the bucket's keys to the codec of the request.
    pub(crate) fn encode(
        &self,
        exact: Bytes,
        pending: &PendingRequest,
    ) -> Result<Bytes, Unreadable> {
        Value::new(exact, self.spec().layout.dtype()).get(pending.codec)
    }

    /// Starts a reader's request for rows of `key`, from the `kept` state if there is one. Returns
    /// the rows of a dense key at once, and `None` for a table, whose store answers later. `Err`
    /// says why the request is rejected.
    pub(crate) fn read_rows(
        &self,
        key: KeyId,
        request: RowRequest,
        kept: Option<KeptState>,
        context: &mut Context,
    ) -> Result<Option<Bytes>, String> {
        if self.store.is_table() || request.verb != RowVerb::Pull {
            self.check_request(request.verb, &request.payload)?;
            let read_point =
                if let Some(KeptState::Rows(read_point)) = kept { Some(read_point) } else { None };
            self.compute(Work::Rows(RowRequest { read_point, ..request }), context);
            return Ok(None);
        }
        let value = match kept {
            Some(KeptState::Value { bytes, .. }) => bytes,
            _ => {
                let whole = &self.value.as_ref().ok_or("the key has no value yet")?.exact;
                whole.slice(self.bytes_of(&(key..key.saturating_add(1))))
            }
        };
        self.read_ranges(&value, &request.payload).map(Some)
    }

    /// Returns the range of the bucket's value that `keys` cover. At least one of them must be in
    /// the bucket.
    pub(crate) fn bytes_of(&self, keys: &Range<KeyId>) -> Range<usize> {
        let member = |key: KeyId| {
            &self.members[(key.saturating_sub(self.id.key) as usize).min(self.members.len() - 1)]
        };
        member(keys.start).bytes.start..member(keys.end.saturating_sub(1).max(keys.start)).bytes.end
    }
}
