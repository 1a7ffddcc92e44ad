//! Finds the back end of a [`Context`], and opens it on first use.

use std::sync::LazyLock;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::Device;
use super::cpu::Cpu;
use super::gpu::GpuDevice;
use crate::Result;
use crate::context::Context;
use crate::storage::Storage;

impl Context {
    /// The back end of this context. A GPU is opened on first use, and stays open.
    #[doc(hidden)]
    pub fn device(self) -> Result<&'static dyn Device> {
        static CPU: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Storage::host().clone()));
        static PINNED: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Storage::pinned().clone()));
        Ok(match self {
            Self::Cpu => &*CPU,
            Self::Pinned => &*PINNED,
            Self::Cuda(_) | Self::OpenCl(_) => GpuDevice::open(self)?,
        })
    }

    /// The pool from which this context's arrays take their memory.
    pub fn storage(self) -> Result<&'static Storage> {
        Ok(self.device()?.storage())
    }

    /// Restarts this context's random numbers. Each process starts from seed 0, and a seed gives
    /// the same numbers on every context.
    pub fn seed(self, seed: u64) -> Result<()> {
        *self.device()?.generator().lock() = ChaCha8Rng::seed_from_u64(seed);
        Ok(())
    }
}
