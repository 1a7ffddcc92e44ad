//! A CUDA device.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;
use strum::VariantArray;

use super::driver::{Address, Command, Driver, DriverResult, Entry, Event, GROUP_SIZE, Stream};
use super::libcuda::{self, Api, Handle, Status, output};
use crate::dtype::DType;

/// The oldest driver that accepts our PTX, in the numbering of `cuDriverGetVersion`.
const OLDEST_DRIVER: i32 = 12000;

macro_rules! ptx {
    ($($element:literal),*) => {
        [$(concat!(include_str!(concat!("kernels/ptx/", $element, ".ptx")), "\0")),*]
    };
}

/// The NUL-terminated PTX for each element type, in the order of the variants of [`DType`].
const PTX: [&str; DType::VARIANTS.len()] = ptx!("f32", "f64", "f16", "bf16", "i32", "i64");

pub(super) struct Cuda {
    name: String,
    context: PrimaryContext,
    streams: Vec<Handle>,
    /// The kernels. They are all loaded at the start, because later the device may have no room for
    /// one.
    functions: HashMap<Entry, Handle>,
    /// The number of live blocks of pinned memory. Releasing the context would free them while the
    /// host may still read them.
    pinned_blocks: AtomicUsize,
}

/// A device's primary context, which PyTorch uses too. Dropping this releases the context.
struct PrimaryContext {
    api: &'static Api,
    device: c_int,
    /// `None` once the context is released. Every call holds the lock, so no handle is used after
    /// the release.
    handle: RwLock<Option<Handle>>,
}

struct CudaEvent {
    cuda: &'static Cuda,
    handle: Handle,
}

pub(super) fn count() -> DriverResult<u32> {
    let api = Api::get()?;
    let describe = |error| api.describe(error);
    // SAFETY: the call writes one integer.
    let version =
        output(|version| unsafe { (api.cuDriverGetVersion)(version) }).map_err(describe)?;
    if version < OLDEST_DRIVER {
        return Err(format!(
            "the driver is for CUDA {}, but 12 or later is needed",
            version / 1000
        ));
    }
    // SAFETY: `cuInit` may be called at any time.
    unsafe { (api.cuInit)(0) }.ok().map_err(describe)?;
    // SAFETY: the call writes one integer.
    match output(|count| unsafe { (api.cuDeviceGetCount)(count) }).map_err(describe)? {
        0 => Err("the driver found no device".into()),
        count => Ok(count as u32),
    }
}

/// Maps an out-of-memory status to `None`.
fn unless_full<T>(allocated: Result<T, Status>) -> Result<Option<T>, Status> {
    match allocated {
        Err(Status::OUT_OF_MEMORY) => Ok(None),
        other => other.map(Some),
    }
}

impl PrimaryContext {
    fn retain(index: u32) -> DriverResult<Self> {
        let api = Api::get()?;
        let describe = |error| api.describe(error);
        // SAFETY: the call writes one integer.
        let device = output(|device| unsafe { (api.cuDeviceGet)(device, index as c_int) });
        let device = device.map_err(describe)?;
        // SAFETY: the device exists, and the call writes one handle.
        let handle = output(|handle| unsafe { (api.cuDevicePrimaryCtxRetain)(handle, device) });
        Ok(Self { api, device, handle: RwLock::new(Some(handle.map_err(describe)?)) })
    }

    /// Makes the context current only for the duration of `call`, because this may be a user's
    /// thread with a context of its own.
    fn with_current<T>(&self, call: impl FnOnce(&Api) -> Result<T, Status>) -> DriverResult<T> {
        let api = self.api;
        let guard = self.handle.read();
        let handle = guard.ok_or("it was given up after a failed check")?;
        // SAFETY: the context is retained while the lock is held.
        unsafe { (api.cuCtxPushCurrent_v2)(handle) }.ok().map_err(|error| api.describe(error))?;
        let result = call(api);
        // SAFETY: the call writes one handle.
        let popped = output(|handle| unsafe { (api.cuCtxPopCurrent_v2)(handle) });
        result.and_then(|result| popped.map(|_| result)).map_err(|error| api.describe(error))
    }

