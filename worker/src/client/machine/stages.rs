//! Moves each kind of call through its stages.
//!
//! A stage counts the replies, answers and parts of lanes that it waits for. Each of them calls
//! `settle` once, and the last starts the next stage or finishes the call. Functions that send
//! something for a call return how much they have added to that count.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::ControlFlow;
use std::time::Instant;

use gradmill_common::key::Key;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result};
use gradmill_proto::control::{Answer, BarrierId, SchedulerRequest};
use gradmill_proto::data::{Attendance, KeyId, Recipient, Reply, Request, When};
use gradmill_proto::journal::JournalReply;

use super::resume::Resumption;
use super::{Client, NO_CALL};
use crate::client::declaration::Declaration;
use crate::client::lanes::Settled;
use crate::client::{
    Action, Call, CallId, Output, Placed, RowWork, StepCall, StepOutput, VersionOutput,
    protocol_error,
};

/// The kind of a call. In lower case, these are also the names of waits in logs and errors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Init,
    Push,
    Pull,
    PushPull,
    Step,
    Preview,
    Collective,
    Flush,
    Barrier,
    Resume,
    Lookup,
    Command,
    Checkpoint,
    Save,
    Snapshot,
    Linger,
    Close,
    Abort,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What a call does next, once everything that its current stage waits for has come.
#[derive(Debug)]
enum Next {
    Finish,
    /// Asks the scheduler to publish the new keys or, after an error, removes them from the
    /// servers.
    Publish(Declaration),
    /// Tells the scheduler that these keys, which have been removed, will not be created.
    Withdraw(Vec<KeyId>),
    /// Enters the next barrier at this position.
    Barrier(u64),
    Resume(Resumption),
    /// Makes collectives wait for this newcomer too, from this position on.
    Attend(u64),
    /// Hangs up on the servers, and tells the scheduler that this worker has left.
    SayLeft {
        wait_for_others: bool,
    },
    /// Waits for the end of the job.
    AwaitEnd,
    /// Goes on with the next stage of the call's `OpenVersionCall`.
    VersionStage,
}

/// A call under way.
#[derive(Debug)]
pub(super) struct Progress {
    pub(super) kind: Kind,
    pub(super) since: Instant,
    /// How many parts of lanes, answers and replies have yet to come.
    remaining: usize,
    next: Next,
    error: Option<Error>,
    /// The keys whose pushes have missed their quorum.
    dropped: BTreeSet<Key>,
    output: Output,
}

