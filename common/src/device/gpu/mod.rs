//! The GPU back end, which is the same for CUDA and OpenCL.
//!
//! `records` describes each item of work as a record, and `launch` packs records into the tables
//! that kernels read. The launches are then queued through [`crate::gpu`].

mod launch;
mod records;
mod staging;

use parking_lot::{Mutex, RwLock};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::launch::Launches;
use self::staging::Staging;
use super::{Cast, Context, Device, Map, Sum, Transfer, Update};
use crate::Result;
use crate::dtype::{DType, Element};
use crate::gpu::{self, Gpu};
use crate::storage::{Span, Storage};

/// The memory that new keys must leave free, for the rounds of existing keys and for the driver.
const HEADROOM_BYTES: u64 = 512 << 20;

/// The back end of one open GPU.
pub(super) struct GpuDevice {
    gpu: &'static Gpu,
    storage: Storage,
    generator: Mutex<ChaCha8Rng>,
}

impl GpuDevice {
    /// Returns the back end of `context`, and opens its GPU on first use.
    pub(super) fn open(context: Context) -> Result<&'static Self> {
        Gpu::open(context).map(Self::of)
    }

    /// Stops using a device that has failed its check, and releases it for other processes. If the
    /// context is used again later, the device is opened anew.
    pub(super) fn close(context: Context) {
        gpu::close(context, |gpu| {
            Self::of(gpu).storage.release_all();
            Storage::pinned().release_all();
        });
    }

    /// Returns the back end of `gpu`, and creates it on first use. Like the GPU, it is leaked.
    fn of(gpu: &'static Gpu) -> &'static Self {
        static DEVICES: RwLock<Vec<&'static GpuDevice>> = RwLock::new(Vec::new());
        // A context that was closed and opened again has a new `Gpu`, and so gets a new pool.
        let find = |devices: &[&'static Self]| {
            devices.iter().copied().find(|device| std::ptr::eq(device.gpu, gpu))
        };
        if let Some(device) = find(&DEVICES.read()) {
            return device;
        }
        let mut devices = DEVICES.write();
        if let Some(device) = find(&devices) {
            return device;
        }
        let device = Box::leak(Box::new(Self {
            gpu,
            storage: Storage::new(gpu.context()),
            generator: Mutex::new(ChaCha8Rng::seed_from_u64(0)),
        }));
        devices.push(device);
        device
    }
}

impl Device for GpuDevice {
    fn name(&self) -> &str {
        self.gpu.name()
    }

    fn storage(&self) -> &Storage {
        &self.storage
    }

    fn generator(&self) -> &Mutex<ChaCha8Rng> {
        &self.generator
    }

    fn is_nearly_full(&self) -> Result<bool> {
        let is_low = || {
            let (free, all) = self.gpu.memory()?;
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
        let (staging, transfer) = Staging::upload(&self.storage, sums)?;
        let terms = staging.terms(sums);
        let longest = terms.iter().map(Vec::len).max().unwrap_or(0);
        let mut launches = Launches::new(self.gpu);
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
        let mut launches = Launches::new(self.gpu);
        for (index, &(dtype, block)) in blocks.iter().enumerate() {
            launches.norm(dtype, block, element::<f64>(norms.span(), index))?;
        }
        launches.submit()?;
        fetch(norms.span())
    }

    fn update(&self, updates: &mut [Update<'_>]) -> Result<()> {
        let mut launches = Launches::new(self.gpu);
        for update in updates.iter() {
            launches.update(update)?;
        }
        launches.submit()
    }

    fn cast(&self, casts: &mut [Cast<'_>]) -> Result<()> {
        let mut launches = Launches::new(self.gpu);
        for cast in casts.iter() {
            launches.cast(cast)?;
        }
        launches.submit()
    }

    fn map(&self, map: Map<'_>) -> Result<()> {
        let mut launches = Launches::new(self.gpu);
        launches.map(&map)?;
        launches.submit()
    }
}

fn element<E>(span: Span<'_>, index: usize) -> Span<'_> {
    span.slice(index * size_of::<E>()..(index + 1) * size_of::<E>())
}

/// Waits for a kernel's results, and copies them to the host.
fn fetch<E: Element>(results: Span<'_>) -> Result<Vec<E>> {
    Ok(Context::Pinned.storage()?.copy_of(results)?.elements()?.to_vec())
}
