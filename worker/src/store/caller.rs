//! Where a call in flight meets its outputs.
//!
//! A call goes out as soon as its gradients are ready, and its outputs join it when they are free.
//! If it waited for both, calls whose outputs are views of one buffer would hold each other's
//! pushes back, and workers with different orders of keys would deadlock.

use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::engine::{Engine, Op, Property};
use parking_lot::Mutex;

use super::backlog::Claim;
use super::outputs::Outputs;
use super::pending::Resolver;
use super::routing::Routing;
use crate::client::{Arrival, Output};
use crate::driver::Receiver;

/// The values that have arrived for one item of a call, which has no output for them.
pub(super) type Kept = Arc<Mutex<Vec<Arrival>>>;

/// The driver's and the engine's common handle on a call.
#[derive(Clone)]
pub(super) struct Caller(Arc<Mutex<State>>);

struct State {
    /// `None` until they are free.
    outputs: Option<Result<Outputs>>,
    /// Values that came before that.
    early: Vec<Arrival>,
    /// For each item of a pull of rows: where the rows that come belong.
    routings: Vec<Arc<Routing>>,
    /// One for each item, if the call keeps its values.
    kept: Vec<Kept>,
    result: Option<Result<Output>>,
    claim: Option<Claim>,
    resolver: Option<Resolver>,
}

impl Caller {
    pub(super) fn new(resolver: Resolver, has_outputs: bool, claim: Option<Claim>) -> Self {
        let outputs = (!has_outputs).then(|| Ok(Outputs::none()));
        Self(Arc::new(Mutex::new(State {
            outputs,
            early: Vec::new(),
            routings: Vec::new(),
            kept: Vec::new(),
            result: None,
            claim,
            resolver: Some(resolver),
        })))
    }

    pub(super) fn routed(self, routings: Vec<Arc<Routing>>) -> Self {
        self.0.lock().routings = routings;
        self
    }

    pub(super) fn keeping(self, kept: Vec<Kept>) -> Self {
        self.0.lock().kept = kept;
        self
    }

    pub(super) fn attach(&self, outputs: Result<Outputs>) {
        let mut state = self.0.lock();
        state.outputs = Some(outputs);
        std::mem::take(&mut state.early).into_iter().for_each(|arrival| state.deliver(arrival));
        state.resolve();
    }
}

impl Receiver for Caller {
    fn deliver(&self, arrival: Arrival) {
        self.0.lock().deliver(arrival);
    }

    fn finish(&self, result: Result<Output>) {
        let mut state = self.0.lock();
        state.result = Some(result);
        state.resolve();
    }
}

impl State {
    fn deliver(&mut self, arrival: Arrival) {
        if let Some(kept) = self.kept.get(arrival.keys.start) {
            return kept.lock().push(arrival);
        }
        match (&mut self.outputs, self.routings.get(arrival.keys.start)) {
            (None, _) => self.early.push(arrival),
            (Some(Err(_)), _) => {}
            (Some(Ok(outputs)), Some(routing)) => outputs.write_rows(arrival, routing),
            (Some(Ok(outputs)), None) => outputs.write(arrival),
        }
    }

    /// Ends the call, if it has both its result and its outputs.
    fn resolve(&mut self) {
        if self.result.is_none() || self.outputs.is_none() {
            return;
        }
        let (Some(result), Some(outputs), Some(resolver)) =
            (self.result.take(), self.outputs.take(), self.resolver.take())
        else {
            return;
        };
        self.claim = None;
        match outputs {
            Err(error) => resolver.resolve(Err(error), None),
            Ok(outputs) if !outputs.has_uploads() => outputs.finish(result, resolver),
            Ok(outputs) => {
                let op = Op::new("upload").essential().property(Property::CopyToDevice);
                Engine::global().push(op, move || {
                    outputs.finish(result, resolver);
                    Ok(())
                });
            }
        }
    }
}