impl Client {
    /// Starts the first stage of a new call.
    pub(super) fn begin(&mut self, now: Instant, id: CallId, call: Call) {
        self.was_called = true;
        if let Some(position) = self.first_round_position.take_if(|_| call.is_push()) {
            self.journal.pass(position, &mut self.actions);
        }
        let (kind, awaited, next) = match call {
            Call::Init(keys) => {
                let declaration = Declaration::new(id, keys, self.last_request_id + 1);
                let awaited = declaration.requests().map(|request| self.ask(id, request)).sum();
                (Kind::Init, awaited, Next::Publish(declaration))
            }
            _ if self.node == NodeId::READER
                && let Some(keys) = self.keys_to_hold(&call) =>
            {
                (Kind::Pull, self.begin_reading(id, keys, Some(call)), Next::VersionStage)
            }
            Call::Exchange(ref items) => {
                let kind = match items.iter().find(|item| item.pull) {
                    Some(item) if item.push.is_some() => Kind::PushPull,
                    Some(_) => Kind::Pull,
                    None => Kind::Push,
                };
                (kind, self.queue(id, call, When::Now), Next::Finish)
            }
            Call::Rows(ref items) => {
                let is_push = items.iter().all(|item| matches!(item.work, RowWork::Push(..)));
                let kind = if is_push { Kind::Push } else { Kind::Pull };
                (kind, self.queue(id, call, When::Now), Next::Finish)
            }
            Call::Held(hold, call) => {
                (Kind::Pull, self.queue(id, *call, When::Held(hold)), Next::Finish)
            }
            Call::Version(call) => {
                let (kind, awaited) = self.begin_version_call(id, call);
                (kind, awaited, Next::VersionStage)
            }
            Call::Step { series, turn, call } => {
                let kind =
                    if matches!(call, StepCall::Preview(_)) { Kind::Preview } else { Kind::Step };
                (kind, self.begin_step_call(id, series, turn, call), Next::Finish)
            }
            Call::Collective { group, legs } => (
                Kind::Collective,
                self.collectives.begin(id, group, legs, &mut self.actions),
                Next::Finish,
            ),
            Call::Journal(kind, payload) => {
                let awaited = self.journal.request(id, kind, payload, &mut self.actions);
                (Kind::Collective, awaited, Next::Finish)
            }
            Call::Arrive(join_point) => {
                let position = join_point.position;
                (Kind::Resume, self.arrive(id, join_point), Next::Attend(position))
            }
            Call::Flush(keys) => (Kind::Flush, self.mark(id, keys, true), Next::Finish),
            Call::Drain(keys) => (Kind::Flush, self.mark(id, keys, false), Next::Finish),
            // What a worker pushed before a barrier must be visible to all after it, so the barrier
            // waits for those pushes. Keys with rounds are left out: a pull waits for their rounds
            // anyway, and such a round could itself be waiting for a worker that is at the barrier.
            Call::Barrier(position) => {
                let keys = self.lanes.key_ids(|spec| !spec.mode.has_rounds());
                (Kind::Barrier, self.mark(id, keys, true), Next::Barrier(position))
            }
            Call::EndSetup(named) => {
                self.end_setup(named);
                (
                    Kind::Resume,
                    self.ask(id, SchedulerRequest::Pass(BarrierId::first_at(1))),
                    Next::Finish,
                )
            }
            Call::Resume { named, others } => {
                (Kind::Resume, 0, Next::Resume(Resumption::new(named, others)))
            }
            Call::Discover(known) => (
                Kind::Lookup,
                self.ask(id, SchedulerRequest::ListKeys { from: known as u64 }),
                Next::Finish,
            ),
            Call::Command { shards, recipient, body } => {
                let request =
                    Request::Command { sequence: self.first_number + id, recipient, body };
                let kind = if recipient == Recipient::Checkpoints {
                    Kind::Checkpoint
                } else {
                    Kind::Command
                };
                (
                    kind,
                    self.announcements.tell(id, shards, request, &mut self.actions),
                    Next::Finish,
                )
            }
            // The job does not track readers, so a reader has nobody to tell.
            Call::Close { .. } if self.node == NodeId::READER => (Kind::Close, 0, Next::Finish),
            Call::Close { wait_for_others } => {
                self.is_closing = true;
                let leaving = if self.collectives.is_idle() {
                    self.stop_attending(id)
                } else {
                    // `close_once_released` settles this.
                    self.held_close = Some(id);
                    1
                };
                let awaited = leaving + self.mark(id, self.lanes.key_ids(|_| true), true);
                (Kind::Close, awaited, Next::SayLeft { wait_for_others })
            }
            Call::Linger => {
                // A lingering worker has no step left to repeat, and wants the latest weights.
                self.lanes.repeated_steps.clear();
                let awaited = self.stop_attending(id)
                    + self.announcements.tell(id, 0..1, Request::Linger, &mut self.actions);
                (Kind::Linger, awaited, Next::Finish)
            }
            Call::Abort(failure) => {
                self.fail(failure);
                (Kind::Abort, 0, Next::AwaitEnd)
            }
        };
        // Count one more than the call awaits, and settle that one below. So a call that awaits
        // nothing moves on by the same path.
        let remaining = awaited + 1;
        let output = Output::default();
        self.calls.insert(
            id,
            Progress {
                kind,
                since: now,
                remaining,
                next,
                error: None,
                dropped: BTreeSet::new(),
                output,
            },
        );
        self.meet_needs();
        self.settle(id, None);
    }

    /// Puts an `Exchange` or a `Rows` on the lanes, and returns the number of parts. `when` says
    /// which version its reads want.
    pub(super) fn queue(&mut self, id: CallId, call: Call, when: When) -> usize {
        let mut parts = 0;
        match call {
            Call::Exchange(items) => {
                let mut place = 0;
                for item in items {
                    let keys = item.keys as usize;
                    parts += self.lanes.exchange(id, place, item, when.clone(), &mut self.actions);
                    place += keys;
                }
            }
            Call::Rows(items) => {
                for (place, item) in items.into_iter().enumerate() {
                    parts += self.lanes.rows(id, place, item, when.clone(), &mut self.actions);
                }
            }
            _ => {}
        }
        parts
    }

    /// Lets rounds and barriers go on without this worker, after its last pushes.
    fn stop_attending(&mut self, id: CallId) -> usize {
        // Nothing waits for this answer: `Left` follows, and implies it.
        self.ask(NO_CALL, SchedulerRequest::Leaving);
        self.attend(id, Attendance::Until(self.lanes.unfinished()))
    }

