//! The verdict of norm clipping.
//!
//! A group's slices lie on many servers, which talk only to their backups, and rounds must go on
//! without the scheduler. So the servers report their squared norms to the round's lowest rank,
//! and that worker sends each of them the one scale.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_common::key::Key;
use gradmill_common::optim::Settings;
use gradmill_common::protocol::data::{Outcome, Request, SliceId};

use super::{Action, GroupRound};

/// A held round: its server, slice and number.
type Held = (u32, SliceId, u64);

#[derive(Debug, Default)]
pub(super) struct Groups(BTreeMap<u64, Round>);

#[derive(Debug)]
struct Round {
    settings: Arc<Settings>,
    slices: usize,
    committed: usize,
    /// In key and slice order, which depends neither on placement nor on the order of `init`.
    squared_norms: BTreeMap<(Key, u32), f64>,
    unreleased: Vec<Held>,
}

impl Groups {
    pub(super) fn open(
        &mut self,
        GroupRound { id, slices }: GroupRound,
        settings: &Arc<Settings>,
    ) -> u64 {
        let (committed, squared_norms, unreleased) = Default::default();
        self.0.entry(id).or_insert_with(|| Round {
            settings: settings.clone(),
            slices,
            committed,
            squared_norms,
            unreleased,
        });
        id
    }

    /// A server that reports a slice again, after a broken connection, gets the verdict again.
    pub(super) fn held(
        &mut self,
        id: u64,
        key: &Key,
        held: Held,
        squared_norm: f64,
        actions: &mut Vec<Action>,
    ) {
        let Some(round) = self.0.get_mut(&id) else { return };
        round.unreleased.push(held);
        round.record(key, held.1.index, squared_norm, actions);
    }

    /// A slice that ends with no norm was skipped, so the rest of its group is too. On all but the
    /// lowest rank there is nothing to release, unless that worker is lost in mid-verdict.
    pub(super) fn committed(
        &mut self,
        id: u64,
        key: &Key,
        index: u32,
        outcome: &Outcome,
        actions: &mut Vec<Action>,
    ) {
        let Some(round) = self.0.get_mut(&id) else { return };
        let squared_norm =
            if let Outcome::Clipped { squared_norm } = outcome { *squared_norm } else { f64::NAN };
        round.record(key, index, squared_norm, actions);
        round.committed += 1;
        if round.committed == round.slices {
            self.0.remove(&id);
        }
    }
}

impl Round {
    fn record(&mut self, key: &Key, index: u32, squared_norm: f64, actions: &mut Vec<Action>) {
        self.squared_norms.entry((key.clone(), index)).or_insert(squared_norm);
        if self.squared_norms.len() == self.slices && !self.unreleased.is_empty() {
            let scale = self.settings.norm_scale(self.squared_norms.values().sum());
            let release = |(server, slice, round)| {
                Action::Send(server, Request::Release { slice, round, scale })
            };
            actions.extend(self.unreleased.drain(..).map(release));
        }
    }
}
