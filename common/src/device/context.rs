//! The names of devices.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::Device;
use super::cpu::Cpu;
use super::gpu::Gpu;
use crate::storage::Storage;
use crate::{Error, Result};

/// A place for memory and computation. Parses from `cpu`, `pinned`, `cuda:N` and `opencl:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Context {
    /// Host memory.
    #[default]
    Cpu,
    /// Page-locked host memory, which a GPU copies faster. Until the process has opened a GPU, this
    /// is ordinary memory in a separate pool.
    Pinned,
    /// The CUDA device of this index.
    Cuda(u32),
    /// The OpenCL device of this index.
    OpenCl(u32),
}

impl Context {
    /// The back end of this context. A GPU is opened on first use, and stays open.
    #[doc(hidden)]
    pub fn device(self) -> Result<&'static dyn Device> {
        static CPU: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Context::Cpu));
        static PINNED: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Context::Pinned));
        Ok(match self {
            Self::Cpu => &*CPU,
            Self::Pinned => &*PINNED,
            Self::Cuda(_) | Self::OpenCl(_) => Gpu::open(self)?,
        })
    }

    /// Whether the CPU can read this context's memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Cpu | Self::Pinned)
    }

    /// Whether a kernel on either context can use the other's memory.
    #[doc(hidden)]
    pub fn shares_memory_with(self, other: Self) -> bool {
        self == other || (self.is_host() && other.is_host())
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

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Pinned => f.pad("pinned"),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
            Self::OpenCl(index) => f.pad(&format!("opencl:{index}")),
        }
    }
}

impl FromStr for Context {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let context = match text.split_once(':') {
            None if text == "cpu" => Some(Self::Cpu),
            None if text == "pinned" => Some(Self::Pinned),
            Some(("cuda", index)) => index.parse().ok().map(Self::Cuda),
            Some(("opencl", index)) => index.parse().ok().map(Self::OpenCl),
            _ => None,
        };
        context.ok_or_else(|| {
            Error::Invalid(format!("unknown device {text:?}; use cpu, pinned, cuda:N or opencl:N"))
        })
    }
}
