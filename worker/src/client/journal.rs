//! A worker's side of the protocol in `journal.proto`. All requests go to the one shard that keeps
//! the journal, and are sent again on each new connection until they are answered.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_proto::data::Request;
use gradmill_proto::journal::{JournalRequest, RequestKind, SHARD};

use super::{Action, CallId};

#[derive(Debug)]
pub(super) struct Journal {
    /// The last ticket that has been given out.
    ticket: u64,
    /// The requests on the wire, by ticket.
    unanswered: BTreeMap<u64, (CallId, JournalRequest)>,
    /// For a replacement: the position at which it has begun its first round, or `None` until it
    /// has.
    passed: Option<u64>,
}

impl Journal {
    pub(super) fn new(first_ticket: u64) -> Self {
        Self { ticket: first_ticket, unanswered: BTreeMap::new(), passed: None }
    }

    /// Sends a request. Returns how many things the call must wait for, which is always one.
    pub(super) fn request(
        &mut self,
        call: CallId,
        kind: RequestKind,
        payload: Bytes,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.ticket += 1;
        let request = JournalRequest { ticket: self.ticket, payload, kind: Some(kind) };
        actions.push(send(request.clone()));
        self.unanswered.insert(self.ticket, (call, request));
        1
    }

    /// Tells the journal that this replacement has begun its first round at `position`, and so will
    /// not come to any earlier gather. There is no reply.
    pub(super) fn pass(&mut self, position: u64, actions: &mut Vec<Action>) {
        self.passed = Some(position);
        actions.push(pass(position));
    }

    /// Marks the request with this ticket as answered. Returns its call, or `None` if the reply is
    /// a duplicate.
    pub(super) fn answered(&mut self, ticket: u64) -> Option<CallId> {
        self.unanswered.remove(&ticket).map(|(call, _)| call)
    }

    /// Sends `shard` all that it may have missed.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        if shard == SHARD {
            actions.extend(self.passed.map(pass));
            actions.extend(self.unanswered.values().map(|(_, request)| send(request.clone())));
        }
    }

    /// Returns the call and the shard of each request that has no answer yet.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.unanswered.values().map(|(call, _)| (*call, SHARD))
    }
}

fn pass(position: u64) -> Action {
    send(JournalRequest { kind: Some(RequestKind::Pass(position)), ..JournalRequest::default() })
}

fn send(request: JournalRequest) -> Action {
    Action::Send(SHARD, Request::Journal(Box::new(request)))
}
