//! The device and its context.

use std::cell::Cell;
use std::ffi::c_char;

use cuda_graph_sys::{CUdevice_attribute as Attribute, CUresult};

use crate::{Driver, INJECTED, Kind};

thread_local! {
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

/// The primary context. It has the same handle each time that it is made.
#[derive(Default)]
pub(crate) struct Context {
    handle: u64,
    references: usize,
}

impl Driver {
    pub(crate) fn require_context(&self) {
        self.objects.check(CURRENT.get(), Kind::Context);
    }

    /// Makes one of the objects that belong to the thread's current context.
    pub(crate) fn create_in_context(&mut self, kind: Kind) -> u64 {
        self.require_context();
        self.objects.create(kind)
    }

    /// Waits for the whole device, which would spoil a capture on any thread.
    pub(crate) fn synchronize(&mut self) {
        require!(self.captures.is_empty(), "the call is illegal in a capture");
        self.finish();
    }
}

/// Not counted as a call, since it is made to describe the failure of one.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: CUresult, text: &mut *const c_char) -> CUresult {
    *text = match status {
        CUresult::CUDA_ERROR_UNKNOWN | CUresult::CUDA_ERROR_ILLEGAL_ADDRESS => INJECTED.as_ptr(),
        _ => c"refused by the double".as_ptr(),
    };
    CUresult::CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: CUresult, text: &mut *const c_char) -> CUresult {
    cuGetErrorString(status, text)
}

/// NVRTC asks for the driver's private functions, and does without them if there are none.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable() -> CUresult {
    CUresult::CUDA_ERROR_NOT_SUPPORTED
}

entry_points! {
    fn cuInit(_, _: u32) {}
    fn cuDriverGetVersion(driver, version: &mut i32) { *version = driver.version }
    fn cuDeviceGet(_, device: &mut i32, ordinal: i32) { *device = ordinal }
    // An H100's, but of a revision that NVRTC does not know. It then gives PTX, which the double can read.
    fn cuDeviceGetAttribute(driver, value: &mut i32, which: Attribute, _: i32) {
        *value = match which {
            Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => 1,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR if driver.is_obsolete => 5,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
            | Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 9,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => 227 << 10,
            Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 132,
            _ => 0,
        };
    }

    fn cuDevicePrimaryCtxRetain(driver, context: &mut u64, _: i32) {
        if driver.context.handle == 0 {
            driver.context.handle = driver.objects.create(Kind::Context);
        }
        *context = driver.context.handle;
        driver.objects.insert(*context, Kind::Context, 1);
        driver.context.references += 1;
    }
    fn cuDevicePrimaryCtxRelease_v2(driver, _: i32) {
        driver.objects.check(driver.context.handle, Kind::Context);
        driver.context.references -= 1;
        if driver.context.references == 0 {
            driver.objects.release(driver.context.handle, Kind::Context);
        }
    }
    fn cuCtxGetCurrent(_, context: &mut u64) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(driver, context: u64) {
        if context != 0 {
            driver.objects.check(context, Kind::Context);
        }
        CURRENT.set(context);
    }
    fn cuCtxSynchronize(driver) { driver.synchronize() }
}
