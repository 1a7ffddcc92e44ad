//! Setting optimizers. Nothing is sent: the settings travel with each push.

use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::optim::{Optimizer, Schedule};
use parking_lot::MutexGuard;

use super::catalog::Catalog;
use super::{Keys, Worker};

impl Worker {
    /// Sets the optimizer of all present and future floating-point keys that have none of their
    /// own. It applies from this worker's next push, and every worker must set the same rule.
    /// The optimizer's state is kept unless the family or the convention changes.
    pub fn set_optimizer(&self, optimizer: Optimizer) -> Result<()> {
        self.settings()?.set_default_optimizer(optimizer)
    }

    /// Gives these keys an optimizer of their own, or with `None` opts them out of optimizers.
    pub fn set_optimizer_for(
        &self,
        keys: impl Keys,
        optimizer: impl Into<Option<Optimizer>>,
    ) -> Result<()> {
        self.settings()?.set_optimizer(&keys.into_keys(), optimizer.into())
    }

    /// Gives each set of keys an optimizer of its own, as parameter groups do in PyTorch. Their
    /// `clip_norm`, which must be the same, is one norm over all the sets.
    pub fn set_optimizer_groups<K: Keys>(
        &self,
        groups: impl IntoIterator<Item = (K, Optimizer)>,
    ) -> Result<()> {
        let groups = groups.into_iter().map(|(keys, optimizer)| (keys.into_keys(), optimizer));
        self.settings()?.set_optimizer_groups(groups.collect())
    }

    /// Changes the rate of the optimizer that [`set_optimizer`](Self::set_optimizer) set.
    pub fn set_learning_rate(&self, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_default_learning_rate(lr.into())
    }

    /// Changes the rate for these keys, each of which then has its optimizer to itself.
    pub fn set_learning_rate_for(&self, keys: impl Keys, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_learning_rate(&keys.into_keys(), &lr.into())
    }

    /// Multiplies the rate of a table, whatever its optimizer and schedule are.
    #[doc(hidden)]
    pub fn set_rate_factor(&self, key: &Key, factor: f64) -> Result<()> {
        self.settings()?.set_rate_factor(key, factor)
    }

    /// Whether the key's next push would be optimized.
    #[doc(hidden)]
    pub fn has_optimizer(&self, key: &Key) -> Result<bool> {
        self.catalog.lock().has_optimizer(key)
    }

    fn settings(&self) -> Result<MutexGuard<'_, Catalog>> {
        self.check_is_member().map(|()| self.catalog.lock())
    }
}
