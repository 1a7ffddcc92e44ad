//! Tracks the requests of `version.proto` until they are answered. Unlike commands, any number of
//! them may be on the wire.

use std::collections::{BTreeMap, VecDeque};

use gradmill_proto::data::Request;
use gradmill_proto::version::{RequestKind, VersionRequest};

use super::{Action, CallId};

/// The most pieces of notes that may be on the wire. If the disk is slow, the rest wait here.
const NOTES_IN_FLIGHT: usize = 8;

#[derive(Debug)]
struct OpenRequest {
    call: CallId,
    shard: u32,
    request: VersionRequest,
}

#[derive(Debug)]
pub(super) struct VersionRequests {
    /// The last ticket that has been given out.
    ticket: u64,
    /// The requests on the wire, by ticket.
    unanswered: BTreeMap<u64, OpenRequest>,
    /// The pieces of notes that `NOTES_IN_FLIGHT` holds back.
    unsent_notes: VecDeque<OpenRequest>,
}

impl VersionRequests {
    pub(super) fn new(first_ticket: u64) -> Self {
        Self { ticket: first_ticket, unanswered: BTreeMap::new(), unsent_notes: VecDeque::new() }
    }

    /// Asks each of `shards` about the hold or draft `id`. Returns how many answers the call must
    /// wait for.
    pub(super) fn ask(
        &mut self,
        call: CallId,
        shards: impl IntoIterator<Item = u32>,
        id: u64,
        kind: RequestKind,
        actions: &mut Vec<Action>,
    ) -> usize {
        let first = self.ticket;
        for shard in shards {
            self.ticket += 1;
            let request = VersionRequest { ticket: self.ticket, id, kind: Some(kind.clone()) };
            let open = OpenRequest { call, shard, request };
            if open.is_note() {
                self.unsent_notes.push_back(open);
            } else {
                self.send(open, actions);
            }
        }
        self.send_notes(actions);
        (self.ticket - first) as usize
    }

    /// Marks the request with this ticket as answered. Returns its call, or `None` if the reply is
    /// a duplicate.
    pub(super) fn answered(&mut self, ticket: u64, actions: &mut Vec<Action>) -> Option<CallId> {
        let answered = self.unanswered.remove(&ticket)?;
        self.send_notes(actions);
        Some(answered.call)
    }

    /// Sends `shard` all that it may have missed.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        let own = self.unanswered.values().filter(|open| open.shard == shard);
        actions.extend(own.map(OpenRequest::action));
    }

    /// Returns the call and the shard of each request that has been sent and has no answer yet.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.unanswered.values().map(|open| (open.call, open.shard))
    }

    /// Sends as many of the held-back notes as the limit allows.
    fn send_notes(&mut self, actions: &mut Vec<Action>) {
        while !self.unsent_notes.is_empty()
            && self.unanswered.values().filter(|open| open.is_note()).count() < NOTES_IN_FLIGHT
            && let Some(next) = self.unsent_notes.pop_front()
        {
            self.send(next, actions);
        }
    }

    fn send(&mut self, open: OpenRequest, actions: &mut Vec<Action>) {
        actions.push(open.action());
        self.unanswered.insert(open.request.ticket, open);
    }
}

impl OpenRequest {
    fn is_note(&self) -> bool {
        matches!(self.request.kind, Some(RequestKind::Note(_)))
    }

    fn action(&self) -> Action {
        Action::Send(self.shard, Request::Version(Box::new(self.request.clone())))
    }
}
