//! `allreduce`, as rounds of scratch keys.
//!
//! An array is cut into pieces whose lengths are powers of two, and each length has one key for each
//! type and reduction. So the servers keep at most 16 MiB for each of those, whatever the shapes.

use std::ops::Range;

use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::key::{Key, Mode, Reduce};
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Error, Result, invalid};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{InitOptions, Worker};
use crate::CallName;

const LONGEST_PIECE_BYTES: usize = 8 << 20;

/// The length of the last piece. It holds what the others leave, then zeros, and in its last
/// element a flag that says whether the call has overlapped another on any worker.
const TAIL: usize = 256;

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
struct Running<'a> {
    counts: &'a Mutex<Counts>,
    /// The calls that had ended when it began.
    ended_before: u64,
}

impl Allreduces {
    pub(super) fn new() -> Self {
        Self { creator: thread_name(), turn: Mutex::default(), counts: Mutex::default() }
    }

    fn begin(&self) -> Running<'_> {
        let mut counts = self.counts.lock();
        counts.begun += 1;
        Running { counts: &self.counts, ended_before: counts.ended }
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
    pub fn allreduce(&self, value: &NDArray, reduce: Reduce) -> Result<NDArray> {
        let thread = thread_name().filter(|name| Some(name) != self.allreduces.creator.as_ref());
        let _name = CallName::set(
            &thread.map_or("allreduce".into(), |name| format!("allreduce on thread {name:?}")),
        );
        value.check_readable()?;
        if reduce == Reduce::Mean && !value.dtype().is_float() {
            invalid!("the mean needs a floating-point type, not {}", value.dtype());
        }
        // A call that overlaps still takes its turn, so that the other workers hear of it.
        let running = self.allreduces.begin();
        let _turn = self.allreduces.turn.lock();
        if self.catalog.lock().is_excused() {
            return value.copy_to(Context::Cpu);
        }
        self.check_calls_agree(value, reduce, &running)?;
        let elements = value.layout().elements();
        let totals = self.reduce_in_pieces(&value.reshape(&[elements])?, reduce, &running)?;
        totals.slice(0..elements)?.reshape(value.shape())
    }

    fn check_calls_agree(
        &self,
        value: &NDArray,
        reduce: Reduce,
        running: &Running<'_>,
    ) -> Result<()> {
        let call = CallName::current().unwrap_or_default();
        let operation = format!("the {reduce:?} of {}", value.layout()).to_lowercase();
        let own = hash(&format!("{call}: {operation}")) as i64;
        let words = NDArray::from_slice(&[1, own, running.has_overlapped().into()], &[3])?;
        self.reduce_scratch(vec![words.clone()], std::slice::from_ref(&words), Reduce::Sum)?;
        let totals = words.read::<i64>()?;
        match (totals[2] > 0, totals[1] == totals[0].wrapping_mul(own)) {
            (true, _) => Err(overlap()),
            (false, true) => Ok(()),
            (false, false) if call.starts_with("allreduce") => invalid!(
                "this worker's {call} is {operation}, but another worker's is not, or that worker is in save or load, \
                 or on a thread of another name"
            ),
            (false, false) => {
                invalid!("this worker calls {call}, but another worker makes another call")
            }
        }
    }

    /// The result is longer than `flat`, by the rest of the tail.
    fn reduce_in_pieces(
        &self,
        flat: &NDArray,
        reduce: Reduce,
        running: &Running<'_>,
    ) -> Result<NDArray> {
        let (length, dtype) = (flat.layout().elements(), flat.dtype());
        let body = length - length % TAIL;
        let totals = NDArray::zeros(&[body + TAIL], dtype)?;
        let longest = LONGEST_PIECE_BYTES / dtype.size();
        let (mut values, mut outs) = (Vec::new(), Vec::new());
        for piece in pieces(body, longest) {
            values.push(flat.slice(piece.clone())?);
            outs.push(totals.slice(piece.clone())?);
            // The next piece may need the same key.
            if piece.len() == longest {
                self.reduce_scratch(
                    std::mem::take(&mut values),
                    &std::mem::take(&mut outs),
                    reduce,
                )?;
            }
        }

        let tail = NDArray::zeros(&[TAIL], dtype)?;
        tail.slice(0..length - body)?.copy_from(&flat.slice(body..length)?)?;
        if running.has_overlapped() {
            tail.slice(TAIL - 1..TAIL)?.fill(1.0)?;
        }
        values.push(tail);
        outs.push(totals.slice(body..body + TAIL)?);
        self.reduce_scratch(values, &outs, reduce)?;

        let flag = totals.slice(body + TAIL - 1..body + TAIL)?.cast(DType::F64)?.read::<f64>()?[0];
        if flag != 0.0 || running.has_overlapped() { Err(overlap()) } else { Ok(totals) }
    }

    /// Takes one round of the scratch key of each value.
    fn reduce_scratch(&self, values: Vec<NDArray>, outs: &[NDArray], reduce: Reduce) -> Result<()> {
        // The tail may be as long as the piece before it, and so has a name of its own.
        let key = |(index, value): (usize, &NDArray)| {
            let is_tail = index + 1 == values.len() && value.layout().elements() == TAIL;
            Key::Scratch(hash(&format!("{reduce:?} {} {is_tail}", value.layout())))
        };
        let keys = Vec::from_iter(values.iter().enumerate().map(key));
        let is_new = |(key, _): &(&Key, &NDArray)| self.catalog.lock().entry(key).is_err();
        let (new_keys, firsts): (Vec<_>, Vec<_>) = keys.iter().zip(&values).filter(is_new).unzip();
        if !new_keys.is_empty() {
            let options = InitOptions::new().mode(Mode::Sync).reduce(reduce).optimizer(None);
            self.init_with(new_keys, firsts, options)?;
        }
        self.without_delivery(self.transfer().exact().pushpull(keys, &values, outs))
    }
}

/// Cuts `length` elements into powers of two, the longest first.
fn pieces(length: usize, longest: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let piece = start..start + longest.min(1 << (length - start).checked_ilog2()?);
        start = piece.end;
        Some(piece)
    })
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

fn hash(text: &str) -> u64 {
    Sha256::digest(text).iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}
