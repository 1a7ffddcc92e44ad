//! Where memory lives, and the few kernels that a back end must provide.

pub mod bench;
pub mod check;
mod choice;
mod context;
pub(crate) mod cpu;
pub(crate) mod gpu;
mod work;

use parking_lot::Mutex;
use rand_chacha::ChaCha8Rng;

pub use self::choice::{Backend, Choice, Chosen};
pub use self::context::Context;
pub use self::cpu::{magnitude, squared_norm, update_rows, with_widest_vectors};
pub use self::gpu::Transfer;
pub use self::work::{Cast, Formula, Map, RowSource, Sum, Term, Update};
use crate::Result;
use crate::dtype::DType;
use crate::storage::{Span, Storage};

/// A back end. The same inputs must give the same bits on every one: so no fused multiply-add,
/// no approximate square root, and no sum in an order that depends on the hardware.
///
/// Kernels take lists, because on a GPU many buckets must share a launch. There they may
/// return before they have run: later work on the same blocks waits for them. All buffers of one
/// item are on this device and hold the same number of elements.
pub trait Device: Send + Sync {
    /// What the hardware calls itself.
    fn name(&self) -> &str;

    /// Its memory.
    fn storage(&self) -> &Storage;

    /// Its source of random numbers.
    fn generator(&self) -> &Mutex<ChaCha8Rng>;

    /// Whether what is left must be kept for the rounds of the keys that exist.
    fn is_nearly_full(&self) -> Result<bool> {
        Ok(false)
    }

    /// Makes each sum. The terms are free at once, though a copy of them may still be on its way.
    fn sum(&self, sums: &mut [Sum<'_>]) -> Result<Transfer>;

    /// The sum of squares of each block, which holds f32 or f64.
    fn squared_norms(&self, blocks: &[(DType, Span<'_>)]) -> Result<Vec<f64>>;

    /// Takes one optimizer step for each item. It needs no memory, so it fails only with the device.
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
