//! The tensors of one slice, and the arithmetic of its rounds.
//!
//! A round's sum is made in a fresh buffer from the pool, checked, and then turned into the new
//! weights in place. The old weights are never written, so replies can lend them out with no copy,
//! and a round that fails at any point has changed nothing.

mod batch;
mod budget;
mod change;
mod lazy;
mod partition;
mod snapshot;
mod task;
mod tensors;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::checkpoint::Part;
use gradmill_common::device::Device;
use gradmill_common::dtype::DType;
use gradmill_common::engine::Var;
use gradmill_common::key::KeySpec;
use gradmill_common::protocol::data::{Form, Outcome, Update};
use gradmill_common::protocol::log::{Application, Payload};
use gradmill_common::table::ID_BYTES;
use parking_lot::Mutex;

pub(crate) use self::batch::run_all;
use self::budget::Account;
pub(crate) use self::budget::Budget;
use self::partition::Partition;
pub(crate) use self::snapshot::Restored;
use self::tensors::Tensors;
use crate::hooks::Hooks;

/// One worker's gradient.
#[derive(Debug, Clone)]
pub struct Addend {
    pub(crate) rank: u32,
    pub(crate) bytes: Bytes,
    pub(crate) form: Form,
    pub(crate) weight: f64,
}

/// Work for a [`Store`]. Each but `Fold` and `Forget` gives one [`Report`].
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Job {
    /// Take the first value, and reserve memory for the optimizer's state.
    Init { value: Bytes, state_slots: u32 },
    /// Add gradients to the sum of the open round.
    Fold(Vec<Addend>),
    /// Add the last gradients, and update. With `clip_norm`, hold the sum instead.
    Close { round: u64, addends: Vec<Addend>, divisor: Option<f64>, update: Update },
    /// Update with the held sum times `scale`, or skip the round.
    Release { scale: Option<f64> },
    /// Forget the sum, and end the round like this.
    Discard(Outcome),
    /// Read rows of a table, for one request.
    ReadRows { rank: u32, ticket: u64, ids: Bytes },
    /// Overwrite rows of a table, for one request.
    WriteRows { rank: u32, ticket: u64, records: Bytes },
    /// Drop the sum of a round that another server will do again.
    Forget,
    /// Repeat what the primary has done.
    Redo(Box<Change>),
    /// Copy the weights and state for the backup of `term`. Of a table, the first of these rows.
    Copy { term: u64, rows: Range<usize> },
    /// Take what the primary has copied. With `is_first`, a table drops its rows before that.
    Overwrite { part: Box<Part>, is_first: bool },
}

/// What a job did to weights and state, in the form in which a backup repeats it.
#[derive(Debug, Clone)]
pub struct Change {
    pub(crate) application: Application,
    pub(crate) payload: Payload,
}

/// What a [`Job`] gives.
#[derive(Debug, Clone)]
pub struct Report {
    pub(crate) computed: Computed,
    /// Only in a job with replicas.
    pub(crate) change: Option<Box<Change>>,
}

impl From<Computed> for Report {
    fn from(computed: Computed) -> Self {
        Self { computed, change: None }
    }
}

impl Job {
    pub(crate) fn reports(&self) -> bool {
        !matches!(self, Self::Fold(_) | Self::Forget)
    }

    /// Whether it runs no kernel, and so has no place in a batch.
    pub(crate) fn only_copies(&self) -> bool {
        matches!(self, Self::Copy { .. } | Self::Overwrite { .. })
    }

    /// Whether a user's updater, if there is one, would be called.
    pub(crate) fn wants_updater(&self) -> bool {
        matches!(self, Self::Close { update: Update::Default, .. })
    }
}

/// The result of a [`Job`].
#[derive(Debug, Clone)]
pub enum Computed {
    /// The first value, or why it could not be stored.
    Created(Result<Bytes, String>),
    /// The round is committed, and this is the new value.
    Updated(Bytes),
    /// The round is over, and changed nothing.
    Unchanged(Outcome),
    /// The round is summed, and waits for a [`Job::Release`].
    #[allow(missing_docs)]
    Held { squared_norm: f64 },
    /// The rows that were read, if any, or why the request could not be served.
    #[allow(missing_docs)]
    Rows { rank: u32, ticket: u64, result: Result<Bytes, String> },
    /// A part for a backup, and the rows that are still to be copied.
    #[allow(missing_docs)]
    Copied { term: u64, part: Box<Part>, is_first: bool, rest: Range<usize> },
    /// A checkpoint is in place, and this is the new value. It is no job's result.
    Loaded(Bytes),
    /// The device has failed, and the weights are lost with it.
    Broken(String),
}

