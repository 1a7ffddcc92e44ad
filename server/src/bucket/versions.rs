//! What a bucket keeps of its earlier state: for readers' holds, and for a replacement worker.

use std::sync::Arc;

use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::data::BucketId;

use super::{Bucket, Context};
use crate::pending::Subject;
use crate::read_point::ReadPoint;
use crate::save_task::SavedBucket;
use crate::versions::{KeptState, Revision};
use crate::work::Work;

impl Bucket {
    /// The number of rounds that the bucket has begun to apply, if a cut has to list this key.
    pub(crate) fn rounds_for_cut(&self) -> Option<u64> {
        self.is_cut_by_rounds().then_some(self.open.number)
    }

    /// The number of rounds as a learning-rate schedule counts them, or 0 for one of gradmill's own
    /// keys.
    pub(crate) fn rounds_for_users(&self) -> u64 {
        let rounds = if self.spec().mode.has_rounds() {
            self.rounds_for_cut().unwrap_or(self.rounds())
        } else {
            self.workers.iter().map(|worker| worker.committed).max().unwrap_or(0)
        };
        // A broadcast is a round here, but a schedule does not count it. The offset corrects for
        // that, and a count that comes out negative is taken as 0.
        let counted = rounds.wrapping_add(self.step_offset);
        if self.spec().key.is_transient() || counted > u64::MAX / 2 { 0 } else { counted }
    }

    /// Returns what a save needs of this bucket, unless it has no value or checkpoints leave it
    /// out.
    pub(crate) fn to_saved_bucket(&self) -> Option<SavedBucket> {
        let specs = self.members.iter().map(|member| member.spec.clone());
        (self.exists() && !self.spec().key.is_transient())
            .then(|| SavedBucket { store: self.store.clone(), specs: specs.collect() })
    }

    /// Identifies the change that round `number` makes, for the holds that readers have.
    pub(super) fn revision_of_round(&self, number: u64) -> Revision {
        if self.is_cut_by_rounds() {
            Revision::Round { key: self.id.key, number }
        } else {
            Revision::Local
        }
    }

    /// Keeps the present value for the holds that need it. Call this before a dense bucket takes a
    /// new value.
    pub(crate) fn hold_value(&self, revision: Revision, context: &mut Context) {
        let Some(value) = self.value.as_ref().filter(|_| !context.holds.is_empty()) else { return };
        let mut charge = None;
        for (key, member) in self.keys().zip(&self.members) {
            let keep = || {
                let new = || Arc::new(context.budget.charge(value.exact.len()));
                let _charge = charge.get_or_insert_with(new).clone();
                KeptState::Value { bytes: value.exact.slice(member.bytes.clone()), _charge }
            };
            context.holds.before_change(BucketId { key, ..self.id }, revision, keep);
        }
    }

    /// Keeps a table's present rows for the holds that need them. Call this before the store is
    /// given work that may change rows. It does nothing for a dense key.
    pub(crate) fn hold_rows(&self, revision: Revision, context: &mut Context) {
        if !self.store.is_table() {
            return;
        }
        let mut read_point = None;
        let keep = || {
            KeptState::Rows(
                read_point.get_or_insert_with(|| ReadPoint::new(&context.budget)).clone(),
            )
        };
        context.holds.before_change(self.id, revision, keep);
        if let Some(read_point) = read_point {
            self.compute(Work::ReadPoint(read_point.downgrade()), context);
        }
    }

    /// Whether a replacement worker may repeat the latest round or step, and so needs to read the
    /// weights from before it.
    pub(super) fn keeps_previous(&self, context: &Context) -> bool {
        context.on_worker_loss == OnWorkerLoss::Wait && self.spec().mode == Mode::Sync
    }

    /// Keeps a table's present rows for a replacement worker, if one may need them. Call this
    /// before the store is given a round or a step.
    pub(super) fn keep_previous_rows(&mut self, context: &mut Context) {
        if self.store.is_table() && self.keeps_previous(context) {
            let read_point = self.previous_rows.insert(ReadPoint::new(&context.budget)).downgrade();
            self.compute(Work::ReadPoint(read_point), context);
        }
    }

    /// Returns the read point of the earlier rows that a worker's read is for, or `None` for the
    /// present rows.
    pub(super) fn rows_for(&self, subject: Subject) -> Option<ReadPoint> {
        let is_earlier = match subject {
            Subject::Before(round) => round < self.open.number,
            Subject::BeforeStep => true,
            _ => false,
        };
        self.previous_rows.clone().filter(|_| is_earlier)
    }

    /// Whether the key has rounds and may lie on several shards, which must then agree on the
    /// rounds that a version includes.
    fn is_cut_by_rounds(&self) -> bool {
        let spec = self.spec();
        spec.mode.has_rounds() && (spec.is_table() || spec.slices() > 1)
    }
}
