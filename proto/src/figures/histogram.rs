//! Histograms whose bucket bounds double. Adding a value is cheap enough to do for every push.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const BUCKETS: usize = 23;

/// A histogram whose upper bounds are 0, `UNIT`, twice `UNIT`, four times and so on. The last
/// bucket has no bound.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram<const UNIT: u64> {
    buckets: [u64; BUCKETS],
    /// The sum of all values.
    pub sum: u64,
}

/// A histogram of whole numbers.
pub type Counts = Histogram<1>;

/// A histogram of microseconds, with bounds up to 131 s.
pub type Times = Histogram<125>;

impl<const UNIT: u64> Histogram<UNIT> {
    /// Counts one value.
    pub fn add(&mut self, value: u64) {
        let below = value.div_ceil(UNIT).checked_sub(1);
        let bucket = below.map_or(0, |below| 1 + u64::BITS - below.leading_zeros());
        self.buckets[(bucket as usize).min(BUCKETS - 1)] += 1;
        self.sum = self.sum.saturating_add(value);
    }

    /// Adds the values of `other`.
    pub fn merge(&mut self, other: &Self) {
        for (own, other) in self.buckets.iter_mut().zip(other.buckets) {
            *own += other;
        }
        self.sum = self.sum.saturating_add(other.sum);
    }

    /// Returns the number of values.
    pub fn count(&self) -> u64 {
        self.buckets.into_iter().fold(0, u64::saturating_add)
    }

    /// Returns each bound with the number of values that were at most that bound.
    pub fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        self.buckets[..BUCKETS - 1].iter().enumerate().scan(0_u64, |total, (index, &count)| {
            *total = total.saturating_add(count);
            // The bound is 0 for the first bucket, and `UNIT << (index - 1)` for the others.
            Some((UNIT * (1 << index >> 1), *total))
        })
    }
}

impl Times {
    /// Counts one duration.
    pub fn add_time(&mut self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    /// Returns the mean of the times that have been added since `earlier`, if there are any.
    pub fn mean_since(&self, earlier: &Self) -> Option<Duration> {
        let sum = self.sum.checked_sub(earlier.sum)?;
        let count = self.count().checked_sub(earlier.count())?;
        sum.checked_div(count).map(Duration::from_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bound_counts_the_values_up_to_it() {
        let values = [0, 1, 125, 126, 250, 251, 1000, 1001, 131_072_000, u64::MAX];
        let mut times = Times::default();
        for value in values {
            times.add(value);
        }
        for (bound, count) in times.cumulative() {
            assert_eq!(
                count,
                values.iter().filter(|&&value| value <= bound).count() as u64,
                "{bound}"
            );
        }
        assert_eq!((times.cumulative().last(), times.count()), (Some((131_072_000, 9)), 10));
    }
}
