//! The devices, their contexts, and what belongs to each.

use std::cell::Cell;
use std::ffi::c_char;

use cuda_graph_sys::{CUdevice_attribute as Attribute, CUresult};

use crate::work::Work;
use crate::{Driver, INJECTED, Kind};

pub(crate) const DEVICES: usize = 2;

thread_local! {
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    /// The latest context that had been released when the thread left it.
    static ABANDONED: Cell<u64> = const { Cell::new(0) };
}

/// A device's primary context. It has the same handle each time that it is made.
#[derive(Default)]
pub(crate) struct Context {
    handle: u64,
    references: usize,
}

impl Driver {
    pub(crate) fn require_context(&self) {
        self.objects.check(CURRENT.get(), Kind::Context);
    }

    /// The ordinal of the current context's device. As in the runtime, it is zero if there is none.
    pub(crate) fn current_device(&self) -> usize {
        self.homes.get(&CURRENT.get()).copied().unwrap_or(0)
    }

    /// Makes one of the objects that belong to the thread's current context.
    pub(crate) fn create_in_context(&mut self, kind: Kind) -> u64 {
        self.require_context();
        let handle = self.objects.create(kind);
        self.homes.insert(handle, self.current_device());
        handle
    }

    /// `stream` must be resolved. What belongs to no context passes.
    pub(crate) fn require_same_context(&self, handle: u64, kind: Kind, stream: u64) {
        let device = self.device_of(stream);
        require!(
            self.homes.get(&handle).is_none_or(|&home| home == device),
            "{kind:?} {handle:#x} belongs to another context than the stream, of device {device}"
        );
    }

    /// No device has access to another's memory, but any stream may free it.
    pub(crate) fn require_local(&self, work: &Work, stream: u64) {
        if !matches!(work, Work::Free(_) | Work::WaitEvent(_)) {
            for (handle, kind) in self.used_by(work) {
                self.require_same_context(handle, kind, stream);
            }
        }
    }

    /// Waits for a whole device, which would spoil its captures on any thread.
    pub(crate) fn synchronize(&mut self, device: usize) {
        self.forbid_in_strict_capture();
        require!(
            (self.captures.keys()).all(|&stream| self.device_of(stream) != device),
            "the call is illegal in a capture"
        );
        self.finish_device(device);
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
    fn cuDeviceGet(_, device: &mut u32, ordinal: u32) {
        if ordinal as usize >= DEVICES {
            return Err(CUresult::CUDA_ERROR_INVALID_DEVICE);
        }
        *device = ordinal;
    }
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

    fn cuDevicePrimaryCtxRetain(driver, context: &mut u64, device: u32) {
        let primary = &mut driver.contexts[device as usize];
        if primary.handle == 0 {
            primary.handle = driver.objects.create(Kind::Context);
            driver.homes.insert(primary.handle, device as usize);
        }
        *context = primary.handle;
        driver.objects.insert(*context, Kind::Context, 1);
        primary.references += 1;
    }
    fn cuDevicePrimaryCtxRelease_v2(driver, device: u32) {
        let primary = &mut driver.contexts[device as usize];
        driver.objects.check(primary.handle, Kind::Context);
        primary.references -= 1;
        if primary.references == 0 {
            driver.objects.release(primary.handle, Kind::Context);
        }
    }
    fn cuCtxGetCurrent(_, context: &mut u64) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(driver, context: u64) {
        // A released primary context stays current, and whoever finds it so may put it back.
        if context != 0 && context != ABANDONED.get() {
            driver.objects.check(context, Kind::Context);
        }
        let previous = CURRENT.replace(context);
        if previous != 0 && !driver.objects.is_live(previous) {
            ABANDONED.set(previous);
        }
    }
    fn cuCtxSynchronize(driver) { driver.synchronize(driver.current_device()) }
}
