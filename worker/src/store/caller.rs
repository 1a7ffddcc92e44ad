//! Connects the replies to a call with the arrays that they are written to.
//!
//! A call is sent as soon as its gradients are ready, and its outputs are attached later, once the
//! engine has made them available. If sending waited for the outputs too, calls whose outputs are
//! views of one buffer would hold back each other's pushes, and workers that push keys in different
//! orders would deadlock.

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

/// Collects the values that arrive for one item of a call, when the caller wants them as they are
/// and has no output array for them.
pub(super) type KeptArrivals = Arc<Mutex<Vec<Arrival>>>;

/// A shared handle on a call in flight. The driver delivers values and the result to it, and the
/// engine attaches the outputs. Whichever comes last completes the call.
#[derive(Clone)]
pub(super) struct Caller(Arc<Mutex<State>>);

struct State {
    /// The outputs, or `None` until the engine has made them available.
    outputs: Option<Result<Outputs>>,
    /// Values that arrived before the outputs were attached.
    early: Vec<Arrival>,
    /// For each item of a pull of rows, where the arriving rows belong in the output.
    routings: Vec<Arc<Routing>>,
    /// One collector for each item, or empty if the values are written to `outputs`.
    kept: Vec<KeptArrivals>,
    result: Option<Result<Output>>,
    claim: Option<Claim>,
    resolver: Option<Resolver>,
}

impl Caller {
    /// With `has_outputs`, the call does not complete until `attach` has been called.
    pub(super) fn new(resolver: Resolver, has_outputs: bool, claim: Option<Claim>) -> Self {
        let outputs = if has_outputs { None } else { Some(Ok(Outputs::none())) };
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

    pub(super) fn keeping(self, kept: Vec<KeptArrivals>) -> Self {
        self.0.lock().kept = kept;
        self
    }

    /// Provides the outputs, and writes to them the values that have already arrived.
    pub(super) fn attach(&self, outputs: Result<Outputs>) {
        let mut state = self.0.lock();
        state.outputs = Some(outputs);
        for arrival in std::mem::take(&mut state.early) {
            state.deliver(arrival);
        }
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
            kept.lock().push(arrival);
            return;
        }
        match (&mut self.outputs, self.routings.get(arrival.keys.start)) {
            (None, _) => self.early.push(arrival),
            (Some(Err(_)), _) => {}
            (Some(Ok(outputs)), Some(routing)) => outputs.write_rows(arrival, routing),
            (Some(Ok(outputs)), None) => outputs.write(arrival),
        }
    }

    /// Completes the call if both its result and its outputs are present.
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
                // The driver's thread must not wait for a GPU, so the engine does the copies.
                let op = Op::new("upload").essential().property(Property::CopyToDevice);
                Engine::global().push(op, move || {
                    outputs.finish(result, resolver);
                    Ok(())
                });
            }
        }
    }
}
