//! A CUDA device.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use super::driver::{Address, Command, Driver, Event, Outcome, Stream};
use super::launch::{Entry, GROUP_SIZE};
use super::libcuda::{self, Api, Handle, Status, output};
use crate::dtype::DType;

/// The first that accepts our PTX, as `cuDriverGetVersion` counts.
const OLDEST_DRIVER: i32 = 12000;

macro_rules! ptx {
    ($($element:literal),*) => {
        [$(concat!(include_str!(concat!("kernels/ptx/", $element, ".ptx")), "\0")),*]
    };
}

/// In the order of [`DType::ALL`].
const PTX: [&str; DType::ALL.len()] = ptx!("f32", "f64", "f16", "bf16", "i32", "i64");

pub(super) struct Cuda {
    name: String,
    context: PrimaryContext,
    streams: Vec<Handle>,
    /// All loaded at the start: later, the device may have no room for one.
    functions: HashMap<Entry, Handle>,
    /// The blocks of pinned memory that are alive. The host reads them, and they go with the context.
    pinned_blocks: AtomicUsize,
}

/// A device's primary context, which is the one that PyTorch uses too. Dropping it releases it.
struct PrimaryContext {
    api: &'static Api,
    device: c_int,
    /// `None` once it is released. Every call holds the lock, so no handle is used after that.
    handle: RwLock<Option<Handle>>,
}

