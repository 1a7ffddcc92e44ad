//! The requests of `version.proto` that have no answer yet. Unlike commands, any number may be on the wire.

use std::collections::{BTreeMap, VecDeque};

use gradmill_proto::data::Request;
use gradmill_proto::version::{RequestKind, VersionRequest};

use super::{Action, CallId};

/// At most so many pieces of notes are on the wire, so that a slow disk holds the rest back here.
const NOTES_IN_FLIGHT: usize = 8;

#[derive(Debug)]
struct Inquiry {
    call: CallId,
    shard: u32,
    request: VersionRequest,
}

#[derive(Debug)]
pub(super) struct Inquiries {
    /// The latest that has been given out.
    ticket: u64,
    /// By ticket.
    unanswered: BTreeMap<u64, Inquiry>,
    unsent_notes: VecDeque<Inquiry>,
}

impl Inquiries {
    pub(super) fn new(first_ticket: u64) -> Self {
        Self { ticket: first_ticket, unanswered: BTreeMap::new(), unsent_notes: VecDeque::new() }
    }

    /// Asks each of `shards` about the hold or draft `id`. Returns how many answers the call must wait for.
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
            let inquiry = Inquiry { call, shard, request };
            match inquiry.is_note() {
                true => self.unsent_notes.push_back(inquiry),
                false => self.send(inquiry, actions),
            }
        }
        self.send_notes(actions);
        (self.ticket - first) as usize
    }

    /// The call that waits for the reply with this ticket, if one still does.
    pub(super) fn answered(&mut self, ticket: u64, actions: &mut Vec<Action>) -> Option<CallId> {
        let answered = self.unanswered.remove(&ticket)?;
        self.send_notes(actions);
        Some(answered.call)
    }

    /// Sends `shard` all that it may have missed.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        let own = self.unanswered.values().filter(|each| each.shard == shard);
        actions.extend(own.map(Inquiry::action));
    }

    /// For each request that has no answer yet, its call and its shard.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.unanswered.values().map(|each| (each.call, each.shard))
    }

    fn send_notes(&mut self, actions: &mut Vec<Action>) {
        while !self.unsent_notes.is_empty()
            && self.unanswered.values().filter(|each| each.is_note()).count() < NOTES_IN_FLIGHT
            && let Some(next) = self.unsent_notes.pop_front()
        {
            self.send(next, actions);
        }
    }

    fn send(&mut self, inquiry: Inquiry, actions: &mut Vec<Action>) {
        actions.push(inquiry.action());
        self.unanswered.insert(inquiry.request.ticket, inquiry);
    }
}

impl Inquiry {
    fn is_note(&self) -> bool {
        matches!(self.request.kind, Some(RequestKind::Note(_)))
    }

    fn action(&self) -> Action {
        Action::Send(self.shard, Request::Version(Box::new(self.request.clone())))
    }
}
