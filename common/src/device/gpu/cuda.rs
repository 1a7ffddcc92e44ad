//! The CUDA driver, which is loaded at run time.
//!
//! This uses cudarc's checked calls, not its owning types: those track two events for each
//! allocation, which `streams` does with far fewer.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::NonNull;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};

use super::driver::{Address, Command, Driver, Event, Outcome, Stream};
use super::launch::{Entry, GROUP_SIZE};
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
    context: sys::CUcontext,
    streams: Vec<sys::CUstream>,
    /// All loaded at the start: later, the device may have no room for one.
    functions: HashMap<Entry, sys::CUfunction>,
}

struct CudaEvent(&'static Cuda, sys::CUevent);

// SAFETY: the pointers are handles, and the driver may be called with them from any thread.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}
// SAFETY: as above.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Sync for CudaEvent {}

pub(super) fn count() -> Outcome<u32> {
    // SAFETY: this only loads NVIDIA's library. Without it, any other call of cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err("libcuda.so.1, of NVIDIA's driver, was not found".into());
    }
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(describe)?;
    if version < OLDEST_DRIVER {
        return Err(format!(
            "the driver is for CUDA {}, but 12 or later is needed",
            version / 1000
        ));
    }
    match result::init().and_then(|()| result::device::get_count()).map_err(describe)? {
        0 => Err("the driver found no device".into()),
        count => Ok(count as u32),
    }
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    format!("{text} (CUDA error {})", error.0 as u32)
}

/// Makes a context current only for `call`: the thread may be a user's, with a device of its own.
fn within<T>(context: sys::CUcontext, call: impl FnOnce() -> Result<T, DriverError>) -> Outcome<T> {
    // SAFETY: the context is retained for good.
    unsafe { sys::cuCtxPushCurrent_v2(context) }.result().map_err(describe)?;
    let output = call();
    // SAFETY: it writes one handle.
    let popped = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.result();
    output.and_then(|output| popped.map(|()| output)).map_err(describe)
}

fn unless_full<T>(allocated: Result<T, DriverError>) -> Result<Option<T>, DriverError> {
    match allocated {
        Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
        other => other.map(Some),
    }
}

impl Cuda {
    /// `index` is below the [`count`].
    pub(super) fn open(index: u32) -> Outcome<Self> {
        let device = result::device::get(index as i32).map_err(describe)?;
        // SAFETY: the device exists. Its primary context is the one that PyTorch uses too.
        let context = unsafe { result::primary_ctx::retain(device) }.map_err(describe)?;
        let stream = |_| result::stream::create(result::stream::StreamKind::NonBlocking);
        within(context, || {
            Ok(Self {
                name: result::device::get_name(device)?,
                context,
                streams: Stream::ALL.into_iter().map(stream).collect::<Result<_, _>>()?,
                functions: load_kernels()?,
            })
        })
    }
}

fn load_kernels() -> Result<HashMap<Entry, sys::CUfunction>, DriverError> {
    let mut functions = HashMap::new();
    for (dtype, ptx) in DType::ALL.into_iter().zip(PTX) {
        // SAFETY: the text ends in a NUL.
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast())? };
        let symbols = ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry "));
        for (kernel, _type) in symbols.filter_map(|symbol| symbol.rsplit_once('_')) {
            let entry = Entry { kernel, dtype };
            let symbol = CString::new(entry.symbol()).unwrap_or_default();
            // SAFETY: the module is never unloaded.
            functions.insert(entry, unsafe { result::module::get_function(module, symbol)? });
        }
    }
    Ok(functions)
}

impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Outcome<(u64, u64)> {
        within(self.context, result::mem_get_info).map(|(free, all)| (free as u64, all as u64))
    }

    fn alloc(&self, bytes: usize) -> Outcome<Option<Address>> {
        // SAFETY: the memory is uninitialised, but only the device ever reads it.
        within(self.context, || unless_full(unsafe { result::malloc_sync(bytes) }))
    }

    unsafe fn free(&self, address: Address) -> Outcome {
        // SAFETY: the caller's promise.
        within(self.context, || unsafe { result::free_sync(address) })
    }

    fn alloc_pinned(&self, bytes: usize) -> Outcome<Option<NonNull<u8>>> {
        // SAFETY: the caller initialises it. It serves every device, and is not write-combined,
        // which would make it slow to read.
        let alloc = || unsafe { result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE) };
        let pointer = within(self.context, || unless_full(alloc()))?;
        Ok(pointer.and_then(|pointer| NonNull::new(pointer.cast())))
    }

    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> Outcome {
        // SAFETY: the caller's promise.
        within(self.context, || unsafe { result::free_host(pointer.as_ptr().cast()) })
    }

    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> Outcome {
        let stream = self.streams[stream as usize];
        // SAFETY: the caller vouches for the memory. Every kernel takes one table, which the
        // driver copies and does not write.
        within(self.context, || unsafe {
            match command {
                Command::Upload { source, target, bytes } => {
                    sys::cuMemcpyHtoDAsync_v2(target, source.cast(), bytes, stream).result()
                }
                Command::Download { source, target, bytes } => {
                    sys::cuMemcpyDtoHAsync_v2(target.cast(), source, bytes, stream).result()
                }
                Command::Copy { source, target, bytes } => {
                    result::memcpy_dtod_async(target, source, bytes, stream)
                }
                Command::Zero { target, bytes } => {
                    result::memset_d8_async(target, 0, bytes, stream)
                }
                Command::Launch(launch) => {
                    let missing = DriverError(CUresult::CUDA_ERROR_NOT_FOUND);
                    let function = *self.functions.get(&launch.entry).ok_or(missing)?;
                    let (width, rows) = launch.grid();
                    let (grid, group) = ((width, rows, 1), (GROUP_SIZE, 1, 1));
                    let arguments = &mut [launch.table.as_ptr().cast_mut().cast()];
                    result::launch_kernel(function, grid, group, 0, stream, arguments)
                }
            }
        })
    }

    fn drain(&self, stream: Stream) -> Outcome {
        // SAFETY: the stream is alive.
        within(self.context, || unsafe {
            result::stream::synchronize(self.streams[stream as usize])
        })
    }

    fn event(&'static self) -> Outcome<Box<dyn Event>> {
        let create = || result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(Box::new(CudaEvent(self, within(self.context, create)?)))
    }
}

impl Event for CudaEvent {
    fn record(&mut self, stream: Stream) -> Outcome {
        let stream = self.0.streams[stream as usize];
        // SAFETY: both handles are alive, and of this context.
        within(self.0.context, || unsafe { result::event::record(self.1, stream) })
    }

    fn hold(&self, stream: Stream) -> Outcome {
        let stream = self.0.streams[stream as usize];
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are alive, and of this context.
        within(self.0.context, || unsafe { result::stream::wait_event(stream, self.1, flags) })
    }

    fn wait(&self) -> Outcome {
        // SAFETY: the handle is alive.
        within(self.0.context, || unsafe { result::event::synchronize(self.1) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _leaked_at_worst = within(self.0.context, || unsafe { result::event::destroy(self.1) });
    }
}
