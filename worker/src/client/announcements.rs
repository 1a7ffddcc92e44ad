//! Requests that go to whole shards rather than to a bucket: attendance, commands and `Linger`.
//!
//! They are sent one at a time and in order. The next starts once every addressed shard has
//! answered the one before.

use std::collections::{BTreeSet, VecDeque};

use gradmill_proto::data::{Attendance, Reply, Request};

use super::{Action, CallId};

#[derive(Debug)]
struct Announcement {
    call: CallId,
    request: Request,
    /// The shards that have yet to answer.
    unanswered: BTreeSet<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Announcements {
    /// The unfinished announcements. Only the first is on the wire.
    queue: VecDeque<Announcement>,
    /// The version number of the latest `Attend` request.
    versions: u64,
    /// The latest `Attend` request that all shards have answered. It is repeated on each new
    /// connection, because a shard's next primary has not heard it.
    attendance: Option<Request>,
}

impl Announcements {
    /// Queues `request` for `shards`. Returns how many things the call must wait for, which is
    /// always one: the last shard's answer.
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

    /// Tells all shards which rounds are to wait for this worker. Returns the same as `tell`.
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

    /// Sends `shard` what it may have missed. An `Attend` in progress is repeated even if the shard
    /// has answered it, as the shard may have a new primary.
    pub(super) fn resend(&self, shard: u32, actions: &mut Vec<Action>) {
        let is_due = |first: &&Announcement| {
            first.unanswered.contains(&shard) || matches!(first.request, Request::Attend { .. })
        };
        let first = self.queue.front().filter(is_due).map(|first| &first.request);
        actions.extend(
            self.attendance.iter().chain(first).map(|request| Action::Send(shard, request.clone())),
        );
    }

    /// Records a shard's answer to the announcement in progress. Returns that announcement's call
    /// and whether this was its last answer, or `None` for a stale or duplicate reply.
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
        if sent != answered || !unanswered.remove(&shard) {
            return None;
        }
        let call = *call;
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
            .filter(move |announcement| announcement.call == call)
            .flat_map(|announcement| announcement.unanswered.iter().copied())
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
