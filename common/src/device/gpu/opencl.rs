//! The OpenCL driver, which is loaded at run time.
//!
//! Memory is coarse-grained shared virtual memory. Unlike a buffer, that has plain addresses, so
//! one table can name many slices, as in CUDA.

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

use super::driver::{Address, Command, Driver, Event, Outcome, Stream};
use super::launch::{Entry, GROUP_SIZE, Launch};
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
    /// Locked through a launch, as a kernel holds its arguments.
    built: Mutex<Built>,
}

struct Budget {
    all: u64,
    left: u64,
    sizes: HashMap<Address, u64>,
}

/// Building takes seconds, so each program waits for its first use.
#[derive(Default)]
struct Built {
    programs: HashMap<DType, Program>,
    kernels: HashMap<Entry, Kernel>,
}

struct OpenClEvent(&'static OpenCl, Option<opencl3::event::Event>);

/// The GPUs or, on a machine with none, the devices of any other kind.
fn devices() -> Outcome<Vec<Device>> {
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

pub(super) fn count() -> Outcome<u32> {
    Ok(devices()?.len() as u32)
}

/// Refuses a device that cannot run the kernels, or would give other bits than the CPU.
fn check_features(device: Device) -> Outcome {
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
    /// `index` is below the [`count`].
    pub(super) fn open(index: u32) -> Outcome<Self> {
        let device = *devices()?.get(index as usize).ok_or("it has gone")?;
        check_features(device)?;
        let (context, bytes) = (Context::from_device(&device)?, device.global_mem_size()?);
        let queue = |_| CommandQueue::create_default_with_properties(&context, 0, 0);
        Ok(Self {
            name: device.name()?,
            queues: Stream::ALL.into_iter().map(queue).collect::<Result<_, _>>()?,
            context,
            budget: Mutex::new(Budget { all: bytes, left: bytes, sizes: HashMap::new() }),
            pinned: Mutex::default(),
            built: Mutex::default(),
        })
    }

    fn kernel<'a>(&self, built: &'a mut Built, entry: Entry) -> Outcome<&'a Kernel> {
        let program = match built.programs.entry(entry.dtype) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => {
                let options =
                    format!("-w -cl-fp32-correctly-rounded-divide-sqrt -D ELEMENT={}", entry.dtype);
                new.insert(Program::create_and_build_from_source(&self.context, SOURCE, &options)?)
            }
        };
        Ok(match built.kernels.entry(entry) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => new.insert(Kernel::create(program, &entry.symbol())?),
        })
    }

    /// # Safety
    /// As for [`Driver::enqueue`].
    unsafe fn launch(&self, queue: &CommandQueue, launch: &Launch) -> Outcome {
        let Launch { entry, table, addresses, .. } = launch;
        let mut built = self.built.lock();
        let (kernel, (width, rows)) = (self.kernel(&mut built, *entry)?, launch.grid());
        let group = [GROUP_SIZE as usize, 1];
        let threads = [width as usize * group[0], rows as usize];
        // SAFETY: the table is copied, not written, and the queue keeps the copy until the kernel
        // has run. Each size is that of the array beside it.
        unsafe {
            let flags = memory::CL_MEM_READ_ONLY | memory::CL_MEM_COPY_HOST_PTR;
            let words = table.as_ptr().cast_mut().cast();
            let table = Buffer::<u64>::create(&self.context, flags, table.len(), words)?;
            kernel.set_arg(0, &table.get())?;
            let (used, bytes) = (kernel::CL_KERNEL_EXEC_INFO_SVM_PTRS, size_of_val(&addresses[..]));
            kernel::set_kernel_exec_info(kernel.get(), used, bytes, addresses.as_ptr().cast())
                .map_err(ClError)?;
            let (threads, group) = (threads.as_ptr(), group.as_ptr());
            queue.enqueue_nd_range_kernel(kernel.get(), 2, ptr::null(), threads, group, &[])?;
        }
        Ok(())
    }
}

impl Driver for OpenCl {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Outcome<(u64, u64)> {
        let budget = self.budget.lock();
        Ok((budget.left, budget.all))
    }

    fn alloc(&self, bytes: usize) -> Outcome<Option<Address>> {
        let mut budget = self.budget.lock();
        let Some(left) = budget.left.checked_sub(bytes as u64) else { return Ok(None) };
        // SAFETY: the context is alive. The memory is uninitialised, but only the device reads it.
        let allocated =
            unsafe { memory::svm_alloc(self.context.get(), memory::CL_MEM_READ_WRITE, bytes, 0) };
        Ok(allocated.ok().map(|pointer| pointer.expose_provenance() as Address).inspect(
            |&address| {
                budget.left = left;
                budget.sizes.insert(address, bytes as u64);
            },
        ))
    }

    unsafe fn free(&self, address: Address) -> Outcome {
        let budget = &mut *self.budget.lock();
        budget.left += budget.sizes.remove(&address).unwrap_or(0);
        // SAFETY: the caller's promise.
        Ok(unsafe { memory::svm_free(self.context.get(), pointer(address)) }.map_err(ClError)?)
    }

    fn alloc_pinned(&self, bytes: usize) -> Outcome<Option<NonNull<u8>>> {
        let (queue, mut mapped) = (&self.queues[Stream::Upload as usize], ptr::null_mut());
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
        // Drivers have many codes for having no room.
        let Ok(buffer) = buffer else { return Ok(None) };
        self.pinned.lock().insert(mapped.addr(), buffer);
        Ok(NonNull::new(mapped.cast()))
    }

    unsafe fn free_pinned(&self, pointer: NonNull<u8>) -> Outcome {
        let queue = &self.queues[Stream::Upload as usize];
        let buffer = self.pinned.lock().remove(&pointer.addr().get()).ok_or("it is not pinned")?;
        // SAFETY: this is the buffer's mapping, which the caller has finished with.
        unsafe { queue.enqueue_unmap_mem_object(buffer.get(), pointer.as_ptr().cast(), &[])? };
        Ok(queue.flush()?)
    }

    unsafe fn enqueue(&self, stream: Stream, command: Command<'_>) -> Outcome {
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

    fn drain(&self, stream: Stream) -> Outcome {
        Ok(self.queues[stream as usize].finish()?)
    }

    fn event(&'static self) -> Outcome<Box<dyn Event>> {
        Ok(Box::new(OpenClEvent(self, None)))
    }
}

impl Event for OpenClEvent {
    fn record(&mut self, stream: Stream) -> Outcome {
        let queue = &self.0.queues[stream as usize];
        // SAFETY: the wait list is empty.
        self.1 = Some(unsafe { queue.enqueue_marker_with_wait_list(&[])? });
        // Another queue may only wait for what has been flushed.
        Ok(queue.flush()?)
    }

    fn hold(&self, stream: Stream) -> Outcome {
        let events = Vec::from_iter(self.1.as_ref().map(|event| event.get()));
        // SAFETY: the event is alive, and of the queue's context.
        unsafe { self.0.queues[stream as usize].enqueue_barrier_with_wait_list(&events)? };
        Ok(())
    }

    fn wait(&self) -> Outcome {
        Ok(self.1.iter().try_for_each(|event| event.wait())?)
    }
}
