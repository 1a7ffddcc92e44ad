//! The OpenCL driver, which is loaded at run time.
//!
//! Device memory is coarse-grained shared virtual memory. Unlike OpenCL's buffers, such memory has
//! plain addresses, so one table can name many slices, as in CUDA.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{self, Device};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::kernel::{self, Kernel};
use opencl3::memory::{self, Buffer, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};
use parking_lot::Mutex;
use strum::VariantArray;

use super::driver::{
    Address, Command, Driver, DriverResult, Entry, Event, GROUP_SIZE, Launch, Stream,
};
use crate::dtype::DType;

const SOURCE: &str = concat!(
    include_str!("kernels/opencl.h"),
    include_str!("kernels/elements.h"),
    include_str!("kernels/kernels.c")
);

pub(super) struct OpenCl {
    name: String,
    context: Context,
    queues: Vec<CommandQueue>,
    /// Some drivers promise memory that they do not have, so we keep count ourselves.
    budget: Mutex<Budget>,
    /// The buffer behind each piece of pinned memory, by its address.
    pinned: Mutex<HashMap<usize, Buffer<u8>>>,
    /// The lock is held throughout a launch, because a kernel object stores its arguments.
    cache: Mutex<KernelCache>,
}

/// The device's memory in bytes, and the size of each allocation.
struct Budget {
    all: u64,
    left: u64,
    sizes: HashMap<Address, u64>,
}

/// The programs and kernels that have been built. Building takes seconds, so each program is built
/// on first use.
#[derive(Default)]
struct KernelCache {
    programs: HashMap<DType, Program>,
    kernels: HashMap<Entry, Kernel>,
}

struct OpenClEvent {
    driver: &'static OpenCl,
    /// `None` until the event is first recorded.
    marker: Option<opencl3::event::Event>,
}

/// Lists the GPUs or, on a machine with none, the devices of any other kind.
fn devices() -> DriverResult<Vec<Device>> {
    let found = match device::get_all_devices(device::CL_DEVICE_TYPE_GPU) {
        Ok(gpus) if gpus.is_empty() => device::get_all_devices(device::CL_DEVICE_TYPE_ALL),
        gpus => gpus,
    };
    match found {
        Ok(ids) if !ids.is_empty() => Ok(ids.into_iter().map(Device::new).collect()),
        Err(ClError(codes::DLOPEN_RUNTIME_LOAD_FAILED)) => {
            Err("libOpenCL.so.1 was not found".into())
        }
        Ok(_) | Err(ClError(codes::CL_PLATFORM_NOT_FOUND_KHR)) => {
            Err("no driver in /etc/OpenCL/vendors has a device".into())
        }
        Err(error) => Err(error.into()),
    }
}

pub(super) fn count() -> DriverResult<u32> {
    Ok(devices()?.len() as u32)
}

/// Refuses a device that cannot run the kernels, or would give other bits than the CPU.
fn check_features(device: Device) -> DriverResult {
    let exact = device::CL_FP_DENORM | device::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    let coarse = device::CL_DEVICE_SVM_COARSE_GRAIN_BUFFER;
    let features = [
        ("shared virtual memory", device.svm_mem_capability() & coarse != 0),
        ("64-bit addresses", device.address_bits()? == 64),
        ("f64", device.double_fp_config()? != 0),
        ("subnormal and correctly rounded f32", device.single_fp_config()? & exact == exact),
        ("groups of 256 threads", device.max_work_group_size()? >= GROUP_SIZE as usize),
    ];
    match features.into_iter().find(|(_, present)| !present) {
        Some((missing, _)) => Err(format!("{} lacks {missing}", device.name()?)),
        None => Ok(()),
    }
}

fn pointer(address: Address) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl OpenCl {
    /// Opens the device at `index`, which must be below the [`count`].
    pub(super) fn open(index: u32) -> DriverResult<Self> {
        let device = *devices()?.get(index as usize).ok_or("it has gone")?;
        check_features(device)?;
        let context = Context::from_device(&device)?;
        let bytes = device.global_mem_size()?;
        let queue = |_| CommandQueue::create_default_with_properties(&context, 0, 0);
        Ok(Self {
            name: device.name()?,
            queues: Stream::VARIANTS.iter().map(queue).collect::<Result<_, _>>()?,
            context,
            budget: Mutex::new(Budget { all: bytes, left: bytes, sizes: HashMap::new() }),
            pinned: Mutex::default(),
            cache: Mutex::default(),
        })
    }

    fn kernel<'a>(&self, cache: &'a mut KernelCache, entry: Entry) -> DriverResult<&'a Kernel> {
        let program = match cache.programs.entry(entry.dtype) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => {
                let options =
                    format!("-w -cl-fp32-correctly-rounded-divide-sqrt -D ELEMENT={}", entry.dtype);
                new.insert(Program::create_and_build_from_source(&self.context, SOURCE, &options)?)
            }
        };
        Ok(match cache.kernels.entry(entry) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => new.insert(Kernel::create(program, &entry.symbol())?),
        })
    }

    /// # Safety
    /// The conditions of [`Driver::enqueue`] apply.
    unsafe fn launch(&self, queue: &CommandQueue, launch: &Launch) -> DriverResult {
        let Launch { entry, table, addresses, .. } = launch;
        let mut cache = self.cache.lock();
        let kernel = self.kernel(&mut cache, *entry)?;
        let (width, rows) = launch.grid();
        let group = [GROUP_SIZE as usize, 1];
        let threads = [width as usize * group[0], rows as usize];
        // SAFETY: the table is copied, not written, and the queue keeps the copy until the kernel
        // has run. Each size is that of the array beside it.
        unsafe {
            let flags = memory::CL_MEM_READ_ONLY | memory::CL_MEM_COPY_HOST_PTR;
            let words = table.as_ptr().cast_mut().cast();
            let table = Buffer::<u64>::create(&self.context, flags, table.len(), words)?;
            kernel.set_arg(0, &table.get())?;
            let used = kernel::CL_KERNEL_EXEC_INFO_SVM_PTRS;
            let bytes = size_of_val(&addresses[..]);
            kernel::set_kernel_exec_info(kernel.get(), used, bytes, addresses.as_ptr().cast())
                .map_err(ClError)?;
            let threads = threads.as_ptr();
            let group = group.as_ptr();
            queue.enqueue_nd_range_kernel(kernel.get(), 2, ptr::null(), threads, group, &[])?;
        }
        Ok(())
    }
}

