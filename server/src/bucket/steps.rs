//! A bucket's part in steps. Steps do not touch the bucket's rounds, and it is the shard that
//! decides when a step is over.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use gradmill_common::byte_ranges;
use gradmill_common::key::{Mode, Reduce};
use gradmill_common::optim::UpdateScalars;
use gradmill_proto::data::{Attendance, BucketId, Form, KeyId, Outcome, Peer, Update};
use gradmill_proto::log::{Applied, Payload, StepEntry, SumInfo};
use gradmill_proto::step::{Content, Contribution, Piece, Read, SeriesId, StepIndex, Subject};

use super::value::Value;
use super::{Bucket, Context};
use crate::step::{Gathering, Roster, WaitingPull};
use crate::work::Work;
use crate::work::step::{LoggedStep, Plan, StepResult, StepWork};

/// A bucket's state in the open attempt of one series.
#[derive(Debug, Default)]
pub(super) struct OpenStep {
    gathering: Gathering,
    /// Whether every worker's gradient has come.
    is_whole: bool,
    /// Whether the sum of the step's parts has been copied for the backups, or is being copied.
    is_sum_copied: bool,
    preview: Option<Preview>,
}

/// New weights that may be sent to workers before the commit.
#[derive(Debug, Clone)]
struct Preview {
    /// The update that the preview was computed with.
    assumed: Update,
    /// The bucket's count of updates when the preview was started, or `None` once a later gradient
    /// has made it wrong.
    based_on: Option<u64>,
    /// The previewed weights, once the store has computed them.
    value: Option<Value>,
}

impl OpenStep {
    /// Returns the state of one key of a bucket that is being split. `bytes` is that key's range.
    pub(super) fn narrow(&self, bytes: &Range<usize>) -> Self {
        let preview = self.preview.clone().map(|preview| Preview { value: None, ..preview });
        Self { gathering: self.gathering.narrow(bytes), preview, ..*self }
    }
}

impl Bucket {
    pub(crate) fn open_steps(&self) -> impl Iterator<Item = SeriesId> {
        self.steps.keys().copied()
    }

    pub(crate) fn has_gradient_in(&self, series: SeriesId) -> bool {
        self.steps.get(&series).is_some_and(|step| step.gathering.has_gradient())
    }

    /// Whether the bucket has ended its part of this series' attempt, and has no work for any step
    /// under way.
    pub(crate) fn is_done_with(&self, series: SeriesId) -> bool {
        self.step_work == 0 && !self.steps.contains_key(&series)
    }

    /// Whether the bucket's latest step is at or after the index that `steps` gives for its series.
    /// The map's keys are the clocks of the series.
    pub(crate) fn is_past(&self, steps: &BTreeMap<KeyId, u64>) -> bool {
        self.last_step
            .is_some_and(|last| steps.get(&last.clock).is_some_and(|&index| index <= last.index))
    }

    /// Adds a worker's contribution to the open attempt. `Err` says why it is invalid.
    pub(crate) fn contribute(
        &mut self,
        series: SeriesId,
        rank: u32,
        contribution: Contribution,
        context: &mut Context,
    ) -> Result<(), String> {
        self.check_content(contribution.content, &contribution.payload)?;
        let step = self.steps.entry(series).or_default();
        let is_gradient = matches!(contribution.content, Content::Gradient { .. });
        if let Some(preview) = step.preview.as_mut().filter(|_| is_gradient) {
            preview.based_on = None;
        }
        step.gathering.add(rank, contribution);
        if is_gradient && series.owner.is_some() {
            self.measure_push(rank, 0, context);
        }
        Ok(())
    }

    fn check_content(&self, content: Content, payload: &[u8]) -> Result<(), String> {
        let dtype = self.spec().layout.dtype();
        let is_table = self.store.is_table();
        let is_valid = match content {
            Content::Gradient { form, weight, mass, .. } => {
                self.check_gradient(payload, form)?;
                weight > 0.0
                    && weight.is_finite()
                    && mass.is_finite()
                    && (dtype.is_float() || weight == 1.0)
            }
            Content::EditedSum | Content::Weights | Content::LowestRankWeights => {
                return self.check_gradient(payload, Form::Dense);
            }
            Content::State(history) => {
                let most = if history.is_some() { UpdateScalars::MAX_STATE_SLOTS } else { 0 };
                !is_table && (0..=most).any(|slots| slots * self.sum_bytes() == payload.len())
            }
            Content::Rows => {
                is_table && self.check_rows(payload, byte_ranges::Content::Data).is_ok()
            }
            Content::DeletedRows => {
                is_table && self.check_rows(payload, byte_ranges::Content::Bounds).is_ok()
            }
        };
        if !is_valid || (self.num_keys() != 1 && !content.supports_runs()) {
            return Err(format!("{content:?} of {} bytes does not suit the key", payload.len()));
        }
        Ok(())
    }