    /// Goes on with a held-back `close` once the shards have released all requests of collectives.
    /// Until then, a shard's next primary could need those requests again.
    pub(super) fn close_once_released(&mut self) {
        if let Some(id) = self.held_close.take_if(|_| self.collectives.is_idle()) {
            let awaited = self.stop_attending(id);
            self.await_more(id, awaited);
            self.settle(id, None);
        }
    }

    /// Adds `count` to the number of things that the call waits for.
    pub(super) fn await_more(&mut self, id: CallId, count: usize) {
        self.calls.entry(id).and_modify(|progress| progress.remaining += count);
    }

    pub(super) fn settle_journal(&mut self, id: CallId, reply: JournalReply) {
        self.calls.entry(id).and_modify(|progress| progress.output.journal = reply);
        self.settle(id, None);
    }

    pub(super) fn settle_step(&mut self, id: CallId, output: StepOutput) {
        self.calls.entry(id).and_modify(|progress| progress.output.step = output);
        self.settle(id, None);
    }

    /// Counts one of the things that the call waits for as done, with its `error` if it failed. If
    /// it was the last, starts the call's next stage or finishes the call.
    pub(super) fn settle(&mut self, id: CallId, error: Option<Error>) {
        let Some(progress) = self.calls.get_mut(&id) else { return };
        progress.error = crate::client::merge_errors(progress.error.take(), error);
        progress.remaining -= 1;
        if progress.remaining > 0 {
            return;
        }
        let (awaited, next) =
            match (std::mem::replace(&mut progress.next, Next::Finish), &progress.error) {
                (Next::Publish(Declaration { placed, owned, .. }), None) => {
                    progress.output.keys = placed;
                    if owned.is_empty() {
                        return self.finish(id, Ok(()));
                    }
                    (self.ask(id, SchedulerRequest::Publish(owned)), Next::Finish)
                }
                (Next::Publish(Declaration { owned, .. }), Some(_)) if !owned.is_empty() => {
                    let remove = |&key| self.lanes.remove(id, key, &mut self.actions);
                    (owned.iter().map(remove).sum(), Next::Withdraw(owned))
                }
                (Next::Withdraw(ids), Some(error)) => {
                    let reason = match error {
                        Error::NotCreated { reason, .. } => reason.clone(),
                        other => other.to_string(),
                    };
                    for &key in &ids {
                        self.lanes.forget(key);
                    }
                    (self.ask(id, SchedulerRequest::Withdraw { ids, reason }), Next::Finish)
                }
                (Next::Barrier(position), _) => {
                    let barrier = self.next_barrier.max(BarrierId::first_at(position));
                    self.next_barrier = barrier.next();
                    (self.ask(id, SchedulerRequest::Barrier(barrier)), Next::Finish)
                }
                (Next::Attend(position), None) => (self.attend_from(id, position), Next::Finish),
                (Next::Resume(mut resumption), None) => {
                    progress.output.resumed.clone_from(&resumption.resumed);
                    match self.resume(id, &mut resumption) {
                        Ok(Some(awaited)) => (awaited, Next::Resume(resumption)),
                        ended => return self.finish(id, ended.map(drop)),
                    }
                }
                (Next::SayLeft { wait_for_others }, _) => {
                    self.hang_up();
                    (
                        self.ask(id, SchedulerRequest::Left),
                        if wait_for_others { Next::AwaitEnd } else { Next::Finish },
                    )
                }
                (Next::VersionStage, _) => {
                    let error = progress.error.take();
                    match self.advance_flow(id, error) {
                        ControlFlow::Continue(awaited) => (awaited, Next::VersionStage),
                        ControlFlow::Break(result) => return self.finish_flow(id, result),
                    }
                }
                // Nothing settles this stage. Only `Client::end` finishes the call.
                (Next::AwaitEnd, _) => (1, Next::AwaitEnd),
                _ => return self.finish(id, Ok(())),
            };
        if let Some(progress) = self.calls.get_mut(&id) {
            progress.remaining = awaited.max(1);
            progress.next = next;
        }
        if awaited == 0 {
            self.settle(id, None);
        }
    }

    fn finish_flow(&mut self, id: CallId, result: Result<VersionOutput>) {
        if let Some(progress) = self.calls.get_mut(&id) {
            match result {
                Ok(output) => progress.output.version = Some(Box::new(output)),
                Err(error) => progress.error = Some(error),
            }
        }
        self.finish(id, Ok(()));
    }

