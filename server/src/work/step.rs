//! The work that a step asks of a bucket's store, and the results that the store gives back.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::optim::Settings;
use gradmill_proto::data::{Outcome, Update};
use gradmill_proto::log::{Applied, Effect, Payload, SumInfo};
use gradmill_proto::step::{Content, Piece, Subject};
use smallvec::SmallVec;

use super::addend::Addend;

/// One piece of work for a step. Each gives exactly one [`StepResult`].
#[derive(Debug, Clone)]
pub enum StepWork {
    /// Add gradients to the sum.
    Add {
        /// The gradients.
        addends: Vec<Addend>,
        /// Whether the sum is then complete. If so, no worker can still want the previous step's
        /// sum, so the store drops that.
        is_whole: bool,
    },
    /// Work out the weights that this update would give, and change nothing.
    Preview(Update),
    /// Fill in the payload of `piece` for a worker's read.
    Read {
        /// The worker that reads.
        rank: u32,
        /// What it reads.
        subject: Subject,
        /// Whether it reads the open step, rather than what the last attempt has left.
        is_current: bool,
        /// The indices of the keys within the bucket.
        members: Range<usize>,
        /// The answer, which still lacks its payload.
        piece: Box<Piece>,
    },
    /// Fill in the payload of `piece` with the squared norms of the sum of a table's `addends`, one
    /// for each partition that has any rows.
    Measure {
        /// The worker that reads.
        rank: u32,
        /// The table's gradients in the open step.
        addends: Vec<Addend>,
        /// The answer, which still lacks its payload.
        piece: Box<Piece>,
    },
    /// Copy the sum of a step's parts, for a backup.
    CopySum {
        /// What the sum's gradients add to the divisor of a mean.
        mass: f64,
    },
    /// On a new primary: take the sum that the old primary has copied.
    RestoreSum(SumInfo, Bytes),
    /// Add the last gradients, and make sure that the step can be applied.
    Prepare(Box<Preparation>),
    /// On a backup: keep the step that the primary has prepared.
    Follow(Box<LoggedStep>),
    /// Apply the prepared step, or drop it.
    End {
        /// How to apply the step, or `None` to drop it.
        applied: Option<Applied>,
        /// Set when a backup repeats a step that the primary has already checked and applied.
        is_checked: bool,
    },
}

/// A step that takes no more contributions, with all that the store needs to prepare it.
#[derive(Debug, Clone)]
pub struct Preparation {
    /// The gradients that are not in the sum yet, in the order in which they are to be added.
    pub(crate) addends: Vec<Addend>,
    /// The step's number, for a user's updater.
    pub(crate) number: u64,
    /// What the sum is divided by, if the key takes the mean.
    pub(crate) divisor: Option<f64>,
    /// A gradient that the leader has edited, which takes the place of the sum.
    pub(crate) edited_sum: Option<Addend>,
    /// How to apply the sum, or `None` if it is not to be applied.
    pub(crate) update: Option<Update>,
    /// A factor for the optimizer's gradient.
    pub(crate) scale: f64,
    /// See [`Plan::writes`].
    pub(crate) writes: Vec<(Content, Bytes)>,
    /// Whether workers may still read the sum after the step.
    pub(crate) keeps_sum: bool,
}

/// What a store will do when a prepared step is committed. The sum itself is kept apart.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// How the sum is applied, or `None` if it is not.
    pub(crate) effect: Option<Effect>,
    /// Weights and state that overwrite a dense key's before the update, or rows that a table sets
    /// or deletes after it.
    pub(crate) writes: Vec<(Content, Bytes)>,
    /// Whether workers may still read the sum after the step.
    pub(crate) keeps_sum: bool,
}

impl Plan {
    /// The optimizer's settings and the factor for its gradient, if the plan runs an optimizer.
    pub(crate) fn optimizer(&self) -> Option<(Arc<Settings>, f64)> {
        self.effect.as_ref()?.optimizer.clone()
    }
}

/// A prepared step in the form in which a backup gets it.
#[derive(Debug, Clone)]
pub struct LoggedStep {
    pub(crate) plan: Plan,
    pub(crate) sum: Option<Payload>,
}

/// What a store has done for a step.
#[derive(Debug, Clone)]
pub enum StepResult {
    /// The gradients have been added, or the store has kept a sum from another server.
    Added,
    /// A copy of the sum, or `None` if the store could not make one.
    SumCopied(Option<(SumInfo, Bytes)>),
    /// The previewed weights, or `None` if the store could not compute them.
    Previewed(Option<Bytes>),
    /// The answer to a worker's read.
    Read {
        /// The worker that reads.
        rank: u32,
        /// The answer, with its payload.
        piece: Box<Piece>,
    },
    /// The step can be applied here.
    Prepared {
        /// The squared norms of the sum's parts. Empty unless the update clips the norm.
        squared_norms: SmallVec<[f64; 1]>,
        /// A bound on the magnitude of the weights after the step.
        bound: f64,
        /// How many new rows of a table there is no room for.
        refused_rows: u64,
        /// The step as the backup gets it, if the shard has a backup.
        logged: Option<Box<LoggedStep>>,
    },
    /// The step cannot be applied here.
    Refused(Outcome),
    /// Each key of the bucket must be prepared by itself. The store has kept the sum.
    NeedsSplit,
    /// The step is over.
    Ended {
        /// How the step was applied, or `None` if it was dropped.
        applied: Option<Applied>,
        /// The new weights, if the step has changed a dense key.
        value: Option<Bytes>,
    },
}
