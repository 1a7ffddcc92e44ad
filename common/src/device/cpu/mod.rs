//! The CPU back end.
//!
//! Each kernel is one plain loop. pulp compiles it for every instruction set of the architecture
//! (AVX-512, AVX2 or NEON, and the baseline) and picks one at run time. Rust neither reorders nor
//! fuses floating-point operations, so all of them give the same bits. A kernel uses one thread:
//! the engine spreads the slices over the cores.

mod sum;
#[cfg(test)]
mod tests;
mod update;

use parking_lot::Mutex;
use pulp::{Arch, Simd, WithSimd};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Context, Device, Sum};
use crate::dtype::{DType, with_element};
use crate::optim::Step;
use crate::storage::{Block, Storage};

pub(super) struct Cpu {
    context: Context,
    arch: Arch,
    storage: Storage,
    generator: Mutex<ChaCha8Rng>,
}

impl Cpu {
    pub(super) fn new(context: Context) -> Self {
        let generator = Mutex::new(ChaCha8Rng::seed_from_u64(0));
        Self { context, arch: Arch::new(), storage: Storage::new(context), generator }
    }

    /// Only code that is inlined into `kernel` is compiled for the chosen instruction set.
    #[inline(always)]
    fn vectorized<T>(&self, kernel: impl FnOnce() -> T) -> T {
        struct Kernel<F>(F);
        impl<T, F: FnOnce() -> T> WithSimd for Kernel<F> {
            type Output = T;
            #[inline(always)]
            fn with_simd<S: Simd>(self, _: S) -> T {
                (self.0)()
            }
        }
        self.arch.dispatch(Kernel(kernel))
    }
}

macro_rules! vectorized {
    ($cpu:expr, $kernel:expr) => {
        $cpu.vectorized(
            #[inline(always)]
            || $kernel,
        )
    };
}

impl Device for Cpu {
    fn context(&self) -> Context {
        self.context
    }

    fn storage(&self) -> &Storage {
        &self.storage
    }

    fn generator(&self) -> &Mutex<ChaCha8Rng> {
        &self.generator
    }

    fn sum(&self, sum: Sum<'_>, total: &mut Block) -> bool {
        with_element!(sum.dtype, E => vectorized!(self, sum::sum::<E>(sum, total.elements_mut())))
    }

    fn squared_norm(&self, dtype: DType, values: &Block) -> f64 {
        match dtype {
            DType::F64 => vectorized!(self, sum::squared_norm::<f64>(values.elements())),
            _ => vectorized!(self, sum::squared_norm::<f32>(values.elements())),
        }
    }

    fn update(
        &self,
        step: &Step,
        dtype: DType,
        weights: &Block,
        fresh: &mut Block,
        state: &mut [Block],
    ) {
        match dtype {
            DType::F64 => vectorized!(self, update::update::<f64>(step, weights, fresh, state)),
            _ => vectorized!(self, update::update::<f32>(step, weights, fresh, state)),
        }
    }

    fn cast(&self, source: &[u8], from: DType, target: &mut [u8], to: DType) {
        if from == to {
            return target.copy_from_slice(source);
        }
        with_element!(from, S => with_element!(to, T => sum::cast::<S, T>(source, target)));
    }
}
