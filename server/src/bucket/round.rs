//! The open round of one bucket: whose pushes have come, and the order in which they are added.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use gradmill_common::key::Reduce;
use gradmill_proto::data::{Form, Outcome, Push, Update};

use crate::work::{Addend, Closing, Work, skipped};

#[derive(Debug, Clone, Default)]
pub(super) struct Round {
    pub(super) number: u64,
    /// Those of its latest push.
    pub(super) step: u64,
    pub(super) position: Option<u64>,
    /// When its first push came.
    pub(super) opened_at: Option<Instant>,
    pub(super) grace: Grace,
    /// By rank.
    pushes: BTreeMap<u32, Contribution>,
    /// Every rank below this has pushed, or never will.
    settled: u32,
    /// Gradients whose turn to be added has come, in that order.
    addable: Vec<Addend>,
}

/// The time for which a round that has its quorum waits for the other workers.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Grace {
    #[default]
    NotBegun,
    Running,
    Over,
}

#[derive(Debug, Clone)]
struct Contribution {
    /// Until it becomes addable.
    addend: Option<Addend>,
    /// 0 in an abstention.
    weight: f64,
    update: Update,
}

impl Round {
    pub(super) fn new(number: u64) -> Self {
        Self { number, ..Self::default() }
    }

    /// The ranks that have pushed, in order.
    pub(super) fn ranks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.pushes.keys().copied()
    }

    pub(super) fn has(&self, rank: u32) -> bool {
        self.pushes.contains_key(&rank)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pushes.is_empty()
    }

    /// Without `in_rank_order`, the gradient does not wait for those of lower ranks.
    pub(super) fn add(&mut self, rank: u32, push: Push, in_rank_order: bool) {
        let Push { step, position, gradient, form, magnitude, weight, update, .. } = push;
        (self.step, self.position) = (step, position);
        // Any value may replace the weights, so the server does not look at it.
        let is_any = matches!(update, Update::Replace | Update::Broadcast);
        let magnitude = magnitude.map(|magnitude| magnitude.get()).or(is_any.then_some(0.0));
        let mut addend = gradient.map(|bytes| Addend { rank, bytes, form, weight, magnitude });
        let weight = if addend.is_some() { weight } else { 0.0 };
        self.addable.extend(addend.take_if(|_| !in_rank_order));
        self.pushes.insert(rank, Contribution { addend, weight, update });
    }

    /// Makes [`settle`](Self::settle) ask again about the ranks that it has passed.
    pub(super) fn unsettle(&mut self) {
        self.settled = 0;
    }

    /// Moves past the ranks that need no more waiting for, and returns whether that is all of them.
    pub(super) fn settle(&mut self, num_workers: u32, expects: impl Fn(u32) -> bool) -> bool {
        while self.settled < num_workers && !self.is_empty() {
            match self.pushes.get_mut(&self.settled) {
                Some(push) => self.addable.extend(push.addend.take()),
                None if expects(self.settled) => return false,
                None => {}
            }
            self.settled += 1;
        }
        !self.is_empty()
    }

    /// Gradients that can be added now to free their memory. One alone would only be copied, and
    /// a round of rows alone must not become a dense one.
    pub(super) fn fold(&mut self) -> Option<Work> {
        let is_dense = self.addable.iter().any(|addend| addend.form != Form::Rows);
        (is_dense && self.addable.len() >= 2).then(|| Work::Fold(std::mem::take(&mut self.addable)))
    }

    /// The same round for these bytes of a bucket. None of it has been folded.
    pub(super) fn part(&self, bytes: &Range<usize>) -> Self {
        let mut part = self.clone();
        let waiting = part.pushes.values_mut().filter_map(|push| push.addend.as_mut());
        for addend in waiting.chain(&mut part.addable) {
            addend.bytes = addend.bytes.slice(bytes.clone());
        }
        // The timer that is running knows only the bucket's first key.
        if part.grace == Grace::Running {
            part.grace = Grace::NotBegun;
        }
        part
    }

    /// What the store is to do with the round, or how it ends with no arithmetic.
    pub(super) fn close(mut self, reduce: Reduce, has_siblings: bool) -> Result<Closing, Outcome> {
        let weight: f64 = self.pushes.values().map(|push| push.weight).sum();
        self.addable.extend(self.pushes.values_mut().filter_map(|push| push.addend.take()));
        let update = self.agreed_update()?;
        if update == Update::Broadcast && weight == 0.0 {
            return Err(skipped("worker 0 sent no value to broadcast"));
        }
        let divisor = (reduce == Reduce::Mean && weight > 0.0).then_some(weight);
        Ok(Closing { number: self.number, addends: self.addable, divisor, update, has_siblings })
    }

    /// The lowest rank's update, if the others are of its kind. Following it regardless could
    /// overwrite the weights with a gradient, just because one worker set no optimizer.
    fn agreed_update(&self) -> Result<Update, Outcome> {
        let mut updates = self.pushes.iter().map(|(rank, push)| (rank, &push.update));
        let Some((lowest, first)) = updates.next() else { return Ok(Update::Default) };
        match updates.find(|(_, other)| other.kind() != first.kind()) {
            None => Ok(first.clone()),
            Some((rank, other)) => Err(skipped(format_args!(
                "worker {lowest} pushed with {}, but worker {rank} with {}; every worker must set the \
                 same optimizer",
                first.kind(),
                other.kind()
            ))),
        }
    }
}
