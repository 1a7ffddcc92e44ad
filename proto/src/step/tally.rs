//! Votes, and how they add up to a decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_common::optim::ExactSum;

use super::{KeySet, KeyUpdate, Proposal, Seniority, Wish};
use crate::data::{KeyId, Outcome};

/// One shard's vote, or the votes of all merged. The default asks for a retry.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tally {
    pub proposal: Option<Arc<Proposal>>,
    pub leader: Option<Seniority>,
    pub roster: u64,
    pub absent: Vec<u32>,
    pub is_unanimous: bool,
    pub touched: KeySet,
    pub trouble: Option<(KeyId, Outcome)>,
    /// By group.
    pub squared_norms: BTreeMap<u64, ExactSum>,
    pub bound: f64,
    pub previews_hold: bool,
    pub refused_rows: BTreeMap<KeyId, u64>,
}

impl Tally {
    /// `None` if the attempt is to be retried.
    pub fn wish(&self) -> Option<Wish> {
        self.proposal.as_ref().map(|proposal| proposal.wish)
    }

    /// Whether, as a decision, it has the shards apply what they have prepared.
    pub fn applies(&self) -> bool {
        self.wish().is_some_and(Wish::applies_updates) && self.trouble.is_none()
    }

    /// Takes in another shard's vote. Any order of votes gives the same decision.
    pub fn merge(&mut self, vote: &Self) {
        if vote.proposal.is_none() || vote.roster != self.roster {
            self.proposal = None;
        }
        // With parts, the intent of a worker that is lost may count on only some shards.
        if (vote.leader, vote.wish(), &vote.absent) != (self.leader, self.wish(), &self.absent) {
            self.proposal.take_if(|own| Some(&*own) != vote.proposal.as_ref());
            self.leader = self.leader.max(vote.leader);
            self.absent.extend(&vote.absent);
            self.absent.sort_unstable();
            self.absent.dedup();
        }
        self.is_unanimous &= vote.is_unanimous;
        self.touched.merge(&vote.touched);
        if let Some((key, outcome)) = &vote.trouble {
            self.note_trouble(*key, outcome.clone());
        }
        for (&group, sum) in &vote.squared_norms {
            self.squared_norms.entry(group).or_default().merge(sum);
        }
        self.bound = self.bound.max(vote.bound);
        self.previews_hold &= vote.previews_hold;
        vote.refused_rows.iter().for_each(|(&table, &rows)| self.note_refused(table, rows));
    }

    pub fn note_refused(&mut self, table: KeyId, rows: u64) {
        if rows > 0 {
            let total = self.refused_rows.entry(table).or_default();
            *total = total.saturating_add(rows);
        }
    }

    /// Of several troubles it keeps one that names a worker, and of those the first key's.
    pub fn note_trouble(&mut self, key: KeyId, outcome: Outcome) {
        let order = |(key, outcome): &(KeyId, Outcome)| {
            (!matches!(outcome, Outcome::NotFinite { worker: Some(_) }), *key)
        };
        self.trouble = self.trouble.take().into_iter().chain([(key, outcome)]).min_by_key(order);
    }

    /// The factor by which norm clipping scales the gradients of these keys.
    pub fn clipping_of(&self, KeyUpdate { update, group, .. }: &KeyUpdate) -> f64 {
        let Some(settings) = update.norm_clipping() else { return 1.0 };
        let squared_norm = self.squared_norms.get(group).map_or(0.0, ExactSum::value);
        settings.norm_scale(squared_norm).unwrap_or(0.0)
    }
}
