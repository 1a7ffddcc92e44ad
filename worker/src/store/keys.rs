//! Creates keys on the servers, records them in the catalog, and answers questions about them.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::table::TableSpec;
use gradmill_common::{Result, invalid};

use super::arguments::repeated;
use super::{Arrays, InitOptions, KeyList, Keys, Worker};
use crate::client::{Call, NewKey};

impl Worker {
    /// Creates keys with these initial values, and returns once the keys are readable.
    ///
    /// Every worker must call this, but each may list the keys in any order. Rank 0's values are
    /// stored, and the other workers' shapes and types are checked against them.
    ///
    /// If a server has no room for one of the keys, none is created, and every worker gets that
    /// error.
    pub fn init<'a>(&self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.init_with(keys, values, InitOptions::new())
    }

    /// Like [`init`](Self::init), but gives the keys their own mode, reduction or optimizer.
    pub fn init_with<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        options: InitOptions,
    ) -> Result<()> {
        let keys = keys.into_keys();
        let values = values.into_arrays();
        if keys.len() != values.len() {
            invalid!(
                "init takes one value for each key, but got {} for {}",
                values.len(),
                keys.len()
            );
        }
        let mut declared = Vec::with_capacity(keys.len());
        for (key, value) in keys.into_iter().zip(values) {
            declared.push((key, value.layout().clone(), value.snapshot()?.lend(Context::Cpu)?));
        }
        self.declare(declared, None, options)
    }

    /// Creates a tensor for each key, layout and initial value. If `table` is given, creates tables
    /// instead, and each layout is the layout of one row.
    pub(super) fn declare(
        &self,
        keys: Vec<(Key, Layout, Bytes)>,
        table: Option<TableSpec>,
        options: InitOptions,
    ) -> Result<()> {
        self.check_is_member()?;
        if let Some(key) = repeated(keys.iter().map(|(key, ..)| key)) {
            invalid!("key {key} is listed twice in one init");
        }
        let mode = options.mode.unwrap_or(self.default_mode);
        let mut declared = Vec::new();
        for (key, layout, value) in keys {
            let mut spec = KeySpec::new(key, layout, table, mode, options.reduce);
            spec.is_for_save = options.is_for_save;
            spec.check(self.max_workers())?;
            declared.push(NewKey { spec: Arc::new(spec), value, state_slots: 0 });
        }
        let specs: Vec<_> = declared.iter().map(|key| key.spec.clone()).collect();
        let choice = self.catalog.lock().check_new(&mut declared, options.optimizer)?;

        let placed = self.call(Call::Init(declared), []).output()?.keys;
        self.catalog.lock().insert(placed.iter().copied().zip(specs), &choice);
        self.catch_up(placed.iter().map(|placed| placed.id).collect())
    }

    /// Returns the keys and tables that are currently readable, in sorted order.
    pub fn keys(&self) -> Result<Vec<Key>> {
        if self.is_reader() {
            self.discover()?;
        }
        let mut keys = self.all_keys();
        keys.retain(|key| !key.is_transient());
        keys.sort();
        Ok(keys)
    }

    /// Returns the shape and type of a key, or of one row if the key is a table.
    pub fn layout(&self, key: impl Into<Key>) -> Result<Layout> {
        Ok(self.spec(key)?.layout.clone())
    }

    /// Returns the properties of a key that all workers have agreed on, such as its layout and
    /// mode.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        let keys = [key.into()];
        Ok(self.catalog_with(&keys)?.entry(&keys[0])?.spec.clone())
    }

    /// Looks up keys for [`Transfer::exchange_borrowed`](super::Transfer::exchange_borrowed).
    #[doc(hidden)]
    pub fn look_up(&self, keys: Vec<Key>) -> Result<Arc<KeyList>> {
        self.catalog_with(&keys)?.look_up(keys).map(Arc::new)
    }

    /// Returns every key in the catalog, including the transient keys that `keys` hides.
    pub(super) fn all_keys(&self) -> Vec<Key> {
        self.catalog.lock().entries().map(|entry| entry.spec.key.clone()).collect()
    }
}
