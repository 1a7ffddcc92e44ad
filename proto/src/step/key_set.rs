//! A set of key ids that stays small on the wire.

use std::collections::BTreeMap;

use gradmill_common::key::KeyId;

/// A sparse bitmap of key ids. It has one word for each block of 64 ids that is not empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeySet(pub(super) BTreeMap<u32, u64>);

impl KeySet {
    /// Whether `key` is in the set.
    pub fn contains(&self, key: KeyId) -> bool {
        self.0.get(&(key / u64::BITS)).is_some_and(|word| word >> (key % u64::BITS) & 1 == 1)
    }

    /// Adds all keys of `other`.
    pub fn merge(&mut self, other: &Self) {
        for (&index, word) in &other.0 {
            *self.0.entry(index).or_default() |= word;
        }
    }
}

impl Extend<KeyId> for KeySet {
    fn extend<I: IntoIterator<Item = KeyId>>(&mut self, keys: I) {
        for key in keys {
            *self.0.entry(key / u64::BITS).or_default() |= 1 << (key % u64::BITS);
        }
    }
}
