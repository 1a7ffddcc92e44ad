//! The rows that one shard has of a table, and the arithmetic of their rounds. They are always in host
//! memory.
//!
//! A round adds up the rows of each id, and then updates those rows in place. Other rows get no decay and
//! no momentum.

mod pages;
mod rounds;
mod rows;
mod snapshot;
mod steps;
mod sum;
mod weights;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::table::{InitialRows, TableSpec};
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Form, Peer};
use gradmill_proto::log::{Application, Payload};
use gradmill_proto::step::SeriesId;
use parking_lot::Mutex;

use self::rounds::Prepared;
pub(crate) use self::snapshot::Restored;
use self::steps::PreparedStep;
use self::sum::Total;
use self::weights::Weights;
use crate::budget::Account;
use crate::resources::Resources;
use crate::work::{Addend, Change, Computed, Report, RoundId, Work};

pub(crate) struct Table {
    resources: Arc<Resources>,
    pub(crate) spec: Arc<KeySpec>,
    pub(crate) partitions: Range<usize>,
    pub(crate) account: Arc<Account>,
    state: Mutex<State>,
}

struct State {
    weights: Weights,
    prepared: BTreeMap<RoundId, Prepared>,
    steps: BTreeMap<SeriesId, PreparedStep>,
}

impl Table {
    pub(crate) fn new(
        resources: &Arc<Resources>,
        spec: Arc<KeySpec>,
        table: TableSpec,
        partitions: Range<usize>,
    ) -> Self {
        let account = resources.budget.open_account();
        let initial = InitialRows::new(&spec.key, spec.layout.dtype(), table);
        let state = State {
            weights: Weights::new(&spec.layout, initial, account.clone()),
            prepared: BTreeMap::new(),
            steps: BTreeMap::new(),
        };
        Self { resources: resources.clone(), spec, partitions, account, state: Mutex::new(state) }
    }

    pub(crate) fn run(&self, work: Work, has_updater: bool) -> Option<Report> {
        let state = &mut *self.state.lock();
        let (round, ended) = match work {
            Work::Init { state_slots, .. } => {
                let sized = state.weights.reserve_state(state_slots as usize);
                return Some(
                    Computed::Created(
                        sized.map(|()| Bytes::new()).map_err(|error| error.to_string()),
                    )
                    .into(),
                );
            }
            Work::ReadRows { peer, ticket, ids } => {
                let result = state
                    .weights
                    .read(&ids, &self.resources.host.values)
                    .map_err(|error| error.to_string());
                return Some(Computed::Rows { peer, ticket, result }.into());
            }
            Work::WriteRows { peer, ticket, records, magnitude } => {
                return Some(self.write(state, peer, ticket, records, magnitude));
            }
            Work::Step(series, work) => {
                let result = self.work_on_step(state, series, work, has_updater);
                let broken = |error: Error| Computed::Broken(error.to_string());
                return Some(
                    result.map_or_else(broken, |result| Computed::Step(series, result)).into(),
                );
            }
            Work::Forget(round) => {
                state.prepared.retain(|&prepared, _| round.is_some_and(|round| round != prepared));
                return None;
            }
            Work::Close(round, closing) => (round, self.close(state, round, closing, has_updater)),
            Work::Decide(round, decision) => (round, self.decide(state, round, decision)),
            Work::Discard(round, outcome) => (round, Err(outcome)),
            Work::Redo(change) => (0, self.redo(state, *change)),
            Work::Fold(_) => unreachable!("rows are never folded"),
            Work::Copy { .. } | Work::Overwrite(_) => unreachable!("the store copies"),
        };
        Some(ended.unwrap_or_else(|outcome| Computed::Ended { round, outcome, value: None }.into()))
    }

    /// The sum that has just these `records`.
    fn total_of(&self, records: Bytes) -> Result<Total> {
        let rows =
            Addend { rank: 0, bytes: records, form: Form::Rows, weight: 1.0, magnitude: None };
        Total::of(&self.spec.layout, &[rows], None, &self.resources.host.private)
    }

    fn write(
        &self,
        state: &mut State,
        peer: Peer,
        ticket: u64,
        records: Bytes,
        magnitude: f64,
    ) -> Report {
        let written = self
            .total_of(records.clone())
            .and_then(|total| state.weights.replace(&total, magnitude));
        let payload = Payload { values: records, ..Payload::default() };
        let change = Change {
            application: Application::default(),
            payload,
            bound: state.weights.bound.value,
        };
        let change = written.is_ok().then(|| Box::new(change));
        let result = written.map(|()| Bytes::new()).map_err(|error| error.to_string());
        Report { computed: Computed::Rows { peer, ticket, result }, change }
    }
}
