//! The names of the types of store, and what each one means.

use std::str::FromStr;

use gradmill_common::invalid;

use crate::{Error, Mode, Result};

/// A type of store, such as `dist_sync`.
#[derive(Debug, Clone, Copy)]
#[doc(hidden)]
pub struct StoreType {
    pub(crate) name: &'static str,
    /// The default mode of the store's keys if it joins a job, and `None` if it runs an embedded
    /// cluster.
    pub job_mode: Option<Mode>,
    /// Whether a push's values for one key are added up on the GPU that holds them.
    pub(crate) sums_on_device: bool,
}

impl FromStr for StoreType {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        const TYPES: [(&str, Option<Mode>, bool); 13] = [
            ("local", None, false),
            ("device", None, true),
            ("dist_sync", Some(Mode::Sync), false),
            ("dist_async", Some(Mode::Async), false),
            ("dist_device_sync", Some(Mode::Sync), true),
            ("dist", Some(Mode::Sync), false),
            ("dist_sync_device", Some(Mode::Sync), true),
            ("dist_device_async", Some(Mode::Async), true),
            ("dist_async_device", Some(Mode::Async), true),
            ("local_update_cpu", None, false),
            ("local_allreduce_cpu", None, false),
            ("local_allreduce_device", None, true),
            ("nccl", None, true),
        ];
        let Some((name, job_mode, sums_on_device)) =
            TYPES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(given))
        else {
            invalid!(
                "unknown store type {given:?}; use local, device, dist_sync, dist_async or dist_device_sync"
            );
        };
        Ok(Self { name, job_mode, sums_on_device })
    }
}
