//! The error type of the library.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::codec::Codec;
use crate::device::Context;
use crate::dtype::Layout;
use crate::key::{Key, KeySpec};
use crate::node::NodeId;

/// A result whose error is gradmill's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. One failure may reach many callers, so it can be cloned.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A variable or flag is missing or makes no sense.
    #[error("{setting}: {problem}")]
    Config { setting: String, problem: String },

    /// The arguments of a call make no sense. Nothing was changed.
    #[error("{0}")]
    Invalid(String),

    /// The key was never initialised on this worker.
    #[error("key {key} is not initialised; call init on every worker first")]
    UnknownKey { key: Key },

    /// A reader asked for a key that the workers have not created, or not yet.
    #[error("the job has no key {key} so far")]
    NoSuchKey { key: Key },

    /// The key was initialised before.
    #[error(
        "key {key} is already initialised; use another name, or broadcast or set_rows to change it"
    )]
    AlreadyInitialized { key: Key },

    /// A server had no room for a key. No key of that `init` was created, on any worker.
    #[error(
        "key {key} was not created: {reason}; use more servers, larger devices or smaller keys"
    )]
    NotCreated { key: Key, reason: String },

    /// An array does not fit its key. Nothing was changed.
    #[error(
        "key {key}: expected {expected}, got {got}; reshape or cast the array, or init a new key"
    )]
    Mismatch { key: Key, expected: Layout, got: Layout },

    /// Two workers declared one key differently.
    #[error(
        "key {}: worker {owner} declared {expected}, but this worker has {got}; \
         every worker must declare a key alike",
        expected.key
    )]
    Conflict { owner: u32, expected: Arc<KeySpec>, got: Arc<KeySpec> },

    /// A gradient held a NaN or an infinity, or the update would have overflowed. The key has kept its
    /// weights and state, the turn is used, and the job goes on.
    #[error(
        "key {key}, round {round}: {} is not finite, so the round was skipped; check the loss, the \
         learning rate and the range of any codec",
        worker.map_or("a weight or state after the update, or a gradient that shares its clip_norm,".into(), |rank| format!("the gradient of worker {rank}"))
    )]
    NotFinite { key: Key, round: u64, worker: Option<u32> },

    /// A round was skipped. The turn is used, and the job goes on.
    #[error("key {key}, round {round} was skipped: {reason}")]
    Skipped { key: Key, round: u64, reason: String },

    /// The same for a step, which has then changed none of its keys. It has used its number.
    #[error(
        "step {step} was skipped: {} of key {key} is not finite; check the loss, the learning rate and \
         the range of any codec",
        worker.map_or("a weight or state after the update".into(), |rank| format!("worker {rank}'s gradient"))
    )]
    StepNotFinite { key: Key, step: u64, worker: Option<u32> },

    /// A step could not be applied to this key, and so has changed none. It has used its number.
    #[error("step {step} was skipped because of key {key}: {reason}")]
    StepSkipped { key: Key, step: u64, reason: String },

    /// A server had no room for new rows. The round, step or `set_rows` has taken effect without them.
    #[error(
        "table {key}: {rows} new rows were left out, as a server is at its GRADMILL_MEMORY_LIMIT; \
         give the table max_rows or expire_after, or delete rows"
    )]
    TableFull { key: Key, rows: u64 },

    /// A collective of a process group cannot be completed. Its outputs may have been written in part.
    #[error("{call} has failed: {reason}")]
    Collective { call: String, reason: String },

    /// The weights do not fit the codec in which they were to be pulled. Any push of the call counts.
    #[error("key {key} has a weight that {codec} cannot hold; pull it uncompressed")]
    OutOfRange { key: Key, codec: Codec },

    /// The call could never end, as the caller has pushed only part of a `clip_norm` group.
    #[error(
        "key {pushed} shares a clip_norm with key {missing}, which this worker has not pushed in \
         this round; push the whole group first"
    )]
    PartialGroup { pushed: Key, missing: Key },

    /// Workers have pushed a key different numbers of times at a `save` or `load`, which did nothing.
    #[error(
        "key {key} has a half-pushed round: this worker's count of its pushes is {pushes}, but not \
         every worker's is; push or abstain on all workers first"
    )]
    HalfPushed { key: Key, pushes: u64 },

    /// A `save` or `load` failed, and changed neither the keys nor an earlier checkpoint.
    #[error("{0}")]
    Checkpoint(String),

    /// There is no checkpoint of that name, or none at all.
    #[error("{0}")]
    NoCheckpoint(String),

    /// The servers no longer have the version of a snapshot. Training has not noticed.
    #[error("the snapshot is gone: {reason}; take a new one")]
    SnapshotGone { reason: String },

    /// A wait for the next version has timed out.
    #[error("the job has not come past step {after} in the time allowed")]
    NoNewVersion { after: u64 },

    /// A server's controller failed.
    #[error("server {server}: {reason}")]
    Command { server: u32, reason: String },

    /// The job has ended badly. Every later call fails the same way.
    #[error("the job failed: {0}")]
    Job(#[from] Failure),

    /// The scheduler did not admit this node.
    #[error("the scheduler refused this node: {reason}")]
    Refused { reason: String },

    /// The job has given this node up, and goes on without it.
    #[error("the job goes on without this node: {reason}")]
    Expelled { reason: String },

    /// The scheduler cannot be reached. Rounds go on without it.
    #[error("the scheduler at {address} cannot be reached: {cause} (silent for {silent:.0?})")]
    SchedulerDown { address: String, silent: Duration, cause: String },

    /// Liveness was asked about while the only node that knows it is silent.
    #[error("the scheduler has been silent for {silent:.0?}, so who else is alive is unknown")]
    Unknowable { silent: Duration },

    /// Another node said something that no correct one would.
    #[error("protocol violation: {0}")]
    Protocol(String),

    /// The store is closed.
    #[error("the store is closed")]
    Closed,

    /// Every worker has left, and the servers are gone. Only a reader gets this.
    #[error("the job has finished, so there is nothing left to read")]
    Finished,

    /// The caller gave up waiting. The call itself goes on.
    #[error("the wait was interrupted")]
    #[doc(hidden)]
    Interrupted,

    /// An array was read before anything was written to it.
    #[error("the array is read before it is written; fill it or pull into it first")]
    Uninitialized,

    /// An allocation failed, even after the pool was emptied.
    #[error("{context} is out of memory: cannot allocate {bytes} more bytes")]
    OutOfMemory { bytes: usize, context: Context },

    /// A server's weights and optimizer state are as large as they may be.
    #[error("the server has reached its GRADMILL_MEMORY_LIMIT of {bytes} bytes")]
    MemoryLimit { bytes: usize },

    /// Rows could not be read or set, on some partitions of a table or on all.
    #[error("key {key}: {reason}")]
    Rows { key: Key, reason: String },

    /// CUDA or OpenCL has no driver, or no device, on this machine.
    #[error("{name} is not available: {reason}")]
    Backend { name: &'static str, reason: String },

    /// The device is missing, or has failed.
    #[error("device {context} is not usable: {reason}")]
    Device { context: Context, reason: String },

    /// An engine operation panicked, or could not run.
    #[error("operation {name:?} {problem}")]
    Operation { name: &'static str, problem: String },

    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: Arc<io::Error> },
}

/// The message, because this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Adapts an I/O error in `map_err`. `action` completes "cannot …".
    #[doc(hidden)]
    pub fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { action: action.into(), cause: Arc::new(cause) }
    }
}

/// The errors of transports and stores wrap each other, and only the innermost says anything.
#[doc(hidden)]
pub fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

/// Returns early with [`Error::Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::Error::Invalid(format!($($message)*)))
    };
}

/// Why a job ended badly. The scheduler tells every node the same one.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Failure {
    /// A node vanished or cannot be reached.
    #[error("{node} was lost: {cause}")]
    Lost { node: NodeId, cause: String },

    /// Nothing moved for `GRADMILL_TIMEOUT`.
    #[error("no progress for {after:.0?} (GRADMILL_TIMEOUT): {waits}")]
    Stalled { after: Duration, waits: String },

    /// All workers wait for each other, and no thread that has used a store is free to end that.
    #[error(
        "deadlock: {waits}. Every worker must make the same calls in the same order: call save, \
         load, barrier and allreduce on all workers. One that has run out of data must abstain or \
         close or, in PyTorch, still call optimizer.step()"
    )]
    Deadlock { waits: String },

    /// A node gave up.
    #[error("{node} gave up: {reason}")]
    Aborted { node: NodeId, reason: String },
}
