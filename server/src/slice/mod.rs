//! The life of one slice: its rounds, and when each worker's request is answered.

mod answers;
mod measures;
mod readers;
mod replica;
mod rows;
mod value;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::config::OnWorkerLoss;
use gradmill_common::engine::SMALL_BYTES;
use gradmill_common::key::{KeySpec, Mode};
use gradmill_common::protocol::data::{Attendance, Form, Outcome, Push, Reply, SliceId, Update};
use gradmill_common::runs::Content;
use smallvec::SmallVec;

pub(crate) use self::answers::Stall;
use self::rows::RowRequests;
use self::value::Value;
use crate::meter::Meter;
use crate::round::Round;
use crate::share::Action;
use crate::store::{Computed, Job, Store};

/// What a slice needs of its server.
#[derive(Debug)]
pub(crate) struct Surroundings {
    pub(crate) now: Instant,
    pub(crate) deterministic: bool,
    pub(crate) on_worker_loss: OnWorkerLoss,
    /// By rank.
    pub(crate) attendance: Vec<Attendance>,
    /// The jobs whose reports have yet to come.
    pub(crate) running: usize,
    pub(crate) actions: Vec<Action>,
    pub(crate) meter: Meter,
}

impl Surroundings {
    pub(crate) fn num_workers(&self) -> u32 {
        self.attendance.len() as u32
    }

    pub(crate) fn is_reader(&self, number: u32) -> bool {
        number >= self.num_workers()
    }

    pub(crate) fn reply(
        &mut self,
        rank: u32,
        slice: SliceId,
        asked: Asked,
        outcome: Outcome,
        value: Option<Bytes>,
    ) {
        let Asked { ticket, priority, .. } = asked;
        let reply = Reply::Slice { slice, ticket, priority, outcome, value };
        self.actions.push(Action::Reply(rank, reply));
    }
}

/// A request that is not yet answered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asked {
    pub(crate) ticket: u64,
    pub(crate) priority: i32,
    pub(crate) subject: Subject,
    pub(crate) wants_value: bool,
    /// That of the value.
    pub(crate) codec: Option<Codec>,
    pub(crate) since: Instant,
}

/// What the answer to a request depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Subject {
    Latest,
    /// The sender's push of this round.
    Push(u64),
    /// The value as it was before this round.
    Before(u64),
    /// The sender's turn, once so many rounds are committed.
    Turn(u64),
}

/// One worker's dealings with the slice. It has one request at a time.
#[derive(Debug, Clone, Default)]
struct Seat {
    latest_ticket: u64,
    asked: Option<Asked>,
    pushed: u64,
    committed: u64,
    /// Of the last committed push, for a worker that missed the reply and sends it again.
    outcome: Outcome,
    rows: Option<Box<RowRequests>>,
    /// The updates that the slice had had at its latest pull.
    read_at: Option<u64>,
}

/// A round that is with the store.
#[derive(Debug)]
struct Closed {
    number: u64,
    ranks: SmallVec<[u32; 4]>,
    /// Those who missed the quorum. They wait too, so as to read this round's weights.
    late: Vec<u32>,
    step: u64,
    /// With norm clipping, once the store has summed it.
    squared_norm: Option<f64>,
    /// It waits for the verdict on its group.
    is_held: bool,
    /// The store is done with it, and it waits for the backup.
    is_logged: bool,
    opened_at: Instant,
    closed_at: Instant,
}

