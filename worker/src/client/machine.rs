//! The stages of each kind of call.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::config::{NodeConfig, OnWorkerLoss};
use gradmill_common::error::Failure;
use gradmill_common::key::Key;
use gradmill_common::member::{self, Notice};
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{Answer, Ask, Mark, Wait};
use gradmill_common::protocol::data::{Attendance, KeyId, Recipient, Reply, Request};
use gradmill_common::protocol::job::Job;
use gradmill_common::{Error, Result};

use super::announcements::Announcements;
use super::declaration::Declaration;
use super::lanes::{Lanes, Settled};
use super::resume::Resumption;
use super::watch::Watch;
use super::{Action, Call, CallId, Event, Output, RowWork, protocol_error};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Init,
    Push,
    Pull,
    Flush,
    Barrier,
    Resume,
    Lookup,
    Command,
    Checkpoint,
    Close,
    Abort,
}

/// What a call does next, once all that it now waits for has come.
#[derive(Debug)]
enum Next {
    Finish,
    /// Or, after an error, remove from the servers what has been stored.
    Publish(Declaration),
    Withdraw(Vec<KeyId>),
    Barrier(u64),
    Resume(Resumption),
    SayLeft {
        wait_for_others: bool,
    },
    AwaitEnd,
}

#[derive(Debug)]
struct Progress {
    kind: Kind,
    since: Instant,
    /// Slices, answers and replies that have yet to come.
    remaining: usize,
    next: Next,
    error: Option<Error>,
    dropped: BTreeSet<Key>,
    output: Output,
}

/// One worker's side of the protocol.
#[derive(Debug)]
pub struct Client {
    node: NodeId,
    num_servers: u32,
    pub(super) num_workers: u32,
    is_replicated: bool,
    pub(super) on_worker_loss: OnWorkerLoss,
    /// Where its tickets and the numbers of its commands start, so that a reply which was meant for
    /// its predecessor is not taken for its own.
    first_number: u64,
    /// For a newcomer: the first round of each key that it takes part in, and the first position.
    pub(super) first_rounds: BTreeMap<KeyId, u64>,
    pub(super) first_position: u64,
    pub(super) lanes: Lanes,
    watch: Watch,
    calls: BTreeMap<CallId, Progress>,
    /// The call that made each unanswered ask.
    asks: BTreeMap<u64, CallId>,
    asks_made: u64,
    next_barrier: Mark,
    announcements: Announcements,
    is_closing: bool,
    needs_servers: bool,
    is_scheduler_gone: bool,
    /// How the job ended, once it has.
    end: Option<Result<()>>,
    pub(super) actions: Vec<Action>,
}

impl Client {
    /// A worker that has just joined its job. Its first actions come with the first step.
    pub fn new(config: &NodeConfig, job: &Job, now: Instant) -> Self {
        let newcomer = job.workers.get(job.rank as usize).filter(|own| own.is_newcomer);
        let first_number = newcomer.map_or(0, |own| own.incarnation / 2);
        let mut client = Self {
            node: NodeId::worker(job.rank),
            num_servers: job.num_servers(),
            num_workers: job.num_workers(),
            is_replicated: job.is_replicated,
            on_worker_loss: job.on_worker_loss,
            first_number,
            first_rounds: BTreeMap::new(),
            first_position: 1,
            lanes: Lanes::new(first_number),
            watch: Watch::new(config, job, now),
            calls: BTreeMap::new(),
            asks: BTreeMap::new(),
            asks_made: 0,
            next_barrier: Mark::default(),
            announcements: Announcements::default(),
            is_closing: false,
            needs_servers: true,
            is_scheduler_gone: false,
            end: None,
            actions: Vec::new(),
        };
        client.actions.extend(client.watch.dials());
        if newcomer.is_some() {
            client.skip_setup();
        }
        client
    }

