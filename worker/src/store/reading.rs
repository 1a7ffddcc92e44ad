//! Support for readers: stores that only pull. A reader does not create keys, so it learns about
//! them from the scheduler.

use gradmill_common::key::Key;
use gradmill_common::{Error, Result, invalid};
use parking_lot::MutexGuard;

use super::Worker;
use super::catalog::{Catalog, OptimizerChoice};
use crate::client::Call;

impl Worker {
    /// Returns whether this store is a reader, which is no member of the job and can only pull.
    #[doc(hidden)]
    pub fn is_reader(&self) -> bool {
        self.driver.job.is_for_reader()
    }

    pub(super) fn check_is_member(&self) -> Result<()> {
        if self.is_reader() {
            invalid!("this store is read-only: it can pull keys and rows, and nothing else");
        }
        Ok(())
    }

    /// Locks the catalog for a call on `keys`. A reader first asks the scheduler for any of `keys`
    /// that it does not know yet, and fails if one does not exist.
    pub(super) fn catalog_with(&self, keys: &[Key]) -> Result<MutexGuard<'_, Catalog>> {
        let first_unknown = || {
            let catalog = self.catalog.lock();
            keys.iter().find(|key| catalog.entry(key).is_err())
        };
        if self.is_reader() && first_unknown().is_some() {
            self.discover()?;
            if let Some(key) = first_unknown() {
                return Err(Error::NoSuchKey { key: key.clone() });
            }
        }
        Ok(self.catalog.lock())
    }

    /// Adds to a reader's catalog the keys that the job has published since the last call.
    ///
    /// The scheduler lists keys in order of publication, and the catalog always holds a prefix of
    /// that list. The catalog's length is therefore the offset to continue from, even if other
    /// threads have added to it.
    pub(super) fn discover(&self) -> Result<()> {
        loop {
            let known = self.catalog.lock().entries().len();
            let found = self.call(Call::Discover(known), []).output()?.found;
            if found.is_empty() {
                return Ok(());
            }
            self.catalog.lock().insert(found.into_iter(), &OptimizerChoice::OptedOut);
        }
    }
}
