//! Creating keys, and asking about them.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::ndarray::NDArray;
use gradmill_common::table::TableSpec;
use gradmill_common::{Result, invalid};

use super::arguments::repeated;
use super::{Arrays, InitOptions, KeyList, Keys, Worker};
use crate::client::{Call, NewKey};

impl Worker {
    /// Creates keys. Every worker calls this, in any order of keys: rank 0's values win, and the
    /// others' shapes and types are checked. It returns when the keys are readable.
    ///
    /// If a server has no room for one, none is created, and every worker gets that error.
    pub fn init<'a>(&self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.init_with(keys, values, InitOptions::new())
    }

    /// As [`init`](Self::init), with a mode, reduction or optimizer of the keys' own.
    pub fn init_with<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        options: InitOptions,
    ) -> Result<()> {
        let (keys, values) = (keys.into_keys(), values.into_arrays());
        if keys.len() != values.len() {
            invalid!(
                "init takes one value for each key, but got {} for {}",
                values.len(),
                keys.len()
            );
        }
        let declare = |(key, value): (_, &NDArray)| {
            Ok((key, value.layout().clone(), value.snapshot()?.lend(Context::Cpu)?))
        };
        self.declare(
            keys.into_iter().zip(values).map(declare).collect::<Result<_>>()?,
            None,
            options,
        )
    }

    /// Creates tensors with these values or, with `table`, tables whose rows have these layouts.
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
        let (mode, reduce) = (options.mode.unwrap_or(self.default_mode), options.reduce);
        let mut declared = Vec::new();
        for (key, layout, value) in keys {
            let mut spec = KeySpec::new(key, layout, table, mode, reduce);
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

    /// The keys and tables that can be read by now, sorted.
    pub fn keys(&self) -> Result<Vec<Key>> {
        if self.is_reader() {
            self.discover()?;
        }
        let mut keys = self.all_keys();
        keys.retain(|key| !key.is_transient());
        keys.sort();
        Ok(keys)
    }

    /// The shape and type of a key, or of a row if it is a table.
    pub fn layout(&self, key: impl Into<Key>) -> Result<Layout> {
        Ok(self.spec(key)?.layout.clone())
    }

    /// What the workers have agreed on about a key.
    pub fn spec(&self, key: impl Into<Key>) -> Result<Arc<KeySpec>> {
        let keys = [key.into()];
        Ok(self.catalog_with(&keys)?.entry(&keys[0])?.spec.clone())
    }

    /// Looks up keys for [`Transfer::exchange_borrowed`](super::Transfer::exchange_borrowed).
    #[doc(hidden)]
    pub fn look_up(&self, keys: Vec<Key>) -> Result<Arc<KeyList>> {
        self.catalog_with(&keys)?.look_up(keys).map(Arc::new)
    }

    /// The scratch keys of `allreduce` too.
    pub(super) fn all_keys(&self) -> Vec<Key> {
        self.catalog.lock().entries().map(|entry| entry.spec.key.clone()).collect()
    }
}
