//! The work that a bucket asks of its store, and the reports that the store gives back.
//!
//! These types are the boundary between a bucket's state machine, which does no arithmetic, and the
//! store, which knows nothing of connections or time.

mod addend;
pub(crate) mod step;

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::SavedPart;
use gradmill_proto::data::{Decision, Outcome, Peer, RowVerb, Update, Vote};
use gradmill_proto::job::LogId;
use gradmill_proto::log::{Effect, Payload};
use gradmill_proto::step::SeriesId;

pub(crate) use self::addend::Addend;
use self::step::{LoggedStep, StepResult, StepWork};
use crate::read_point::{ReadPoint, WeakReadPoint};

/// Identifies one of the rounds that a bucket has closed. A round's number would not be unique,
/// because without `sync` each worker counts its own rounds.
pub(crate) type RoundId = u64;

/// A round that takes no more pushes, with all that the store needs to finish it.
#[derive(Debug, Clone)]
pub struct Closing {
    /// The round's number, for a user's updater.
    pub(crate) number: u64,
    /// The gradients that have not been folded into the sum yet, in the order in which they are to
    /// be added.
    pub(crate) addends: Vec<Addend>,
    /// What the sum is divided by, if the key takes the mean.
    pub(crate) divisor: Option<f64>,
    pub(crate) update: Update,
    /// Whether the key has other buckets, which must all commit the round or all skip it.
    pub(crate) has_siblings: bool,
}

/// One request to read, set or delete rows of a table, as in `server.proto`.
#[derive(Debug, Clone)]
pub struct RowRequest {
    pub(crate) peer: Peer,
    pub(crate) ticket: u64,
    pub(crate) verb: RowVerb,
    pub(crate) payload: Bytes,
    /// When rows are set, a bound on their magnitude that also covers the rows which other buckets
    /// are given.
    pub(crate) magnitude: f64,
    /// If set, a read sees the table as it was at this read point.
    pub(crate) read_point: Option<ReadPoint>,
}

/// Which rows of a table come and go in one change.
#[derive(Debug, Clone, Default)]
pub struct Turnover {
    /// The stamp that the change gives the rows it writes, which orders them by age.
    pub(crate) stamp: u64,
    /// The ids in the change that get no row, in the change's order.
    pub(crate) left_out: Vec<u64>,
    /// How many ids of `left_out` are left out for lack of memory.
    pub(crate) refused: u64,
    /// The ids whose rows are evicted after the change.
    pub(crate) evicted: Vec<u64>,
}

/// Something for a [`Store`](crate::Store) to do. A store does its work in order. Every kind except
/// `Fold`, `Forget`, `Expect` and `ReadPoint` gives one [`Report`].
#[derive(Debug, Clone)]
pub enum Work {
    /// Take the first value, and reserve memory for the optimizer's state.
    Init {
        /// The key's initial value.
        value: Bytes,
        /// How many tensors of state the key's optimizer needs.
        state_slots: u32,
    },
    /// Add gradients to the sum of the open round.
    Fold(Vec<Addend>),
    /// Add the last gradients. Then update, or prepare the round if it needs a decision.
    Close(RoundId, Closing),
    /// Drop the sum of the open round, which ends with this outcome.
    Discard(RoundId, Outcome),
    /// Commit or skip a prepared round.
    Decide(RoundId, Decision),
    /// Drop one prepared round or, with `None`, all prepared rounds and the open one. The workers
    /// will push them again.
    Forget(Option<RoundId>),
    /// Read, set or delete rows of a table.
    Rows(RowRequest),
    /// On a backup: queue the primary's turnover for the table's next change.
    Expect(Turnover),
    /// Keep a table's present rows for as long as this read point lives.
    ReadPoint(WeakReadPoint),
    /// Repeat a round that the primary has applied.
    Redo(Box<Change>),
    /// Copy the weights and state for one backup. A table is copied in pieces.
    Copy {
        /// The log to the backup that gets the copy.
        log: LogId,
        /// The range of a table's cursors that remains. One piece is taken from its start.
        rows: Range<usize>,
    },
    /// On a backup: install what the primary has copied.
    Overwrite(Box<CopiedPart>),
    /// Do this work for the open attempt of a series.
    Step(SeriesId, StepWork),
}

