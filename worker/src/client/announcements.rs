//! Requests that go to whole shards, rather than to a bucket.

use std::collections::{BTreeSet, VecDeque};

use gradmill_proto::data::{Attendance, Reply, Request};

use super::{Action, CallId};

#[derive(Debug)]
struct Announcement {
    call: CallId,
    request: Request,
    unanswered: BTreeSet<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Announcements {
    /// Only the first is on the wire.
    queue: VecDeque<Announcement>,
    versions: u64,
    /// The latest that all have answered. A shard's next primary has not heard it.
    attendance: Option<Request>,
}

impl Announcements {
    /// Queues `request` for `shards`. Like `attend`, it returns how many things the call must then
    /// wait for: one, the last answer.
    pub(super) fn tell(
        &mut self,
        call: CallId,
        shards: impl IntoIterator<Item = u32>,
        request: Request,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.queue.push_back(Announcement {
            call,
            request,
            unanswered: shards.into_iter().collect(),
        });
        if self.queue.len() == 1 {
            self.send_first(actions);
        }
        1
    }

    pub(super) fn attend(
        &mut self,
        call: CallId,
        shards: u32,
        attendance: Attendance,
        actions: &mut Vec<Action>,
    ) -> usize {
        self.versions += 1;
        self.tell(call, 0..shards, Request::Attend { version: self.versions, attendance }, actions)
    }

    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        let is_due = |first: &&Announcement| {
            first.unanswered.contains(&shard) || matches!(first.request, Request::Attend { .. })
        };
        let first = self.queue.front().filter(is_due).map(|first| &first.request);
        actions.extend(
            self.attendance.iter().chain(first).map(|request| Action::Send(shard, request.clone())),
        );
    }

    /// Returns the call that `reply` is news for, and whether it was the last that this awaited.
    pub(super) fn acknowledge(
        &mut self,
        shard: u32,
        reply: &Reply,
        actions: &mut Vec<Action>,
    ) -> Option<(CallId, bool)> {
        let Announcement { call, request, unanswered } = self.queue.front_mut()?;
        let (sent, answered) = match (request, reply) {
            (Request::Attend { version, .. }, Reply::Attended(answered)) => (*version, *answered),
            (Request::Command { sequence, .. }, Reply::Command { sequence: answered, .. }) => {
                (*sequence, *answered)
            }
            (Request::Linger, Reply::AllLeaving) => (0, 0),
            _ => return None,
        };
        let call = (sent == answered && unanswered.remove(&shard)).then_some(*call)?;
        let Some(done) = self.queue.pop_front_if(|first| first.unanswered.is_empty()) else {
            return Some((call, false));
        };
        if matches!(done.request, Request::Attend { .. }) {
            self.attendance = Some(done.request);
        }
        self.send_first(actions);
        Some((call, true))
    }

    /// The shards that `call` waits for.
    pub(super) fn awaited(&self, call: CallId) -> impl Iterator<Item = u32> {
        self.queue
            .iter()
            .filter(move |each| each.call == call)
            .flat_map(|each| each.unanswered.iter().copied())
    }

    pub(super) fn unanswered(&self) -> usize {
        self.queue.len()
    }

    fn send_first(&self, actions: &mut Vec<Action>) {
        if let Some(Announcement { request, unanswered, .. }) = self.queue.front() {
            actions.extend(unanswered.iter().map(|&shard| Action::Send(shard, request.clone())));
        }
    }
}
