//! What one bucket has been sent in one attempt, and the order in which it is added.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use gradmill_common::key::Reduce;
use gradmill_proto::data::Form;
use gradmill_proto::step::{Content, Contribution, KeyUpdate};

use super::Roster;
use super::work::{Preparation, StepWork};
use crate::work::Addend;

/// What a contribution counts as. A step has gradients of one kind only.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Part(u32),
    /// The worker of this rank.
    Worker(u32),
}

impl Source {
    fn number(self) -> u32 {
        let (Self::Part(number) | Self::Worker(number)) = self;
        number
    }
}

/// First pushes are added in the order of their sources, and then the repeated ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_repeat: bool,
    source: Source,
    sequence: u64,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Gathering {
    /// Gradients whose turn has not come, each with its mass.
    waiting: BTreeMap<Place, (Addend, f64)>,
    /// The sources whose first gradient has come.
    pushed: BTreeSet<u32>,
    /// Every source below this has pushed, or never will.
    settled: u32,
    /// Gradients whose turn has come, in that order.
    addable: Vec<Addend>,
    mass: f64,
    /// Whether the store has been given some.
    has_sum: bool,
    /// By source and sequence.
    writes: BTreeMap<(Source, u64), (Content, Bytes)>,
}

impl Gathering {
    pub(crate) fn add(
        &mut self,
        rank: u32,
        Contribution { sequence, part, content, payload, .. }: Contribution,
    ) {
        let source = part.map_or(Source::Worker(rank), Source::Part);
        let Content::Gradient { form, weight, mass, magnitude, is_repeat } = content else {
            self.writes.insert((source, sequence), (content, payload));
            return;
        };
        let addend = Addend { rank, bytes: payload, form, weight, magnitude: Some(magnitude) };
        self.waiting.insert(Place { is_repeat, source, sequence }, (addend, mass));
        self.pushed.extend((!is_repeat).then_some(source.number()));
    }

    pub(crate) fn has_gradient(&self) -> bool {
        self.has_sum || !self.pushed.is_empty()
    }

    /// The gradients that the store has not been given, in their order.
    pub(crate) fn unadded(&self) -> Vec<Addend> {
        self.addable
            .iter()
            .chain(self.waiting.values().map(|(addend, _)| addend))
            .cloned()
            .collect()
    }

    /// Whether the store's sum lacks nothing of what the bucket has been sent.
    pub(crate) fn is_summed(&self) -> bool {
        self.has_sum && self.addable.is_empty() && self.waiting.is_empty() && self.writes.is_empty()
    }

    /// Makes [`settle`](Self::settle) ask again about the sources that it has passed.
    pub(crate) fn unsettle(&mut self) {
        self.settled = 0;
    }

    /// Moves past those of so many `sources` that need no more waiting for. Returns whether that is all of them,
    /// and what the store can add now. Unless they are to be added `in_order`, no gradient waits for another.
    pub(crate) fn settle(
        &mut self,
        sources: u32,
        awaits: impl Fn(u32) -> bool,
        in_order: bool,
    ) -> (bool, Option<StepWork>) {
        while self.settled < sources
            && (self.pushed.contains(&self.settled) || !awaits(self.settled))
        {
            self.settled += 1;
        }
        while let Some(first) = self.waiting.first_entry()
            && !first.key().is_repeat
            && (first.key().source.number() < self.settled || !in_order)
        {
            let (addend, mass) = first.remove();
            self.addable.push(addend);
            self.mass += mass;
        }
        // One gradient alone would only be copied, and a step of rows alone must not become a dense one.
        let is_whole = self.settled == sources;
        let is_due = self.addable.len() >= if is_whole { 1 } else { 2 }
            && (self.has_sum || self.addable.iter().any(|addend| addend.form != Form::Rows));
        self.has_sum |= is_due;
        (
            is_whole,
            is_due.then(|| StepWork::Add { addends: std::mem::take(&mut self.addable), is_whole }),
        )
    }

    /// Hands over all that counts. If it is called again, after a split, the store has the sum already.
    pub(crate) fn close(
        &mut self,
        roster: &Roster,
        update: Option<&KeyUpdate>,
        reduce: Reduce,
    ) -> Preparation {
        for (place, (addend, mass)) in std::mem::take(&mut self.waiting) {
            if roster.counts(place.source) {
                self.addable.push(addend);
                self.mass += mass;
            }
        }
        self.has_sum |= !self.addable.is_empty();
        let (mut edited_sum, mut writes, mass) = (None, Vec::new(), std::mem::take(&mut self.mass));
        for (&(source, _), (content, payload)) in
            self.writes.iter().filter(|_| roster.applies_updates())
        {
            match content {
                _ if !roster.counts(source)
                    || (content.is_leaders() && !roster.is_led_by(source)) => {}
                Content::EditedSum => {
                    edited_sum = Some(Addend {
                        rank: source.number(),
                        bytes: payload.clone(),
                        form: Form::Dense,
                        weight: 1.0,
                        magnitude: None,
                    })
                }
                _ => writes.push((*content, payload.clone())),
            }
        }
        Preparation {
            addends: std::mem::take(&mut self.addable),
            number: roster.proposal.next_number.saturating_sub(1),
            divisor: (reduce == Reduce::Mean && mass > 0.0).then_some(mass),
            edited_sum,
            update: update.map(|each| each.update.clone()),
            scale: update.map_or(1.0, |each| each.scale),
            writes,
            keeps_sum: roster.proposal.keeps_sums,
        }
    }

    /// On a backup: keeps a write until the entry that it belongs to has come.
    pub(crate) fn follow_write(&mut self, content: Content, payload: Bytes) {
        self.writes.insert((Source::Worker(0), self.writes.len() as u64), (content, payload));
    }

    pub(crate) fn take_writes(&mut self) -> Vec<(Content, Bytes)> {
        std::mem::take(&mut self.writes).into_values().collect()
    }

    /// The same for these bytes of a bucket of several keys, all of whose payloads are plain tensors.
    pub(crate) fn part(&self, bytes: &Range<usize>) -> Self {
        let mut part = self.clone();
        let gradients =
            part.waiting.values_mut().map(|(addend, _)| addend).chain(&mut part.addable);
        let writes = part.writes.values_mut().map(|(_, payload)| payload);
        for payload in gradients.map(|addend| &mut addend.bytes).chain(writes) {
            *payload = payload.slice(bytes.clone());
        }
        // Any other of the keys may have had the largest, or the NaN.
        let gradients =
            part.waiting.values_mut().map(|(addend, _)| addend).chain(&mut part.addable);
        gradients.for_each(|addend| addend.magnitude = None);
        part
    }
}