impl Work {
    /// Returns the work that ends a round: `Close` if the round is to be applied, or `Discard` if
    /// it already has its outcome.
    pub(crate) fn ending(round: RoundId, closing: Result<Closing, Outcome>) -> Self {
        match closing {
            Ok(closing) => Self::Close(round, closing),
            Err(outcome) => Self::Discard(round, outcome),
        }
    }

    /// Whether the store answers this work with a [`Report`].
    pub(crate) fn reports(&self) -> bool {
        !matches!(self, Self::Fold(_) | Self::Forget(_) | Self::Expect(_) | Self::ReadPoint(_))
    }

    /// Whether this work runs no kernel, and so is never part of a batch.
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

/// A change to weights and state, in the form in which a backup repeats it.
#[derive(Debug, Clone)]
pub struct Change {
    pub(crate) effect: Effect,
    pub(crate) payload: Payload,
    /// The store's bound on the weights afterwards.
    pub(crate) bound: f64,
}

/// Weights and state on their way to a backup.
#[derive(Debug, Clone)]
pub struct CopiedPart {
    pub(crate) part: SavedPart,
    /// Whether this is the first part of the copy. A backup drops a table's old rows before it
    /// takes that part.
    pub(crate) is_first: bool,
    /// The store's bound on the magnitude of the weights.
    pub(crate) bound: f64,
    /// The steps that the bucket has prepared but not ended.
    pub(crate) prepared: Vec<(SeriesId, LoggedStep)>,
}

/// The result of some [`Work`].
#[derive(Debug, Clone)]
pub struct Report {
    pub(crate) computed: Computed,
    /// The change that a backup must repeat, if there is one. A round records it only when the
    /// shard has a backup.
    pub(crate) change: Option<Box<Change>>,
    /// The turnovers that a backup needs in order to make the same changes to a table.
    pub(crate) turnovers: Vec<Turnover>,
}

impl From<Computed> for Report {
    fn from(computed: Computed) -> Self {
        Self { computed, change: None, turnovers: Vec::new() }
    }
}

/// What a store has done.
#[derive(Debug, Clone)]
pub enum Computed {
    /// The first value, or why it could not be stored.
    Created(Result<Bytes, String>),
    /// The round is over.
    Ended {
        /// The round that has ended.
        round: RoundId,
        /// How it has ended.
        outcome: Outcome,
        /// The new weights, if the round changed a dense key.
        value: Option<Bytes>,
    },
    /// The round is summed, can be applied, and waits for a [`Work::Decide`].
    Prepared {
        /// The round that is prepared.
        round: RoundId,
        /// What the bucket reports to the round's coordinator.
        vote: Vote,
    },
    /// The round has changed nothing, because the bucket's keys might have different outcomes. The
    /// bucket must be split, so that each key has its own round.
    NeedsSplit {
        /// The round that is left undone.
        round: RoundId,
    },
    /// A request for rows is done.
    Rows {
        /// Who made the request.
        peer: Peer,
        /// The request's ticket.
        ticket: u64,
        /// How the request has ended.
        outcome: Outcome,
        /// The rows that were read, if any.
        value: Option<Bytes>,
    },
    /// One piece of a copy for a backup.
    Copied {
        /// The log to the backup that gets the copy.
        log: LogId,
        /// The piece.
        copied: Box<CopiedPart>,
        /// The range of cursors that remains to be copied.
        rest: Range<usize>,
    },
    /// The primary's copy is in place, and this is the new value.
    Overwritten(Bytes),
    /// A checkpoint's data is in place, and this is the new value. No [`Work`] gives this result.
    Loaded(Bytes),
    /// The result of a [`Work::Step`].
    Step(SeriesId, StepResult),
    /// The device has failed, and the weights are lost with it.
    Broken(String),
}

/// Returns the outcome of a round that is skipped because of `error`.
pub(crate) fn skipped(error: impl fmt::Display) -> Outcome {
    Outcome::Skipped(error.to_string())
}
