//! The functions of NVIDIA's driver that gradmill calls, loaded at run time.

#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;

use super::driver::{Address, DriverResult};

/// The names under which the library is looked for. The driver installs the first. The second may
/// be the CUDA toolkit's stub, which is only for linking and fails every call.
const NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

pub(super) const MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
/// Makes a thread that waits for the event sleep, instead of spinning on a core.
pub(super) const EVENT_BLOCKING_SYNC: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;

/// A context, module, function, stream or event.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Handle(*mut c_void);

// SAFETY: only the driver follows the pointer, and it may be called from any thread.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

/// What every function returns: a `CUresult`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(c_uint);

impl Status {
    const SUCCESS: Self = Self(0);
    pub(super) const OUT_OF_MEMORY: Self = Self(2);
    pub(super) const NOT_FOUND: Self = Self(500);

    pub(super) fn ok(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($argument: $type),*) -> Status,)*
            /// Keeps the functions loaded.
            _library: Library,
        }

        impl Api {
            fn from_library(library: Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: each function is declared with its signature in `cuda.h`.
                    $($name: *unsafe { library.get(stringify!($name)) }?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuInit(flags: c_uint);
    fn cuGetErrorString(error: Status, text: *mut *const c_char);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut c_int, index: c_int);
    fn cuDeviceGetName(name: *mut c_char, size: c_int, device: c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    fn cuDevicePrimaryCtxRelease_v2(device: c_int);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut Address, bytes: usize);
    fn cuMemFree_v2(address: Address);
    fn cuMemHostAlloc(pointer: *mut *mut u8, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut u8);
    fn cuMemcpyHtoDAsync_v2(target: Address, source: *const u8, bytes: usize, stream: Handle);
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: Address, bytes: usize, stream: Handle);
    fn cuMemcpyDtoDAsync_v2(target: Address, source: Address, bytes: usize, stream: Handle);
    fn cuMemsetD8Async(target: Address, value: u8, bytes: usize, stream: Handle);
    fn cuStreamCreate(stream: *mut Handle, flags: c_uint);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    fn cuEventCreate(event: *mut Handle, flags: c_uint);
    fn cuEventDestroy_v2(event: Handle);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventSynchronize(event: Handle);
    fn cuModuleLoadData(module: *mut Handle, image: *const u8);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    );
}

impl Api {
    /// Loads the driver on the first call.
    pub(super) fn get() -> DriverResult<&'static Self> {
        static API: LazyLock<DriverResult<Api>> = LazyLock::new(|| {
            // SAFETY: NVIDIA's library is made to be loaded in this way.
            let library = NAMES.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
            let library = library.ok_or("libcuda.so.1, of NVIDIA's driver, was not found")?;
            Api::from_library(library).map_err(|error| {
                format!("the driver is too old, as 12 or later is needed: {error}")
            })
        });
        API.as_ref().map_err(String::clone)
    }

    pub(super) fn describe(&self, error: Status) -> String {
        // SAFETY: the call writes one pointer.
        let text = match output(|text| unsafe { (self.cuGetErrorString)(error, text) }) {
            // SAFETY: the pointer is to a static, NUL-terminated string.
            Ok(text) if !text.is_null() => unsafe { CStr::from_ptr(text) }.to_string_lossy(),
            _ => "unknown error".into(),
        };
        format!("{text} (CUDA error {})", error.0)
    }
}

/// Calls a function that writes its result through a pointer.
pub(super) fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    call(&raw mut value).ok().map(|()| value)
}
