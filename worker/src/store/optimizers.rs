//! The verbs that set optimizers and learning rates. They only change the catalog and send nothing,
//! because the settings travel with each push.

use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::optim::{Optimizer, Schedule};
use parking_lot::MutexGuard;

use super::catalog::Catalog;
use super::{Keys, Worker};

impl Worker {
    /// Sets the optimizer of all present and future floating-point keys that have none of their
    /// own.
    ///
    /// The optimizer applies from this worker's next push, and every worker must set the same rule.
    /// Existing optimizer state is kept unless the optimizer's family or convention changes.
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

    /// Gives each set of keys an optimizer of its own, as parameter groups do in PyTorch. The
    /// optimizers must all have the same `clip_norm`, which limits a single norm over all the sets.
    pub fn set_optimizer_groups<K: Keys>(
        &self,
        groups: impl IntoIterator<Item = (K, Optimizer)>,
    ) -> Result<()> {
        let groups = groups.into_iter().map(|(keys, optimizer)| (keys.into_keys(), optimizer));
        self.settings()?.set_optimizer_groups(groups.collect())
    }

    /// Changes the learning rate of the optimizer that was given to
    /// [`set_optimizer`](Self::set_optimizer).
    pub fn set_learning_rate(&self, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_default_learning_rate(lr.into())
    }

    /// Changes the learning rate of these keys only. Each key then has an optimizer of its own, so
    /// later changes to the store's optimizer do not affect it.
    pub fn set_learning_rate_for(&self, keys: impl Keys, lr: impl Into<Schedule>) -> Result<()> {
        self.settings()?.set_learning_rate(&keys.into_keys(), &lr.into())
    }

    /// Sets a factor on the learning rate of a table, which applies whatever its optimizer and
    /// schedule are.
    #[doc(hidden)]
    pub fn set_rate_factor(&self, key: &Key, factor: f64) -> Result<()> {
        self.settings()?.set_rate_factor(key, factor)
    }

    /// Returns whether an optimizer would be applied to the key's next push.
    #[doc(hidden)]
    pub fn has_optimizer(&self, key: &Key) -> Result<bool> {
        self.catalog.lock().has_optimizer(key)
    }

    /// Locks the catalog in order to change its settings, which a reader may not do.
    fn settings(&self) -> Result<MutexGuard<'_, Catalog>> {
        self.check_is_member()?;
        Ok(self.catalog.lock())
    }
}
