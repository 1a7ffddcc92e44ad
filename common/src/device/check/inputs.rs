//! Seeded random inputs for the checks.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Result;
use crate::device::Device;
use crate::dtype::{DType, Element, Number, with_element};
use crate::storage::Block;

pub(super) struct Inputs<'a> {
    device: &'a dyn Device,
    dtype: DType,
    rng: ChaCha8Rng,
}

impl<'a> Inputs<'a> {
    pub(super) fn new(device: &'a dyn Device, dtype: DType) -> Self {
        Self { device, dtype, rng: ChaCha8Rng::seed_from_u64(1) }
    }

    /// Returns finite numbers of many magnitudes, including subnormals and zeros of both signs.
    pub(super) fn finite(&mut self, length: usize) -> Vec<u8> {
        let dtype = self.dtype;
        let rng = &mut self.rng;
        let mut number = || match rng.random_range(0..32) {
            0 => 0.0,
            1 => -0.0,
            2 => 1e-40,
            size => rng.random_range(-1.0..1.0) * f64::from(1 << (size / 4)),
        };
        encode(dtype, (0..length).map(|_| number()))
    }

    /// Returns the edge cases of every type, followed by elements that alternate between arbitrary
    /// bits and finite numbers.
    pub(super) fn arbitrary(&mut self, length: usize) -> Vec<u8> {
        let edges =
            [0.0, 1.0, 0.5, 2.5, 65_520.0, 2_f64.powi(31), 2_f64.powi(63), f64::INFINITY, f64::NAN];
        let mut bytes = encode(self.dtype, edges.into_iter().flat_map(|edge| [edge, -edge]));
        let mut rest = self.finite(length);
        for element in rest.chunks_mut(self.dtype.size()).step_by(2) {
            self.rng.fill(element);
        }
        bytes.extend(rest);
        bytes.truncate(length * self.dtype.size());
        bytes
    }

    pub(super) fn finite_block(&mut self, length: usize) -> Result<Block> {
        self.device.storage().copy_of(&self.finite(length)[..])
    }

    pub(super) fn arbitrary_block(&mut self, length: usize) -> Result<Block> {
        self.device.storage().copy_of(&self.arbitrary(length)[..])
    }
}

/// Converts numbers to the bytes of elements of `dtype`.
pub(super) fn encode(dtype: DType, numbers: impl IntoIterator<Item = f64>) -> Vec<u8> {
    with_element!(dtype, E => {
        let elements = numbers.into_iter().map(|number| E::narrow(Number::from_f64(number)));
        bytemuck::cast_slice(&elements.collect::<Vec<_>>()).to_vec()
    })
}
