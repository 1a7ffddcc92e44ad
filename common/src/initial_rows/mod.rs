//! The value of a row that was never written, which depends only on the seed, the key and the id.
//!
//! Such rows are never stored, not even in a checkpoint, so these formulas must never change.

mod normal;

use pulp::Arch;

use crate::dtype::{DType, Element, Number, with_element};
use crate::key::Key;
use crate::simd::vectorized;
use crate::table::{RowInit, TableSpec, mix};

/// The increment of SplitMix64.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The number of pairs of elements that are drawn at once.
const LANES: usize = 8;

/// Makes the initial rows of one table.
#[derive(Debug, Clone)]
pub struct InitialRows {
    spec: TableSpec,
    dtype: DType,
    /// A hash of the table's seed and key.
    stream: u64,
}

impl InitialRows {
    /// Creates the generator for a table whose rows are of `dtype`.
    pub fn new(key: &Key, dtype: DType, spec: TableSpec) -> Self {
        let absorb = |state: u64, word: u64| mix(state.wrapping_add(GOLDEN) ^ word);
        let seeded = absorb(0, spec.seed);
        let stream = match key {
            Key::Name(name) => name.bytes().map(u64::from).fold(absorb(seeded, 0), absorb),
            Key::Number(number) => absorb(absorb(seeded, 1), *number as u64),
        };
        Self { spec, dtype, stream }
    }

    /// Returns a seed that distinguishes this table's random numbers from those of other tables.
    pub fn seed(&self) -> u64 {
        self.stream
    }

    /// Returns a bound on the magnitude of any element. A normal number that is drawn from 23
    /// random bits stays within 6 standard deviations.
    pub fn bound(&self) -> f64 {
        6.0 * self.spec.scale
    }

    /// Writes the initial row of `id`, in the wide type. `row` must be aligned for that type.
    pub fn fill(&self, id: u64, row: &mut [u8]) {
        let uniform = |first: f32, second: f32| (2.0 * first - 1.0, 2.0 * second - 1.0);
        with_element!(self.dtype, E => {
            let row = bytemuck::cast_slice_mut(row);
            match self.spec.init {
                RowInit::Zeros => row.fill(Number::from_f64(0.0)),
                RowInit::Uniform => vectorized!(Arch::new(), self.draw::<E>(id, row, uniform)),
                RowInit::Normal => vectorized!(Arch::new(), self.draw::<E>(id, row, normal::pair)),
            }
        })
    }

    /// Fills `row` in pairs of elements. Each pair is the `transform` of two uniform numbers, times
    /// the scale.
    #[inline(always)]
    fn draw<E: Element>(
        &self,
        id: u64,
        row: &mut [E::Wide],
        transform: impl Fn(f32, f32) -> (f32, f32),
    ) {
        let mut state = mix(self.stream ^ mix(id));
        for elements in row.chunks_mut(2 * LANES) {
            let mut firsts = [0; LANES];
            let mut seconds = [0; LANES];
            for lane in 0..LANES {
                state = state.wrapping_add(GOLDEN);
                let bits = mix(state);
                firsts[lane] = bits as u32;
                seconds[lane] = (bits >> 32) as u32;
            }
            let mut pairs = [[0.0; 2]; LANES];
            for lane in 0..LANES {
                pairs[lane] = transform(unit(firsts[lane]), unit(seconds[lane])).into();
            }
            for (element, &number) in elements.iter_mut().zip(pairs.as_flattened()) {
                // Round to the table's type, so that a row's master copy starts from the values
                // that readers have already seen.
                *element = E::narrow(Number::from_f64(self.spec.scale * f64::from(number))).widen();
            }
        }
    }
}

/// Maps the lowest 23 bits to a number strictly between 0 and 1.
#[inline(always)]
pub(super) fn unit(bits: u32) -> f32 {
    ((bits & 0x7f_ffff) as f32 + 0.5) / (1 << 23) as f32
}
