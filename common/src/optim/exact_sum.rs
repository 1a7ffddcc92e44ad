//! A sum of squared norms that does not depend on the order of its terms.

use std::collections::BTreeMap;

/// The number of consecutive exponents that share a bin. A term then takes at most 85 bits, so a
/// bin can add up 2^43 terms.
const BIN_BITS: u32 = 32;

/// Adds numbers without rounding, so servers can add up their own norms in any grouping.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ExactSum {
    /// Bin `n` counts multiples of 2^(32·n - 1075).
    pub bins: BTreeMap<u32, u128>,
}

impl ExactSum {
    /// Adds `term`, which must be finite and must have no minus sign.
    pub fn add(&mut self, term: f64) {
        let exponent = (term.to_bits() >> 52) as u32;
        let fraction = term.to_bits() & ((1 << 52) - 1);
        let mantissa = if exponent == 0 { fraction << 1 } else { fraction | 1 << 52 };
        self.add_to_bin(exponent / BIN_BITS, u128::from(mantissa) << (exponent % BIN_BITS));
    }

    /// Adds all terms of `other`.
    pub fn merge(&mut self, other: &Self) {
        for (&bin, &count) in &other.bins {
            self.add_to_bin(bin, count);
        }
    }

    /// The sum, rounded to an f64.
    pub fn value(&self) -> f64 {
        // A bin's unit is applied as two equal factors, because the unit of the lowest bin is too
        // small for an f64.
        let root_of_unit =
            |bin: u32| f64::from_bits(u64::from(bin.min(63) * BIN_BITS / 2 + 486) << 52);
        let term =
            |(&bin, &count): (_, &u128)| count as f64 / 2.0 * root_of_unit(bin) * root_of_unit(bin);
        self.bins.iter().map(term).sum()
    }

    fn add_to_bin(&mut self, bin: u32, count: u128) {
        let total = self.bins.entry(bin).or_default();
        *total = total.saturating_add(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(terms: &[f64]) -> ExactSum {
        let mut sum = ExactSum::default();
        for &term in terms {
            sum.add(term);
        }
        sum
    }

    #[test]
    fn neither_order_nor_grouping_matters() {
        for alone in [0.0, 5e-324, 1e-300, 0.1, 3.0, f64::MAX] {
            assert_eq!(sum(&[alone]).value(), alone);
        }
        let mut grouped = sum(&[1.0, 1.0]);
        grouped.merge(&sum(&[1e16]));
        assert_eq!((&grouped, grouped.value()), (&sum(&[1e16, 1.0, 1.0]), 1e16 + 2.0));
    }
}
