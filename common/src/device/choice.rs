//! From `GRADMILL_DEVICE` to a device.

use std::fmt;
use std::str::FromStr;

use super::{Context, Device, check, gpu};
use crate::{Error, Result};

/// A way to reach GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Backend {
    Cuda,
    OpenCl,
}

impl Backend {
    /// Its devices on this machine. Having none is an error that says why.
    pub fn contexts(self) -> Result<Vec<Context>> {
        let context = match self {
            Self::Cuda => Context::Cuda,
            Self::OpenCl => Context::OpenCl,
        };
        let count =
            gpu::count(self).map_err(|reason| Error::Backend { name: self.name(), reason })?;
        Ok((0..count).map(context).collect())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA",
            Self::OpenCl => "OpenCL",
        }
    }

    /// The servers of one host have consecutive ranks, so this spreads them over its devices.
    fn device_for(self, rank: u32) -> Result<&'static dyn Device> {
        let contexts = self.contexts()?;
        contexts[rank as usize % contexts.len()].device()
    }
}

/// What a user asks for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Choice {
    /// A CUDA device if it passes a self-check, and otherwise the CPU.
    #[default]
    Auto,
    /// One of this back end's devices.
    Any(Backend),
    /// This one.
    Exactly(Context),
}

/// An open device. It displays as the line for the log.
pub struct Chosen {
    #[allow(missing_docs)]
    pub device: &'static dyn Device,
    /// Why `auto` did not take a GPU.
    pub passed_over: Option<Error>,
}

impl Choice {
    /// Opens the device for the server of this rank.
    pub fn open(self, rank: u32) -> Result<Chosen> {
        let (device, passed_over) = match self {
            Self::Exactly(context) => (context.device()?, None),
            Self::Any(backend) => (backend.device_for(rank)?, None),
            Self::Auto => {
                let checked = |device: &'static dyn Device| {
                    check::quickly(device)
                        .inspect_err(|_| gpu::shun(device.context()))
                        .map(|()| device)
                };
                match Backend::Cuda.device_for(rank).and_then(checked) {
                    Ok(device) => (device, None),
                    Err(reason) => (Context::Cpu.device()?, Some(reason)),
                }
            }
        };
        Ok(Chosen { device, passed_over })
    }
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase();
        match (text.as_str(), text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("cuda", _) => Ok(Self::Any(Backend::Cuda)),
            ("opencl", _) => Ok(Self::Any(Backend::OpenCl)),
            (_, Ok(context)) if context != Context::Pinned => Ok(Self::Exactly(context)),
            _ => Err("auto, cpu, cuda, cuda:N, opencl or opencl:N"),
        }
    }
}

impl fmt::Display for Chosen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "using {} ({})", self.device.context(), self.device.name())?;
        self.passed_over.iter().try_for_each(|reason| write!(f, ", because {reason}"))
    }
}
