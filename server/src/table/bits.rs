//! A growable bit set of slots.

#[derive(Default, Clone)]
pub(super) struct Bits(Vec<u64>);

impl Bits {
    /// Returns the set of all indices below `len`.
    pub(super) fn below(len: usize) -> Self {
        let mut words = vec![u64::MAX; len / 64];
        words.push((1 << (len % 64)) - 1);
        Self(words)
    }

    #[inline]
    pub(super) fn insert(&mut self, index: u32) {
        let word = index as usize / 64;
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= 1 << (index % 64);
    }

    /// Removes `index`, and returns whether it was in the set.
    #[inline]
    pub(super) fn remove(&mut self, index: u32) -> bool {
        let Some(word) = self.0.get_mut(index as usize / 64) else { return false };
        let bit = 1 << (index % 64);
        let was_set = *word & bit != 0;
        *word &= !bit;
        was_set
    }

    /// Removes and returns the smallest index. The caller knows that none is below `start`, so the
    /// search begins there.
    #[inline]
    pub(super) fn pop_from(&mut self, start: u32) -> Option<u32> {
        let first = start as usize / 64;
        let word = first + self.0.get(first..)?.iter().position(|&word| word != 0)?;
        let index = word as u32 * 64 + self.0[word].trailing_zeros();
        self.remove(index).then_some(index)
    }
}
