//! Lets a worker's script be written as an `async` function that awaits the results of its calls.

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

/// The handle through which an `async` script makes calls on its simulated client.
#[derive(Clone, Default)]
pub struct ClientHandle(Rc<RefCell<CallState>>);

/// The state that an `async` script shares with the [`Blocking`] that polls it.
#[derive(Default)]
struct CallState {
    /// The id of the latest call.
    calls: CallId,
    unsent: VecDeque<(CallId, Call)>,
    /// The results that the script has not collected yet. A failed call has `None`.
    finished: BTreeMap<CallId, Option<Output>>,
    /// The pulled values that the script has not taken yet.
    values: Vec<f64>,
    /// The newcomers' requests for letters that the script has not taken yet.
    wants: Vec<Want>,
    is_closing: bool,
}

impl ClientHandle {
    /// Queues a call without waiting for it. [`Self::outcome`] gives its result.
    pub fn submit(&self, call: Call) -> CallId {
        let state = &mut *self.0.borrow_mut();
        state.calls += 1;
        state.unsent.push_back((state.calls, call));
        state.calls
    }

    /// Makes a call and waits for its result. Panics if the call fails.
    pub async fn call(&self, call: Call) -> Output {
        self.try_call(call).await.expect("this call cannot fail")
    }

    /// Makes a call and waits for its result. Returns `None` if the call fails.
    pub async fn try_call(&self, call: Call) -> Option<Output> {
        self.outcome(self.submit(call)).await
    }

    /// Waits for the result of a submitted call. Returns `None` if the call fails.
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

/// Adapts an `async` function to the [`Script`] trait.
pub struct Blocking {
    client: ClientHandle,
    /// The running function, or `None` once it has returned.
    body: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// Whether messages are being garbled. A failed assertion then only ends the script.
    is_garbled: bool,
}

impl Blocking {
    pub fn new<F>(is_garbled: bool, body: impl FnOnce(ClientHandle) -> F) -> Self
    where
        F: Future<Output = ()> + 'static,
    {
        let client = ClientHandle::default();
        Self { body: Some(Box::pin(body(client.clone()))), client, is_garbled }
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
        self.client.0.borrow_mut().unsent.pop_front()
    }

    fn is_done(&self) -> bool {
        self.body.is_none()
    }

    fn is_closing(&self) -> bool {
        self.client.0.borrow().is_closing
    }

    fn deliver(&mut self, _call: CallId, arrival: &Arrival) {
        let values = arrival.value.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
        self.client.0.borrow_mut().values.extend(values);
    }

    fn finish(&mut self, call: CallId, output: Output, _slowest: u64) {
        self.finish_unchecked(call, output);
    }

    fn finish_unchecked(&mut self, call: CallId, output: Output) {
        self.client.0.borrow_mut().finished.insert(call, Some(output));
    }

    fn fail(&mut self, call: CallId) {
        self.client.0.borrow_mut().finished.insert(call, None);
    }

    fn checks_garbled_values(&self) -> bool {
        true
    }

    fn hear_want(&mut self, want: Want) {
        self.client.0.borrow_mut().wants.push(want);
    }
}
