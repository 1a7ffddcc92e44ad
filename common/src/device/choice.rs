//! Picks a device according to `GRADMILL_DEVICE`.

use std::fmt;
use std::str::FromStr;

use super::gpu::GpuDevice;
use super::{Context, Device, check};
use crate::gpu::{self, Backend};
use crate::{Error, Result};

impl Backend {
    /// Lists this back end's devices on this machine. If there are none, the error says why.
    pub fn contexts(self) -> Result<Vec<Context>> {
        let context = match self {
            Self::Cuda => Context::Cuda,
            Self::OpenCl => Context::OpenCl,
        };
        let count =
            gpu::count(self).map_err(|reason| Error::Backend { name: self.into(), reason })?;
        Ok((0..count).map(context).collect())
    }

    /// Picks a device for the server of `rank`, skipping the first `reserved` devices. The servers
    /// of one host have consecutive ranks, so this spreads them over the host's devices.
    fn context_for(self, rank: u32, reserved: usize) -> Result<Context> {
        match self.contexts()?.get(reserved..) {
            None | Some([]) => {
                let reason =
                    "this host's workers need all of its GPUs (GRADMILL_RESERVED_GPUS)".into();
                Err(Error::Backend { name: self.into(), reason })
            }
            Some(free) => Ok(free[rank as usize % free.len()]),
        }
    }
}

/// The device that a user asks for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Choice {
    /// A CUDA device that is not reserved and passes a self-check, and otherwise the CPU.
    #[default]
    Auto,
    /// One of this back end's devices.
    Any(Backend),
    /// Exactly this device.
    Exactly(Context),
}

/// The device that a [`Choice`] has opened. It displays as a line for the log.
pub struct Chosen {
    /// The open device.
    pub device: &'static dyn Device,
    /// Why `auto` did not take a GPU.
    pub fallback_reason: Option<Error>,
}

impl Choice {
    /// Opens the device for the server of this rank. `auto` leaves the first `reserved` GPUs alone.
    pub fn open(self, rank: u32, reserved: usize) -> Result<Chosen> {
        let (device, fallback_reason) = match self {
            Self::Exactly(context) => (context.device()?, None),
            Self::Any(backend) => (backend.context_for(rank, 0)?.device()?, None),
            Self::Auto => match Backend::Cuda.context_for(rank, reserved).and_then(open_checked) {
                Ok(device) => (device, None),
                Err(reason) => (Context::Cpu.device()?, Some(reason)),
            },
        };
        Ok(Chosen { device, fallback_reason })
    }
}

/// Opens a GPU and runs a quick self-check. A GPU that fails the check is closed again.
fn open_checked(context: Context) -> Result<&'static dyn Device> {
    let device = context.device()?;
    check::run_essential(device).inspect_err(|_| GpuDevice::close(context))?;
    Ok(device)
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
        if let Some(reason) = &self.fallback_reason {
            write!(f, ", because {reason}")?;
        }
        Ok(())
    }
}
