//! Requests for rows, either of a table or of a slice of a dense key.

use bytes::Bytes;
use gradmill_common::byte_ranges::{self, Content};
use gradmill_common::table::{ID_BYTES, MAX_ROWS_BYTES, partition_of, records};
use gradmill_proto::data::{Outcome, Peer, Reply, RowVerb, Scan};

use super::workers::RowProgress;
use super::{Bucket, Context};
use crate::events::Action;
use crate::pending::{PendingRequest, Subject};
use crate::versions::Revision;
use crate::work::{RowRequest, Work};

impl Bucket {
    /// Takes a worker's request for rows, which may be a resend. `Err` says why it is rejected, in
    /// which case nothing has changed.
    pub(crate) fn request_rows(
        &mut self,
        rank: u32,
        pending: PendingRequest,
        verb: RowVerb,
        (payload, magnitude): (Bytes, f64),
        context: &mut Context,
    ) -> Result<(), String> {
        let peer = Peer::Worker(rank);
        let ticket = pending.ticket;
        self.check_request(verb, &payload)?;
        let (verb, is_setup) = match verb {
            RowVerb::SetInSetup => (RowVerb::Set, true),
            RowVerb::DeleteInSetup => (RowVerb::Delete, true),
            verb => (verb, false),
        };
        // A newcomer repeats the script's setup, which must not overwrite rows that have been
        // trained or loaded since.
        let is_too_late = is_setup
            && (self.is_loaded
                || self.last_step.is_some()
                || self.workers.iter().any(|worker| worker.pushed > 0));
        let worker = self.workers.get_mut(rank);
        if ticket < worker.latest_ticket {
            return Ok(());
        }
        if worker.rows.as_ref().is_none_or(|rows| rows.0 != ticket) {
            let progress = if is_too_late {
                RowProgress::Written(Outcome::Done)
            } else {
                RowProgress::Waiting(RowRequest {
                    peer,
                    ticket,
                    verb,
                    payload,
                    magnitude,
                    read_point: None,
                })
            };
            worker.rows = Some(Box::new((ticket, progress)));
        }
        self.request(rank, PendingRequest { wants_value: verb.reads(), ..pending }, None, context)
    }

    pub(super) fn check_request(&self, verb: RowVerb, payload: &[u8]) -> Result<(), String> {
        match verb {
            RowVerb::Pull => self.check_rows(payload, Content::Bounds),
            _ if !self.store.is_table() => Err("the key is no table".into()),
            RowVerb::Scan => {
                Scan::decode(payload).map(drop).ok_or_else(|| "a scan lacks its cursor".into())
            }
            RowVerb::Set | RowVerb::SetInSetup => self.check_rows(payload, Content::Data),
            _ => self.check_rows(payload, Content::Bounds),
        }
    }

    /// Checks that `payload` is a valid list of this bucket's rows, with or without their data.
    pub(super) fn check_rows(&self, payload: &[u8], content: Content) -> Result<(), String> {
        let layout = &self.spec().layout;
        let bytes = payload.len();
        let fits = if self.store.is_table() {
            let whole = ID_BYTES + layout.bytes();
            let partitions = self.store.slices();
            let (record, most) = match content {
                Content::Data => (whole, usize::MAX),
                Content::Bounds => (ID_BYTES, MAX_ROWS_BYTES / whole),
            };
            // A row of another partition would make every later checkpoint unreadable.
            let is_ours = |(id, _)| partitions.contains(&partition_of(id));
            bytes.is_multiple_of(record)
                && bytes / record <= most
                && records(payload, record - ID_BYTES).all(is_ours)
        } else {
            byte_ranges::is_valid(payload, content, self.store.bytes(), layout.dtype().size())
        };
        if !fits {
            return Err(format!("{bytes} bytes are no rows of {layout}"));
        }
        Ok(())
    }

    /// Reads ranges of a dense key's value. The value is in host memory whatever the device, so the
    /// store is not involved.
    pub(super) fn read_ranges(&self, value: &[u8], bounds: &[u8]) -> Result<Bytes, String> {
        if !byte_ranges::is_valid(
            bounds,
            Content::Bounds,
            value.len(),
            self.spec().layout.dtype().size(),
        ) {
            return Err(format!("{} bytes are no rows of the key", bounds.len()));
        }
        let pieces = Vec::from_iter(
            byte_ranges::read(bounds, Content::Bounds).map(|(range, _)| &value[range]),
        );
        Ok(pieces.concat().into())
    }

    /// Starts a worker's request for rows once nothing holds it up, or answers the resend of a
    /// finished write.
    pub(super) fn serve_rows(&mut self, rank: u32, subject: Subject, context: &mut Context) {
        let worker = self.workers.get_mut(rank);
        let Some((_, progress)) = worker.rows.as_deref_mut() else { return };
        match std::mem::replace(progress, RowProgress::Running) {
            RowProgress::Waiting(request) if self.store.is_table() => {
                if !request.verb.reads() {
                    self.hold_rows(Revision::Local, context);
                }
                self.compute(
                    Work::Rows(RowRequest { read_point: self.rows_for(subject), ..request }),
                    context,
                )
            }
            RowProgress::Waiting(RowRequest { peer, ticket, payload, .. }) => {
                let value = self.value_for(subject).map_or(&[][..], |value| &value.exact);
                match self.read_ranges(value, &payload) {
                    Ok(value) => {
                        self.rows_served(peer, ticket, Outcome::Done, Some(value), context)
                    }
                    Err(reason) => {
                        self.rows_served(peer, ticket, Outcome::Skipped(reason), None, context)
                    }
                }
            }
            RowProgress::Running => {}
            RowProgress::Written(outcome) => {
                *progress = RowProgress::Written(outcome.clone());
                if let Some(pending) = worker.pending.take() {
                    self.reply(Peer::Worker(rank), pending, outcome, None, context);
                }
            }
        }
    }

    /// Replies with the result of a request for rows, unless the worker no longer waits for it.
    pub(super) fn rows_served(
        &mut self,
        peer: Peer,
        ticket: u64,
        outcome: Outcome,
        value: Option<Bytes>,
        context: &mut Context,
    ) {
        let Peer::Worker(rank) = peer else {
            let reply =
                Reply::Bucket { bucket: self.id, keys: 1, ticket, priority: 0, outcome, value };
            return context.actions.push(Action::Reply(peer, reply));
        };
        let worker = self.workers.get_mut(rank);
        let Some(pending) = worker.pending.take_if(|pending| pending.ticket == ticket) else {
            return;
        };
        worker.read_at = pending.wants_value.then_some(self.updates).or(worker.read_at);
        worker.rows = (!pending.wants_value)
            .then(|| Box::new((ticket, RowProgress::Written(outcome.clone()))));
        self.reply(peer, pending, outcome, value.filter(|_| pending.wants_value), context);
    }
}
