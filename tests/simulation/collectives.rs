//! A script in which workers make collectives in several groups at once, and check the results.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use gradmill::{Reduction, Scalar, Terms};
use gradmill_proto::job::JobView;
use gradmill_worker::client::{Arrival, Call, CallId, CollectiveLeg, Output};
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};

use crate::program::{Plan, Script, tensor};

const CALLS: usize = 12;

/// Draws all collectives of a job. Each worker makes those of which it is a member, in this order.
pub fn draw(workers: u32, rng: &mut impl Rng) -> Vec<Arc<Terms>> {
    let call = |number| {
        let mask = if rng.random() { u32::MAX } else { rng.random_range(1..1 << workers) };
        let members = Vec::from_iter((0..workers).filter(|rank| mask >> rank & 1 == 1));
        let mut root = || members.choose(rng).copied().filter(|_| rng.random_bool(0.3));
        let (source, destination) = (root(), root());
        let bytes = if rng.random_bool(0.005) { 8 * 140_000 } else { 8 * rng.random_range(0..3) };
        let scalar = Scalar::F64;
        let reduction = Reduction::Sum;
        let call = format!("call {number}");
        Arc::new(Terms { members, source, destination, scalar, reduction, bytes, call })
    };
    (0..CALLS).map(call).collect()
}

/// Returns the value that a rank contributes to every element of a call. The values are chosen so
/// that their sum depends on the order of addition.
fn term(call: usize, rank: u32) -> f64 {
    [1.0, 1e17, -1e17, 3.0][rank as usize] * (call + 1) as f64
}

/// The script of a worker that makes collectives.
pub struct CollectiveScript {
    plan: Arc<Plan>,
    rank: u32,
    /// The numbers of the calls that this worker has yet to make.
    remaining: VecDeque<usize>,
    max_open: usize,
    /// For each open call, the number of bytes that it has returned so far.
    open: BTreeMap<CallId, usize>,
    is_closing: bool,
    is_done: bool,
}

impl CollectiveScript {
    pub fn new(plan: Arc<Plan>, job: &JobView, rng: &mut impl Rng) -> Self {
        // A replacement takes part in no group.
        let is_ours = |&call: &usize| {
            plan.collectives[call].members.contains(&job.rank) && !job.is_for_newcomer()
        };
        Self {
            remaining: (0..CALLS).filter(is_ours).collect(),
            plan,
            rank: job.rank,
            max_open: rng.random_range(1..4),
            open: BTreeMap::new(),
            is_closing: false,
            is_done: false,
        }
    }
}

impl Script for CollectiveScript {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        if self.open.len() >= self.max_open || self.is_closing {
            return None;
        }
        let Some(number) = self.remaining.pop_front() else {
            self.is_closing = true;
            return Some((CALLS as CallId, Call::Close { wait_for_others: false }));
        };
        let terms = self.plan.collectives[number].clone();
        let slices = (0..terms.slices() as u32).filter(|_| terms.gives(self.rank));
        let payload = |slice| tensor(term(number, self.rank), terms.slice_bytes(slice).len() / 8);
        let payloads = slices.map(payload).collect();
        let group = terms.members.iter().map(|rank| 1 << rank).sum();
        self.open.insert(number as CallId, 0);
        let legs = vec![CollectiveLeg { number: 0, terms, payloads }];
        Some((number as CallId, Call::Collective { group, legs }))
    }

    fn is_done(&self) -> bool {
        self.is_done
    }

    fn is_closing(&self) -> bool {
        self.is_closing
    }

    fn deliver(&mut self, call: CallId, arrival: &Arrival) {
        let terms = &self.plan.collectives[call as usize];
        let givers = terms.members.iter().filter(|&&rank| terms.gives(rank));
        let sum = givers.fold(0.0, |sum, &rank| sum + term(call as usize, rank));
        assert!(arrival.value == tensor(sum, arrival.bytes.len() / 8), "{terms:?} is wrong");
        *self.open.get_mut(&call).unwrap() += arrival.value.len();
    }

    fn finish(&mut self, call: CallId, output: Output, _slowest: u64) {
        match self.plan.collectives.get(call as usize) {
            Some(terms) => {
                assert_eq!(self.open[&call], if terms.takes(self.rank) { terms.bytes } else { 0 })
            }
            None => {
                assert!(self.open.is_empty(), "the store has closed before its calls were over")
            }
        }
        self.finish_unchecked(call, output);
    }

    fn finish_unchecked(&mut self, call: CallId, _: Output) {
        self.is_done |= self.open.remove(&call).is_none();
    }

    fn fail(&mut self, call: CallId) {
        let terms = &self.plan.collectives[call as usize];
        assert!(
            terms.members.iter().any(|&rank| self.plan.is_victim(rank)),
            "{terms:?} has failed"
        );
        self.open.remove(&call);
    }
}