impl Closed {
    /// What its pushes are told, if `computed` ends it.
    fn outcome(&self, computed: &Computed) -> Option<Outcome> {
        match (computed, self.squared_norm) {
            (Computed::Updated(_) | Computed::Unchanged(Outcome::Done), Some(squared_norm)) => {
                Some(Outcome::Clipped { squared_norm })
            }
            (Computed::Updated(_), None) => Some(Outcome::Done),
            (Computed::Unchanged(outcome), _) => Some(outcome.clone()),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Slice {
    id: SliceId,
    pub(crate) spec: Arc<KeySpec>,
    store: Arc<Store>,
    /// The committed value, once the store has taken the first.
    value: Option<Value>,
    /// That of the round before, if a replacement worker may ask for it.
    previous: Option<Value>,
    /// How far the step of a push is ahead of its round, modulo 2^64.
    step_offset: u64,
    is_loaded: bool,
    state_slots: u32,
    seats: Vec<Seat>,
    open: Round,
    closed: VecDeque<Closed>,
    /// That of the latest request.
    priority: i32,
    /// The rounds that this server has committed, and the meter's count at the last of them.
    updates: u64,
    counted_as: u64,
}

impl Slice {
    pub(crate) fn new(
        id: SliceId,
        spec: Arc<KeySpec>,
        store: Store,
        (value, state_slots): (Bytes, u32),
        around: &mut Surroundings,
    ) -> Self {
        let slice = Self {
            id,
            spec,
            store: Arc::new(store),
            value: None,
            previous: None,
            step_offset: 0,
            is_loaded: false,
            state_slots,
            seats: vec![Seat::default(); around.num_workers() as usize],
            open: Round::new(0),
            closed: VecDeque::new(),
            priority: 0,
            updates: 0,
            counted_as: 0,
        };
        slice.compute(Job::Init { value, state_slots }, around);
        slice
    }

    /// Takes a request, which may be a resend. `Err` says why it changes nothing.
    pub(crate) fn request(
        &mut self,
        rank: u32,
        asked: Asked,
        push: Option<Push>,
        around: &mut Surroundings,
    ) -> Result<(), String> {
        let seat = &self.seats[rank as usize];
        if asked.ticket < seat.latest_ticket {
            return Ok(());
        }
        let is_new = |push: &Push| push.round >= seat.pushed;
        let (is_push, new_push) = (push.is_some(), push.filter(is_new));
        new_push.iter().try_for_each(|push| self.check(rank, push, around))?;

        self.priority = asked.priority;
        let seat = &mut self.seats[rank as usize];
        (seat.latest_ticket, seat.asked) = (asked.ticket, Some(asked));
        let staged = seat.rows.as_mut().filter(|_| is_push).map(|rows| rows.take_staged());
        if let Some(mut push) = new_push {
            seat.pushed = push.round + 1;
            rows::prepend(staged.unwrap_or_default(), &mut push);
            self.accept(rank, push, around);
        }
        self.answer(rank, around);
        Ok(())
    }

    fn check(&self, rank: u32, push: &Push, around: &Surroundings) -> Result<(), String> {
        let (seat, dtype) = (&self.seats[rank as usize], self.spec.layout.dtype());
        // A newcomer skips the rounds that it was not there for, and a backup is not told of pushes
        // that a quorum has dropped.
        let has_rounds = self.spec.mode.has_rounds();
        let may_skip = (has_rounds && push.round <= self.open.number)
            || (around.on_worker_loss == OnWorkerLoss::Continue
                && push.round < u64::MAX / 2
                && (!has_rounds || self.is_alone(rank, around)));
        push.gradient.iter().try_for_each(|gradient| self.check_gradient(gradient, push.form))?;
        if seat.committed < seat.pushed || (push.round != seat.committed && !may_skip) {
            Err(format!("expected round {}, got {}", seat.committed, push.round))
        } else if !(push.weight > 0.0
            && push.weight.is_finite()
            && (dtype.is_float() || push.weight == 1.0))
        {
            Err(format!("a push of {dtype} cannot have weight {}", push.weight))
        } else if matches!(push.update, Update::Optimizer(_)) && !dtype.is_float() {
            Err(format!("{dtype} cannot be optimized"))
        } else if push.update.norm_clipping().is_some() && self.spec.mode != Mode::Sync {
            Err(format!("clip_norm needs sync mode, not {}", self.spec.mode))
        } else {
            Ok(())
        }
    }

    fn check_gradient(&self, gradient: &[u8], form: Form) -> Result<(), String> {
        let (bytes, dtype) = (gradient.len(), self.spec.layout.dtype());
        let expected = match form {
            Form::Rows => return self.check_rows(gradient, Content::Data),
            _ if self.store.is_table() => return Err("a table takes only rows".into()),
            Form::Dense => self.store.bytes(),
            Form::Coded(codec) if dtype.is_float() => codec.bytes(self.store.elements()),
            Form::Coded(codec) => return Err(format!("{dtype} cannot travel as {codec}")),
        };
        (bytes == expected)
            .then_some(())
            .ok_or_else(|| format!("expected {expected} bytes, got {bytes}"))
    }

    fn accept(&mut self, rank: u32, push: Push, around: &mut Surroundings) {
        self.measure_push(rank, push.round, around);
        if !self.spec.mode.has_rounds() {
            let mut alone = Round::new(push.round);
            alone.add(rank, push, false);
            return self.close(alone, around);
        }
        if push.round < self.open.number {
            match self.closed.iter_mut().find(|closed| closed.number == push.round) {
                Some(closed) => closed.late.push(rank),
                None => self.commit(rank, Outcome::Dropped, around),
            }
            return;
        }
        self.open.number = push.round;
        self.open.opened_at.get_or_insert(around.now);
        self.open.add(rank, push, around.deterministic);
        let (slice, round, arrived) = (self.id, self.open.number, self.open.ranks().len());
        self.advance(around);
        if let Mode::Quorum { pushes, grace } = self.spec.mode
            && arrived == pushes as usize
            && self.open.number == round
        {
            around.actions.push(Action::StartGrace { slice, round, grace });
        }
    }

    /// Closes the open round if nobody is missing, and otherwise adds up what it can.
    fn advance(&mut self, around: &mut Surroundings) {
        let (key, number, position) = (self.id.key, self.open.number, self.open.position);
        let expects = |rank: u32| around.attendance[rank as usize].covers(key, number, position);
        if self.open.settle(around.num_workers(), expects) {
            self.close_open_round(around);
        } else if self.store.bytes() >= SMALL_BYTES
            && let Some(job) = self.open.fold()
        {
            self.compute(job, around);
        }
    }

    /// The workers that can be counted on to push the open round.
    fn expected(&self, around: &Surroundings) -> impl Iterator<Item = u32> {
        let (key, number, position) = (self.id.key, self.open.number, self.open.position);
        (0..around.num_workers())
            .filter(move |&rank| around.attendance[rank as usize].covers(key, number, position))
    }

    /// Whether no round will close here unless worker `rank` pushes.
    fn is_alone(&self, rank: u32, around: &Surroundings) -> bool {
        self.closed.is_empty()
            && self.open.ranks().len() == 0
            && self.expected(around).all(|other| other == rank)
    }

    /// The number of rounds that are committed, if the key has rounds.
    fn rounds(&self) -> u64 {
        self.closed
            .front()
            .filter(|_| self.spec.mode.has_rounds())
            .map_or(self.open.number, |closed| closed.number)
    }

    /// Closes round `number` on its quorum, unless that has happened.
    pub(crate) fn end_grace(&mut self, number: u64, around: &mut Surroundings) {
        let arrived = self.open.ranks().len();
        let has_quorum =
            matches!(self.spec.mode, Mode::Quorum { pushes, .. } if arrived >= pushes as usize);
        if self.open.number == number && has_quorum {
            self.measure_quorum(around);
            self.close_open_round(around);
        }
    }

    fn close_open_round(&mut self, around: &mut Surroundings) {
        let next = Round::new(self.open.number + 1);
        let round = std::mem::replace(&mut self.open, next);
        self.close(round, around);
    }

    fn close(&mut self, round: Round, around: &mut Surroundings) {
        let (number, ranks, step) = (round.number, round.ranks().collect(), round.step);
        let (late, squared_norm, is_held, is_logged) = Default::default();
        self.closed.push_back(Closed {
            number,
            ranks,
            late,
            step,
            squared_norm,
            is_held,
            is_logged,
            opened_at: round.opened_at.unwrap_or(around.now),
            closed_at: around.now,
        });
        self.compute(round.close(self.spec.reduce), around);
    }

    /// The round that is held for norm clipping, and its lowest rank that can give the verdict.
    fn held(&self, around: &Surroundings) -> Option<(&Closed, Option<u32>)> {
        let held = self.closed.front().filter(|closed| closed.is_held)?;
        let is_there =
            |&rank: &u32| around.attendance[rank as usize].covers(self.id.key, held.number, None);
        Some((held, held.ranks.iter().copied().find(is_there)))
    }

    /// Takes a verdict on a held round, if it is that of `judge`.
    pub(crate) fn release(
        &mut self,
        judge: Option<u32>,
        round: u64,
        scale: Option<f64>,
        around: &mut Surroundings,
    ) {
        if self.held(around).is_some_and(|(held, lowest)| (held.number, lowest) == (round, judge)) {
            self.closed[0].is_held = false;
            self.compute(Job::Release { scale }, around);
        }
    }

    /// Goes on after a change in whom the rounds wait for.
    pub(crate) fn reconsider(&mut self, around: &mut Surroundings) {
        self.open.unsettle();
        self.advance(around);
        self.seek_verdict(around);
    }

    /// A held round whose workers are all lost is skipped.
    fn seek_verdict(&mut self, around: &mut Surroundings) {
        self.release(None, self.rounds(), None, around);
        self.answer_all(around);
    }

    /// Forgets the requests of a process that has lost its rank. Its pushes still count.
    pub(crate) fn vacate(&mut self, rank: u32) {
        let seat = &mut self.seats[rank as usize];
        (seat.latest_ticket, seat.asked, seat.rows) = Default::default();
    }

    /// Answers those who wait for a slice that could not be created.
    pub(crate) fn refuse(self, reason: &str, around: &mut Surroundings) {
        for (rank, seat) in (0..).zip(self.seats) {
            if let Some(asked) = seat.asked {
                around.reply(rank, self.id, asked, Outcome::Skipped(reason.into()), None);
            }
        }
    }

    pub(crate) fn for_checkpoints(&self) -> Option<(SliceId, Arc<Store>)> {
        (!self.spec.key.is_transient()).then(|| (self.id, self.store.clone()))
    }

    /// `Err` says why the slice cannot be removed.
    pub(crate) fn check_unused(&self) -> Result<(), String> {
        match self.seats.iter().all(|seat| seat.pushed == 0 && seat.asked.is_none()) {
            true => Ok(()),
            false => Err("the slice is in use".into()),
        }
    }

    /// Takes the result of the oldest job.
    pub(crate) fn computed(&mut self, computed: Computed, around: &mut Surroundings) {
        match computed {
            // These end the slice or the server, or are for the backup.
            Computed::Created(Err(_)) | Computed::Broken(_) | Computed::Copied { .. } => {}
            Computed::Rows { rank, ticket, result } if around.is_reader(rank) => {
                self.answer_reader(rank, ticket, result, around)
            }
            Computed::Rows { rank, ticket, result } => {
                self.rows_served(rank, ticket, result, around)
            }
            Computed::Created(Ok(ref value)) | Computed::Loaded(ref value) => {
                self.is_loaded = matches!(computed, Computed::Loaded(_));
                self.value = Some(Value::new(value.clone(), self.spec.layout.dtype()));
                self.answer_all(around);
            }
            Computed::Held { squared_norm } => {
                if let Some(held) = self.closed.front_mut() {
                    (held.squared_norm, held.is_held) = (Some(squared_norm), true);
                    self.seek_verdict(around);
                }
            }
            Computed::Updated(_) | Computed::Unchanged(_) => self.end_round(computed, around),
        }
    }

    fn end_round(&mut self, computed: Computed, around: &mut Surroundings) {
        let Some(closed) = self.closed.pop_front() else { return };
        let outcome = closed.outcome(&computed).unwrap_or_default();
        self.measure_commit(&closed, around);
        self.turn_over(computed, around);
        self.step_offset = closed.step.wrapping_sub(closed.number + 1);
        closed.ranks.into_iter().for_each(|rank| self.commit(rank, outcome.clone(), around));
        closed.late.into_iter().for_each(|rank| self.commit(rank, Outcome::Dropped, around));
        // Others than its pushers may have waited for it.
        if matches!(self.spec.mode, Mode::Stale(_))
            || around.on_worker_loss == OnWorkerLoss::Continue
        {
            self.answer_all(around);
        }
    }

    /// Takes the value that a round has left.
    fn turn_over(&mut self, computed: Computed, around: &Surroundings) {
        if around.on_worker_loss == OnWorkerLoss::Wait && self.spec.mode == Mode::Sync {
            self.previous.clone_from(&self.value);
        }
        if let Computed::Updated(value) | Computed::Created(Ok(value)) = computed {
            self.value = Some(Value::new(value, self.spec.layout.dtype()));
        }
    }

    fn commit(&mut self, rank: u32, outcome: Outcome, around: &mut Surroundings) {
        let seat = &mut self.seats[rank as usize];
        (seat.committed, seat.outcome) = (seat.pushed, outcome);
        self.answer(rank, around);
    }

    pub(crate) fn compute(&self, job: Job, around: &mut Surroundings) {
        let (slice, store, priority) = (self.id, self.store.clone(), self.priority);
        around.running += usize::from(job.reports());
        around.actions.push(Action::Compute { slice, store, priority, job });
    }
}
