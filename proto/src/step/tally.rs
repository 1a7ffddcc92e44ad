//! Votes, and how they add up to a decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_common::key::KeyId;
use gradmill_common::optim::ExactSum;

use super::{KeySet, KeyUpdate, Proposal, Seniority, Wish};
use crate::bucket::Outcome;

/// One shard's vote, or the merged votes of all shards. The default value asks for a retry.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tally {
    /// The leader's proposal, or `None` if the attempt is to be retried.
    pub proposal: Option<Arc<Proposal>>,
    /// The worker that leads.
    pub leader: Option<Seniority>,
    /// A hash of the processes that count or, in a step with parts, of who ran each part.
    pub roster: u64,
    /// The ranks that do not count.
    pub absent: Vec<u32>,
    /// Whether all workers that gave a digest gave the same.
    pub is_unanimous: bool,
    /// The keys that have a gradient.
    pub touched: KeySet,
    /// If the updates cannot be applied, the key at fault and the reason.
    pub failure: Option<(KeyId, Outcome)>,
    /// The squared norm of each `clip_norm` group.
    pub squared_norms: BTreeMap<u64, ExactSum>,
    /// A bound on the magnitude of all new weights.
    pub bound: f64,
    /// Whether the previews that workers were sent are right.
    pub previews_hold: bool,
    /// For each table, the number of new rows for which there is no room.
    pub refused_rows: BTreeMap<KeyId, u64>,
}

impl Tally {
    /// Returns the leader's wish, or `None` if the attempt is to be retried.
    pub fn wish(&self) -> Option<Wish> {
        self.proposal.as_ref().map(|proposal| proposal.wish)
    }

    /// Whether this tally, as a decision, has the shards apply what they have prepared.
    pub fn applies(&self) -> bool {
        self.wish().is_some_and(Wish::applies_updates) && self.failure.is_none()
    }

    /// Merges in another shard's vote. Any order of votes gives the same decision.
    pub fn merge(&mut self, vote: &Self) {
        if vote.proposal.is_none() || vote.roster != self.roster {
            self.proposal = None;
        }
        // In a step with parts, a lost worker's intent may count on only some shards, so votes with
        // the same roster can still differ. They then agree only if their proposals are equal.
        if (vote.leader, vote.wish(), &vote.absent) != (self.leader, self.wish(), &self.absent) {
            self.proposal.take_if(|own| Some(&*own) != vote.proposal.as_ref());
            self.leader = self.leader.max(vote.leader);
            self.absent.extend(&vote.absent);
            self.absent.sort_unstable();
            self.absent.dedup();
        }
        self.is_unanimous &= vote.is_unanimous;
        self.touched.merge(&vote.touched);
        if let Some((key, outcome)) = &vote.failure {
            self.record_failure(*key, outcome.clone());
        }
        for (&group, sum) in &vote.squared_norms {
            self.squared_norms.entry(group).or_default().merge(sum);
        }
        self.bound = self.bound.max(vote.bound);
        self.previews_hold &= vote.previews_hold;
        for (&table, &rows) in &vote.refused_rows {
            self.note_refused(table, rows);
        }
    }

    /// Counts `rows` more new rows of `table` for which there is no room.
    pub fn note_refused(&mut self, table: KeyId, rows: u64) {
        if rows > 0 {
            let total = self.refused_rows.entry(table).or_default();
            *total = total.saturating_add(rows);
        }
    }

    /// Records why the updates cannot be applied. Of several failures, the tally prefers one that
    /// names a worker, and then the one with the lowest key.
    pub fn record_failure(&mut self, key: KeyId, outcome: Outcome) {
        let order = |(key, outcome): &(KeyId, Outcome)| {
            (!matches!(outcome, Outcome::NotFinite { worker: Some(_) }), *key)
        };
        let candidates = self.failure.take().into_iter().chain([(key, outcome)]);
        self.failure = candidates.min_by_key(order);
    }

    /// Returns the factor by which norm clipping scales the gradients of a proposal's entry.
    pub fn clipping_of(&self, KeyUpdate { update, group, .. }: &KeyUpdate) -> f64 {
        let Some(settings) = update.norm_clipping() else { return 1.0 };
        let squared_norm = self.squared_norms.get(group).map_or(0.0, ExactSum::value);
        settings.norm_scale(squared_norm).unwrap_or(0.0)
    }
}
