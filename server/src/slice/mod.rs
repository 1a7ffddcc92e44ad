//! The life of one slice: its rounds, and when each worker's request is answered.

mod readers;
mod rows;
mod value;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::engine::SMALL_BYTES;
use gradmill_common::key::{KeySpec, Mode};
use gradmill_common::protocol::data::{Form, KeyId, Outcome, Push, Reply, SliceId, Update};
use gradmill_common::runs::Content;
use smallvec::SmallVec;

use self::rows::RowRequests;
use self::value::Value;
use crate::machine::Action;
use crate::round::Round;
use crate::store::{Computed, Job, Store};

/// What a slice needs of its server.
#[derive(Debug)]
pub(crate) struct Surroundings {
    pub(crate) now: Instant,
    pub(crate) deterministic: bool,
    /// By rank: for a worker that has left, how many pushes it makes of each unfinished key.
    pub(crate) departures: Vec<Option<BTreeMap<KeyId, u64>>>,
    pub(crate) actions: Vec<Action>,
}

impl Surroundings {
    pub(crate) fn num_workers(&self) -> u32 {
        self.departures.len() as u32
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

    /// Whether worker `rank` can be counted on to push `round` of `key`.
    fn expects(&self, rank: u32, key: KeyId, round: u64) -> bool {
        let departure = self.departures[rank as usize].as_ref();
        departure
            .is_none_or(|unfinished| unfinished.get(&key).is_some_and(|&pushes| round < pushes))
    }
}

/// A request that is not yet answered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asked {
    pub(crate) ticket: u64,
    pub(crate) priority: i32,
    pub(crate) is_push: bool,
    pub(crate) wants_value: bool,
    /// That of the value.
    pub(crate) codec: Option<Codec>,
    pub(crate) since: Instant,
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
}

/// A round that is with the store.
#[derive(Debug)]
struct Closed {
    number: u64,
    ranks: SmallVec<[u32; 4]>,
    /// Those who missed the quorum. They wait too, so as to read this round's weights.
    late: Vec<u32>,
    /// While it is held for norm clipping.
    squared_norm: Option<f64>,
}

/// A worker that waits at a slice.
#[derive(Debug)]
pub(crate) struct Stall {
    pub(crate) waiting: Vec<u32>,
    pub(crate) awaited: Vec<u32>,
    pub(crate) what: String,
    pub(crate) since: Instant,
}

#[derive(Debug)]
pub(crate) struct Slice {
    id: SliceId,
    pub(crate) spec: Arc<KeySpec>,
    store: Arc<Store>,
    /// The committed value, once the store has taken the first.
    value: Option<Value>,
    seats: Vec<Seat>,
    open: Round,
    closed: VecDeque<Closed>,
    /// That of the latest request.
    priority: i32,
}

impl Slice {
    pub(crate) fn new(
        id: SliceId,
        spec: Arc<KeySpec>,
        store: Store,
        init: Job,
        around: &mut Surroundings,
    ) -> Self {
        let slice = Self {
            id,
            spec,
            store: Arc::new(store),
            value: None,
            seats: vec![Seat::default(); around.num_workers() as usize],
            open: Round::new(0),
            closed: VecDeque::new(),
            priority: 0,
        };
        slice.compute(init, around);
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
        let new_push = push.filter(|push| push.round >= seat.pushed);
        new_push.iter().try_for_each(|push| self.check(seat, push))?;

        self.priority = asked.priority;
        let seat = &mut self.seats[rank as usize];
        (seat.latest_ticket, seat.asked) = (asked.ticket, Some(asked));
        if let Some(mut push) = new_push {
            seat.pushed += 1;
            seat.rows.iter_mut().for_each(|rows| rows.complete(&mut push));
            self.accept(rank, push, around);
        }
        self.answer(rank, around);
        Ok(())
    }

