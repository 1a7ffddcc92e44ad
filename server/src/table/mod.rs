//! The rows that one shard holds of a table, and the arithmetic of their rounds. Rows are always in
//! host memory, whatever the server's device.
//!
//! A round adds up the gradients of each id, and then updates those rows in place. Other rows get
//! no weight decay and no momentum. Because rows change in place, readers and saves rely on old
//! rows being set aside first, which `layers` and `capture` do.

mod addressing;
mod ages;
mod bits;
mod candidates;
mod capture;
mod format;
mod layers;
mod packing;
mod pages;
mod reads;
mod rounds;
mod rows;
mod snapshot;
mod steps;
mod sum;
mod turnover;
mod turnover_source;
mod weights;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::table::ids_in;
use gradmill_common::{Error, Result};
use gradmill_proto::data::{Form, Outcome, Peer, RowVerb, Scan};
use gradmill_proto::figures::RowCounts;
use gradmill_proto::log::{Effect, Payload};
use gradmill_proto::step::SeriesId;
use parking_lot::Mutex;

use self::layers::Totals;
use self::rounds::PreparedRound;
pub(crate) use self::snapshot::RestoredWeights;
use self::steps::PreparedStep;
use self::sum::Total;
use self::turnover_source::{Cause, TurnoverSource};
use self::weights::Weights;
use crate::budget::Account;
use crate::resources::Resources;
use crate::work::{Addend, Change, Computed, Report, RoundId, RowRequest, Turnover, Work, skipped};

/// The store of a table's bucket: all of the table's partitions on one shard.
pub(crate) struct Table {
    resources: Arc<Resources>,
    pub(crate) spec: Arc<KeySpec>,
    pub(crate) partitions: Range<usize>,
    pub(crate) account: Arc<Account>,
    state: Mutex<State>,
    /// The row counts as of the latest work. They have their own lock, because a save holds the
    /// lock on `state` for a while.
    counts: Mutex<RowCounts>,
}

struct State {
    weights: Weights,
    prepared: BTreeMap<RoundId, PreparedRound>,
    steps: BTreeMap<SeriesId, PreparedStep>,
    /// On a backup: the primary's turnovers for the changes that this table is about to repeat.
    expected: VecDeque<Turnover>,
    /// The squared norms of the latest step that a worker has measured, kept for a replacement that
    /// repeats the step.
    last_norms: Option<Bytes>,
}

impl State {
    /// Returns the weights, and the source that decides which rows come and go in their next
    /// changes. `is_repeat` is set on a backup, which follows the primary's turnovers.
    fn for_change(&mut self, is_repeat: bool) -> (&mut Weights, TurnoverSource<'_>) {
        if is_repeat {
            return (&mut self.weights, TurnoverSource::Primary(&mut self.expected));
        }
        // Drop any leftover turnovers: a former primary may have been lost between sending a
        // turnover and sending its change.
        self.expected.clear();
        (&mut self.weights, TurnoverSource::Own(Vec::new()))
    }
}

impl Table {
    pub(crate) fn new(
        resources: &Arc<Resources>,
        spec: Arc<KeySpec>,
        partitions: Range<usize>,
    ) -> Self {
        let account = resources.open_account();
        let state = State {
            weights: Weights::new(&spec, partitions.clone(), account.clone()),
            expected: VecDeque::new(),
            last_norms: None,
            prepared: BTreeMap::new(),
            steps: BTreeMap::new(),
        };
        Self {
            resources: resources.clone(),
            spec,
            partitions,
            account,
            state: Mutex::new(state),
            counts: Mutex::default(),
        }
    }

    /// Does one piece of work, and returns its report if it is of a kind that has one.
    pub(crate) fn run(&self, work: Work, has_updater: bool) -> Option<Report> {
        let state = &mut *self.state.lock();
        let report = self.run_on(state, work, has_updater);
        self.publish_counts(&state.weights);
        report
    }

