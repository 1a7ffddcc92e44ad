//! `allreduce`. A first gather checks that all workers make the same call, and the values are then
//! summed.

use std::panic::Location;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::key::Reduce;
use gradmill_common::ndarray::NDArray;
use gradmill_common::node::{NodeId, name_all};
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::collective::{Reduction, Scalar, Terms};
use parking_lot::{Mutex, MutexGuard};

use super::Worker;
use super::gather::{Gathered, Offer, digest};
use crate::CallName;

/// The maximum size of the payload that one gather reduces.
const PIECE_BYTES: usize = 4 << 20;

/// Lets one `allreduce`, `save` or `load` run at a time, and detects calls that overlap.
/// Overlapping calls are an error, because nothing says in which order the calls of two threads
/// should pair up with those of the other workers.
#[derive(Debug)]
pub(super) struct Allreduces {
    /// The name of the thread that created the store.
    creator: Option<String>,
    /// Held by the call that is running.
    exclusive: Mutex<()>,
    counts: Mutex<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    begun: u64,
    ended: u64,
}

/// A guard for a call that has begun. Dropping it ends the call.
pub(super) struct Running<'a> {
    counts: &'a Mutex<Counts>,
    /// The number of calls that had ended when this one began.
    ended_before: u64,
    _exclusive: MutexGuard<'a, ()>,
}

impl Allreduces {
    pub(super) fn new() -> Self {
        Self { creator: thread_name(), exclusive: Mutex::default(), counts: Mutex::default() }
    }

    /// Waits until no other call is running. A call that overlaps another is not refused here,
    /// because it must still tell the other workers about the overlap.
    pub(super) fn begin_call(&self) -> Running<'_> {
        let mut counts = self.counts.lock();
        counts.begun += 1;
        let ended_before = counts.ended;
        drop(counts);
        Running { counts: &self.counts, ended_before, _exclusive: self.exclusive.lock() }
    }
}

impl Running<'_> {
    fn has_overlapped(&self) -> bool {
        self.counts.lock().begun > self.ended_before + 1
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.counts.lock().ended += 1;
    }
}

impl Worker {
    /// Returns the sum or mean of every worker's `value`. It needs no key, and no optimizer is
    /// applied.
    ///
    /// Workers must make these calls in the same order, and a first round checks that their shapes,
    /// types and reductions agree. If the calls of two threads overlap, both fail on all workers. A
    /// call also fails if the workers make it on threads of different names, unless those are the
    /// threads that created their stores.
    ///
    /// A job that waits for replacements gives the true result even if a worker is lost. In a job
    /// that continues after a loss, the call covers the workers that are present, and fails on all
    /// of them if one is lost during the call.
    #[track_caller]
    pub fn allreduce(&self, value: &NDArray, reduce: Reduce) -> Result<NDArray> {
        let thread = thread_name().filter(|name| Some(name) != self.allreduces.creator.as_ref());
        let _name = CallName::set(
            &thread.map_or("allreduce".into(), |name| format!("allreduce on thread {name:?}")),
        );
        value.check_readable()?;
        if reduce == Reduce::Mean && !value.dtype().is_float() {
            invalid!("the mean needs a floating-point type, not {}", value.dtype());
        }
        let running = self.allreduces.begin_call();
        let site = digest(Location::caller());
        let operation = format!("the {reduce:?} of {}", value.layout()).to_lowercase();
        // In each gather, a worker's word says whether its call has overlapped with another.
        let offer = |stage| {
            Offer { site, ..Offer::for_stage(stage) }.with_word(running.has_overlapped().into())
        };
        let check = |gathered: Gathered| {
            if gathered.entries.iter().any(|entry| entry.word != 0) {
                Err(overlap_error())
            } else if !gathered.absent.is_empty() {
                Err(lost_workers_error(&gathered.absent))
            } else {
                Ok(gathered)
            }
        };

        let first = check(self.gather(offer("compare"), operation.clone().into())?)?;
        if first.payloads().any(|(_, theirs)| theirs != operation) {
            invalid!("this worker's allreduce is {operation}, but another worker's is not");
        }
        self.note_workers(first.entries.len());
        let input = value.snapshot()?.lend(Context::Cpu)?;
        let (scalar, reduction) = terms_of(value.dtype(), reduce);
        let mut total = Context::Cpu.storage()?.alloc(input.len())?;
        if input.len() > PIECE_BYTES && !self.survives_worker_loss() {
            let members = first.entries.iter().map(|entry| entry.rank).collect();
            let bytes = input.len();
            let call = "allreduce".into();
            let terms =
                Terms { members, source: None, destination: None, scalar, reduction, bytes, call };
            self.reduce_on_all_shards(terms, &input, total.bytes_mut()?)?;
            check(self.gather(offer("end"), Bytes::new())?)?;
        } else {
            for start in (0..input.len().max(1)).step_by(PIECE_BYTES) {
                let piece = start..input.len().min(start + PIECE_BYTES);
                let offer = Offer { reduction: Some((scalar, reduction)), ..offer("reduce") };
                let sum = check(self.gather(offer, input.slice(piece.clone()))?)?;
                let is_in_sum = |rank: &u32| sum.entries.iter().any(|entry| entry.rank == *rank);
                let ranks = first.entries.iter().map(|entry| entry.rank);
                let gone = Vec::from_iter(ranks.filter(|rank| !is_in_sum(rank)));
                if !gone.is_empty() || sum.payload.len() != piece.len() {
                    return Err(lost_workers_error(&gone));
                }
                total.bytes_mut()?[piece].copy_from_slice(&sum.payload);
            }
        }
        if running.has_overlapped() {
            return Err(overlap_error());
        }
        NDArray::from_block(Arc::new(total), value.layout().clone())
    }
}

fn terms_of(dtype: DType, reduce: Reduce) -> (Scalar, Reduction) {
    let scalar = match dtype {
        DType::F16 => Scalar::F16,
        DType::Bf16 => Scalar::Bf16,
        DType::F32 => Scalar::F32,
        DType::F64 => Scalar::F64,
        DType::I32 => Scalar::I32,
        _ => Scalar::I64,
    };
    (scalar, if reduce == Reduce::Mean { Reduction::Mean } else { Reduction::Sum })
}

/// Returns the error for a collective in which the workers of these `ranks` are missing.
pub(super) fn lost_workers_error(ranks: &[u32]) -> Error {
    let workers = name_all(&Vec::from_iter(ranks.iter().copied().map(NodeId::worker)));
    Error::Collective {
        call: CallName::current().unwrap_or_default().to_string(),
        reason: format!("it has lost {workers}; in steps, add figures up by part"),
    }
}

fn thread_name() -> Option<String> {
    std::thread::current().name().map(String::from)
}

fn overlap_error() -> Error {
    Error::Invalid(
        "two threads of one worker were in allreduce, save or load at once, so the workers' calls \
         cannot be paired up; make them from one thread, or pushpull a key for each thread"
            .into(),
    )
}
