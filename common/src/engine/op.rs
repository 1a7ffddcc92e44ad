//! What an operation declares about itself.

use super::SMALL_BYTES;
use super::var::{Access, Var};

/// Where and how an operation runs. Within each queue, a larger priority goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Property {
    /// Runs on the ordinary threads.
    #[default]
    Normal,
    /// Runs on the copy threads, so that the copy overlaps with computation.
    CopyFromDevice,
    /// Runs on the copy threads, so that the copy overlaps with computation.
    CopyToDevice,
    /// Runs on the priority threads, which ordinary work cannot hold up.
    CpuPrioritized,
    /// Runs on the priority threads, which ordinary work cannot hold up.
    DevicePrioritized,
    /// Runs on the pushing thread if its variables are free at once, and otherwise like `Normal`.
    Async,
    /// Like `Async`, but runs ahead of all queued work, and despite errors and shutdown.
    DeleteVar,
    /// Like `Normal`, but runs even if one of its variables carries an error. The error is still
    /// passed on.
    NoSkip,
}

/// The declaration of an operation. A variable may be named several times, and as both read and
/// written: the strongest use counts.
#[derive(Debug, Clone)]
#[must_use]
pub struct Op {
    pub(super) name: &'static str,
    pub(super) uses: Vec<(Var, Access)>,
    pub(super) priority: i32,
    pub(super) property: Property,
    /// Whether the body is cheap enough to run on the pushing thread.
    pub(super) small: bool,
    pub(super) essential: bool,
    /// Whether the body only hands the operation over to a thread that is waiting for it.
    pub(super) by_caller: bool,
}

impl Op {
    /// An operation with no variables. Errors and profiles show its name.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            uses: Vec::new(),
            priority: 0,
            property: Property::Normal,
            small: false,
            essential: false,
            by_caller: false,
        }
    }

    /// Adds variables that the operation reads.
    pub fn reads<'a>(self, vars: impl IntoIterator<Item = &'a Var>) -> Self {
        self.uses(vars, Access::Read)
    }

    /// Adds variables that the operation writes.
    pub fn writes<'a>(self, vars: impl IntoIterator<Item = &'a Var>) -> Self {
        self.uses(vars, Access::Write)
    }

    /// Adds variables that only keep operations in order. The operation holds them exclusively, but
    /// leaves no error and no new version on them.
    #[doc(hidden)]
    pub fn in_turn<'a>(self, vars: impl IntoIterator<Item = &'a Var>) -> Self {
        self.uses(vars, Access::OrderOnly)
    }

    /// Among operations that are ready, a larger priority goes first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Sets where and how the operation runs.
    pub fn property(self, property: Property) -> Self {
        Self { property, ..self }
    }

    /// Declares how many bytes the body touches. Below [`SMALL_BYTES`], the body runs on the
    /// pushing thread if its variables are free at once.
    pub fn touches(self, bytes: usize) -> Self {
        Self { small: bytes < SMALL_BYTES, ..self }
    }

    /// Makes the operation run in any case: despite errors, like `NoSkip`, and also on a stopped
    /// engine or a deleted variable. Use this for an operation that others depend on, such as a
    /// push that has already been assigned its round.
    #[doc(hidden)]
    pub fn essential(self) -> Self {
        Self { essential: true, ..self }
    }

    pub(super) fn by_caller(self) -> Self {
        Self { by_caller: true, ..self.essential() }
    }

    fn uses<'a>(mut self, vars: impl IntoIterator<Item = &'a Var>, access: Access) -> Self {
        self.uses.extend(vars.into_iter().map(|var| (var.clone(), access)));
        self
    }

    /// Keeps one use of each variable. An operation that queued twice would wait for itself.
    pub(super) fn deduplicate(&mut self) {
        self.uses.sort_unstable_by_key(|(var, access)| (var.id(), std::cmp::Reverse(*access)));
        self.uses.dedup_by_key(|(var, _)| var.id());
    }
}
