//! A store that only reads. It has not created its keys, so it asks the scheduler for them.

use gradmill_common::key::Key;
use gradmill_common::{Error, Result, invalid};
use parking_lot::MutexGuard;

use super::Worker;
use super::catalog::{Catalog, Choice};
use crate::client::Call;

impl Worker {
    /// Whether it stands outside the job, and only pulls.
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

    /// A reader first looks for those of `keys` that it does not know yet.
    pub(super) fn catalog_with(&self, keys: &[Key]) -> Result<MutexGuard<'_, Catalog>> {
        let missing = || {
            let catalog = self.catalog.lock();
            keys.iter().find(|key| catalog.entry(key).is_err())
        };
        if self.is_reader() && missing().is_some() {
            self.discover()?;
            missing().map_or(Ok(()), |key| Err(Error::NoSuchKey { key: key.clone() }))?;
        }
        Ok(self.catalog.lock())
    }

    /// The scheduler lists keys in the order of their publication, and the catalog always holds the
    /// start of that list. So its length says where to go on, whichever threads have added to it.
    pub(super) fn discover(&self) -> Result<()> {
        loop {
            let known = self.catalog.lock().entries().len();
            let found = self.call(Call::Discover(known), []).output()?.found;
            if found.is_empty() {
                return Ok(());
            }
            self.catalog.lock().insert(found.into_iter(), &Choice::OptedOut);
        }
    }
}
