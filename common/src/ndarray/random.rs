//! Random fills from the generator of an array's context. The host draws the numbers, so they are
//! the same on every device.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::NDArray;
use crate::dtype::{Element, Number, with_element};
use crate::engine::Op;
use crate::{Result, invalid};

impl NDArray {
    /// Fills the array with numbers that are uniform between `low` and `high`.
    pub fn fill_uniform(&self, low: f64, high: f64) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&(high - low)) {
            invalid!("uniform needs finite bounds with low <= high, not {low} and {high}");
        }
        self.fill_random("uniform", move |rng| low + (high - low) * rng.random::<f64>())
    }

    /// Fills the array with numbers from a normal distribution.
    pub fn fill_normal(&self, mean: f64, std_dev: f64) -> Result<()> {
        if !mean.is_finite() || !(0.0..f64::INFINITY).contains(&std_dev) {
            invalid!("normal needs a finite mean and a deviation >= 0, not {mean} and {std_dev}");
        }
        self.fill_random("normal", move |rng| mean + std_dev * rng.sample::<f64, _>(StandardNormal))
    }

    fn fill_random(
        &self,
        name: &'static str,
        draw: impl Fn(&mut ChaCha8Rng) -> f64 + Send + 'static,
    ) -> Result<()> {
        self.expect_float(name)?;
        // The generator is split off here, so that the numbers follow the order of calls, not of
        // execution.
        let mut rng = ChaCha8Rng::from_rng(&mut *self.chunk.device.generator().lock());
        let op = Op::new(name).touches(self.layout.bytes());
        let dtype = self.dtype();
        self.queue(op, None, false, move |target, _| {
            target.edit_on_host(|bytes| {
                with_element!(dtype, E => {
                    let elements = bytemuck::cast_slice_mut(bytes);
                    elements.fill_with(|| E::narrow(Number::from_f64(draw(&mut rng))));
                })
            })
        })
    }
}
