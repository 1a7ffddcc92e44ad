//! Reads that are answered at once, from what is committed: those of readers, and those of workers that
//! name other keys than exactly one bucket has. They leave no trace, so they hold nobody up.

use std::ops::Range;

use bytes::Bytes;
use gradmill_proto::data::{KeyId, Peer, RowVerb};

use super::value::{Unreadable, Value};
use super::{Asked, Bucket, Context, Subject};
use crate::versions::Kept;
use crate::work::{RowRequest, Work};

impl Bucket {
    pub(super) fn value_for(&self, subject: Subject) -> Option<&Value> {
        match subject {
            Subject::Before(round) if round < self.rounds() => {
                self.previous.as_ref().or(self.value.as_ref())
            }
            Subject::BeforeStep => self.previous.as_ref().or(self.value.as_ref()),
            _ => self.value.as_ref(),
        }
    }

    /// Whether a pull of this peer need not wait.
    pub(crate) fn is_readable(&mut self, peer: Peer, context: &Context) -> bool {
        let Peer::Worker(rank) = peer else { return true };
        let is_readable =
            self.exists() && !self.must_split && !self.is_too_far_ahead(rank, context);
        if is_readable {
            self.workers.get_mut(rank).read_at = Some(self.updates);
        }
        is_readable
    }

    /// The value of those of `keys` that it has.
    pub(crate) fn read(&self, keys: &Range<KeyId>, asked: &Asked) -> Result<Bytes, Unreadable> {
        let value = self.value_for(asked.subject).ok_or(Unreadable::NoValue)?;
        match self.bytes_of(keys) {
            bytes if bytes.len() == value.exact.len() => value.get(asked.codec),
            bytes => value.part(bytes).get(asked.codec),
        }
    }

    /// An earlier value of one of its keys, in the codec that is asked for.
    pub(crate) fn encode(&self, exact: Bytes, asked: &Asked) -> Result<Bytes, Unreadable> {
        Value::new(exact, self.spec().layout.dtype()).get(asked.codec)
    }

    /// Starts a reader's request for rows of `key`, as they are or as they were `kept`. `Err` says why it is not served.
    pub(crate) fn read_rows(
        &self,
        key: KeyId,
        request: RowRequest,
        kept: Option<Kept>,
        context: &mut Context,
    ) -> Result<Option<Bytes>, String> {
        if self.store.is_table() || request.verb != RowVerb::Pull {
            self.check_request(request.verb, &request.payload)?;
            let mark = if let Some(Kept::Rows(mark)) = kept { Some(mark) } else { None };
            self.compute(Work::Rows(RowRequest { mark, ..request }), context);
            return Ok(None);
        }
        let value = match kept {
            Some(Kept::Value { bytes, .. }) => bytes,
            _ => {
                let whole = &self.value.as_ref().ok_or("the key has no value yet")?.exact;
                whole.slice(self.bytes_of(&(key..key.saturating_add(1))))
            }
        };
        self.read_runs(&value, &request.payload).map(Some)
    }

    /// The part of its value that those of `keys` take up which it has. It has at least one.
    pub(crate) fn bytes_of(&self, keys: &Range<KeyId>) -> Range<usize> {
        let member = |key: KeyId| {
            &self.members[(key.saturating_sub(self.id.key) as usize).min(self.members.len() - 1)]
        };
        member(keys.start).bytes.start..member(keys.end.saturating_sub(1).max(keys.start)).bytes.end
    }
}
