//! Handles for earlier points in a table's history. A bucket creates a mark, and its table keeps
//! the old rows until the last clone of that mark is dropped.

use std::sync::{Arc, Weak};

use crate::budget::{Budget, Charge};

/// A point in a table's history. The table can be read as it was at that point for as long as the
/// mark lives. The mark carries the charge for the old rows' memory.
#[derive(Debug, Clone)]
pub struct Mark(Arc<Charge>);

/// A reference to a [`Mark`] that does not keep the mark, or its old rows, alive.
#[derive(Debug, Clone)]
pub struct WeakMark(Weak<Charge>);

impl Mark {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self(Arc::new(budget.charge(0)))
    }

    pub(crate) fn downgrade(&self) -> WeakMark {
        WeakMark(Arc::downgrade(&self.0))
    }
}

impl WeakMark {
    pub(crate) fn refers_to(&self, mark: &Mark) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&mark.0)
    }

    pub(crate) fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Returns the mark's charge, unless the mark has been dropped.
    pub(crate) fn charge(&self) -> Option<Arc<Charge>> {
        self.0.upgrade()
    }
}