    /// Has the store add the gradients whose turn has come. `sources` is the number of ranks or
    /// parts, and `awaits` says whether the step still waits for one of them.
    pub(crate) fn add_up(
        &mut self,
        series: SeriesId,
        sources: u32,
        awaits: impl Fn(&[Attendance], u32) -> bool,
        context: &mut Context,
    ) {
        // A table's gradients are added only when the step is prepared. So are those under a
        // quorum, where it is not known until then who counts.
        if self.store.is_table() || matches!(self.spec().mode, Mode::Quorum { .. }) {
            return;
        }
        let Some(step) = self.steps.get_mut(&series) else { return };
        let awaits = |rank| awaits(&context.attendance, rank);
        let (is_whole, work) = step.gathering.settle(sources, awaits, context.deterministic);
        step.is_whole = is_whole;
        if let Some(work) = work {
            self.compute_step(series, work, context);
        }
    }

    /// Has the store copy the sum of a step's parts for the backups, as soon as that sum is final.
    pub(crate) fn copy_sum(&mut self, series: SeriesId, context: &mut Context) {
        if let Some(step) = self.steps.get_mut(&series)
            && step.is_whole
            && !step.is_sum_copied
            && let Some(mass) = step.gathering.mass_of_sum()
        {
            step.is_sum_copied = true;
            self.compute_step(series, StepWork::CopySum { mass }, context);
        }
    }

    /// Takes the sum that an earlier primary has copied. `Err` says why it is invalid.
    pub(crate) fn restore_sum(
        &mut self,
        series: SeriesId,
        info: SumInfo,
        sum: Bytes,
        context: &mut Context,
    ) -> Result<(), String> {
        if self.store.is_table() || sum.len() != self.sum_bytes() {
            return Err(format!("a sum of {} bytes does not suit the key", sum.len()));
        }
        let step = self.steps.entry(series).or_default();
        step.is_sum_copied = true;
        step.gathering.restore_sum(info.mass);
        self.compute_step(series, StepWork::RestoreSum(info, sum), context);
        Ok(())
    }

    /// See [`Gathering::unsummed_parts`].
    pub(crate) fn unsummed_parts(&self, series: SeriesId) -> Vec<(u32, Content, Bytes)> {
        let step = self.steps.get(&series);
        step.map(|step| step.gathering.unsummed_parts(self.spec())).unwrap_or_default()
    }

    /// Call this when the step may await ranks that it did not before.
    pub(crate) fn unsettle(&mut self, series: SeriesId) {
        if let Some(step) = self.steps.get_mut(&series) {
            step.gathering.unsettle();
        }
    }

    /// Answers and removes those `pulls` that want a preview, or has the store compute one first.
    pub(crate) fn preview(
        &mut self,
        series: SeriesId,
        pulls: &mut Vec<WaitingPull>,
        context: &mut Context,
    ) {
        let keys = self.num_keys();
        let updates = self.updates;
        let is_plain_sum = self.spec().reduce == Reduce::Sum;
        let Some(step) = self.steps.get_mut(&series).filter(|step| step.is_whole && is_plain_sum)
        else {
            return;
        };
        let is_possible = |update: &Update| match update {
            Update::Optimizer(settings) => !settings.is_row_wise(),
            _ => true,
        };
        let wants = |pull: &WaitingPull| {
            pull.assumed.clone().filter(|update| pull.keys == keys && is_possible(update))
        };
        match &step.preview {
            Some(Preview { value: Some(value), based_on: Some(_), .. }) => {
                let value = value.clone();
                pulls.retain(|pull| {
                    let bytes = wants(pull).and_then(|_| value.get(pull.pending.codec).ok());
                    let is_answered = bytes.is_some();
                    if is_answered {
                        self.reply(
                            Peer::Worker(pull.rank),
                            pull.pending,
                            Outcome::Done,
                            bytes,
                            context,
                        );
                    }
                    !is_answered
                })
            }
            None if step.gathering.is_summed() => {
                let Some(assumed) = pulls.iter().find_map(wants) else { return };
                step.preview = Some(Preview {
                    assumed: assumed.clone(),
                    based_on: Some(updates),
                    value: None,
                });
                self.compute_step(series, StepWork::Preview(assumed), context);
            }
            _ => {}
        }
    }

