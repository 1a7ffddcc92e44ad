//! What a step asks of a bucket's store, and what the store answers.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::optim::Settings;
use gradmill_proto::data::{Outcome, Update};
use gradmill_proto::log::{Application, Applied, Payload};
use gradmill_proto::step::{Content, Piece, Subject};
use smallvec::SmallVec;

use crate::work::Addend;

/// Each gives one [`StepResult`].
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum StepWork {
    /// Add gradients to the sum. Once that `is_whole`, nobody can still want the sum before it.
    Add { addends: Vec<Addend>, is_whole: bool },
    /// Work out the weights that this update would give, and change nothing.
    Preview(Update),
    /// Fill in the payload of `piece`, for the `members` of the bucket that it names.
    Read { rank: u32, subject: Subject, is_current: bool, members: Range<usize>, piece: Box<Piece> },
    /// The same for the squared norms of the sum of these rows, one for each partition that has any.
    Measure { rank: u32, addends: Vec<Addend>, piece: Box<Piece> },
    /// Add the last gradients, and make sure that the step can be applied.
    Prepare(Box<Preparation>),
    /// Take what the primary has prepared.
    Follow(Box<Logged>),
    /// Apply what is prepared, or with `None` drop it. If the primary has done that already, it
    /// `is_checked`.
    End { applied: Option<Applied>, is_checked: bool },
}

/// A step that takes no more contributions.
#[derive(Debug, Clone)]
pub struct Preparation {
    /// Those that have not been added, in the order in which they are.
    pub(crate) addends: Vec<Addend>,
    /// That of the step, for a user's updater.
    pub(crate) number: u64,
    pub(crate) divisor: Option<f64>,
    /// It takes the place of the sum.
    pub(crate) edited_sum: Option<Addend>,
    /// `None` if the sum is not to be applied.
    pub(crate) update: Option<Update>,
    pub(crate) scale: f64,
    pub(crate) writes: Vec<(Content, Bytes)>,
    pub(crate) keeps_sum: bool,
}

/// What a store will do at the commit, besides having the sum.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub(crate) effect: Option<Application>,
    /// Weights and state for before the update, or rows for after it.
    pub(crate) writes: Vec<(Content, Bytes)>,
    pub(crate) keeps_sum: bool,
}

impl Plan {
    /// With the factor for its gradient.
    pub(crate) fn optimizer(&self) -> Option<(Arc<Settings>, f64)> {
        self.effect.as_ref()?.optimizer.clone()
    }
}

/// A prepared step in the form in which a backup gets it.
#[derive(Debug, Clone)]
pub struct Logged {
    pub(crate) plan: Plan,
    pub(crate) sum: Option<Payload>,
}

/// What a store has done for a step.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum StepResult {
    Added,
    /// `None` if it could not tell.
    Previewed(Option<Bytes>),
    Read {
        rank: u32,
        piece: Box<Piece>,
    },
    /// `logged` is there in a job with replicas. There are norms only if the update clips them.
    Prepared {
        squared_norms: SmallVec<[f64; 1]>,
        bound: f64,
        /// The new rows of a table for which there is no room.
        refused_rows: u64,
        logged: Option<Box<Logged>>,
    },
    /// The step cannot be applied here.
    Refused(Outcome),
    /// Each key of the bucket must be prepared by itself. The store has kept the sum.
    NeedsSplit,
    /// `value` is the new one, if the step has changed a dense key.
    Ended {
        applied: Option<Applied>,
        value: Option<Bytes>,
    },
}
