//! The memory that all tables of a server may take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradmill_common::device::Context;
use gradmill_common::{Error, Result};

#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { limit: limit.unwrap_or(usize::MAX), used: AtomicUsize::new(0) })
    }

    pub(super) fn take<T: Clone + Default>(&self, length: usize) -> Result<Box<[T]>> {
        let (mut page, bytes) = (Vec::new(), length * size_of::<T>());
        page.try_reserve_exact(length)
            .map_err(|_| Error::OutOfMemory { bytes, context: Context::Cpu })?;
        let within = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.limit);
        self.used
            .fetch_update(Relaxed, Relaxed, within)
            .map_err(|_| Error::MemoryLimit { bytes: self.limit })?;
        page.resize(length, T::default());
        Ok(page.into())
    }

    pub(super) fn give_back<T>(&self, pages: Vec<Box<[T]>>) {
        self.used.fetch_sub(pages.iter().map(|page| size_of_val(&**page)).sum(), Relaxed);
    }
}
