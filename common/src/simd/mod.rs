//! Runs plain loops with the widest vector instructions that the processor has.

mod magnitude;

use pulp::{Arch, Simd, WithSimd};

pub use self::magnitude::magnitude;
use crate::dtype::Element;

/// Runs `kernel` with the instruction set of `arch`. Only code that is inlined into `kernel` is
/// compiled for that instruction set.
#[inline(always)]
pub(crate) fn dispatch<T>(arch: Arch, kernel: impl FnOnce() -> T) -> T {
    struct Kernel<F>(F);
    impl<T, F: FnOnce() -> T> WithSimd for Kernel<F> {
        type Output = T;
        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) -> T {
            (self.0)()
        }
    }
    arch.dispatch(Kernel(kernel))
}

/// Evaluates an expression through [`dispatch`], in a closure that is always inlined.
macro_rules! vectorized {
    ($arch:expr, $kernel:expr) => {
        $crate::simd::dispatch(
            $arch,
            #[inline(always)]
            || $kernel,
        )
    };
}

pub(crate) use vectorized;

/// Runs `kernel` with the widest vectors that this processor has. Only inlined code benefits, so
/// the closure and everything that it calls must be `#[inline(always)]`.
#[doc(hidden)]
#[inline(always)]
pub fn with_widest_vectors<T>(kernel: impl FnOnce() -> T) -> T {
    dispatch(Arch::new(), kernel)
}

/// Reads elements from bytes of any alignment, and widens them.
#[inline(always)]
pub(crate) fn unaligned<E: Element>(bytes: &[u8]) -> impl Iterator<Item = E::Wide> {
    bytes.chunks_exact(size_of::<E>()).map(|bytes| bytemuck::pod_read_unaligned::<E>(bytes).widen())
}