impl Driver for OpenCl {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> DriverResult<(u64, u64)> {
        let budget = self.budget.lock();
        Ok((budget.left, budget.all))
    }

    fn alloc(&self, bytes: usize) -> DriverResult<Option<Address>> {
        let mut budget = self.budget.lock();
        let Some(left) = budget.left.checked_sub(bytes as u64) else { return Ok(None) };
        // SAFETY: the context is alive. The memory is uninitialised, but only the device reads it.
        let allocated =
            unsafe { memory::svm_alloc(self.context.get(), memory::CL_MEM_READ_WRITE, bytes, 0) };
        let Ok(pointer) = allocated else { return Ok(None) };
        let address = pointer.expose_provenance() as Address;
        budget.left = left;
        budget.sizes.insert(address, bytes as u64);
        Ok(Some(address))
    }

    unsafe fn free(&self, address: Address) -> DriverResult {
        let budget = &mut *self.budget.lock();
        budget.left += budget.sizes.remove(&address).unwrap_or(0);
        // SAFETY: the caller guarantees that the memory came from `alloc`, and is unused.
        Ok(unsafe { memory::svm_free(self.context.get(), pointer(address)) }.map_err(ClError)?)
    }

    fn alloc_pinned(&self, bytes: usize) -> DriverResult<Option<NonNull<u8>>> {
        let queue = &self.queues[Stream::Upload as usize];
        let mut mapped = ptr::null_mut();
        let access = memory::CL_MAP_READ | memory::CL_MAP_WRITE;
        // SAFETY: no host memory is handed in, and the buffer is kept for as long as its mapping.
        let buffer = unsafe {
            Buffer::create(&self.context, memory::CL_MEM_ALLOC_HOST_PTR, bytes, ptr::null_mut())
                .and_then(|buffer| {
                    queue.enqueue_map_buffer(
                        &buffer,
                        CL_BLOCKING,
                        access,
                        0,
                        bytes,
                        &mut mapped,
                        &[],
                    )?;
                    Ok(buffer)
                })
        };
        // Drivers report a lack of memory with many different codes, so any failure counts as one.
        let Ok(buffer) = buffer else { return Ok(None) };
        self.pinned.lock().insert(mapped.addr(), buffer);
        Ok(NonNull::new(mapped.cast()))
    }

    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> DriverResult {
        let queue = &self.queues[Stream::Upload as usize];
        let buffer = self.pinned.lock().remove(&pointer.addr().get()).ok_or("it is not pinned")?;
        // SAFETY: this is the buffer's mapping, which the caller has finished with.
        unsafe { queue.enqueue_unmap_mem_object(buffer.get(), pointer.as_ptr().cast(), &[])? };
        Ok(queue.flush()?)
    }

    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> DriverResult {
        let queue = &self.queues[stream as usize];
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let copy = |target, source, bytes| {
                queue.enqueue_svm_mem_cpy(CL_NON_BLOCKING, target, source, bytes, &[])
            };
            match command {
                Command::Upload { source, target, bytes } => {
                    copy(pointer(target), source.cast(), bytes)?
                }
                Command::Download { source, target, bytes } => {
                    copy(target.cast(), pointer(source), bytes)?
                }
                Command::Copy { source, target, bytes } => {
                    copy(pointer(target), pointer(source), bytes)?
                }
                Command::Zero { target, bytes } => {
                    queue.enqueue_svm_mem_fill(pointer(target), &[0_u8], bytes, &[])?
                }
                Command::Launch(launch) => return self.launch(queue, launch),
            };
        }
        Ok(())
    }

    fn drain(&self, stream: Stream) -> DriverResult {
        Ok(self.queues[stream as usize].finish()?)
    }

    fn event(&'static self) -> DriverResult<Box<dyn Event>> {
        Ok(Box::new(OpenClEvent { driver: self, marker: None }))
    }
}

impl Event for OpenClEvent {
    fn record(&mut self, stream: Stream) -> DriverResult {
        let queue = &self.driver.queues[stream as usize];
        // SAFETY: the wait list is empty.
        self.marker = Some(unsafe { queue.enqueue_marker_with_wait_list(&[])? });
        // Another queue may only wait for what has been flushed.
        Ok(queue.flush()?)
    }

    fn block_stream(&self, stream: Stream) -> DriverResult {
        let events = Vec::from_iter(self.marker.as_ref().map(|event| event.get()));
        // SAFETY: the event is alive, and of the queue's context.
        unsafe { self.driver.queues[stream as usize].enqueue_barrier_with_wait_list(&events)? };
        Ok(())
    }

    fn wait(&self) -> DriverResult {
        if let Some(marker) = &self.marker {
            marker.wait()?;
        }
        Ok(())
    }
}
