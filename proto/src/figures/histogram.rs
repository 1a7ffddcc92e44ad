//! Counts in buckets whose bounds double. Adding a value is cheap enough for every push.
#![allow(missing_docs, reason = "the names are those of Prometheus")]

use std::time::Duration;

use serde::{Deserialize, Serialize};

const BUCKETS: usize = 23;

/// The bounds are 0, `UNIT`, twice that and so on. The last bucket has none.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram<const UNIT: u64> {
    buckets: [u64; BUCKETS],
    pub sum: u64,
}

/// Of whole numbers.
pub type Counts = Histogram<1>;

/// Of microseconds, with bounds up to 131 s.
pub type Times = Histogram<125>;

impl<const UNIT: u64> Histogram<UNIT> {
    /// Counts one value.
    pub fn add(&mut self, value: u64) {
        let below = value.div_ceil(UNIT).checked_sub(1);
        let bucket = below.map_or(0, |below| 1 + u64::BITS - below.leading_zeros());
        self.buckets[(bucket as usize).min(BUCKETS - 1)] += 1;
        self.sum = self.sum.saturating_add(value);
    }

    pub fn merge(&mut self, other: &Self) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(own, other)| *own += other);
        self.sum = self.sum.saturating_add(other.sum);
    }

    pub fn count(&self) -> u64 {
        self.buckets.into_iter().fold(0, u64::saturating_add)
    }

    /// Each bound, and how many values were at most that.
    pub fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        self.buckets[..BUCKETS - 1].iter().enumerate().scan(0_u64, |total, (index, &count)| {
            *total = total.saturating_add(count);
            Some((UNIT * (1 << index >> 1), *total))
        })
    }
}

impl Times {
    /// Counts one duration.
    pub fn add_time(&mut self, time: Duration) {
        self.add(time.as_micros() as u64);
    }

    /// The mean of what has been added since `earlier`, if anything has.
    pub fn mean_since(&self, earlier: &Self) -> Option<Duration> {
        let (sum, count) =
            (self.sum.checked_sub(earlier.sum)?, self.count().checked_sub(earlier.count())?);
        sum.checked_div(count).map(Duration::from_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bound_counts_the_values_up_to_it() {
        let (values, mut times) =
            ([0, 1, 125, 126, 250, 251, 1000, 1001, 131_072_000, u64::MAX], Times::default());
        values.into_iter().for_each(|value| times.add(value));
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