struct CudaEvent(&'static Cuda, Handle);

pub(super) fn count() -> Outcome<u32> {
    let api = Api::get()?;
    let describe = |error| api.describe(error);
    // SAFETY: it writes one integer.
    let version =
        output(|version| unsafe { (api.cuDriverGetVersion)(version) }).map_err(describe)?;
    if version < OLDEST_DRIVER {
        return Err(format!(
            "the driver is for CUDA {}, but 12 or later is needed",
            version / 1000
        ));
    }
    // SAFETY: it may be called at any time.
    unsafe { (api.cuInit)(0) }.ok().map_err(describe)?;
    // SAFETY: it writes one integer.
    match output(|count| unsafe { (api.cuDeviceGetCount)(count) }).map_err(describe)? {
        0 => Err("the driver found no device".into()),
        count => Ok(count as u32),
    }
}

fn unless_full<T>(allocated: Result<T, Status>) -> Result<Option<T>, Status> {
    match allocated {
        Err(Status::OUT_OF_MEMORY) => Ok(None),
        other => other.map(Some),
    }
}

impl PrimaryContext {
    fn retain(index: u32) -> Outcome<Self> {
        let api = Api::get()?;
        let describe = |error| api.describe(error);
        // SAFETY: it writes one integer.
        let device = output(|device| unsafe { (api.cuDeviceGet)(device, index as c_int) });
        let device = device.map_err(describe)?;
        // SAFETY: the device exists, and it writes one handle.
        let handle = output(|handle| unsafe { (api.cuDevicePrimaryCtxRetain)(handle, device) });
        Ok(Self { api, device, handle: RwLock::new(Some(handle.map_err(describe)?)) })
    }

    /// Makes it current only for `call`: the thread may be a user's, with a device of its own.
    fn within<T>(&self, call: impl FnOnce(&Api) -> Result<T, Status>) -> Outcome<T> {
        let (api, guard) = (self.api, self.handle.read());
        let handle = guard.ok_or("it was given up after a failed check")?;
        // SAFETY: the context is retained while the lock is held.
        unsafe { (api.cuCtxPushCurrent_v2)(handle) }.ok().map_err(|error| api.describe(error))?;
        let result = call(api);
        // SAFETY: it writes one handle.
        let popped = output(|handle| unsafe { (api.cuCtxPopCurrent_v2)(handle) });
        result.and_then(|result| popped.map(|_| result)).map_err(|error| api.describe(error))
    }

    /// Asks `is_unused` at a time when no call is under way.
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
    /// `index` is below the [`count`].
    pub(super) fn open(index: u32) -> Outcome<Self> {
        let context = PrimaryContext::retain(index)?;
        let (name, streams, functions) = context.within(|api| {
            let stream = |_| {
                // SAFETY: it writes one handle.
                output(|new| unsafe { (api.cuStreamCreate)(new, libcuda::STREAM_NON_BLOCKING) })
            };
            let streams = Stream::ALL.into_iter().map(stream).collect::<Result<_, _>>()?;
            Ok((name_of(api, context.device)?, streams, load_kernels(api)?))
        })?;
        Ok(Self { name, context, streams, functions, pinned_blocks: AtomicUsize::new(0) })
    }
}

fn name_of(api: &Api, device: c_int) -> Result<String, Status> {
    let mut name = [0_u8; 256];
    // SAFETY: it writes at most that many bytes.
    unsafe { (api.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as c_int, device) }.ok()?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

fn load_kernels(api: &Api) -> Result<HashMap<Entry, Handle>, Status> {
    let mut functions = HashMap::new();
    for (dtype, ptx) in DType::ALL.into_iter().zip(PTX) {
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

    fn memory(&self) -> Outcome<(u64, u64)> {
        let (mut free, mut all) = (0, 0);
        // SAFETY: it writes two sizes.
        self.context.within(|api| unsafe { (api.cuMemGetInfo_v2)(&mut free, &mut all) }.ok())?;
        Ok((free as u64, all as u64))
    }

    fn alloc(&self, bytes: usize) -> Outcome<Option<Address>> {
        self.context.within(|api| {
            // SAFETY: the memory is uninitialised, but only the device ever reads it.
            unless_full(output(|address| unsafe { (api.cuMemAlloc_v2)(address, bytes) }))
        })
    }

    unsafe fn free(&self, address: Address) -> Outcome {
        // SAFETY: the caller's promise.
        self.context.within(|api| unsafe { (api.cuMemFree_v2)(address) }.ok())
    }

    fn alloc_pinned(&self, bytes: usize) -> Outcome<Option<NonNull<u8>>> {
        // It serves every device, and is not write-combined, which would make it slow to read.
        let flags = libcuda::MEMHOSTALLOC_PORTABLE;
        self.context.within(|api| {
            // SAFETY: the caller initialises the memory.
            let pointer = output(|pointer| unsafe { (api.cuMemHostAlloc)(pointer, bytes, flags) });
            let pointer = unless_full(pointer)?.and_then(NonNull::new);
            self.pinned_blocks.fetch_add(pointer.is_some().into(), Ordering::SeqCst);
            Ok(pointer)
        })
    }

    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> Outcome {
        self.pinned_blocks.fetch_sub(1, Ordering::SeqCst);
        // SAFETY: the caller's promise.
        self.context.within(|api| unsafe { (api.cuMemFreeHost)(pointer.as_ptr()) }.ok())
    }

    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> Outcome {
        let stream = self.streams[stream as usize];
        self.context.within(|api| {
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
                        let (arguments, extra) = (arguments.as_mut_ptr(), std::ptr::null_mut());
                        (api.cuLaunchKernel)(
                            function, width, rows, 1, GROUP_SIZE, 1, 1, 0, stream, arguments, extra,
                        )
                    }
                }
            };
            status.ok()
        })
    }

    fn drain(&self, stream: Stream) -> Outcome {
        let stream = self.streams[stream as usize];
        // SAFETY: the stream is alive.
        self.context.within(|api| unsafe { (api.cuStreamSynchronize)(stream) }.ok())
    }

    fn event(&'static self) -> Outcome<Box<dyn Event>> {
        let event = self.context.within(|api| {
            // SAFETY: it writes one handle.
            output(|event| unsafe {
                (api.cuEventCreate)(
                    event,
                    libcuda::EVENT_BLOCKING_SYNC | libcuda::EVENT_DISABLE_TIMING,
                )
            })
        })?;
        Ok(Box::new(CudaEvent(self, event)))
    }

    fn close(&self) {
        self.context.release_if(|| self.pinned_blocks.load(Ordering::SeqCst) == 0);
    }
}

impl Event for CudaEvent {
    fn record(&mut self, stream: Stream) -> Outcome {
        let stream = self.0.streams[stream as usize];
        // SAFETY: both handles are alive, and of this context.
        self.0.context.within(|api| unsafe { (api.cuEventRecord)(self.1, stream) }.ok())
    }

    fn hold(&self, stream: Stream) -> Outcome {
        let stream = self.0.streams[stream as usize];
        // SAFETY: both handles are alive, and of this context.
        self.0.context.within(|api| unsafe { (api.cuStreamWaitEvent)(stream, self.1, 0) }.ok())
    }

    fn wait(&self) -> Outcome {
        // SAFETY: the handle is alive.
        self.0.context.within(|api| unsafe { (api.cuEventSynchronize)(self.1) }.ok())
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _leaked_at_worst =
            self.0.context.within(|api| unsafe { (api.cuEventDestroy_v2)(self.1) }.ok());
    }
}
