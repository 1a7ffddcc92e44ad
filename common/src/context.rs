//! The names of devices.

use std::fmt;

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
    /// Whether the CPU can read this context's memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Cpu | Self::Pinned)
    }

    /// Whether a kernel on either context can use the other's memory.
    #[doc(hidden)]
    pub fn shares_memory_with(self, other: Self) -> bool {
        self == other || (self.is_host() && other.is_host())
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
