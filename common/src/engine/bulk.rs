//! Collects a thread's small consecutive operations into one, to schedule them only once.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Engine, Op, Property};
use crate::Result;

type SyncBody = Box<dyn FnOnce() -> Result<()> + Send>;

thread_local! {
    static BULK: RefCell<Option<Bulk>> = const { RefCell::new(None) };
}

/// One thread's bulk size, and the batch that the thread is filling.
struct Bulk {
    size: usize,
    batch: Batch,
}

/// Operations that will run as one. Dropping a batch queues it, so that no operation is lost when
/// the thread ends.
struct Batch {
    engine: Engine,
    op: Op,
    bodies: Vec<SyncBody>,
}

impl Batch {
    fn new(engine: &Engine) -> Self {
        Self { engine: engine.clone(), op: Op::new("bulk"), bodies: Vec::new() }
    }

    fn take(&mut self) -> Self {
        let empty = Self::new(&self.engine);
        std::mem::replace(self, empty)
    }

    fn is_for(&self, engine: &Engine) -> bool {
        Arc::ptr_eq(&self.engine.0, &engine.0)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let bodies = std::mem::take(&mut self.bodies);
        if !bodies.is_empty() {
            let op = std::mem::replace(&mut self.op, Op::new("bulk"));
            self.engine.submit_sync(op, || bodies.into_iter().try_for_each(|body| body()));
        }
    }
}

/// Runs `change` on this thread's bulk. Returns `None` if bulking is off, or the thread is ending.
/// A batch must be dropped outside `change`, because its bodies may run at once and push more
/// operations.
fn with_bulk<T>(change: impl FnOnce(&mut Bulk) -> Option<T>) -> Option<T> {
    BULK.try_with(|bulk| change(bulk.borrow_mut().as_mut()?)).ok()?
}

pub(super) fn set_size(engine: &Engine, size: usize) -> usize {
    let previous = BULK.replace((size > 0).then(|| Bulk { size, batch: Batch::new(engine) }));
    previous.filter(|bulk| bulk.batch.is_for(engine)).map_or(0, |bulk| bulk.size)
}

/// Whether `op` may join this thread's batch.
pub(super) fn accepts(engine: &Engine, op: &Op) -> bool {
    let plain = op.property == Property::Normal && op.priority == 0 && !op.essential;
    plain && with_bulk(|bulk| Some(bulk.batch.is_for(engine))) == Some(true)
}

/// Adds an operation to this thread's batch, and queues the batch if it is full.
pub(super) fn add(op: Op, body: SyncBody) {
    let full = with_bulk(|Bulk { size, batch }| {
        batch.op.uses.extend(op.uses);
        batch.bodies.push(body);
        (batch.bodies.len() >= *size).then(|| batch.take())
    });
    drop(full);
}

/// Queues this thread's batch, if it has any operations.
pub(super) fn flush() {
    drop(with_bulk(|Bulk { batch, .. }| (!batch.bodies.is_empty()).then(|| batch.take())));
}
