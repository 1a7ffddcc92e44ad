//! What a bucket asks of its store, and what the store answers.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::Part;
use gradmill_proto::data::{Decision, Form, Outcome, Peer, RowVerb, Update, Vote};
use gradmill_proto::job::LogId;
use gradmill_proto::log::{Application, Payload};
use gradmill_proto::step::SeriesId;

use crate::step::work::{Logged, StepResult, StepWork};
use crate::table::{Mark, WeakMark};

/// Tells apart the rounds that one bucket has closed. Their numbers would not: without `sync`, each
/// worker counts its own.
pub(crate) type RoundId = u64;

/// One worker's gradient.
#[derive(Debug, Clone)]
pub struct Addend {
    pub(crate) rank: u32,
    pub(crate) bytes: Bytes,
    pub(crate) form: Form,
    pub(crate) weight: f64,
    /// The largest in the push of the whole key. `None` if `bytes` is all of that push.
    pub(crate) magnitude: Option<f64>,
}

/// A round that takes no more pushes.
#[derive(Debug, Clone)]
pub struct Closing {
    pub(crate) number: u64,
    /// Those that have not been folded, in the order in which they are added.
    pub(crate) addends: Vec<Addend>,
    pub(crate) divisor: Option<f64>,
    pub(crate) update: Update,
    /// Whether the key has other buckets, which must all commit the round or all skip it.
    pub(crate) has_siblings: bool,
}

/// One request for rows, as in `server.proto`.
#[derive(Debug, Clone)]
pub struct RowRequest {
    pub(crate) peer: Peer,
    pub(crate) ticket: u64,
    pub(crate) verb: RowVerb,
    pub(crate) payload: Bytes,
    pub(crate) magnitude: f64,
    /// For a read of the table as it was there.
    pub(crate) mark: Option<Mark>,
}

/// Which rows of a table come and go in one change.
#[derive(Debug, Clone, Default)]
pub struct Turnover {
    /// The age that it gives its rows.
    pub(crate) stamp: u64,
    /// Those of its ids that get no row, in their order, and how many of them for lack of memory.
    pub(crate) left_out: Vec<u64>,
    pub(crate) refused: u64,
    /// The ids whose rows go afterwards.
    pub(crate) evicted: Vec<u64>,
}

/// Something for a [`Store`](crate::Store) to do. A store does its work in order. All but `Fold`, `Forget`,
/// `Expect` and `Mark` give one [`Report`].
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Work {
    /// Take the first value, and reserve memory for the optimizer's state.
    Init { value: Bytes, state_slots: u32 },
    /// Add gradients to the sum of the open round.
    Fold(Vec<Addend>),
    /// Add the last gradients. Then update, or prepare the round if it needs a decision.
    Close(RoundId, Closing),
    /// Drop the sum of the open round, which ends with this outcome.
    Discard(RoundId, Outcome),
    /// Commit or skip a prepared round.
    Decide(RoundId, Decision),
    /// Drop one prepared round, or all of them and the open one. They will be pushed again.
    Forget(Option<RoundId>),
    /// Read, set or delete rows of a table.
    Rows(RowRequest),
    /// Keep what the primary has decided for a change of a table, which comes next.
    Expect(Turnover),
    /// Keep a table's present rows for as long as this mark lives.
    Mark(WeakMark),
    /// Repeat a round that the primary has applied.
    Redo(Box<Change>),
    /// Copy the weights and state for one backup. Of a table, the start of this stretch.
    Copy { log: LogId, rows: Range<usize> },
    /// Take what the primary has copied.
    Overwrite(Box<Copied>),
    /// Do this for the open attempt of a series.
    Step(SeriesId, StepWork),
}

impl Work {
    /// What ends a round that is to be applied, or that has its outcome already.
    pub(crate) fn ending(round: RoundId, closing: Result<Closing, Outcome>) -> Self {
        closing.map_or_else(
            |outcome| Self::Discard(round, outcome),
            |closing| Self::Close(round, closing),
        )
    }

    pub(crate) fn reports(&self) -> bool {
        !matches!(self, Self::Fold(_) | Self::Forget(_) | Self::Expect(_) | Self::Mark(_))
    }

    /// Whether it runs no kernel, and so has no place in a batch.
    pub(crate) fn only_copies(&self) -> bool {
        matches!(self, Self::Copy { .. } | Self::Overwrite(_))
    }

    /// Whether a user's updater, if there is one, would be called.
    pub(crate) fn wants_updater(&self) -> bool {
        match self {
            Self::Close(_, Closing { update, .. }) => *update == Update::Default,
            Self::Step(_, StepWork::Prepare(preparation)) => {
                preparation.update == Some(Update::Default)
            }
            _ => false,
        }
    }
}

/// What some work did to weights and state, in the form in which a backup repeats it.
#[derive(Debug, Clone)]
pub struct Change {
    pub(crate) application: Application,
    pub(crate) payload: Payload,
    /// The store's bound on the weights afterwards.
    pub(crate) bound: f64,
}

/// Weights and state on their way to a backup.
#[derive(Debug, Clone)]
pub struct Copied {
    pub(crate) part: Part,
    /// Before the first part of a table, the backup drops the rows that it has.
    pub(crate) is_first: bool,
    pub(crate) bound: f64,
    /// The steps that the bucket has prepared, and that are not over.
    pub(crate) prepared: Vec<(SeriesId, Logged)>,
}

/// The result of some [`Work`].
#[derive(Debug, Clone)]
pub struct Report {
    pub(crate) computed: Computed,
    /// Only in a job with replicas.
    pub(crate) change: Option<Box<Change>>,
    /// What a backup needs to make the same changes to a table.
    pub(crate) turnovers: Vec<Turnover>,
}

impl From<Computed> for Report {
    fn from(computed: Computed) -> Self {
        Self { computed, change: None, turnovers: Vec::new() }
    }
}

/// What a store has done.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Computed {
    /// The first value, or why it could not be stored.
    Created(Result<Bytes, String>),
    /// The round is over. `value` is the new one, if the round changed a dense key.
    Ended { round: RoundId, outcome: Outcome, value: Option<Bytes> },
    /// The round is summed, can be applied, and waits for a [`Work::Decide`].
    Prepared { round: RoundId, vote: Vote },
    /// The round has changed nothing, as the keys of the bucket might each have another outcome.
    NeedsSplit { round: RoundId },
    /// `value` has the rows that were read, if any.
    Rows { peer: Peer, ticket: u64, outcome: Outcome, value: Option<Bytes> },
    /// `rest` has the rows that are still to be copied.
    Copied { log: LogId, copied: Box<Copied>, rest: Range<usize> },
    /// A primary's copy is in place, and this is the new value.
    Overwritten(Bytes),
    /// The same for a checkpoint. It is the result of no work.
    Loaded(Bytes),
    /// The result of a [`Work::Step`].
    Step(SeriesId, StepResult),
    /// The device has failed, and the weights are lost with it.
    Broken(String),
}

pub(crate) fn skipped(error: impl fmt::Display) -> Outcome {
    Outcome::Skipped(error.to_string())
}