    /// Releases the context if `is_unused` returns true. No call is under way while `is_unused`
    /// runs.
    fn release_if(&self, is_unused: impl FnOnce() -> bool) {
        if self.handle.write().take_if(|_| is_unused()).is_some() {
            // SAFETY: this undoes `retain`, once.
            let _kept_at_worst = unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        self.release_if(|| true);
    }
}

impl Cuda {
    /// Opens the device at `index`, which must be below the [`count`].
    pub(super) fn open(index: u32) -> DriverResult<Self> {
        let context = PrimaryContext::retain(index)?;
        let (name, streams, functions) = context.with_current(|api| {
            let stream = |_| {
                // SAFETY: the call writes one handle.
                output(|new| unsafe { (api.cuStreamCreate)(new, libcuda::STREAM_NON_BLOCKING) })
            };
            let streams = Stream::VARIANTS.iter().map(stream).collect::<Result<_, _>>()?;
            Ok((name_of(api, context.device)?, streams, load_kernels(api)?))
        })?;
        Ok(Self { name, context, streams, functions, pinned_blocks: AtomicUsize::new(0) })
    }
}

fn name_of(api: &Api, device: c_int) -> Result<String, Status> {
    let mut name = [0_u8; 256];
    // SAFETY: the call writes at most that many bytes.
    unsafe { (api.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as c_int, device) }.ok()?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

fn load_kernels(api: &Api) -> Result<HashMap<Entry, Handle>, Status> {
    let mut functions = HashMap::new();
    for (dtype, ptx) in DType::VARIANTS.iter().copied().zip(PTX) {
        // SAFETY: the text ends in a NUL.
        let module = output(|module| unsafe { (api.cuModuleLoadData)(module, ptx.as_ptr()) })?;
        let symbols = ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry "));
        for (kernel, _type) in symbols.filter_map(|symbol| symbol.rsplit_once('_')) {
            let entry = Entry { kernel, dtype };
            let symbol = CString::new(entry.symbol()).unwrap_or_default();
            // SAFETY: the module lives as long as the context.
            let function = output(|found| unsafe {
                (api.cuModuleGetFunction)(found, module, symbol.as_ptr())
            });
            functions.insert(entry, function?);
        }
    }
    Ok(functions)
}

impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> DriverResult<(u64, u64)> {
        let mut free = 0;
        let mut all = 0;
        self.context.with_current(|api| {
            // SAFETY: the call writes two sizes.
            unsafe { (api.cuMemGetInfo_v2)(&mut free, &mut all) }.ok()
        })?;
        Ok((free as u64, all as u64))
    }

    fn alloc(&self, bytes: usize) -> DriverResult<Option<Address>> {
        self.context.with_current(|api| {
            // SAFETY: the memory is uninitialised, but only the device ever reads it.
            unless_full(output(|address| unsafe { (api.cuMemAlloc_v2)(address, bytes) }))
        })
    }

    unsafe fn free(&self, address: Address) -> DriverResult {
        // SAFETY: the caller guarantees that the memory came from this driver, and is unused.
        self.context.with_current(|api| unsafe { (api.cuMemFree_v2)(address) }.ok())
    }

    fn alloc_pinned(&self, bytes: usize) -> DriverResult<Option<NonNull<u8>>> {
        // The memory is pinned for every device. It is not write-combined, which would make it slow
        // to read.
        let flags = libcuda::MEMHOSTALLOC_PORTABLE;
        self.context.with_current(|api| {
            // SAFETY: the caller initialises the memory.
            let pointer = output(|pointer| unsafe { (api.cuMemHostAlloc)(pointer, bytes, flags) });
            let pointer = unless_full(pointer)?.and_then(NonNull::new);
            self.pinned_blocks.fetch_add(pointer.is_some().into(), Ordering::SeqCst);
            Ok(pointer)
        })
    }

    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> DriverResult {
        self.pinned_blocks.fetch_sub(1, Ordering::SeqCst);
        // SAFETY: the caller guarantees that the memory came from this driver, and is unused.
        self.context.with_current(|api| unsafe { (api.cuMemFreeHost)(pointer.as_ptr()) }.ok())
    }

    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> DriverResult {
        let stream = self.streams[stream as usize];
        self.context.with_current(|api| {
            // SAFETY: the caller vouches for the memory. Every kernel takes one table, which the
            // driver copies and does not write.
            let status = unsafe {
                match command {
                    Command::Upload { source, target, bytes } => {
                        (api.cuMemcpyHtoDAsync_v2)(target, source, bytes, stream)
                    }
                    Command::Download { source, target, bytes } => {
                        (api.cuMemcpyDtoHAsync_v2)(target, source, bytes, stream)
                    }
                    Command::Copy { source, target, bytes } => {
                        (api.cuMemcpyDtoDAsync_v2)(target, source, bytes, stream)
                    }
                    Command::Zero { target, bytes } => {
                        (api.cuMemsetD8Async)(target, 0, bytes, stream)
                    }
                    Command::Launch(launch) => {
                        let function =
                            *self.functions.get(&launch.entry).ok_or(Status::NOT_FOUND)?;
                        let (width, rows) = launch.grid();
                        let mut arguments = [launch.table.as_ptr().cast_mut().cast()];
                        let arguments = arguments.as_mut_ptr();
                        let extra = std::ptr::null_mut();
                        (api.cuLaunchKernel)(
                            function, width, rows, 1, GROUP_SIZE, 1, 1, 0, stream, arguments, extra,
                        )
                    }
                }
            };
            status.ok()
        })
    }

    fn drain(&self, stream: Stream) -> DriverResult {
        let stream = self.streams[stream as usize];
        // SAFETY: the stream is alive.
        self.context.with_current(|api| unsafe { (api.cuStreamSynchronize)(stream) }.ok())
    }

    fn event(&'static self) -> DriverResult<Box<dyn Event>> {
        let event = self.context.with_current(|api| {
            // SAFETY: the call writes one handle.
            output(|event| unsafe {
                (api.cuEventCreate)(
                    event,
                    libcuda::EVENT_BLOCKING_SYNC | libcuda::EVENT_DISABLE_TIMING,
                )
            })
        })?;
        Ok(Box::new(CudaEvent { cuda: self, handle: event }))
    }

    fn close(&self) {
        self.context.release_if(|| self.pinned_blocks.load(Ordering::SeqCst) == 0);
    }
}

impl Event for CudaEvent {
    fn record(&mut self, stream: Stream) -> DriverResult {
        let stream = self.cuda.streams[stream as usize];
        // SAFETY: both handles are alive, and of this context.
        self.cuda
            .context
            .with_current(|api| unsafe { (api.cuEventRecord)(self.handle, stream) }.ok())
    }

    fn block_stream(&self, stream: Stream) -> DriverResult {
        let stream = self.cuda.streams[stream as usize];
        // SAFETY: both handles are alive, and of this context.
        self.cuda
            .context
            .with_current(|api| unsafe { (api.cuStreamWaitEvent)(stream, self.handle, 0) }.ok())
    }

    fn wait(&self) -> DriverResult {
        // SAFETY: the handle is alive.
        self.cuda.context.with_current(|api| unsafe { (api.cuEventSynchronize)(self.handle) }.ok())
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _leaked_at_worst = self
            .cuda
            .context
            .with_current(|api| unsafe { (api.cuEventDestroy_v2)(self.handle) }.ok());
    }
}
