//! Access to GPUs: their drivers, their memory, and the order of work on them.
//!
//! Only the modules `cuda` and `opencl` know which kind of GPU is in use. `submit` queues launches
//! and copies on the three `streams`, through a `driver`. Memory pools and the GPU back end are
//! built on top of this module.

mod cuda;
pub(crate) mod driver;
mod libcuda;
mod memory;
mod opencl;
mod streams;
mod submit;

use parking_lot::{Mutex, RwLock};

use self::driver::{Driver, DriverResult};
pub use self::memory::Region;
pub(crate) use self::memory::{Allocation, PinnedMemory};
use self::streams::Streams;
pub(crate) use self::submit::{PendingTransfers, copy_within, download, upload, zero};
use crate::context::Context;
use crate::{Error, Result};

/// An API through which GPUs are used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Backend {
    /// NVIDIA's CUDA driver.
    #[strum(serialize = "CUDA")]
    Cuda,
    /// Any OpenCL driver.
    #[strum(serialize = "OpenCL")]
    OpenCl,
}

/// The GPUs that this process has opened.
static OPEN: RwLock<Vec<&'static Gpu>> = RwLock::new(Vec::new());

/// An open GPU.
pub(crate) struct Gpu {
    context: Context,
    driver: &'static dyn Driver,
    streams: Streams,
}

/// Returns the number of devices of `backend`. Having none is an error.
pub(crate) fn count(backend: Backend) -> DriverResult<u32> {
    match backend {
        Backend::Cuda => cuda::count(),
        Backend::OpenCl => opencl::count(),
    }
}

/// Waits for all work that is queued on any device.
pub(crate) fn wait_for_all() -> Result<()> {
    open_gpus().try_for_each(|gpu| gpu.check(gpu.streams.wait_for_all()))
}

/// Stops using the GPU of `context`, if it is open, and gives it back to the system. Before that,
/// `free_memory` must free the unused memory that came from the GPU.
pub(crate) fn close(context: Context, free_memory: impl FnOnce(&'static Gpu)) {
    let Some(gpu) = open_gpus().find(|gpu| gpu.context() == context) else { return };
    OPEN.write().retain(|gpu| gpu.context() != context);
    free_memory(gpu);
    gpu.driver.close();
}

fn open_gpus() -> impl Iterator<Item = &'static Gpu> {
    OPEN.read().clone().into_iter()
}

impl Gpu {
    /// Returns the GPU of `context`, and opens it on first use.
    pub(crate) fn open(context: Context) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let find = || OPEN.read().iter().copied().find(|gpu| gpu.context() == context);
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        let _one_at_a_time = OPENING.lock();
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        let unusable = |reason| Error::Device { context, reason };
        // The driver and the GPU are leaked, because arrays may live until the process ends. The
        // system then cleans up.
        let driver = &*Box::leak(open_driver(context).map_err(unusable)?);
        let gpu = Box::leak(Box::new(Self {
            context,
            driver,
            streams: Streams::new(driver).inspect_err(|_| driver.close()).map_err(unusable)?,
        }));
        OPEN.write().push(gpu);
        Ok(gpu)
    }

    /// The device through which this process pins memory.
    pub(crate) fn first_open() -> Option<&'static Self> {
        open_gpus().next()
    }

    /// Which device this is.
    pub(crate) fn context(&self) -> Context {
        self.context
    }

    /// The name of the hardware.
    pub(crate) fn name(&self) -> &str {
        self.driver.name()
    }

    /// Returns the free bytes and the total bytes of the device's memory.
    pub(crate) fn memory(&self) -> Result<(u64, u64)> {
        self.check(self.driver.memory())
    }

    /// Turns a driver's failure into an error that names this device.
    fn check<T>(&self, result: DriverResult<T>) -> Result<T> {
        result.map_err(|reason| Error::Device { context: self.context(), reason })
    }
}

fn open_driver(context: Context) -> DriverResult<Box<dyn Driver>> {
    let (backend, index) = match context {
        Context::Cuda(index) => (Backend::Cuda, index),
        Context::OpenCl(index) => (Backend::OpenCl, index),
        Context::Cpu | Context::Pinned => return Err("it is no GPU".into()),
    };
    match (backend, count(backend)?) {
        (_, count) if index >= count => {
            Err(format!("this machine has {count} of that kind, counted from 0"))
        }
        (Backend::Cuda, _) => Ok(Box::new(cuda::Cuda::open(index)?)),
        (Backend::OpenCl, _) => Ok(Box::new(opencl::OpenCl::open(index)?)),
    }
}
