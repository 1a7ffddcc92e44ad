//! When a worker's request is answered, and whom it waits for until then.

use std::time::Instant;

use gradmill_common::config::OnWorkerLoss;
use gradmill_common::key::Mode;
use gradmill_common::protocol::data::{Outcome, Reply, Turn};

use super::{Asked, Closed, Slice, Subject, Surroundings};
use crate::share::Action;

/// A worker that waits at a slice.
#[derive(Debug)]
pub(crate) struct Stall {
    pub(crate) waiting: Vec<u32>,
    pub(crate) awaited: Vec<u32>,
    pub(crate) what: String,
    pub(crate) since: Instant,
}

impl Slice {
    pub(super) fn answer_all(&mut self, around: &mut Surroundings) {
        (0..around.num_workers()).for_each(|rank| self.answer(rank, around));
    }

    /// Tells a worker what it can be told by now about its request.
    pub(super) fn answer(&mut self, rank: u32, around: &mut Surroundings) {
        let (slice, seat) = (self.id, &self.seats[rank as usize]);
        let (Some(asked), Some(latest)) = (seat.asked, &self.value) else { return };
        let (outcome, value) = match asked.subject {
            Subject::Push(round) if round >= seat.committed => {
                return self.ask_for_verdict(rank, asked, around);
            }
            Subject::Turn(reach) => return self.tell_turn(rank, asked, reach, around),
            _ if asked.wants_value && self.too_far_behind(rank, around).next().is_some() => return,
            _ if seat.rows.as_ref().is_some_and(|rows| rows.is_for(asked.ticket)) => {
                return self.serve_rows(rank, around);
            }
            Subject::Push(round) if round + 1 == seat.committed => (seat.outcome.clone(), latest),
            Subject::Before(round) if round < self.rounds() => {
                (Outcome::Done, self.previous.as_ref().unwrap_or(latest))
            }
            _ => (Outcome::Done, latest),
        };
        match asked.wants_value.then(|| value.get(asked.codec)).transpose() {
            Ok(value) => around.reply(rank, slice, asked, outcome, value),
            Err(reason) => around.reply(rank, slice, asked, Outcome::Skipped(reason), None),
        }
        let seat = &mut self.seats[rank as usize];
        (seat.asked, seat.read_at) =
            (None, asked.wants_value.then_some(self.updates).or(seat.read_at));
    }

    fn ask_for_verdict(&self, rank: u32, Asked { ticket, .. }: Asked, around: &mut Surroundings) {
        if let Some((&Closed { squared_norm: Some(squared_norm), .. }, judge)) = self.held(around)
            && judge == Some(rank)
        {
            around
                .actions
                .push(Action::Reply(rank, Reply::Held { slice: self.id, ticket, squared_norm }));
        }
    }

    /// A replacement repeats what its predecessor has not seen committed. A worker that joins a job
    /// which has gone on takes the first round that is still to be had.
    fn tell_turn(&mut self, rank: u32, asked: Asked, reach: u64, around: &mut Surroundings) {
        let (seat, has_rounds) = (&self.seats[rank as usize], self.spec.mode.has_rounds());
        let is_due = match has_rounds {
            true => self.rounds() >= reach || self.is_alone(rank, around),
            false => seat.committed == seat.pushed,
        };
        if !is_due {
            return;
        }
        let round = match (around.on_worker_loss, has_rounds) {
            (OnWorkerLoss::Continue, true) => self.open.number,
            (OnWorkerLoss::Continue, false) => {
                let others = self.expected(around).filter(|&other| other != rank);
                others
                    .map(|other| self.seats[other as usize].committed)
                    .min()
                    .unwrap_or(0)
                    .max(seat.committed)
            }
            (_, true) => self.rounds(),
            (_, false) => seat.committed,
        };
        let turn =
            Turn { round, step: round.wrapping_add(self.step_offset), is_loaded: self.is_loaded };
        around.reply(rank, self.id, asked, Outcome::Done, Some(turn.encode()));
        self.seats[rank as usize].asked = None;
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
            committed < needed
                && around.attendance[other as usize].covers(self.id.key, committed, None)
        })
    }

    /// The workers whose request here stays unanswered until another worker pushes.
    pub(crate) fn parked(&self, around: &Surroundings) -> impl Iterator<Item = u32> {
        let arrived = self.open.ranks().len();
        let will_close =
            matches!(self.spec.mode, Mode::Quorum { pushes, .. } if arrived >= pushes as usize);
        let is_at_rest = self.closed.is_empty() && !will_close;
        (0..).zip(&self.seats).filter_map(move |(rank, seat)| {
            let is_parked = match seat.asked? {
                Asked { subject: Subject::Push(round), .. } if round >= seat.committed => true,
                Asked { wants_value, .. } => {
                    wants_value && self.too_far_behind(rank, around).next().is_some()
                }
            };
            (is_at_rest && is_parked).then_some(rank)
        })
    }

    /// Who has been waiting here for other workers since before `cutoff`.
    pub(crate) fn stall(&self, cutoff: Instant, around: &Surroundings) -> Option<Stall> {
        let asked =
            (0..).zip(&self.seats).filter_map(|(rank, seat)| Some((seat.asked?.since, rank)));
        let (since, rank) = asked.min().filter(|(since, _)| *since <= cutoff)?;
        let number = self.open.number;
        let (waiting, awaited, what): (Vec<_>, Vec<_>, _) = match self.held(around) {
            Some((Closed { number, ranks, .. }, judge)) => (
                ranks.iter().copied().filter(|&other| Some(other) != judge).collect(),
                Vec::from_iter(judge),
                format!("the clip_norm group of round {number}"),
            ),
            None if self.open.ranks().len() > 0 => (
                self.open.ranks().collect(),
                self.expected(around)
                    .filter(|&other| self.seats[other as usize].pushed <= number)
                    .collect(),
                format!("round {number}"),
            ),
            None => (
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
}