    /// Takes one event, and returns what is to be done.
    pub fn step(&mut self, now: Instant, event: Event) -> impl Iterator<Item = Action> {
        match (event, &self.end) {
            (Event::Call(id, _), Some(end)) => {
                self.actions.push(Action::Finish(id, end.clone().and(Err(Error::Closed))));
            }
            (_, Some(_)) => {}
            // The servers no longer expect this worker in any round.
            (Event::Call(id, call), _) if self.is_closing && !matches!(call, Call::Abort(_)) => {
                self.actions.push(Action::Finish(id, Err(Error::Closed)));
            }
            (Event::Call(id, call), _) => self.begin(now, id, call),
            (Event::Connected(server), _) => {
                self.watch.connected(server);
                self.announcements.resend(server, &mut self.actions);
                self.lanes.resend(server, self.is_replicated, &mut self.actions);
            }
            (Event::Disconnected(server, outage), _) => {
                self.watch.disconnected(now, server, outage)
            }
            (Event::Reply(server, reply), _) => {
                self.watch.progressed(now);
                self.reply(server, reply);
            }
            (Event::Notice(notice), _) => self.notice(now, notice),
            (Event::Tick, _) => self.tick(now),
        }
        while let Some(Settled { call, spec, trouble, turn }) = self.lanes.settled.pop_front() {
            if let Some(turn) = turn
                && let Some(Progress { next: Next::Resume(resumption), .. }) =
                    self.calls.get_mut(&call)
            {
                resumption.turns.push(turn);
            }
            if trouble.dropped {
                self.calls
                    .entry(call)
                    .and_modify(|progress| progress.dropped.extend([spec.key.clone()]));
            }
            self.settle(call, trouble.error);
        }
        self.actions.drain(..)
    }

    fn begin(&mut self, now: Instant, id: CallId, call: Call) {
        let (kind, awaited, next) = match call {
            Call::Init(keys) => {
                let declaration = Declaration::new(id, keys, self.asks_made + 1);
                let asks = declaration.asks().map(|ask| self.ask(id, ask)).sum();
                (Kind::Init, asks, Next::Publish(declaration))
            }
            Call::Exchange { items, priority } => {
                let kind = if items.iter().any(|item| item.pull) { Kind::Pull } else { Kind::Push };
                let queue = |(position, item)| {
                    self.lanes.exchange(id, position, item, priority, &mut self.actions)
                };
                (kind, items.into_iter().enumerate().map(queue).sum(), Next::Finish)
            }
            Call::Rows { items, priority } => {
                let is_push = items.iter().all(|item| matches!(item.work, RowWork::Push(..)));
                let queue = |(position, item)| {
                    self.lanes.rows(id, position, item, priority, &mut self.actions)
                };
                let requests = items.into_iter().enumerate().map(queue).sum();
                (if is_push { Kind::Push } else { Kind::Pull }, requests, Next::Finish)
            }
            Call::Flush(keys) => (Kind::Flush, self.mark(id, keys, true), Next::Finish),
            Call::Drain(keys) => (Kind::Flush, self.mark(id, keys, false), Next::Finish),
            // What a worker pushed before a barrier is visible to all after it. On a key with
            // rounds a pull sees to that, and waiting here could wait for the barrier itself.
            Call::Barrier(position) => {
                let keys = self.lanes.key_ids(|spec| !spec.mode.has_rounds());
                (Kind::Barrier, self.mark(id, keys, true), Next::Barrier(position))
            }
            Call::EndSetup(named) => {
                self.end_setup(named);
                (Kind::Resume, self.ask(id, Ask::Pass(Mark::first_at(1))), Next::Finish)
            }
            Call::Resume { named, others } => {
                (Kind::Resume, 0, Next::Resume(Resumption::new(named, others)))
            }
            Call::Discover(known) => {
                (Kind::Lookup, self.ask(id, Ask::ListKeys { from: known as u64 }), Next::Finish)
            }
            // Nobody needs to be told.
            Call::Close { .. } if self.node == NodeId::READER => (Kind::Close, 0, Next::Finish),
            Call::Command { servers, recipient, body } => {
                let request =
                    Request::Command { sequence: self.first_number + id, recipient, body };
                let kind = if recipient == Recipient::Checkpoints {
                    Kind::Checkpoint
                } else {
                    Kind::Command
                };
                (
                    kind,
                    self.announcements.tell(id, servers, request, &mut self.actions),
                    Next::Finish,
                )
            }
            Call::Close { wait_for_others } => {
                self.is_closing = true;
                let leave = Attendance::Until(self.lanes.unfinished());
                // Nothing waits for this answer: `Left` follows, and implies it.
                self.ask(CallId::MAX, Ask::Leaving);
                let awaited =
                    self.attend(id, leave) + self.mark(id, self.lanes.key_ids(|_| true), true);
                (Kind::Close, awaited, Next::SayLeft { wait_for_others })
            }
            Call::Abort(failure) => {
                self.fail(failure);
                (Kind::Abort, 0, Next::AwaitEnd)
            }
        };
        let (error, dropped, output) = Default::default();
        self.calls.insert(
            id,
            Progress { kind, since: now, remaining: awaited + 1, next, error, dropped, output },
        );
        self.settle(id, None);
    }

