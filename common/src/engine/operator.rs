//! An operation that is declared once and pushed many times.

use std::sync::Arc;

use super::op::Op;
use super::task::Ticket;

/// An operation that can be pushed many times. Dropping it does not affect runs that are queued.
#[derive(Clone)]
pub struct Operator {
    pub(super) op: Op,
    pub(super) body: Arc<dyn Fn(Ticket) + Send + Sync>,
}

impl Operator {
    /// Fixes the declaration and the body, which is asynchronous as in
    /// [`push_async`](super::Engine::push_async).
    pub fn new(op: Op, body: impl Fn(Ticket) + Send + Sync + 'static) -> Self {
        Self { op, body: Arc::new(body) }
    }
}

impl std::fmt::Debug for Operator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Operator").field(&self.op).finish()
    }
}
