//! The GPU back end. Only the modules `cuda` and `opencl` know which kind of GPU is in use.
//!
//! `records` describes each item of work as a record, and `launch` packs records into the tables
//! that kernels read. `submit` queues launches and copies on the three `streams`, through a
//! `driver`.

mod cuda;
mod driver;
mod launch;
mod libcuda;
mod memory;
mod opencl;
mod records;
mod staging;
mod streams;
mod submit;

use parking_lot::{Mutex, RwLock};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::driver::{Driver, DriverResult};
use self::launch::Launches;
pub use self::memory::Region;
pub(crate) use self::memory::{Allocation, PinnedMemory};
use self::staging::Staging;
use self::streams::Streams;
pub use self::submit::Transfer;
pub(crate) use self::submit::{copy_within, download, upload, zero};
use super::{Backend, Cast, Context, Device, Map, Sum, Update};
use crate::dtype::{DType, Element};
use crate::storage::{Span, Storage};
use crate::{Error, Result};

/// The GPUs that this process has opened.
static OPEN: RwLock<Vec<&'static Gpu>> = RwLock::new(Vec::new());

/// The memory that new keys must leave free, for the rounds of existing keys and for the driver.
const HEADROOM_BYTES: u64 = 512 << 20;

/// An open GPU.
pub(crate) struct Gpu {
    driver: &'static dyn Driver,
    streams: Streams,
    storage: Storage,
    generator: Mutex<ChaCha8Rng>,
}

/// Returns the number of devices of `backend`. Having none is an error.
pub(super) fn count(backend: Backend) -> DriverResult<u32> {
    match backend {
        Backend::Cuda => cuda::count(),
        Backend::OpenCl => opencl::count(),
    }
}

/// Waits for all work that is queued on any device.
pub(crate) fn wait_for_all() -> Result<()> {
    open_gpus().try_for_each(|gpu| gpu.check(gpu.streams.wait_for_all()))
}

/// Stops using a device that has failed its check, and releases it for other processes. If the
/// context is used again later, the device is opened anew.
pub(super) fn close(context: Context) {
    let Some(gpu) = open_gpus().find(|gpu| gpu.context() == context) else { return };
    OPEN.write().retain(|gpu| gpu.context() != context);
    gpu.storage.release_all();
    if let Ok(pinned) = Context::Pinned.storage() {
        pinned.release_all();
    }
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
            driver,
            streams: Streams::new(driver).inspect_err(|_| driver.close()).map_err(unusable)?,
            storage: Storage::new(context),
            generator: Mutex::new(ChaCha8Rng::seed_from_u64(0)),
        }));
        OPEN.write().push(gpu);
        Ok(gpu)
    }

    /// The device through which this process pins memory.
    pub(crate) fn first_open() -> Option<&'static Self> {
        open_gpus().next()
    }

    /// Turns a driver's failure into an error that names this device.
    fn check<T>(&self, result: DriverResult<T>) -> Result<T> {
        result.map_err(|reason| Error::Device { context: self.context(), reason })
    }
}

impl Device for Gpu {
    fn name(&self) -> &str {
        self.driver.name()
    }

    fn storage(&self) -> &Storage {
        &self.storage
    }

    fn generator(&self) -> &Mutex<ChaCha8Rng> {
        &self.generator
    }

    fn is_nearly_full(&self) -> Result<bool> {
        let is_low = || {
            let (free, all) = self.check(self.driver.memory())?;
            Ok(free < HEADROOM_BYTES.min(all / 4))
        };
        if !is_low()? {
            return Ok(false);
        }
        self.storage.release_all();
        is_low()
    }

    fn sum(&self, sums: &mut [Sum<'_>]) -> Result<Transfer> {
        if sums.is_empty() {
            return Ok(Transfer::default());
        }
        let (staging, transfer) = Staging::upload(self, sums)?;
        let terms = staging.terms(sums);
        let longest = terms.iter().map(Vec::len).max().unwrap_or(0);
        let mut launches = Launches::new(self);
        for pass in 0..longest.div_ceil(records::TERMS_PER_PASS).max(1) {
            for (sum, terms) in sums.iter().zip(&terms) {
                launches.sum(sum, terms, pass)?;
            }
        }
        launches.submit()?;
        Ok(transfer)
    }

    fn squared_norms(&self, blocks: &[(DType, Span<'_>)]) -> Result<Vec<f64>> {
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        // The results start as zeros, because empty blocks get no launch.
        let norms = self.storage.zeroed(blocks.len() * size_of::<f64>())?;
        let mut launches = Launches::new(self);
        for (index, &(dtype, block)) in blocks.iter().enumerate() {
            launches.norm(dtype, block, element::<f64>(norms.span(), index))?;
        }
        launches.submit()?;
        fetch(norms.span())
    }

    fn update(&self, updates: &mut [Update<'_>]) -> Result<()> {
        let mut launches = Launches::new(self);
        for update in updates.iter() {
            launches.update(update)?;
        }
        launches.submit()
    }

    fn cast(&self, casts: &mut [Cast<'_>]) -> Result<()> {
        let mut launches = Launches::new(self);
        for cast in casts.iter() {
            launches.cast(cast)?;
        }
        launches.submit()
    }

    fn map(&self, map: Map<'_>) -> Result<()> {
        let mut launches = Launches::new(self);
        launches.map(&map)?;
        launches.submit()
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

fn element<E>(span: Span<'_>, index: usize) -> Span<'_> {
    span.slice(index * size_of::<E>()..(index + 1) * size_of::<E>())
}

/// Waits for a kernel's results, and copies them to the host.
fn fetch<E: Element>(results: Span<'_>) -> Result<Vec<E>> {
    Ok(Context::Pinned.storage()?.copy_of(results)?.elements()?.to_vec())
}
