//! The value of a row that was never written. It depends on seed, key and id alone.
//!
//! Such rows are stored nowhere, not in a checkpoint either, so these formulas must never change.

use std::f32::consts::TAU;

use super::{RowInit, TableSpec, mix};
use crate::dtype::{DType, Element, Number, with_element};
use crate::key::Key;

/// The step of SplitMix64.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Makes the initial rows of one table.
#[derive(Debug, Clone)]
pub struct InitialRows {
    spec: TableSpec,
    dtype: DType,
    /// From the seed and the key.
    stream: u64,
}

impl InitialRows {
    /// For a table whose rows are of `dtype`.
    pub fn new(key: &Key, dtype: DType, spec: TableSpec) -> Self {
        let absorb = |state: u64, word: u64| mix(state.wrapping_add(GOLDEN) ^ word);
        let seeded = absorb(0, spec.seed);
        let stream = match key {
            Key::Name(name) => name.bytes().map(u64::from).fold(absorb(seeded, 0), absorb),
            Key::Number(number) => absorb(absorb(seeded, 1), *number as u64),
            Key::Scratch(_) => seeded,
        };
        Self { spec, dtype, stream }
    }

    /// Tells this table's random numbers from those of others.
    pub fn seed(&self) -> u64 {
        self.stream
    }

    /// No element has a larger magnitude. With 23 random bits, a normal one stays under 6 deviations.
    pub fn bound(&self) -> f64 {
        6.0 * self.spec.scale
    }

    /// Writes the row of `id`, in the wide type. `row` is aligned for that.
    pub fn fill(&self, id: u64, row: &mut [u8]) {
        let draw: fn(f32, f32) -> [f32; 2] = match self.spec.init {
            RowInit::Zeros => return row.fill(0),
            RowInit::Uniform => |a, b| [2.0 * a - 1.0, 2.0 * b - 1.0],
            // Box and Muller's transform, on a libm that is the same on every machine.
            RowInit::Normal => |a, b| {
                let (radius, (sin, cos)) = ((-2.0 * libm::logf(a)).sqrt(), libm::sincosf(TAU * b));
                [radius * cos, radius * sin]
            },
        };
        // 23 bits, as a number strictly between 0 and 1.
        let unit = |bits: u64| ((bits & 0x7f_ffff) as f32 + 0.5) / (1 << 23) as f32;
        let mut state = mix(self.stream ^ mix(id));
        with_element!(self.dtype, E => {
            for pair in bytemuck::cast_slice_mut::<_, <E as Element>::Wide>(row).chunks_mut(2) {
                state = state.wrapping_add(GOLDEN);
                let bits = mix(state);
                for (element, number) in pair.iter_mut().zip(draw(unit(bits), unit(bits >> 32))) {
                    // Rounded to the table's type, so that a master copy starts as what was read.
                    *element = E::narrow(Number::from_f64(self.spec.scale * f64::from(number))).widen();
                }
            }
        })
    }
}
