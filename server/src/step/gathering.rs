//! Collects what one bucket is sent in one attempt, and hands the gradients to the store in a fixed
//! order, so that the bits of the sum do not depend on when they arrive.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use gradmill_common::key::{KeySpec, Reduce};
use gradmill_proto::data::Form;
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, Contribution, KeyUpdate};

use super::roster::{Roster, Source};
use crate::work::Addend;
use crate::work::step::{Preparation, StepWork};

/// Sorts gradients into the order in which they are added: first pushes in the order of their
/// sources, and then the repeated pushes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SumOrder {
    is_repeat: bool,
    source: Source,
    sequence: u64,
}

/// The contributions to one bucket in one attempt.
#[derive(Debug, Clone, Default)]
pub(crate) struct Gathering {
    /// The gradients whose turn has not come, each with its *mass*, which is what it adds to the
    /// divisor of a mean.
    waiting: BTreeMap<SumOrder, (Addend, f64)>,
    /// The sources whose first gradient has arrived.
    pushed: BTreeSet<u32>,
    /// Every source below this number has pushed, or never will.
    settled: u32,
    /// The gradients whose turn has come, in order, until they are handed to the store.
    addable: Vec<Addend>,
    /// The total mass of the gradients whose turn has come.
    mass: f64,
    /// Whether the store has been given any gradient.
    has_sum: bool,
    /// The contributions that are not gradients, such as edited weights or rows to set, by source
    /// and sequence.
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
        self.waiting.insert(SumOrder { is_repeat, source, sequence }, (addend, mass));
        if !is_repeat {
            self.pushed.insert(source.number());
        }
    }

    pub(crate) fn has_gradient(&self) -> bool {
        self.has_sum || !self.pushed.is_empty()
    }

    /// The gradients that have not been handed to the store, in the order in which they are added.
    pub(crate) fn unadded(&self) -> Vec<Addend> {
        self.addable
            .iter()
            .chain(self.waiting.values().map(|(addend, _)| addend))
            .cloned()
            .collect()
    }

    /// Whether the store has a sum that includes everything the bucket has been sent.
    pub(crate) fn is_summed(&self) -> bool {
        self.has_sum && self.addable.is_empty() && self.waiting.is_empty() && self.writes.is_empty()
    }

    /// The total mass of the gradients in the store's sum, or `None` if the store has no sum.
    pub(crate) fn mass_of_sum(&self) -> Option<f64> {
        self.has_sum.then_some(self.mass)
    }

    /// Records that the store has been given a sum from another server.
    pub(crate) fn restore_sum(&mut self, mass: f64) {
        self.has_sum = true;
        self.mass = mass;
    }

    /// Once all parts have arrived: returns what they have sent that is not in the store's sum,
    /// each with its sender's rank. If these are added in this order to a gathering that has the
    /// same sum, that gathering gives the same bits as this one.
    pub(crate) fn unsummed_parts(&self, spec: &KeySpec) -> Vec<(u32, Content, Bytes)> {
        // Only the total mass of the addable gradients is known, so the first one carries it all.
        let masses = std::iter::once(self.mass).chain(std::iter::repeat(0.0));
        let addable = self.addable.iter().zip(masses).map(|(addend, mass)| (addend, mass, false));
        let waiting =
            self.waiting.iter().map(|(order, (addend, mass))| (addend, *mass, order.is_repeat));
        let gradients = addable.chain(waiting).map(|(addend, mass, is_repeat)| {
            let Addend { rank, ref bytes, form, weight, magnitude } = *addend;
            let magnitude = magnitude.unwrap_or_else(|| of_payload(spec, form, bytes));
            (rank, Content::Gradient { form, weight, mass, magnitude, is_repeat }, bytes.clone())
        });
        // No error names the sender of a write, so any rank will do.
        let writes = self
            .writes
            .iter()
            .filter(|((source, _), _)| matches!(source, Source::Part(_)))
            .map(|(_, (content, payload))| (0, *content, payload.clone()));
        gradients.chain(writes).collect()
    }

    /// Makes the next [`settle`](Self::settle) check every source again, for when the step may
    /// await sources that it did not before.
    pub(crate) fn unsettle(&mut self) {
        self.settled = 0;
    }

    /// Moves past each of the step's `sources` that has pushed or that `awaits` rules out, in
    /// order. Returns whether no source is left to wait for, and the work that adds the gradients
    /// whose turn has come. If `in_order` is false, no gradient waits for that of a lower source.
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
        // Wait for a second gradient unless no more will come, because one alone would only be
        // copied. Pushes of rows also wait for a dense gradient, because adding them early would
        // turn a lazy update into a dense one.
        let is_whole = self.settled == sources;
        let fewest = if is_whole { 1 } else { 2 };
        let is_due = self.addable.len() >= fewest
            && (self.has_sum || self.addable.iter().any(|addend| addend.form != Form::Rows));
        if !is_due {
            return (is_whole, None);
        }
        self.has_sum = true;
        (is_whole, Some(StepWork::Add { addends: std::mem::take(&mut self.addable), is_whole }))
    }

    /// Hands over the remaining gradients and the writes of the sources that count, for the store
    /// to prepare. If it is called again after a split, it has no gradients left, as the store has
    /// their sum already.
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
        let mass = std::mem::take(&mut self.mass);
        let mut edited_sum = None;
        let mut writes = Vec::new();
        let mut overriding = BTreeMap::new();
        for (&(source, _), (content, payload)) in &self.writes {
            // Edits of the sum, the weights and the state count only if the leader has sent them.
            let counts = roster.applies_updates()
                && roster.counts(source)
                && (!content.is_leaders() || roster.is_led_by(source));
            if !counts {
                continue;
            }
            match content {
                Content::EditedSum => {
                    edited_sum = Some(Addend {
                        rank: source.number(),
                        bytes: payload.clone(),
                        form: Form::Dense,
                        weight: 1.0,
                        magnitude: None,
                    })
                }
                Content::LowestRankWeights if roster.has_lower_rank_than_leader(source) => {
                    overriding.insert(source, (Content::Weights, payload.clone()));
                }
                Content::LowestRankWeights => {}
                _ => writes.push((*content, payload.clone())),
            }
        }
        // Of two writes of the weights, the later one wins.
        writes.extend(overriding.into_values().next());
        Preparation {
            addends: std::mem::take(&mut self.addable),
            number: roster.proposal.next_number.saturating_sub(1),
            divisor: (reduce == Reduce::Mean && mass > 0.0).then_some(mass),
            edited_sum,
            update: update.map(|key_update| key_update.update.clone()),
            scale: update.map_or(1.0, |key_update| key_update.scale),
            writes,
            keeps_sum: roster.proposal.keeps_sums,
        }
    }

    /// On a backup: keeps a logged write until the `prepared` entry that it belongs to arrives.
    pub(crate) fn follow_write(&mut self, content: Content, payload: Bytes) {
        self.writes.insert((Source::Worker(0), self.writes.len() as u64), (content, payload));
    }

    pub(crate) fn take_writes(&mut self) -> Vec<(Content, Bytes)> {
        std::mem::take(&mut self.writes).into_values().collect()
    }

    /// Returns the gathering for one key of a bucket that is being split. `bytes` is that key's
    /// range in each payload. In a bucket of several keys, all payloads are plain tensors.
    pub(crate) fn narrow(&self, bytes: &Range<usize>) -> Self {
        let mut narrowed = self.clone();
        let gradients =
            narrowed.waiting.values_mut().map(|(addend, _)| addend).chain(&mut narrowed.addable);
        let writes = narrowed.writes.values_mut().map(|(_, payload)| payload);
        for payload in gradients.map(|addend| &mut addend.bytes).chain(writes) {
            *payload = payload.slice(bytes.clone());
        }
        // A magnitude covered all the keys, and another key may have had the largest element or the
        // NaN. So the store must scan this key's bytes itself.
        let gradients =
            narrowed.waiting.values_mut().map(|(addend, _)| addend).chain(&mut narrowed.addable);
        for addend in gradients {
            addend.magnitude = None;
        }
        narrowed
    }
}
