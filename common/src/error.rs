//! The error type of the library.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::codec::Codec;
use crate::context::Context;
use crate::dtype::Layout;
use crate::key::{Key, KeySpec};
use crate::node::NodeId;

/// A result whose error is gradmill's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Errors can be cloned, because one failure may reach many callers.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable or a flag is missing or invalid.
    #[error("{setting}: {problem}")]
    Config {
        /// The name of the variable or flag.
        setting: String,
        /// What went wrong.
        problem: String,
    },

    /// The arguments of a call are invalid. Nothing was changed.
    #[error("{0}")]
    Invalid(String),

    /// The key was never initialised on this worker.
    #[error("key {key} is not initialised; call init on every worker first")]
    UnknownKey {
        /// The key of the failed call.
        key: Key,
    },

    /// A reader asked for a key that the workers have not created so far.
    #[error("the job has no key {key} so far")]
    NoSuchKey {
        /// The key of the failed call.
        key: Key,
    },

    /// The key was initialised before.
    #[error(
        "key {key} is already initialised; use another name, or broadcast or set_rows to change it"
    )]
    AlreadyInitialized {
        /// The key of the failed call.
        key: Key,
    },

    /// A server had no room for a key. No key of that `init` was created, on any worker.
    #[error(
        "key {key} was not created: {reason}; use more servers, larger devices or smaller keys"
    )]
    NotCreated {
        /// The key of the failed call.
        key: Key,
        /// The cause, in words.
        reason: String,
    },

    /// An array's shape or type differs from its key's. Nothing was changed.
    #[error(
        "key {key}: expected {expected}, got {got}; reshape or cast the array, or init a new key"
    )]
    Mismatch {
        /// The key of the failed call.
        key: Key,
        /// The key's shape and type.
        expected: Layout,
        /// The array's shape and type.
        got: Layout,
    },

    /// Two workers declared one key differently.
    #[error(
        "key {}: worker {owner} declared {expected}, but this worker has {got}; \
         every worker must declare a key alike",
        expected.key
    )]
    Conflict {
        /// The rank of the worker whose declaration stands.
        owner: u32,
        /// That worker's declaration.
        expected: Arc<KeySpec>,
        /// This worker's declaration.
        got: Arc<KeySpec>,
    },

    /// A gradient held a NaN or an infinity, or the update would have overflowed. The key keeps its
    /// weights and state, the skipped round still counts, and the job goes on.
    #[error(
        "key {key}, round {round}: {} is not finite, so the round was skipped; check the loss, the \
         learning rate and the range of any codec",
        worker.map_or("a weight or state after the update, or a gradient that shares its clip_norm,".into(), |rank| format!("the gradient of worker {rank}"))
    )]
    NotFinite {
        /// The key of the failed call.
        key: Key,
        /// The number of the skipped round.
        round: u64,
        /// The rank whose gradient was not finite, if the error is due to one.
        worker: Option<u32>,
    },

    /// A round was skipped. The round still counts, and the job goes on.
    #[error("key {key}, round {round} was skipped: {reason}")]
    Skipped {
        /// The key of the failed call.
        key: Key,
        /// The number of the skipped round.
        round: u64,
        /// The cause, in words.
        reason: String,
    },

    /// A step was skipped because a gradient or the result of the update was not finite. None of
    /// the step's keys has changed, but the step still counts.
    #[error(
        "step {step} was skipped: {} of key {key} is not finite; check the loss, the learning rate and \
         the range of any codec",
        worker.map_or("a weight or state after the update".into(), |rank| format!("worker {rank}'s gradient"))
    )]
    StepNotFinite {
        /// The key with the value that was not finite.
        key: Key,
        /// The number of the skipped step.
        step: u64,
        /// The rank whose gradient was not finite, if the error is due to one.
        worker: Option<u32>,
    },

    /// A step could not be applied to one key, and so has changed none of its keys. The step still
    /// counts.
    #[error("step {step} was skipped because of key {key}: {reason}")]
    StepSkipped {
        /// The key to which the step could not be applied.
        key: Key,
        /// The number of the skipped step.
        step: u64,
        /// The cause, in words.
        reason: String,
    },

    /// A server had no room for new rows. The round, step or `set_rows` has taken effect without
    /// them.
    #[error(
        "table {key}: {rows} new rows were left out, as a server is at its GRADMILL_MEMORY_LIMIT; \
         give the table max_rows or expire_after, or delete rows"
    )]
    TableFull {
        /// The table that is full.
        key: Key,
        /// The number of rows that were left out.
        rows: u64,
    },

    /// A collective of a process group cannot be completed. Its outputs may have been written in
    /// part.
    #[error("{call} has failed: {reason}")]
    Collective {
        /// The name of the collective.
        call: String,
        /// The cause, in words.
        reason: String,
    },

    /// A weight is out of range for the codec in which it was to be pulled. If the call also
    /// pushed, that push still counts.
    #[error("key {key} has a weight that {codec} cannot hold; pull it uncompressed")]
    OutOfRange {
        /// The key of the failed call.
        key: Key,
        /// The codec of the pull.
        codec: Codec,
    },

    /// The call would wait forever, because the caller has pushed only part of a `clip_norm` group.
    #[error(
        "key {pushed} shares a clip_norm with key {missing}, which this worker has not pushed in \
         this round; push the whole group first"
    )]
    PartialGroup {
        /// A key of the group that this worker has pushed.
        pushed: Key,
        /// A key of the group that this worker has not pushed.
        missing: Key,
    },

    /// A `save` or `load` did nothing, because the workers had pushed a key different numbers of
    /// times.
    #[error(
        "key {key} has a half-pushed round: this worker's count of its pushes is {pushes}, but not \
         every worker's is; push or abstain on all workers first"
    )]
    HalfPushed {
        /// The key whose counts differ.
        key: Key,
        /// The number of times that this worker has pushed the key.
        pushes: u64,
    },

    /// The servers have no sum of a key's gradients for the step, because no worker pushed the key
    /// or because a later step has replaced the sum.
    #[error("the servers no longer have that step's gradient of key {key}")]
    NoGradient {
        /// The key of the failed call.
        key: Key,
    },

    /// A `save` or `load` failed, and changed neither the keys nor an earlier checkpoint.
    #[error("{0}")]
    Checkpoint(String),

    /// The named checkpoint does not exist, or there is no checkpoint at all.
    #[error("{0}")]
    NoCheckpoint(String),

    /// The servers no longer hold the version of a snapshot. Training is not affected.
    #[error("the snapshot is gone: {reason}; take a new one")]
    SnapshotGone {
        /// The cause, in words.
        reason: String,
    },

    /// A wait for the next version has timed out.
    #[error("the job has not come past step {after} in the time allowed")]
    NoNewVersion {
        /// The step that the job has not come past.
        after: u64,
    },

    /// A server's controller failed.
    #[error("server {server}: {reason}")]
    Command {
        /// The server's rank.
        server: u32,
        /// The cause, in words.
        reason: String,
    },

    /// The job has failed. Every later call returns the same error.
    #[error("the job failed: {0}")]
    Job(#[from] Failure),

    /// The scheduler did not admit this node.
    #[error("the scheduler refused this node: {reason}")]
    Refused {
        /// The cause, in words.
        reason: String,
    },

    /// The job has expelled this node, and goes on without it.
    #[error("the job goes on without this node: {reason}")]
    Expelled {
        /// The cause, in words.
        reason: String,
    },

    /// The scheduler cannot be reached. Rounds go on without it.
    #[error("the scheduler at {address} cannot be reached: {cause} (silent for {silent:.0?})")]
    SchedulerDown {
        /// The scheduler's address.
        address: String,
        /// How long the scheduler has been silent.
        silent: Duration,
        /// Why the scheduler cannot be reached.
        cause: String,
    },

    /// The caller asked which nodes are alive while the scheduler, which alone knows that, is
    /// silent.
    #[error("the scheduler has been silent for {silent:.0?}, so who else is alive is unknown")]
    Unknowable {
        /// How long the scheduler has been silent.
        silent: Duration,
    },

    /// Another node sent a message that violates the protocol.
    #[error("protocol violation: {0}")]
    Protocol(String),

    /// The store is closed.
    #[error("the store is closed")]
    Closed,

    /// Every worker has left, and the servers are gone. Only readers get this error.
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
    OutOfMemory {
        /// The size of the allocation.
        bytes: usize,
        /// Where the allocation was tried.
        context: Context,
    },

    /// A server's weights and optimizer state have reached its memory limit.
    #[error("the server has reached its GRADMILL_MEMORY_LIMIT of {bytes} bytes")]
    MemoryLimit {
        /// The limit.
        bytes: usize,
    },

    /// Rows could not be read or set, on some partitions of a table or on all.
    #[error("key {key}: {reason}")]
    Rows {
        /// The key of the failed call.
        key: Key,
        /// The cause, in words.
        reason: String,
    },

    /// CUDA or OpenCL has no driver, or no device, on this machine.
    #[error("{name} is not available: {reason}")]
    Backend {
        /// `CUDA` or `OpenCL`.
        name: &'static str,
        /// The cause, in words.
        reason: String,
    },

    /// The device is missing, or has failed.
    #[error("device {context} is not usable: {reason}")]
    Device {
        /// The device.
        context: Context,
        /// The cause, in words.
        reason: String,
    },

    /// An engine operation panicked, or could not run.
    #[error("operation {name:?} {problem}")]
    Operation {
        /// The name that was given to the operation.
        name: &'static str,
        /// What went wrong.
        problem: String,
    },

    /// A call to the operating system failed.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being tried.
        action: String,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
}

