//! One round of one slice: whose pushes have come, and the order in which they are added.

use std::time::Instant;

use gradmill_common::key::Reduce;
use gradmill_common::protocol::data::{Form, Outcome, Push, Update};

use crate::store::{Addend, Job};

#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) number: u64,
    /// Those of its latest push.
    pub(crate) step: u64,
    pub(crate) position: Option<u64>,
    /// When its first push came.
    pub(crate) opened_at: Option<Instant>,
    /// In the order of their ranks.
    pushes: Vec<Contribution>,
    /// Every rank below this has pushed, or never will.
    settled: u32,
    /// Gradients whose turn to be added has come, in that order.
    addable: Vec<Addend>,
}

#[derive(Debug)]
struct Contribution {
    rank: u32,
    /// Until it becomes addable.
    addend: Option<Addend>,
    /// 0 in an abstention.
    weight: f64,
    update: Update,
}

impl Round {
    pub(crate) fn new(number: u64) -> Self {
        Self {
            number,
            step: 0,
            position: None,
            opened_at: None,
            pushes: Vec::new(),
            settled: 0,
            addable: Vec::new(),
        }
    }

    /// The ranks that have pushed, in order.
    pub(crate) fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.pushes.iter().map(|push| push.rank)
    }

    /// Without `in_rank_order`, the gradient does not wait for those of lower ranks.
    pub(crate) fn add(&mut self, rank: u32, push: Push, in_rank_order: bool) {
        let Push { step, position, gradient, form, weight, update, .. } = push;
        (self.step, self.position) = (step, position);
        let mut addend = gradient.map(|bytes| Addend { rank, bytes, form, weight });
        let weight = if addend.is_some() { weight } else { 0.0 };
        self.addable.extend(addend.take_if(|_| !in_rank_order));
        let (Ok(position) | Err(position)) = self.find(rank);
        self.pushes.insert(position, Contribution { rank, addend, weight, update });
    }

    fn find(&self, rank: u32) -> Result<usize, usize> {
        self.pushes.binary_search_by_key(&rank, |push| push.rank)
    }

    /// Makes [`settle`](Self::settle) ask again about the ranks that it has passed.
    pub(crate) fn unsettle(&mut self) {
        self.settled = 0;
    }

    /// Moves past the ranks that need no more waiting for, and returns whether that is all of them.
    pub(crate) fn settle(&mut self, num_workers: u32, expects: impl Fn(u32) -> bool) -> bool {
        while self.settled < num_workers {
            match self.find(self.settled) {
                Ok(position) => self.addable.extend(self.pushes[position].addend.take()),
                Err(_) if expects(self.settled) => return false,
                Err(_) => {}
            }
            self.settled += 1;
        }
        !self.pushes.is_empty()
    }

    /// Gradients that can be added now to free their memory. One alone would only be copied, and
    /// a round of rows alone must not become a dense one.
    pub(crate) fn fold(&mut self) -> Option<Job> {
        let is_dense = self.addable.iter().any(|addend| addend.form != Form::Rows);
        (is_dense && self.addable.len() >= 2).then(|| Job::Fold(std::mem::take(&mut self.addable)))
    }

    /// The job that ends the round.
    pub(crate) fn close(mut self, reduce: Reduce) -> Job {
        let weight: f64 = self.pushes.iter().map(|push| push.weight).sum();
        self.addable.extend(self.pushes.iter_mut().filter_map(|push| push.addend.take()));
        match self.agreed_update() {
            Err(reason) => Job::Discard(Outcome::Skipped(reason)),
            Ok(Update::Broadcast) if weight == 0.0 => {
                Job::Discard(Outcome::Skipped("worker 0 sent no value to broadcast".into()))
            }
            Ok(update) => Job::Close {
                round: self.number,
                addends: self.addable,
                divisor: (reduce == Reduce::Mean && weight > 0.0).then_some(weight),
                update,
            },
        }
    }

    /// The lowest rank's update, if the others are of its kind. Following it regardless could
    /// overwrite the weights with a gradient, just because one worker set no optimizer.
    fn agreed_update(&self) -> Result<Update, String> {
        let mut pushes = self.pushes.iter();
        let Some(first) = pushes.next() else { return Ok(Update::Default) };
        match pushes.find(|other| other.update.kind() != first.update.kind()) {
            None => Ok(first.update.clone()),
            Some(other) => Err(format!(
                "worker {} pushed with {}, but worker {} with {}; every worker must set the \
                 same optimizer",
                first.rank,
                first.update.kind(),
                other.rank,
                other.update.kind()
            )),
        }
    }
}
