//! The end of a step: what this worker proposes, and how it acts on the decision.

use std::sync::Arc;

use gradmill_common::key::Mode;
use gradmill_common::storage::ForeignArrays;
use gradmill_common::{Error, Result};
use gradmill_proto::data::Outcome;
use gradmill_proto::step::{Intent, Proposal, Tally, Wish};

use super::series::{PendingEnd, Pushes, Series};
use crate::client::{Call, Item, StepCall, StepOutput};
use crate::store::caller::Caller;
use crate::store::catalog::Catalog;
use crate::store::operands::{Operands, UncheckedOperands};
use crate::store::outputs::{Checksums, Outputs};
use crate::store::{KeyList, Pending, Worker};

/// Added to a worker's seniority, this makes it junior to all workers that do not defer.
const DEFERRED: u64 = 1 << 63;

/// How this worker wants the open step to end. Only the leader's wish counts.
#[doc(hidden)]
#[derive(Default)]
pub struct Ending {
    /// Whether to commit the step, skip it, or do something else.
    pub wish: Wish,
    /// The keys to update, with the factor for their gradients. No key is in two lists.
    pub keys: Vec<(Arc<KeyList>, f64)>,
    /// The limit on the joint norm of all those keys. A table that has a `clip_norm` of its own
    /// keeps it.
    pub clip_norm: Option<f64>,
    /// Keys whose earlier calls must finish before the step ends.
    pub drained: Option<Arc<KeyList>>,
    /// Keys to pull, and the arrays that get their new weights if the step changes any.
    pub outputs: Option<(Arc<KeyList>, ForeignArrays)>,
    /// Whether to checksum the outputs while they are written.
    pub wants_checksums: bool,
    /// If set, this worker leads only if all workers defer.
    pub defers: bool,
    /// The number of the next step. By default it is one more than this step's.
    pub next_number: Option<u64>,
    /// Whether the sums stay readable until the next step's are complete.
    pub keeps_sums: bool,
    /// How far the script has come, in a framework's own terms. A replacement is told the latest
    /// mark.
    pub mark: u64,
    /// A value to compare between workers. The decision says whether all digests other than 0 were
    /// equal.
    pub digest: u64,
}

/// How a step has ended.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Ended {
    /// The decision, or `None` if the step was over without this worker. The outputs then have the
    /// latest weights.
    pub decision: Option<Arc<Tally>>,
    /// Whether the outputs of the step's previews have the right weights.
    pub previews_hold: bool,
    /// The checksum of each output as it was written. Empty unless checksums were requested and are
    /// known.
    pub checksums: Vec<u64>,
    /// An [`Error::TableFull`], if the step has been applied without some new rows.
    pub refusal: Option<Error>,
}

impl Series {
    /// Sends this worker's intent for the open step, without waiting for the decision. If this
    /// fails, the step is still open.
    pub fn start_ending(&self, worker: &Worker, ending: Ending) -> Result<()> {
        let Ending {
            wish,
            keys,
            clip_norm,
            drained,
            outputs,
            wants_checksums,
            defers,
            next_number,
            keeps_sums,
            mark,
            digest,
        } = ending;
        self.retract_if_due(worker);
        let has_parts = self.state.lock().pushes != Pushes::Plain;
        if has_parts && wish.applies_updates() {
            self.totals()?;
        }
        if let Some(list) = drained.filter(|_| !worker.backlog.is_empty()) {
            worker.wait_for(list.keys(), Call::Drain)?.output()?;
        }
        let mut state = self.state.lock();
        let catalog = worker.catalog.lock();
        catalog.check_has_resumed()?;
        let number = self.number_in(&catalog);
        let mut entries = Vec::from_iter(keys.iter().flat_map(|(list, scale)| {
            list.members.iter().map(|member| (catalog.at(member.index), *scale))
        }));
        entries.sort_by_key(|(entry, _)| entry.id);
        let updates = catalog.step_updates(entries.into_iter(), number, clip_norm)?;
        let checksums = outputs
            .as_ref()
            .filter(|_| wants_checksums)
            .map(|(list, _)| (list.clone(), Checksums::new(vec![0; list.members.len()].into())));
        let (pulls, outputs) = match outputs {
            // A priority of 1 lets these pulls overtake the previews that are still on their way.
            Some((list, arrays)) => {
                let (items, outputs) = pulls(&catalog, &list, arrays, 1)?;
                let sums = checksums.as_ref().map(|(_, sums)| sums.clone());
                (items, outputs.of_model(list.bytes, sums))
            }
            None => (Vec::new(), Outputs::none()),
        };
        drop(catalog);
        self.send_repeats(worker, &mut state)?;

        let next_number = next_number.unwrap_or(number + 1);
        let proposal = Arc::new(Proposal { wish, updates, next_number, keeps_sums, mark });
        let quorum = if let Mode::Quorum { pushes, grace } = self.mode() {
            Some((pushes, grace))
        } else {
            None
        };
        let intent = Intent {
            proposal,
            since: if defers { DEFERRED } else { 0 },
            has_withheld: false,
            digest,
            quorum,
        };
        let pending = self.call_with(worker, StepCall::End { intent, pulls }, outputs);
        state.ending = Some(PendingEnd { pending, wish, next_number, checksums });
        Ok(())
    }