    /// Counts one awaited thing as come, and moves the call on if that was the last.
    fn settle(&mut self, id: CallId, error: Option<Error>) {
        let Some(progress) = self.calls.get_mut(&id) else { return };
        // In a group every key skips, but only one error names the cause.
        let is_vague = |error: &Error| matches!(error, Error::NotFinite { worker: None, .. });
        progress
            .error
            .take_if(|first| is_vague(first) && error.as_ref().is_some_and(|next| !is_vague(next)));
        progress.error = progress.error.take().or(error);
        progress.remaining -= 1;
        if progress.remaining > 0 {
            return;
        }
        let (awaited, next) =
            match (std::mem::replace(&mut progress.next, Next::Finish), &progress.error) {
                (Next::Publish(Declaration { ids, owned, .. }), None) => {
                    progress.output.keys = ids;
                    if owned.is_empty() {
                        return self.finish(id, Ok(()));
                    }
                    (self.ask(id, Ask::Publish(owned)), Next::Finish)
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
                    ids.iter().for_each(|&key| self.lanes.forget(key));
                    (self.ask(id, Ask::Withdraw { ids, reason }), Next::Finish)
                }
                (Next::Barrier(position), _) => {
                    let mark = self.next_barrier.max(Mark::first_at(position));
                    self.next_barrier = mark.next();
                    (self.ask(id, Ask::Barrier(mark)), Next::Finish)
                }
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
                        self.ask(id, Ask::Left),
                        if wait_for_others { Next::AwaitEnd } else { Next::Finish },
                    )
                }
                (Next::AwaitEnd, _) => (1, Next::AwaitEnd),
                _ => return self.finish(id, Ok(())),
            };
        if let Some(progress) = self.calls.get_mut(&id) {
            (progress.remaining, progress.next) = (awaited.max(1), next);
        }
        if awaited == 0 {
            self.settle(id, None);
        }
    }

    fn finish(&mut self, id: CallId, result: Result<()>) {
        let Some(Progress { kind, error, dropped, mut output, .. }) = self.calls.remove(&id) else {
            return;
        };
        // The caller may not be waiting, now or ever.
        if let (Kind::Push | Kind::Pull, Some(error)) = (kind, &error) {
            tracing::warn!("{error}");
        }
        if let (Kind::Close, Some(key)) = (kind, dropped.first()) {
            tracing::warn!("a last push of key {key} missed its quorum, and was dropped");
        }
        output.delivery.dropped.extend(dropped);
        self.actions.push(Action::Finish(id, result.clone().and(error.map_or(Ok(output), Err))));
        // Another thread may still have calls under way, and they would never be answered.
        if kind == Kind::Close && self.end.is_none() {
            self.end(result);
        }
    }

    fn reply(&mut self, server: u32, reply: Reply) {
        match reply {
            Reply::Slice { .. } | Reply::Held { .. } => self.lanes.reply(reply, &mut self.actions),
            Reply::Attended(_) | Reply::Command { .. } => self.acknowledged(server, reply),
            Reply::Logged { .. } => {}
            Reply::Failed(failure) => {
                self.fail(failure.clone());
                self.end(Err(failure.into()));
            }
        }
    }

    fn notice(&mut self, now: Instant, notice: Notice) {
        if let Notice::SchedulerGone(_) | Notice::Pulse(_) = notice {
            self.is_scheduler_gone = matches!(notice, Notice::SchedulerGone(_));
        }
        match notice {
            // Only the scheduler could end this worker's `close`.
            Notice::SchedulerGone(error) | Notice::Answered { answer: Err(error), .. }
                if !self.needs_servers =>
            {
                self.end(Err(error))
            }
            Notice::Answered { id, answer } => {
                self.watch.progressed(now);
                if let Some(call) = self.asks.remove(&id) {
                    let error = answer.and_then(|answer| self.answered(call, id, answer)).err();
                    self.settle(call, error);
                }
            }
            Notice::Pulse(pulse) => self.watch.hear(now, Some(pulse)),
            Notice::SchedulerDown | Notice::SchedulerGone(_) => self.watch.hear(now, None),
            Notice::Changed(job) if self.needs_servers => {
                self.watch.see(now, &job, &mut self.actions)
            }
            Notice::Ended(result) => self.end(result),
            Notice::Started(_) | Notice::Changed(_) => {}
        }
    }

    fn answered(&mut self, id: CallId, ask: u64, answer: Answer) -> Result<()> {
        let Some(progress) = self.calls.get_mut(&id) else { return Ok(()) };
        match (answer, &mut progress.next) {
            (Answer::Placed(placements), Next::Publish(declaration)) => {
                let Self { lanes, actions, num_servers, .. } = self;
                progress.remaining +=
                    declaration.place(ask, &placements, *num_servers, lanes, actions)?;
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
                keys.into_iter().try_for_each(|(spec, placed)| {
                    self.lanes.add_key(&spec, &placed, self.num_servers as usize)?;
                    progress.output.found.push((placed.id, spec));
                    Ok(())
                })
            }
            (Answer::Placed(_) | Answer::Listed(_), _) | (_, Next::Publish(_)) => {
                Err(protocol_error("the scheduler answered another question"))
            }
            // With no rounds to go by, a newcomer numbers its barriers on from its predecessor's.
            (Answer::Reached(mark), Next::Resume(_)) if self.first_position == 1 => {
                self.next_barrier = mark;
                Ok(())
            }
            (Answer::Done | Answer::Reached(_), _) => Ok(()),
        }
    }

    fn tick(&mut self, now: Instant) {
        if let Some((server, incarnation, cause)) =
            self.watch.lost_server(now).filter(|_| self.needs_servers)
        {
            // In a job that survives losses, this worker may be the one that is cut off.
            let is_resilient = self.is_replicated || self.on_worker_loss != OnWorkerLoss::Fail;
            match (is_resilient && !self.is_scheduler_gone, self.node) {
                // It waits for the job to notice.
                (true, NodeId::READER) => {}
                (true, _) => drop(self.ask(CallId::MAX, Ask::Suspect { incarnation, cause })),
                (false, _) => self.fail(Failure::Lost { node: server, cause }),
            }
        }
        if self.watch.is_due(now) {
            // Nobody waits for a plain push. `close` waits for the others, who time out themselves.
            let oldest = self.calls.iter().find(|(_, progress)| progress.kind != Kind::Push);
            let may_time_out = oldest.is_some_and(|(_, progress)| progress.kind != Kind::Close);
            let wait = oldest.map(|(&id, progress)| self.describe(now, id, progress));
            self.watch.report(now, wait, may_time_out, &mut self.actions);
        }
    }

    fn describe(&self, now: Instant, id: CallId, progress: &Progress) -> Wait {
        let shares =
            self.announcements.awaited(id).chain(self.lanes.holding(id).map(|(_, share)| share));
        let mut awaited =
            Vec::from_iter(BTreeSet::from_iter(shares.map(|share| self.watch.primary(share))));
        awaited.extend(awaited.is_empty().then_some(NodeId::SCHEDULER));
        let name = format!("{:?}", progress.kind).to_lowercase();
        let what = match self.lanes.holding(id).next() {
            Some((spec, _)) => format!("the {name} of key {}", spec.key),
            None => name,
        };
        Wait { waiting: vec![self.node], awaited, what, duration: now - progress.since }
    }

    /// This and the next two return how many things the call must then wait for.
    pub(super) fn ask(&mut self, call: CallId, ask: Ask) -> usize {
        self.asks_made += 1;
        self.asks.insert(self.asks_made, call);
        self.actions.push(Action::Member(member::Event::Ask { id: self.asks_made, ask }));
        1
    }

    fn mark(&mut self, call: CallId, keys: Vec<KeyId>, reports: bool) -> usize {
        keys.into_iter().map(|key| self.lanes.mark(call, key, reports, &mut self.actions)).sum()
    }

    pub(super) fn attend(&mut self, call: CallId, attendance: Attendance) -> usize {
        self.announcements.attend(call, self.num_servers, attendance, &mut self.actions)
    }

    fn acknowledged(&mut self, server: u32, reply: Reply) {
        let Some((call, is_last)) =
            self.announcements.acknowledge(server, &reply, &mut self.actions)
        else {
            return;
        };
        if let (Reply::Command { result, .. }, Some(progress)) = (reply, self.calls.get_mut(&call))
        {
            let replies = &mut progress.output.replies;
            replies.resize(self.num_servers as usize, Ok(Bytes::new()));
            replies[server as usize] = result.map_err(|reason| Error::Command { server, reason });
        }
        if is_last {
            self.settle(call, None);
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.actions.push(Action::Member(member::Event::Fail(failure)));
    }

    fn hang_up(&mut self) {
        self.needs_servers = false;
        self.actions.push(Action::HangUp);
    }

    fn end(&mut self, result: Result<()>) {
        self.end = Some(result.clone());
        self.hang_up();
        self.lanes = Lanes::default();
        for (id, kind) in
            self.calls.iter().map(|(&id, progress)| (id, progress.kind)).collect::<Vec<_>>()
        {
            self.finish(
                id,
                if kind == Kind::Close {
                    result.clone()
                } else {
                    result.clone().and(Err(Error::Closed))
                },
            );
        }
    }
}
