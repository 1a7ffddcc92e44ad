//! `allreduce`: one gather that compares the workers' calls, and then the sum.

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

/// The most that goes into one gather.
const PIECE_BYTES: usize = 4 << 20;

/// Lets one call run at a time, and notices those that overlap. Nothing says in which order
/// two threads' calls should pair up with those of the other workers.
#[derive(Debug)]
pub(super) struct Allreduces {
    /// The name of the thread that created the store.
    creator: Option<String>,
    turn: Mutex<()>,
    counts: Mutex<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    begun: u64,
    ended: u64,
}

/// A call that has begun.
pub(super) struct Running<'a> {
    counts: &'a Mutex<Counts>,
    /// The calls that had ended when it began.
    ended_before: u64,
    _turn: MutexGuard<'a, ()>,
}

impl Allreduces {
    pub(super) fn new() -> Self {
        Self { creator: thread_name(), turn: Mutex::default(), counts: Mutex::default() }
    }

    /// A call that overlaps still takes its turn, so that the other workers hear of it.
    pub(super) fn take_turn(&self) -> Running<'_> {
        let mut counts = self.counts.lock();
        counts.begun += 1;
        let ended_before = counts.ended;
        drop(counts);
        Running { counts: &self.counts, ended_before, _turn: self.turn.lock() }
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
    /// The sum or mean of every worker's `value`. It needs no key, and is never optimized.
    ///
    /// Workers must make these calls in the same order, and a first round checks that their shapes,
    /// types and reductions agree. Calls of two threads that overlap both fail, on all workers. So do calls
    /// on threads of different names, unless those are the threads that created the stores.
    ///
    /// A job that waits for replacements gives the true result across a loss. In one that continues, the call
    /// covers the workers that are there, and fails on all of them if one is lost during it.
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
        let (running, site) = (self.allreduces.take_turn(), digest(Location::caller()));
        let operation = format!("the {reduce:?} of {}", value.layout()).to_lowercase();
        let offer =
            |stage| Offer { site, ..Offer::of(stage) }.saying(running.has_overlapped().into());
        let check = |gathered: Gathered| match &gathered.absent[..] {
            _ if gathered.entries.iter().any(|entry| entry.word != 0) => Err(overlap()),
            [] => Ok(gathered),
            absent => Err(lost(absent)),
        };

        let first = check(self.gather(offer("compare"), operation.clone().into())?)?;
        if first.payloads().any(|(_, theirs)| theirs != operation) {
            invalid!("this worker's allreduce is {operation}, but another worker's is not");
        }
        self.note_workers(first.entries.len());
        let input = value.snapshot()?.lend(Context::Cpu)?;
        let (scalar, reduction) = terms_of(value.dtype(), reduce);
        let mut total = Context::Cpu.storage()?.alloc(input.len())?;
        if input.len() > PIECE_BYTES && !self.survives_workers() {
            let members = first.entries.iter().map(|entry| entry.rank).collect();
            let (bytes, call) = (input.len(), "allreduce".into());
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
                    return Err(lost(&gone));
                }
                total.bytes_mut()?[piece].copy_from_slice(&sum.payload);
            }
        }
        if running.has_overlapped() {
            return Err(overlap());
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

/// The error of a collective that lacks these ranks.
pub(super) fn lost(ranks: &[u32]) -> Error {
    let workers = name_all(&Vec::from_iter(ranks.iter().copied().map(NodeId::worker)));
    Error::Collective {
        call: CallName::current().unwrap_or_default().to_string(),
        reason: format!("it has lost {workers}; in steps, add figures up by part"),
    }
}

fn thread_name() -> Option<String> {
    std::thread::current().name().map(String::from)
}

fn overlap() -> Error {
    Error::Invalid(
        "two threads of one worker were in allreduce, save or load at once, so the workers' calls \
         cannot be paired up; make them from one thread, or pushpull a key for each thread"
            .into(),
    )
}
