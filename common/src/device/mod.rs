//! Where memory lives, and the few kernels that a back end must provide.

mod cpu;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use bytes::Bytes;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::cpu::Cpu;
use crate::dtype::DType;
use crate::optim::Step;
use crate::storage::{Block, Storage};
use crate::{Error, Result};

/// A place for memory and computation. Parses from `cpu`, `pinned`, `cuda:N` and `opencl:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Context {
    /// Host memory.
    #[default]
    Cpu,
    /// Host memory for transfers to a GPU. Without one it is ordinary memory in a pool of its own.
    Pinned,
    /// The CUDA device of this index.
    Cuda(u32),
    /// The OpenCL device of this index.
    OpenCl(u32),
}

impl Context {
    /// The back end of this context.
    #[doc(hidden)]
    pub fn device(self) -> Result<&'static dyn Device> {
        static CPU: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Context::Cpu));
        static PINNED: LazyLock<Cpu> = LazyLock::new(|| Cpu::new(Context::Pinned));
        match self {
            Self::Cpu => Ok(&*CPU),
            Self::Pinned => Ok(&*PINNED),
            Self::Cuda(_) | Self::OpenCl(_) => Err(Error::Device {
                context: self,
                reason: "this version of gradmill has no GPU back end; use cpu".into(),
            }),
        }
    }

    /// The pool from which this context's arrays take their memory.
    pub fn storage(self) -> Result<&'static Storage> {
        Ok(self.device()?.storage())
    }

    /// Restarts this context's random numbers. Each process starts from seed 0.
    pub fn seed(self, seed: u64) -> Result<()> {
        *self.device()?.generator().lock() = ChaCha8Rng::seed_from_u64(seed);
        Ok(())
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Pinned => f.write_str("pinned"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::OpenCl(index) => write!(f, "opencl:{index}"),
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

/// One addend of a sum, as it came off the wire: its bytes may have any alignment.
#[derive(Debug, Clone)]
pub struct Term {
    /// The elements.
    pub bytes: Bytes,
    /// Their factor.
    pub weight: f64,
}

/// A pass of summation.
#[derive(Debug, Clone, Copy)]
pub struct Sum<'a> {
    /// The type of the terms. The total has its [`DType::wide`].
    pub dtype: DType,
    /// Added one after the other, so their order decides the bits.
    pub terms: &'a [Term],
    /// Whether to go on from what the total holds, rather than overwrite it.
    pub resume: bool,
    /// What to divide the total by at the end.
    pub divisor: Option<f64>,
}

/// A back end. The same inputs must give the same bits on every one: so no fused multiply-add,
/// no approximate square root, and no sum in an order that depends on the hardware.
///
/// Callers have checked that all buffers of one call hold the same number of elements.
pub trait Device: Send + Sync {
    /// Which device this is.
    fn context(&self) -> Context;

    /// Its memory.
    fn storage(&self) -> &Storage;

    /// Its source of random numbers.
    fn generator(&self) -> &Mutex<ChaCha8Rng>;

    /// Adds terms into `total`, and returns whether all of the result is finite.
    fn sum(&self, sum: Sum<'_>, total: &mut Block) -> bool;

    /// The sum of squares of `values`, which are f32 or f64.
    fn squared_norm(&self, dtype: DType, values: &Block) -> f64;

    /// Takes one optimizer step in f32 or f64. `fresh` holds the gradient and receives the new
    /// weights, so `weights` stays as it is for those to whom it is lent. `state` has
    /// [`Step::state_slots`] blocks.
    fn update(
        &self,
        step: &Step,
        dtype: DType,
        weights: &Block,
        fresh: &mut Block,
        state: &mut [Block],
    );

    /// Converts elements from one type to another. `source` may have any alignment.
    fn cast(&self, source: &[u8], from: DType, target: &mut [u8], to: DType);
}