    /// Ends a call. An error in `result` takes precedence over any that the call has collected.
    pub(super) fn finish(&mut self, id: CallId, result: Result<()>) {
        let Some(Progress { kind, error, dropped, mut output, .. }) = self.calls.remove(&id) else {
            return;
        };
        // Log the error, as the caller may not be waiting, now or ever.
        if let (Kind::Push | Kind::Pull | Kind::PushPull, Some(error)) = (kind, &error) {
            tracing::warn!("{error}");
        }
        if let (Kind::Save, Some(error)) = (kind, &error) {
            tracing::warn!("a save has failed: {error}");
        }
        // A `close` or a failed call returns no `Delivery` that could report the dropped pushes.
        if kind == Kind::Close || result.is_err() || error.is_some() {
            for key in &dropped {
                tracing::warn!("a push of key {key} missed its quorum, and was dropped");
            }
        }
        output.delivery.dropped.extend(dropped);
        self.actions.push(Action::Finish(id, result.clone().and(error.map_or(Ok(output), Err))));
        // End the client after `close`. Another thread may still have calls under way, which would
        // otherwise never be answered.
        if kind == Kind::Close && self.end.is_none() {
            self.end(result);
        }
    }

    /// Settles the parts that the lanes have finished.
    pub(super) fn settle_lanes(&mut self) {
        while let Some(Settled { call, spec, keys, failure, survey_reply }) =
            self.lanes.settled.pop_front()
        {
            let Some(progress) = self.calls.get_mut(&call) else { continue };
            if let (Some(reply), Next::Resume(resumption)) = (survey_reply, &mut progress.next) {
                resumption.survey_replies.push(reply);
            }
            if failure.dropped {
                progress.dropped.insert(spec.key.clone());
            }
            // A lane of several keys counts as one part for each, and `settle` counts the last.
            progress.remaining -= keys as usize - 1;
            self.settle(call, failure.error);
        }
    }

    /// Handles the scheduler's answer to a request that call `id` has made.
    pub(super) fn answered(&mut self, id: CallId, request_id: u64, answer: Answer) -> Result<()> {
        let Some(progress) = self.calls.get_mut(&id) else { return Ok(()) };
        match (answer, &mut progress.next) {
            (Answer::Placed(placements), Next::Publish(declaration)) => {
                progress.remaining += declaration.place(
                    request_id,
                    &placements,
                    &mut self.lanes,
                    &mut self.actions,
                )?;
                Ok(())
            }
            (Answer::Withdrawn { spec, reason }, _) => {
                Err(Error::NotCreated { key: spec.key.clone(), reason })
            }
            (Answer::Conflict { owner, expected, got }, _) => {
                Err(Error::Conflict { owner, expected, got })
            }
            (Answer::Refused(reason), _) => Err(Error::Invalid(reason)),
            (Answer::Listed(keys), Next::Finish) => {
                for (spec, placement) in keys {
                    self.lanes.add_key(&spec, &placement)?;
                    progress.output.found.push((Placed::from_placement(&placement), spec));
                }
                Ok(())
            }
            (Answer::Placed(_) | Answer::Listed(_), _) | (_, Next::Publish(_)) => {
                Err(protocol_error("the scheduler answered another question"))
            }
            // With no rounds to derive a position from, a newcomer numbers its barriers on from its
            // predecessor's.
            (Answer::Reached(barrier), _) if self.continues_barrier_count => {
                self.next_barrier = barrier;
                Ok(())
            }
            (Answer::Done | Answer::Reached(_), _) => Ok(()),
        }
    }

    /// Handles a shard's reply to an announcement.
    pub(super) fn acknowledged(&mut self, shard: u32, reply: Reply) {
        let Some((call, is_last)) =
            self.announcements.acknowledge(shard, &reply, &mut self.actions)
        else {
            return;
        };
        if let (Reply::Command { result, .. }, Some(progress)) = (reply, self.calls.get_mut(&call))
        {
            let server = self.watch.primary(shard).rank;
            let reply = result.map_err(|reason| Error::Command { server, reason });
            progress.output.replies.insert(shard, reply);
        }
        if is_last {
            self.settle(call, None);
        }
    }

    /// Makes the call wait for all earlier requests on `keys`, and with `reports` take their
    /// errors. Returns how many parts the call must wait for.
    fn mark(&mut self, call: CallId, keys: Vec<KeyId>, reports: bool) -> usize {
        self.lanes.mark(call, keys, reports, &mut self.actions)
    }
}