    fn check(&self, seat: &Seat, push: &Push) -> Result<(), String> {
        let dtype = self.spec.layout.dtype();
        push.gradient.iter().try_for_each(|gradient| self.check_gradient(gradient, push.form))?;
        if push.round != seat.committed {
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
        let (key, number) = (self.id.key, self.open.number);
        if self.open.settle(around.num_workers(), |rank| around.expects(rank, key, number)) {
            self.close_open_round(number, around);
        } else if self.store.bytes() >= SMALL_BYTES
            && let Some(job) = self.open.fold()
        {
            self.compute(job, around);
        }
    }

    /// Closes round `number`, unless that has happened.
    pub(crate) fn close_open_round(&mut self, number: u64, around: &mut Surroundings) {
        if self.open.number == number {
            let round = std::mem::replace(&mut self.open, Round::new(number + 1));
            self.close(round, around);
        }
    }

    fn close(&mut self, round: Round, around: &mut Surroundings) {
        let (number, ranks) = (round.number, round.ranks().collect());
        self.closed.push_back(Closed { number, ranks, late: Vec::new(), squared_norm: None });
        self.compute(round.close(self.spec.reduce), around);
    }

    /// Takes the verdict on a held round, if it is that of the round's lowest rank.
    pub(crate) fn release(
        &mut self,
        rank: u32,
        round: u64,
        scale: Option<f64>,
        around: &mut Surroundings,
    ) {
        if let Some(held) = self.closed.front_mut()
            && (held.number, held.ranks.first()) == (round, Some(&rank))
            && held.squared_norm.take().is_some()
        {
            self.compute(Job::Release { scale }, around);
        }
    }

    /// Goes on without a worker that has just left.
    pub(crate) fn on_departure(&mut self, around: &mut Surroundings) {
        self.advance(around);
        self.answer_all(around);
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
        let outcome = match computed {
            // These end the slice or the server.
            Computed::Created(Err(_)) | Computed::Broken(_) => return,
            Computed::Rows { rank, ticket, result } if around.is_reader(rank) => {
                return self.answer_reader(rank, ticket, result, around);
            }
            Computed::Rows { rank, ticket, result } => {
                return self.rows_served(rank, ticket, result, around);
            }
            Computed::Created(Ok(value)) => {
                self.value = Some(Value::new(value, self.spec.layout.dtype()));
                return self.answer_all(around);
            }
            Computed::Held { squared_norm } => {
                if let Some(held) = self.closed.front_mut() {
                    held.squared_norm = Some(squared_norm);
                    self.answer_all(around);
                }
                return;
            }
            Computed::Updated(value) => {
                self.value = Some(Value::new(value, self.spec.layout.dtype()));
                Outcome::Done
            }
            Computed::Unchanged(outcome) => outcome,
        };
        if let Some(Closed { ranks, late, .. }) = self.closed.pop_front() {
            ranks.into_iter().for_each(|rank| self.commit(rank, outcome.clone(), around));
            late.into_iter().for_each(|rank| self.commit(rank, Outcome::Dropped, around));
        }
        if matches!(self.spec.mode, Mode::Stale(_)) {
            self.answer_all(around);
        }
    }

    fn commit(&mut self, rank: u32, outcome: Outcome, around: &mut Surroundings) {
        let seat = &mut self.seats[rank as usize];
        (seat.committed, seat.outcome) = (seat.pushed, outcome);
        self.answer(rank, around);
    }

    fn answer_all(&mut self, around: &mut Surroundings) {
        (0..around.num_workers()).for_each(|rank| self.answer(rank, around));
    }

    /// Tells a worker what it can be told by now about its request.
    fn answer(&mut self, rank: u32, around: &mut Surroundings) {
        let (slice, seat) = (self.id, &self.seats[rank as usize]);
        let (Some(asked), Some(value)) = (seat.asked, &self.value) else { return };
        if seat.committed < seat.pushed {
            if let Some(&Closed { ref ranks, squared_norm: Some(squared_norm), .. }) =
                self.closed.front()
                && ranks.first() == Some(&rank)
            {
                around.actions.push(Action::Reply(
                    rank,
                    Reply::Held { slice, ticket: asked.ticket, squared_norm },
                ));
            }
        } else if !asked.wants_value || self.too_far_behind(rank, around).next().is_none() {
            if seat.rows.as_ref().is_some_and(|rows| rows.is_for(asked.ticket)) {
                return self.serve_rows(rank, around);
            }
            let outcome = if asked.is_push { seat.outcome.clone() } else { Outcome::Done };
            match asked.wants_value.then(|| value.get(asked.codec)).transpose() {
                Ok(value) => around.reply(rank, slice, asked, outcome, value),
                Err(reason) => around.reply(rank, slice, asked, Outcome::Skipped(reason), None),
            }
            self.seats[rank as usize].asked = None;
        }
    }

    /// In `stale` mode, the workers that hold up a pull of worker `rank`.
    fn too_far_behind(&self, rank: u32, around: &Surroundings) -> impl Iterator<Item = u32> {
        let (needed, workers) = match self.spec.mode {
            Mode::Stale(bound) => {
                (self.seats[rank as usize].committed.saturating_sub(bound), around.num_workers())
            }
            _ => (0, 0),
        };
        (0..workers).filter(move |&other| {
            let committed = self.seats[other as usize].committed;
            committed < needed && around.expects(other, self.id.key, committed)
        })
    }

    /// Who has been waiting here for other workers since before `cutoff`.
    pub(crate) fn stall(&self, cutoff: Instant, around: &Surroundings) -> Option<Stall> {
        let asked =
            (0..).zip(&self.seats).filter_map(|(rank, seat)| Some((seat.asked?.since, rank)));
        let (since, rank) = asked.min().filter(|(since, _)| *since <= cutoff)?;
        let (waiting, awaited, what): (_, Vec<_>, _) = match self.closed.front() {
            Some(Closed { number, ranks, squared_norm: Some(_), .. }) => (
                ranks[1..].to_vec(),
                ranks[..1].to_vec(),
                format!("the clip_norm group of round {number}"),
            ),
            _ if self.open.ranks().len() > 0 => {
                let number = self.open.number;
                let has_not_pushed = |&other: &u32| self.seats[other as usize].pushed <= number;
                let expected = (0..around.num_workers())
                    .filter(|&other| around.expects(other, self.id.key, number));
                (
                    self.open.ranks().collect(),
                    expected.filter(has_not_pushed).collect(),
                    format!("round {number}"),
                )
            }
            _ => (
                vec![rank],
                self.too_far_behind(rank, around).collect(),
                format!("a {} pull", self.spec.mode),
            ),
        };
        (!waiting.is_empty() && !awaited.is_empty()).then_some(Stall {
            waiting,
            awaited,
            what,
            since,
        })
    }

    fn compute(&self, job: Job, around: &mut Surroundings) {
        let (slice, store, priority) = (self.id, self.store.clone(), self.priority);
        around.actions.push(Action::Compute { slice, store, priority, job });
    }
}
