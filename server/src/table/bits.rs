//! A set of slots, at one bit each.

#[derive(Default, Clone)]
pub(super) struct Bits(Vec<u64>);

impl Bits {
    /// All below `len`.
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

    /// Returns whether it was there.
    #[inline]
    pub(super) fn remove(&mut self, index: u32) -> bool {
        let Some(word) = self.0.get_mut(index as usize / 64) else { return false };
        let (before, bit) = (*word, 1 << (index % 64));
        *word &= !bit;
        before & bit != 0
    }

    /// Removes and returns the least, which is known to be at least `start`.
    #[inline]
    pub(super) fn pop_from(&mut self, start: u32) -> Option<u32> {
        let first = start as usize / 64;
        let word = first + self.0.get(first..)?.iter().position(|&word| word != 0)?;
        let index = word as u32 * 64 + self.0[word].trailing_zeros();
        self.remove(index).then_some(index)
    }
}