/// The weights and optimizer state of one slice.
pub struct Store {
    device: &'static dyn Device,
    spec: Arc<KeySpec>,
    index: usize,
    is_replicated: bool,
    account: Arc<Account>,
    /// Keeps this store's jobs in order on the engine.
    pub(crate) var: Var,
    tensors: Mutex<Tensors>,
    /// What a table has in their place.
    partition: Option<Box<Mutex<Partition>>>,
}

impl Store {
    pub(crate) fn new(
        device: &'static dyn Device,
        spec: Arc<KeySpec>,
        index: usize,
        budget: &Arc<Budget>,
        is_replicated: bool,
    ) -> gradmill_common::Result<Self> {
        let account = budget.open_account();
        let partition =
            spec.table.map(|table| Partition::new(&spec, table, account.clone())).transpose()?;
        let partition = partition.map(|partition| Box::new(Mutex::new(partition)));
        Ok(Self {
            device,
            spec,
            index,
            is_replicated,
            account,
            var: Var::new(),
            tensors: Mutex::default(),
            partition,
        })
    }

    pub(crate) fn is_table(&self) -> bool {
        self.partition.is_some()
    }

    /// Roughly the bytes that a job could stream in its time.
    pub(crate) fn cost(&self, job: &Job) -> usize {
        /// How much longer scattered rows take.
        const SCATTERED: usize = 4;
        match job {
            _ if !self.is_table() => self.bytes(),
            Job::ReadRows { ids, .. } => {
                SCATTERED * ids.len() / ID_BYTES * self.spec.layout.bytes()
            }
            Job::WriteRows { records, .. } => SCATTERED * records.len(),
            Job::Close { addends, .. } => {
                SCATTERED * addends.iter().map(|addend| addend.bytes.len()).sum::<usize>()
            }
            Job::Redo(change) => SCATTERED * change.payload.values.len(),
            Job::Release { .. } | Job::Copy { .. } | Job::Overwrite { .. } => usize::MAX,
            Job::Init { .. } | Job::Fold(_) | Job::Discard(_) | Job::Forget => 0,
        }
    }

    /// The size of the slice on the wire.
    pub(crate) fn bytes(&self) -> usize {
        self.spec.slice_bytes(self.index).len()
    }

    /// Does a job. With `updater`, that is what a key with no optimizer runs.
    pub fn run(&self, job: Job, updater: Option<&Hooks>) -> Option<Report> {
        let copied = match (job, &self.partition) {
            (Job::Copy { term, rows }, _) => self.copy(term, rows),
            (Job::Overwrite { part, is_first }, _) => {
                self.overwrite(*part, is_first).map(Computed::Updated)
            }
            (job, Some(partition)) => {
                return partition.lock().run(job, updater.is_some(), self.is_replicated);
            }
            (job, None) => return run_all(self.device, [(self, job)], updater).pop().flatten(),
        };
        Some(
            copied
                .unwrap_or_else(|error| {
                    Computed::Broken(format!("cannot copy key {}: {error}", self.spec.key))
                })
                .into(),
        )
    }

    pub(crate) fn booked_bytes(&self) -> usize {
        self.account.bytes()
    }

    /// Books the host memory of the weights, and of `tensors - 1` tensors of optimizer state.
    fn book(&self, tensors: usize) -> gradmill_common::Result<()> {
        // A GPU sets its own limit, but replies are served from a pinned copy on the host.
        let (value, state) = match self.device.context().is_host() {
            true => (self.wide_bytes(), tensors.saturating_sub(1) * self.wide_bytes()),
            false => (self.bytes(), 0),
        };
        self.account.resize(if self.spec.is_outside_memory_limit() { state } else { value + state })
    }

    fn dtype(&self) -> DType {
        self.spec.layout.dtype()
    }

    pub(crate) fn elements(&self) -> usize {
        self.bytes() / self.dtype().size()
    }

    fn wide_bytes(&self) -> usize {
        self.elements() * self.dtype().wide().size()
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store(key {}, slice {})", self.spec.key, self.index)
    }
}

fn skipped(error: impl fmt::Display) -> Outcome {
    Outcome::Skipped(error.to_string())
}