/// Shows the plain message, because a `main` that returns an error prints its `Debug` form.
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

/// Returns the innermost source of `error`. The errors of transports and object stores wrap each
/// other, and only the innermost has a useful message.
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

/// Why a job failed. The scheduler reports the same failure to every node.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// A node vanished or cannot be reached.
    #[error("{node} was lost: {cause}")]
    Lost {
        /// The node that was lost.
        node: NodeId,
        /// How the loss was noticed.
        cause: String,
    },

    /// The job made no progress for `GRADMILL_TIMEOUT`.
    #[error("no progress for {after:.0?} (GRADMILL_TIMEOUT): {waits}")]
    Stalled {
        /// How long nothing has progressed.
        after: Duration,
        /// A description of who is waiting for what.
        waits: String,
    },

    /// All workers are waiting for each other, and no thread that has used a store is free to end
    /// the wait.
    #[error(
        "deadlock: {waits}. Every worker must make the same calls in the same order: call save, \
         load, barrier and allreduce on all workers. One that has run out of data must abstain or \
         close or, in PyTorch, still call optimizer.step()"
    )]
    Deadlock {
        /// A description of who is waiting for what.
        waits: String,
    },

    /// A node aborted the job.
    #[error("{node} gave up: {reason}")]
    Aborted {
        /// The node that aborted.
        node: NodeId,
        /// The reason that the node gave.
        reason: String,
    },
}
