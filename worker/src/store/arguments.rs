//! The argument types of the store's methods, and the checks that several methods share. The traits
//! let one method accept either a single key, array or list of ids, or several.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::ops::Range;

use gradmill_common::dtype::Layout;
use gradmill_common::key::{Key, Mode, Reduce};
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::Optimizer;
use gradmill_common::{Error, Result, invalid};

/// Keeps other crates from implementing the traits, so that the traits can change without breaking
/// users.
mod sealed {
    pub trait Keys {}
    pub trait Arrays<'a> {}
    pub trait Ids<'a> {}
}

/// One key or a list of keys. A single key is a string, an integer or a [`Key`]. A list is an
/// array, slice or `Vec` of anything that converts into a `Key`, or a range of integers.
///
/// This trait is sealed.
pub trait Keys: sealed::Keys {
    #[doc(hidden)]
    fn into_keys(self) -> Vec<Key>;
}

macro_rules! keys {
    (one: $($one:ty),*) => {$(
        impl sealed::Keys for $one {}
        impl Keys for $one {
            fn into_keys(self) -> Vec<Key> {
                vec![self.into()]
            }
        }
    )*};
    ($([$($generics:tt)*] $list:ty => $items:expr;)*) => {$(
        impl<$($generics)*> sealed::Keys for $list {}
        impl<$($generics)*> Keys for $list {
            fn into_keys(self) -> Vec<Key> {
                $items(self).map(Into::into).collect()
            }
        }
    )*};
}

keys!(one: Key, &Key, &str, String, &String, i32, u32, i64, usize);
keys! {
    [K: Into<Key>] Vec<K> => Vec::into_iter;
    [K: Into<Key>, const N: usize] [K; N] => IntoIterator::into_iter;
    [K: Into<Key> + Clone] &[K] => cloned;
    [K: Into<Key> + Clone] &Vec<K> => cloned;
    [K: Into<Key> + Clone, const N: usize] &[K; N] => cloned;
    [] Range<i32> => Range::into_iter;
    [] Range<usize> => Range::into_iter;
}

fn cloned<K: Clone>(keys: &[K]) -> impl Iterator<Item = K> {
    keys.iter().cloned()
}

/// One array or a list of arrays: a reference to an [`NDArray`], or an array, slice or `Vec` of
/// them.
///
/// This trait is sealed.
pub trait Arrays<'a>: sealed::Arrays<'a> {
    #[doc(hidden)]
    fn into_arrays(self) -> Vec<&'a NDArray>;
}

macro_rules! arrays {
    ($([$($generics:tt)*] $type:ty => |$arrays:ident| $list:expr;)*) => {$(
        impl<$($generics)*> sealed::Arrays<'a> for $type {}
        impl<$($generics)*> Arrays<'a> for $type {
            fn into_arrays(self) -> Vec<&'a NDArray> {
                let $arrays = self;
                $list
            }
        }
    )*};
}

arrays! {
    ['a] &'a NDArray => |array| vec![array];
    ['a] Vec<&'a NDArray> => |arrays| arrays;
    ['a, const N: usize] [&'a NDArray; N] => |arrays| arrays.into();
    ['a, A: Borrow<NDArray>] &'a [A] => |arrays| arrays.iter().map(A::borrow).collect();
    ['a, A: Borrow<NDArray>] &'a Vec<A> => |arrays| arrays[..].into_arrays();
    ['a, A: Borrow<NDArray>, const N: usize] &'a [A; N] => |arrays| arrays[..].into_arrays();
}

/// The `u64` row ids of a call: one list of ids for a single key, or one list for each key.
///
/// This trait is sealed.
pub trait Ids<'a>: sealed::Ids<'a> {
    #[doc(hidden)]
    fn into_ids(self) -> Vec<&'a [u64]>;
}

macro_rules! ids {
    ($([$($generics:tt)*] $type:ty => |$ids:ident| $list:expr;)*) => {$(
        impl<$($generics)*> sealed::Ids<'a> for $type {}
        impl<$($generics)*> Ids<'a> for $type {
            fn into_ids(self) -> Vec<&'a [u64]> {
                let $ids = self;
                $list
            }
        }
    )*};
}

ids! {
    ['a] &'a [u64] => |ids| vec![ids];
    ['a] &'a Vec<u64> => |ids| vec![ids];
    ['a, const N: usize] &'a [u64; N] => |ids| vec![ids];
    ['a] Vec<&'a [u64]> => |lists| lists;
    ['a, const N: usize] [&'a [u64]; N] => |lists| lists.into();
    ['a] &'a [Vec<u64>] => |lists| lists.iter().map(Vec::as_slice).collect();
}

/// Returns the first key that is listed a second time, if any.
pub(super) fn repeated<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Option<&'a Key> {
    let mut seen = HashSet::new();
    keys.into_iter().find(|&key| !seen.insert(key))
}

pub(super) fn check_layout(key: &Key, expected: &Layout, got: &Layout) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    Err(Error::Mismatch { key: key.clone(), expected: expected.clone(), got: got.clone() })
}

/// Pairs each array with its key. Either there is one array for each key, or there is a single key,
/// which gets all the arrays.
pub(super) fn pair<'k, 'a>(
    keys: &'k [Key],
    arrays: &[&'a NDArray],
) -> Result<impl Iterator<Item = (&'k Key, &'a NDArray)>> {
    if keys.len() != arrays.len() && (keys.len() != 1 || arrays.is_empty()) {
        invalid!(
            "got {} keys and {} arrays; give one array for each key, and repeat a key to give it several",
            keys.len(),
            arrays.len()
        );
    }
    Ok(keys.iter().cycle().zip(arrays.iter().copied()))
}

/// The options of a new key. All workers must give the same mode and reduction.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct InitOptions {
    pub(super) mode: Option<Mode>,
    pub(super) reduce: Reduce,
    /// `None` follows the store's optimizer, and `Some(None)` opts out of optimizers.
    pub(super) optimizer: Option<Option<Optimizer>>,
    pub(super) is_for_save: bool,
}

impl InitOptions {
    /// Returns the defaults: the store's mode, reduction by sum, and the store's optimizer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the mode, which decides when pushes take effect.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// Sets how the pushes of a round are combined.
    pub fn reduce(self, reduce: Reduce) -> Self {
        Self { reduce, ..self }
    }

    /// Gives these keys an optimizer of their own. With `None`, each round's result replaces the
    /// value, whatever optimizer or updater the store has.
    pub fn optimizer(self, optimizer: impl Into<Option<Optimizer>>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Marks keys that a framework uses only to get its workers' tensors into a checkpoint. Such
    /// keys have no optimizer.
    #[doc(hidden)]
    pub fn for_save(self) -> Self {
        Self { is_for_save: true, ..self.optimizer(None) }
    }
}