    fn publish_counts(&self, weights: &Weights) {
        *self.counts.lock() = RowCounts { stored: weights.rows.len() as u64, ..weights.counts };
    }

    fn run_on(&self, state: &mut State, work: Work, has_updater: bool) -> Option<Report> {
        let (round, ended) = match work {
            Work::Init { state_slots, .. } => {
                let weights = &mut state.weights;
                let sized = weights.reserve_state(state_slots as usize * weights.format.wide_bytes);
                let created =
                    sized.and_then(|()| weights.candidates.allocate()).map(|()| Bytes::new());
                return Some(Computed::Created(created.map_err(|error| error.to_string())).into());
            }
            Work::Rows(request) => {
                let RowRequest { peer, ticket, .. } = request;
                let failed = |error| {
                    Computed::Rows { peer, ticket, outcome: skipped(error), value: None }.into()
                };
                return Some(self.serve(state, request).unwrap_or_else(failed));
            }
            Work::Expect(turnover) => {
                state.expected.push_back(turnover);
                return None;
            }
            Work::ReadPoint(read_point) => {
                let Weights { rows, rounds, .. } = &mut state.weights;
                let totals = Totals { stored: rows.len() as u64, rounds: *rounds };
                rows.layers.start_layer(read_point, totals);
                return None;
            }
            Work::Step(series, work) => {
                let broken = |error: Error| Computed::Broken(error.to_string()).into();
                return Some(
                    self.work_on_step(state, series, work, has_updater).unwrap_or_else(broken),
                );
            }
            Work::Forget(round) => {
                match round {
                    Some(round) => {
                        state.prepared.remove(&round);
                    }
                    None => state.prepared.clear(),
                }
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

    /// Wraps `records` (rows with their ids) as a sum of one push, which is the form in which rows
    /// are written.
    fn total_of(&self, records: Bytes) -> Total {
        let rows =
            Addend { rank: 0, bytes: records, form: Form::Rows, weight: 1.0, magnitude: None };
        Total::from_addends(&self.spec.layout, &[rows], None)
    }

    pub(crate) fn row_counts(&self) -> RowCounts {
        *self.counts.lock()
    }

    /// Reads, scans, sets or deletes rows.
    fn serve(&self, state: &mut State, request: RowRequest) -> Result<Report> {
        let RowRequest { peer, ticket, verb, payload, magnitude, read_point } = request;
        let done = |outcome, value| Computed::Rows { peer, ticket, outcome, value };
        if verb.reads() {
            let weights = &mut state.weights;
            let host = &self.resources.host.values;
            // `Some(None)` means that the table does not know the read point, because a load or a
            // primary's copy has replaced the table since.
            let layer = read_point.map(|read_point| weights.rows.layers.at(&read_point));
            if layer == Some(None) && matches!(peer, Peer::Reader(_)) {
                return Ok(
                    done(Outcome::Expired("the table has been replaced".into()), None).into()
                );
            }
            let scan = if verb == RowVerb::Scan { Scan::decode(&payload) } else { None };
            let value = match scan {
                Some(scan) => weights.scan(scan, layer.flatten(), host)?,
                None => {
                    let zeros = verb == RowVerb::PullStored;
                    weights.read(peer, ids_in(&payload), zeros, layer.flatten(), host)?
                }
            };
            return Ok(done(Outcome::Done, Some(value)).into());
        }
        let (weights, mut source) = state.for_change(peer == Peer::Primary);
        let mut logged = Payload::default();
        if verb == RowVerb::Delete {
            weights.delete(&ids_in(&payload));
            logged.places = payload;
        } else {
            weights.replace(&self.total_of(payload.clone()), magnitude, Cause::Set, &mut source)?;
            logged.values = payload;
        }
        let change =
            Change { effect: Effect::default(), payload: logged, bound: weights.bound.value };
        Ok(Report {
            computed: done(Outcome::Done.with_refused_rows(source.refused()), None),
            change: Some(Box::new(change)),
            turnovers: source.for_backup(&weights.retention),
        })
    }
}
