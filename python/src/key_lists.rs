//! Caches the lists of keys that a store has been given, so that another call with the same list
//! needs no lookups.

use std::collections::HashMap;
use std::sync::Arc;

use gradmill::{Key, KeyList};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};

use crate::arguments::{self, Object};

/// A shorter list is not cached, because looking it up is about as fast as comparing it.
const MIN_CACHED_LENGTH: usize = 8;

/// The cache is emptied once more than this many keys have been put into it.
const MAX_CACHED_KEYS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct KeyLists(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// The lists, by their first key and their length.
    lists: HashMap<(Key, usize), Arc<CachedList>>,
    keys: usize,
}

struct CachedList {
    objects: Vec<Py<PyAny>>,
    list: Arc<KeyList>,
}

impl KeyLists {
    pub(crate) fn get(
        &self,
        objects: &[Object<'_>],
        look_up: impl FnOnce(Vec<Key>) -> PyResult<Arc<KeyList>>,
    ) -> PyResult<Arc<KeyList>> {
        if objects.len() < MIN_CACHED_LENGTH {
            return look_up(arguments::keys(objects)?);
        }
        let length = objects.len();
        let name = (arguments::keys(&objects[..1])?.remove(0), length);
        let known = self.0.lock().lists.get(&name).cloned();
        if let Some(known) =
            known.filter(|known| objects.iter().zip(&known.objects).all(is_same_key))
        {
            return Ok(known.list.clone());
        }
        let list = look_up(arguments::keys(objects)?)?;
        // Only lists of strings and integers are cached. Any other object, such as a tensor, could
        // stand for a different key next time.
        if objects.iter().all(is_immutable) {
            let objects = objects.iter().map(|object| object.clone().unbind()).collect();
            let mut known = self.0.lock();
            if known.keys > MAX_CACHED_KEYS {
                *known = Cache::default();
            }
            known.keys += length;
            known.lists.insert(name, Arc::new(CachedList { objects, list: list.clone() }));
        }
        Ok(list)
    }
}

fn is_immutable(key: &Object<'_>) -> bool {
    key.is_exact_instance_of::<PyString>() || key.is_exact_instance_of::<PyInt>()
}

fn is_same_key((given, known): (&Object<'_>, &Py<PyAny>)) -> bool {
    given.is(known) || (is_immutable(given) && given.eq(known).unwrap_or(false))
}
