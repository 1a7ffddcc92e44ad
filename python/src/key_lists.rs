//! Remembers the lists of keys that a store has been given, so that the next call with one of them looks
//! nothing up.

use std::collections::HashMap;
use std::sync::Arc;

use gradmill::{Key, KeyList};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};

use crate::arguments::{self, Object};

/// A shorter list is looked up about as fast as it is compared.
const SHORTEST: usize = 8;

/// Past this many keys in all, it starts afresh.
const MOST_KEYS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct KeyLists(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// By first key and length.
    lists: HashMap<(Key, usize), Arc<Remembered>>,
    keys: usize,
}

struct Remembered {
    objects: Vec<Py<PyAny>>,
    list: Arc<KeyList>,
}

impl KeyLists {
    pub(crate) fn get(
        &self,
        objects: &[Object<'_>],
        look_up: impl FnOnce(Vec<Key>) -> PyResult<Arc<KeyList>>,
    ) -> PyResult<Arc<KeyList>> {
        if objects.len() < SHORTEST {
            return look_up(arguments::keys(objects)?);
        }
        let name = (arguments::keys(&objects[..1])?.remove(0), objects.len());
        let known = self.0.lock().lists.get(&name).cloned();
        if let Some(known) =
            known.filter(|known| objects.iter().zip(&known.objects).all(is_same_key))
        {
            return Ok(known.list.clone());
        }
        let list = look_up(arguments::keys(objects)?)?;
        // Any other object, such as a tensor, could stand for another key next time.
        if objects.iter().all(is_immutable) {
            let objects = objects.iter().map(|object| object.clone().unbind()).collect();
            let mut known = self.0.lock();
            if known.keys > MOST_KEYS {
                *known = Known::default();
            }
            known.keys += name.1;
            known.lists.insert(name, Arc::new(Remembered { objects, list: list.clone() }));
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