    /// Has the store compute this bucket's piece of a read. `keys` are those of the bucket's keys
    /// that the read asks for.
    pub(crate) fn read_step(
        &mut self,
        series: SeriesId,
        rank: u32,
        read: &Read,
        keys: Range<KeyId>,
        context: &mut Context,
    ) {
        let Read { ticket, subject, is_current, .. } = *read;
        let bucket = BucketId { key: keys.start, ..self.id };
        let piece = Box::new(Piece {
            ticket,
            bucket,
            keys: keys.len() as u32,
            payload: None,
            history: None,
        });
        let members = (keys.start - self.id.key) as usize..(keys.end - self.id.key) as usize;
        let is_table_norm = self.store.is_table() && subject == Subject::SquaredNorms && is_current;
        let work = match self.steps.get(&series).filter(|_| is_table_norm) {
            Some(step) => StepWork::Measure { rank, addends: step.gathering.unadded(), piece },
            None => StepWork::Read { rank, subject, is_current, members, piece },
        };
        self.compute_step(series, work, context);
    }

    /// Has the store prepare the step. Returns false if the bucket has a preview that may differ
    /// from the step's result.
    pub(crate) fn prepare_step(
        &mut self,
        series: SeriesId,
        roster: &Roster,
        context: &mut Context,
    ) -> bool {
        let reduce = self.spec().reduce;
        let updates = self.updates;
        let update = roster.proposal.update_of(self.id.key).filter(|_| roster.applies_updates());
        let update = update.filter(|each| self.check_update(&each.update).is_ok());
        let Some(step) = self.steps.get_mut(&series) else { return true };
        let preparation = step.gathering.close(roster, update, reduce);
        let is_preview_valid = step.preview.as_ref().is_none_or(|preview| {
            preview.based_on == Some(updates)
                && preparation.update.as_ref() == Some(&preview.assumed)
                && preparation.scale == 1.0
                && preparation.writes.is_empty()
                && preparation.edited_sum.is_none()
        });
        self.compute_step(series, StepWork::Prepare(Box::new(preparation)), context);
        is_preview_valid
    }

    /// Applies the prepared step or, if `applied` is `None`, drops all that the bucket has of the
    /// attempt.
    pub(crate) fn end_step(
        &mut self,
        series: SeriesId,
        applied: Option<Applied>,
        is_checked: bool,
        context: &mut Context,
    ) {
        if self.steps.remove(&series).is_some() {
            if applied.is_some() {
                self.keep_previous_rows(context);
            }
            self.compute_step(series, StepWork::End { applied, is_checked }, context);
        }
    }

    /// Takes the result of the bucket's oldest work for a step.
    pub(crate) fn step_computed(
        &mut self,
        series: SeriesId,
        result: &StepResult,
        context: &mut Context,
    ) {
        // On a backup, this bucket may have replaced an older copy that still had work under way,
        // so the count may be 0 already.
        self.step_work = self.step_work.saturating_sub(1);
        match result {
            StepResult::Previewed(value) => {
                let value =
                    value.clone().map(|bytes| Value::new(bytes, self.spec().layout.dtype()));
                if let Some(preview) =
                    self.steps.get_mut(&series).and_then(|step| step.preview.as_mut())
                {
                    preview.value = value;
                }
            }
            StepResult::NeedsSplit => self.must_split = true,
            StepResult::Ended { applied: Some(Applied { index, .. }), value } => {
                self.install_value(value.clone(), context);
                self.count_update(context);
                self.last_step = Some(StepIndex { clock: series.clock, index: *index });
            }
            _ => {}
        }
    }

    /// On a backup: applies a log entry about a step.
    pub(super) fn follow_step(
        &mut self,
        series: SeriesId,
        entry: StepEntry,
        payload: Payload,
        context: &mut Context,
    ) -> Result<(), String> {
        match entry {
            StepEntry::Write(content) => {
                self.check_write(content, &payload.values)?;
                self.steps
                    .entry(series)
                    .or_default()
                    .gathering
                    .follow_write(content, payload.values);
            }
            StepEntry::Prepared { has_sum, keeps_sum, effect } => {
                self.check_effect(effect.as_ref())?;
                let writes = self.steps.entry(series).or_default().gathering.take_writes();
                let logged = LoggedStep {
                    plan: Plan { effect, writes, keeps_sum },
                    sum: has_sum.then_some(payload),
                };
                self.compute_step(series, StepWork::Follow(Box::new(logged)), context);
            }
            StepEntry::Ended(Some(_)) if !self.steps.contains_key(&series) => {
                return Err("a step that it has not prepared".into());
            }
            StepEntry::Ended(applied) => self.end_step(series, applied, true, context),
            StepEntry::Progress(_) | StepEntry::Parts(_) => {
                return Err("an entry that is for the whole shard".into());
            }
        }
        Ok(())
    }

    fn check_write(&self, content: Content, payload: &Bytes) -> Result<(), String> {
        match content {
            Content::Gradient { .. } | Content::EditedSum => {
                Err("a gradient that is no write".into())
            }
            _ => self.check_content(content, payload),
        }
    }

    fn compute_step(&mut self, series: SeriesId, work: StepWork, context: &mut Context) {
        self.step_work += 1;
        *context.step_work.entry(series).or_default() += 1;
        self.compute(Work::Step(series, work), context);
    }
}
