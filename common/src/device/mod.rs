//! The back ends, and the few kernels that each must provide.

pub mod bench;
pub mod check;
mod choice;
mod cpu;
mod gpu;
mod open;
mod transfer;
mod work;

use parking_lot::Mutex;
use rand_chacha::ChaCha8Rng;

pub use self::choice::{Choice, Chosen};
pub use self::cpu::{squared_norm, update_rows};
pub use self::transfer::Transfer;
pub use self::work::{Cast, Formula, Map, RowSource, Sum, Term, Update};
use crate::Result;
pub use crate::context::Context;
use crate::dtype::DType;
pub use crate::gpu::Backend;
pub use crate::simd::{magnitude, with_widest_vectors};
use crate::storage::{Span, Storage};

/// A back end. Every back end must give the same bits for the same inputs. That rules out fused
/// multiply-add, approximate square roots, and sums whose order depends on the hardware.
///
/// Kernels take lists of items, because on a GPU many buckets must share a launch. On a GPU a call
/// may return before its kernel has run, and later work on the same blocks then waits for the
/// kernel. All buffers of one item are on this device and hold the same number of elements.
pub trait Device: Send + Sync {
    /// The name of the hardware.
    fn name(&self) -> &str;

    /// The device's memory pool.
    fn storage(&self) -> &Storage;

    /// The device's random number generator.
    fn generator(&self) -> &Mutex<ChaCha8Rng>;

    /// Whether the memory that is left must be kept for the rounds of existing keys.
    fn is_nearly_full(&self) -> Result<bool> {
        Ok(false)
    }

    /// Computes each sum. The caller may free the terms as soon as this returns, although a copy of
    /// them may still be on its way to the device.
    fn sum(&self, sums: &mut [Sum<'_>]) -> Result<Transfer>;

    /// Returns the sum of squares of each block, which holds f32 or f64.
    fn squared_norms(&self, blocks: &[(DType, Span<'_>)]) -> Result<Vec<f64>>;

    /// Takes one optimizer step for each item. This allocates no memory, so it fails only if the
    /// device does.
    fn update(&self, updates: &mut [Update<'_>]) -> Result<()>;

    /// Converts elements from one type to another.
    fn cast(&self, casts: &mut [Cast<'_>]) -> Result<()>;

    /// Does elementwise arithmetic.
    fn map(&self, map: Map<'_>) -> Result<()>;

    /// Which device this is.
    fn context(&self) -> Context {
        self.storage().context()
    }
}
