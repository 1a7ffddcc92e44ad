//! Handles for earlier points in a table's history. A bucket creates a read point, and its table
//! keeps the old rows until the last clone of that read point is dropped.

use std::sync::{Arc, Weak};

use crate::budget::{Budget, Charge};

/// A point in a table's history. The table can be read as it was at that point for as long as the
/// read point lives. The read point carries the charge for the old rows' memory.
#[derive(Debug, Clone)]
pub struct ReadPoint(Arc<Charge>);

/// A reference to a [`ReadPoint`] that does not keep the read point, or its old rows, alive.
#[derive(Debug, Clone)]
pub struct WeakReadPoint(Weak<Charge>);

impl ReadPoint {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self(Arc::new(budget.charge(0)))
    }

    pub(crate) fn downgrade(&self) -> WeakReadPoint {
        WeakReadPoint(Arc::downgrade(&self.0))
    }
}

impl WeakReadPoint {
    pub(crate) fn refers_to(&self, read_point: &ReadPoint) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&read_point.0)
    }

    pub(crate) fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Returns the read point's charge, unless the read point has been dropped.
    pub(crate) fn charge(&self) -> Option<Arc<Charge>> {
        self.0.upgrade()
    }
}
