//! The open round of one bucket: whose pushes have come, and the order in which they are added.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use gradmill_common::key::Reduce;
use gradmill_proto::data::{Form, Outcome, Push, Update};

use crate::work::{Addend, Closing, Work, skipped};

/// A round that is still taking pushes.
#[derive(Debug, Clone, Default)]
pub(super) struct Round {
    pub(super) number: u64,
    /// The step number of the latest push.
    pub(super) step: u64,
    /// The position of the latest push, if that belongs to a collective.
    pub(super) position: Option<u64>,
    /// When the first push arrived.
    pub(super) opened_at: Option<Instant>,
    pub(super) grace: GraceState,
    /// By rank.
    pushes: BTreeMap<u32, ReceivedPush>,
    /// Every rank below this has pushed, or never will.
    settled: u32,
    /// The gradients whose turn has come, in the order in which they are to be added.
    addable: Vec<Addend>,
}

/// The state of the grace period, in which a round that has its quorum waits for the other workers.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum GraceState {
    #[default]
    NotBegun,
    Running,
    Over,
}

/// What a round keeps of one worker's push.
#[derive(Debug, Clone)]
struct ReceivedPush {
    /// The gradient, until it moves to [`Round::addable`].
    addend: Option<Addend>,
    /// The push's weight, or 0 if the push has no gradient.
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

    /// Adds a worker's push. Unless `in_rank_order` is set, its gradient does not wait for the
    /// gradients of lower ranks.
    pub(super) fn add(&mut self, rank: u32, push: Push, in_rank_order: bool) {
        let Push { step, position, gradient, form, magnitude, weight, update, .. } = push;
        self.step = step;
        self.position = position;
        // Any value may replace the weights, even one that is not finite. A magnitude of 0 keeps
        // the store from scanning it.
        let replaces = matches!(update, Update::Replace | Update::Broadcast);
        let magnitude = magnitude.map(|magnitude| magnitude.get()).or(replaces.then_some(0.0));
        let mut addend = gradient.map(|bytes| Addend { rank, bytes, form, weight, magnitude });
        let weight = if addend.is_some() { weight } else { 0.0 };
        if !in_rank_order {
            self.addable.extend(addend.take());
        }
        self.pushes.insert(rank, ReceivedPush { addend, weight, update });
    }

    /// Makes the next [`settle`](Self::settle) check every rank again.
    pub(super) fn unsettle(&mut self) {
        self.settled = 0;
    }

    /// Moves past each rank that has pushed or that `expects` rules out, in order, and makes its
    /// gradient addable. Returns whether the round has a push and waits for no other.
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

    /// Returns work that adds the addable gradients now, to free their memory. There is none for a
    /// single gradient, which would only be copied, or if all gradients are rows, because adding
    /// those would turn a lazy update into a dense one.
    pub(super) fn fold(&mut self) -> Option<Work> {
        let is_dense = self.addable.iter().any(|addend| addend.form != Form::Rows);
        (is_dense && self.addable.len() >= 2).then(|| Work::Fold(std::mem::take(&mut self.addable)))
    }

    /// Returns the round of one key of a bucket that is being split. `bytes` is that key's range in
    /// each gradient. Nothing may have been folded yet.
    pub(super) fn narrow(&self, bytes: &Range<usize>) -> Self {
        let mut part = self.clone();
        let waiting = part.pushes.values_mut().filter_map(|push| push.addend.as_mut());
        for addend in waiting.chain(&mut part.addable) {
            addend.bytes = addend.bytes.slice(bytes.clone());
        }
        // The running timer names only the bucket's first key, so each key starts its own.
        if part.grace == GraceState::Running {
            part.grace = GraceState::NotBegun;
        }
        part
    }

    /// Returns what the store needs to finish the round, or the round's outcome if it must be
    /// skipped.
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

    /// Returns the lowest rank's update, provided that all other ranks ask for the same kind.
    /// Without this check, one worker that set no optimizer could overwrite the weights with a
    /// gradient.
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
