//! The CPU back end.
//!
//! Each kernel is one plain loop. pulp compiles the loop for every instruction set of the
//! architecture (AVX-512, AVX2 or NEON, and the baseline) and picks one at run time. Rust neither
//! reorders nor fuses floating-point operations, so all these builds give the same bits. A kernel
//! uses one thread, because a server already spreads its buckets over the cores.

mod map;
mod sum;
#[cfg(test)]
mod tests;
mod update;

use parking_lot::Mutex;
use pulp::Arch;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Cast, Context, Device, Map, RowSource, Sum, Transfer, Update};
use crate::Result;
use crate::dtype::{DType, with_element};
use crate::optim::UpdateScalars;
use crate::simd::vectorized;
use crate::storage::{Span, Storage};

pub(super) struct Cpu {
    arch: Arch,
    storage: Storage,
    generator: Mutex<ChaCha8Rng>,
}

impl Cpu {
    pub(super) fn new(storage: Storage) -> Self {
        let generator = Mutex::new(ChaCha8Rng::seed_from_u64(0));
        Self { arch: Arch::new(), storage, generator }
    }

    /// Returns a back end that uses only the architecture's baseline instruction set. It is the
    /// reference with which all other back ends are compared.
    pub(super) fn baseline() -> Self {
        Self { arch: Arch::Scalar, ..Self::new(Storage::new(Context::Cpu)) }
    }
}

/// Takes one optimizer step, in place, on rows of f32 or f64 that are scattered in host memory.
pub fn update_rows(scalars: UpdateScalars, dtype: DType, rows: &mut dyn RowSource) -> Result<()> {
    match dtype {
        DType::F64 => vectorized!(Arch::new(), update::update::<f64>(scalars, rows)),
        _ => vectorized!(Arch::new(), update::update::<f32>(scalars, rows)),
    }
}

/// Returns the sum of the squares of `values`, which are aligned f32 or f64 in host memory.
pub fn squared_norm(dtype: DType, values: &[u8]) -> f64 {
    squared_norm_with(Arch::new(), dtype, values)
}

fn squared_norm_with(arch: Arch, dtype: DType, values: &[u8]) -> f64 {
    match dtype {
        _ if values.is_empty() => 0.0,
        DType::F64 => vectorized!(arch, sum::squared_norm::<f64>(bytemuck::cast_slice(values))),
        _ => vectorized!(arch, sum::squared_norm::<f32>(bytemuck::cast_slice(values))),
    }
}

impl Device for Cpu {
    fn name(&self) -> &str {
        match self.arch {
            #[cfg(target_arch = "x86_64")]
            Arch::V4(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Arch::V3(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Arch::Neon(_) => "NEON",
            _ => std::env::consts::ARCH,
        }
    }

    fn storage(&self) -> &Storage {
        &self.storage
    }

    fn generator(&self) -> &Mutex<ChaCha8Rng> {
        &self.generator
    }

    fn sum(&self, sums: &mut [Sum<'_>]) -> Result<Transfer> {
        for sum in sums {
            with_element!(sum.dtype, E => vectorized!(self.arch, sum::sum::<E>(sum)))?;
        }
        Ok(Transfer::default())
    }

    fn squared_norms(&self, blocks: &[(DType, Span<'_>)]) -> Result<Vec<f64>> {
        let norm = |&(dtype, block): &(DType, Span<'_>)| {
            Ok(squared_norm_with(self.arch, dtype, block.on_host()?))
        };
        blocks.iter().map(norm).collect()
    }

    fn update(&self, updates: &mut [Update<'_>]) -> Result<()> {
        for update in updates {
            match update.dtype {
                DType::F64 => {
                    vectorized!(self.arch, update::update::<f64>(update.scalars, update))?
                }
                _ => vectorized!(self.arch, update::update::<f32>(update.scalars, update))?,
            }
        }
        Ok(())
    }

    fn cast(&self, casts: &mut [Cast<'_>]) -> Result<()> {
        for Cast { source, from, target, to } in casts {
            let source = source.on_host()?;
            let target = target.reborrow().on_host()?;
            with_element!(from, S => with_element!(to, T => {
                vectorized!(self.arch, map::cast::<S, T>(source, target))
            }));
        }
        Ok(())
    }

    fn map(&self, Map { formula, dtype, target, other, scalar }: Map<'_>) -> Result<()> {
        let target = target.on_host()?;
        let other = other.map(|other| other.on_host()).transpose()?;
        with_element!(dtype, E => map::map::<E>(formula, target, other, scalar));
        Ok(())
    }
}