    /// Waits for the end that `start_ending` has begun, if there is one. After
    /// [`Error::Interrupted`], this may be called again. After any other error, the step is over.
    pub fn finish_ending(&self, worker: &Worker) -> Result<Ended> {
        let mut state = self.state.lock();
        let Some(ending) = &mut state.ending else { return Ok(Ended::default()) };
        let output = ending.pending.output_unless_interrupted()?;
        let Some(PendingEnd { wish, next_number, checksums, .. }) = state.ending.take() else {
            return Ok(Ended::default());
        };
        let residuals = std::mem::take(&mut state.residuals);
        let had_parts = state.pushes != Pushes::Plain;
        state.begin_anew();

        // A pull may fail after the step has been applied.
        let (step, failure) = match output {
            Ok(output) => (output.step, None),
            Err(error @ Error::OutOfRange { .. }) => (StepOutput::default(), Some(error)),
            Err(error) => return Err(error),
        };
        let StepOutput { decision, previews_hold, is_undisturbed, .. } = step;
        let proposal = decision.as_ref().and_then(|decision| decision.proposal.as_ref());
        let is_discarded = proposal.is_some_and(|proposal| proposal.wish == Wish::Discard);
        // The script has left the loop that could run the missing parts, and may have applied a
        // local update already. So the worker cannot go on, even if the script catches the error.
        if had_parts && wish == Wish::Commit && is_discarded {
            drop(state);
            let reason = format!(
                "step {} had to be sent again, but the worker that had run some of its parts is gone",
                self.number(worker)
            );
            return Err(worker.fail_job(reason).unwrap_or(Error::Closed));
        }
        let mut catalog = worker.catalog.lock();
        let number = self.number_in(&catalog);
        if proposal.map_or(wish, |proposal| proposal.wish).uses_number() {
            self.advance(
                &mut catalog,
                proposal.map_or(next_number, |proposal| proposal.next_number),
            );
        }
        if let Some(decision) = decision.as_ref().filter(|decision| decision.applies()) {
            catalog.count_step(&decision.touched);
            for (real, fork) in residuals.into_values() {
                std::mem::swap(&mut *real.lock(), &mut *fork.lock());
            }
        }
        let skipped = decision.as_ref().and_then(|decision| skip_error(&catalog, decision, number));
        if let Some(error) = skipped.or(failure) {
            tracing::dispatcher::with_default(&worker.driver.log, || tracing::warn!("{error}"));
            return Err(error);
        }
        let by_position = |(list, sums): (Arc<KeyList>, Checksums)| {
            let sums = sums.lock();
            list.places.iter().map(|&place| sums[place]).collect()
        };
        Ok(Ended {
            refusal: decision.as_ref().and_then(|decision| table_full_error(&catalog, decision)),
            decision,
            previews_hold,
            checksums: checksums.filter(|_| is_undisturbed).map(by_position).unwrap_or_default(),
        })
    }

    /// Pulls the weights that the open step will produce. Each bucket sends them as soon as it has
    /// every worker's gradient, on the assumption that the step is committed with the current
    /// settings and no scale.
    pub fn preview(
        &self,
        worker: &Worker,
        list: &Arc<KeyList>,
        outputs: ForeignArrays,
    ) -> Result<Pending> {
        let catalog = worker.catalog.lock();
        let (items, outputs) = pulls(&catalog, list, outputs, 0)?;
        let firsts = catalog
            .runs_in_step(list)
            .into_iter()
            .map(|run| catalog.at(list.members[run.start].index));
        let assumed = firsts
            .map(|entry| catalog.step_update(entry, self.number_in(&catalog)))
            .collect::<Result<Vec<_>>>()?;
        drop(catalog);
        let call = StepCall::Preview(items.into_iter().zip(assumed).collect());
        Ok(self.call_with(worker, call, outputs))
    }

    fn call_with(&self, worker: &Worker, call: StepCall, outputs: Outputs) -> Pending {
        let (resolver, pending) = Pending::new(worker, None);
        let caller = Caller::new(resolver.unattended(), true, None);
        caller.attach(Ok(outputs));
        self.send(worker, call, caller);
        pending
    }
}

/// Returns the requests that pull the keys of `list`, and the outputs that write them to `arrays`.
fn pulls(
    catalog: &Catalog,
    list: &Arc<KeyList>,
    arrays: ForeignArrays,
    priority: i32,
) -> Result<(Vec<Item>, Outputs)> {
    let Operands::Borrowed(arrays, _) = UncheckedOperands::Borrowed(arrays).check(catalog, list)?
    else {
        unreachable!("borrowed arrays stay borrowed")
    };
    let item = |run: std::ops::Range<usize>| {
        let first = catalog.at(list.members[run.start].index);
        Item {
            key: first.id,
            keys: run.len() as u32,
            priority,
            push: None,
            pull: true,
            pull_codec: catalog.codecs(first).1,
        }
    };
    let items = catalog.runs_in_step(list).into_iter().map(item).collect();
    Ok((items, Outputs::borrowed(arrays, list.clone())))
}

/// Returns why a step was not applied, if its leader wanted it to be.
fn skip_error(catalog: &Catalog, decision: &Tally, step: u64) -> Option<Error> {
    let (id, outcome) =
        decision.failure.clone().filter(|_| decision.wish().is_some_and(Wish::applies_updates))?;
    let Some(entry) = catalog.entries().find(|entry| entry.id == id) else {
        return Some(Error::Protocol(format!(
            "step {step} was skipped for a key that this worker has not created"
        )));
    };
    let key = entry.spec.key.clone();
    Some(match outcome {
        Outcome::NotFinite { worker } => Error::StepNotFinite { key, step, worker },
        Outcome::Skipped(reason) => Error::StepSkipped { key, step, reason },
        other => Error::Protocol(format!("key {key}: {other:?} is no end of a step")),
    })
}

/// Returns the error for a step that was applied without some new rows of a full table.
fn table_full_error(catalog: &Catalog, decision: &Tally) -> Option<Error> {
    let (id, &rows) = decision.refused_rows.first_key_value().filter(|_| decision.applies())?;
    let key = catalog.entries().find(|entry| entry.id == *id)?.spec.key.clone();
    Some(Error::TableFull { key, rows })
}
