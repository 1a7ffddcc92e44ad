//! Runs a worker's script that is written as a function, and waits for its calls with `await`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use gradmill_proto::journal::Want;
use gradmill_worker::client::{Arrival, Call, CallId, Output};

use crate::program::Script;

/// The script's way to its client.
#[derive(Clone, Default)]
pub struct Line(Rc<RefCell<Traffic>>);

#[derive(Default)]
struct Traffic {
    calls: CallId,
    unsent: VecDeque<(CallId, Call)>,
    /// `None` for a call that has failed.
    finished: BTreeMap<CallId, Option<Output>>,
    /// What the latest pull has been given.
    values: Vec<f64>,
    wants: Vec<Want>,
    is_closing: bool,
}

impl Line {
    /// Does not wait.
    pub fn tell(&self, call: Call) -> CallId {
        let traffic = &mut *self.0.borrow_mut();
        traffic.calls += 1;
        traffic.unsent.push_back((traffic.calls, call));
        traffic.calls
    }

    pub async fn call(&self, call: Call) -> Output {
        self.try_call(call).await.expect("this call cannot fail")
    }

    /// Returns `None` if the call fails.
    pub async fn try_call(&self, call: Call) -> Option<Output> {
        self.outcome(self.tell(call)).await
    }

    pub async fn outcome(&self, id: CallId) -> Option<Output> {
        poll_fn(|_| self.0.borrow_mut().finished.remove(&id).map_or(Poll::Pending, Poll::Ready))
            .await
    }

    pub fn take_values(&self) -> Vec<f64> {
        std::mem::take(&mut self.0.borrow_mut().values)
    }

    pub fn take_wants(&self) -> Vec<Want> {
        std::mem::take(&mut self.0.borrow_mut().wants)
    }

    pub async fn close(&self) {
        self.0.borrow_mut().is_closing = true;
        self.call(Call::Close { wait_for_others: true }).await;
    }
}

pub struct Blocking {
    line: Line,
    /// `None` once it has returned.
    body: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// Whether messages are being garbled. A failed assertion then only ends the script.
    is_garbled: bool,
}

impl Blocking {
    pub fn new<F>(is_garbled: bool, body: impl FnOnce(Line) -> F) -> Self
    where
        F: Future<Output = ()> + 'static,
    {
        let line = Line::default();
        Self { body: Some(Box::pin(body(line.clone()))), line, is_garbled }
    }
}

impl Script for Blocking {
    fn next_call(&mut self) -> Option<(CallId, Call)> {
        if let Some(body) = &mut self.body {
            let mut poll =
                || body.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
            let has_ended = if self.is_garbled {
                catch_unwind(AssertUnwindSafe(poll)).unwrap_or(true)
            } else {
                poll()
            };
            if has_ended {
                self.body = None;
            }
        }
        self.line.0.borrow_mut().unsent.pop_front()
    }

    fn is_done(&self) -> bool {
        self.body.is_none()
    }

    fn is_closing(&self) -> bool {
        self.line.0.borrow().is_closing
    }

    fn deliver(&mut self, _call: CallId, arrival: &Arrival) {
        let values = arrival.value.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
        self.line.0.borrow_mut().values.extend(values);
    }

    fn finish(&mut self, call: CallId, output: Output, _slowest: u64) {
        self.finish_unchecked(call, output);
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        self.line.0.borrow_mut().finished.insert(call, Some(output));
    }

    fn fail(&mut self, call: CallId) {
        self.line.0.borrow_mut().finished.insert(call, None);
    }

    fn checks_garbled_values(&self) -> bool {
        true
    }

    fn hear_want(&mut self, want: Want) {
        self.line.0.borrow_mut().wants.push(want);
    }
}
