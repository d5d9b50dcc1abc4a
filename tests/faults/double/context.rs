//! The device, its context, modules and pinned memory.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};

use cuda_graph_sys::{CUdevice_attribute, CUfunction_attribute, CUpointer_attribute, CUresult};

use crate::device::Work;
use crate::{Driver, INJECTED, Kind};

thread_local! {
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

pub(crate) struct Function {
    pub(crate) module: u64,
    name: CString,
    parameter_sizes: Vec<usize>,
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

    fn function(&self, handle: u64) -> &Function {
        let function = &self.functions[&handle];
        self.objects.check(function.module, Kind::Module);
        function
    }

    /// # Safety
    ///
    /// `arguments` must hold a pointer to a value for each of the function's parameters.
    pub(crate) unsafe fn kernel(&self, function: u64, arguments: *mut *mut c_void) -> Work {
        let sizes = self.function(function).parameter_sizes.iter().enumerate();
        let arguments = sizes.map(|(index, &size)| {
            // SAFETY: by the caller's contract.
            let bytes = unsafe { crate::array(arguments.add(index).read().cast::<u8>(), size) };
            let mut word = [0; 8];
            word[..size].copy_from_slice(bytes);
            u64::from_le_bytes(word)
        });
        let arguments = arguments.collect();
        Work::Kernel {
            function,
            arguments,
        }
    }
}

/// Reads them from the kernel's declaration, which may have only 32-bit and 64-bit integers.
fn parameter_sizes(ptx: &str, name: &str) -> Option<Vec<usize>> {
    let (_, rest) = ptx.split_once(&format!(".entry {name}("))?;
    let parameters = rest.split_once(')')?.0.split(',');
    Some(Vec::from_iter(
        parameters.map(|text| if text.contains(".u32") { 4 } else { 8 }),
    ))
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

entry_points! {
    fn cuInit(_, _: u32) {}
    fn cuDriverGetVersion(driver, version: &mut i32) { *version = driver.version }
    fn cuDeviceGet(_, device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetAttribute(_, value: &mut i32, which: CUdevice_attribute, _: i32) {
        *value = (which == CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED).into();
    }

    fn cuDevicePrimaryCtxRetain(driver, context: &mut u64, _: i32) {
        require!(driver.context == 0, "a second retain is not modelled");
        driver.context = driver.objects.create(Kind::Context);
        *context = driver.context;
    }
    fn cuDevicePrimaryCtxRelease_v2(driver, _: i32) {
        driver.objects.release(driver.context, Kind::Context);
    }
    fn cuCtxGetCurrent(_, context: &mut u64) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(driver, context: u64) {
        driver.objects.check(context, Kind::Context);
        CURRENT.set(context);
    }
    fn cuCtxSynchronize(driver) {
        require!(driver.captures.is_empty(), "the call is illegal in a capture");
        driver.finish();
    }

    fn cuModuleLoadData(driver, module: &mut u64, ptx: *const c_char) {
        *module = driver.create_in_context(Kind::Module);
        // SAFETY: PTX is passed as a C string.
        let text = unsafe { CStr::from_ptr(ptx) }.to_string_lossy();
        driver.module_texts.insert(*module, text.into());
    }
    fn cuModuleUnload(driver, module: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(module, Kind::Module);
    }
    fn cuModuleGetFunction(driver, function: &mut u64, module: u64, name: *const c_char) {
        driver.objects.check(module, Kind::Module);
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_owned();
        let sizes = parameter_sizes(&driver.module_texts[&module], &name.to_string_lossy());
        let parameter_sizes = sizes.ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        *function = driver.functions.len() as u64 + 1;
        driver.functions.insert(*function, Function { module, name, parameter_sizes });
    }
    fn cuFuncGetName(driver, name: &mut *const c_char, function: u64) {
        *name = driver.function(function).name.as_ptr();
    }
    fn cuFuncGetAttribute(driver, value: &mut i32, which: CUfunction_attribute, function: u64) {
        driver.function(function);
        let is_limit = which == CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        *value = if is_limit { 1024 } else { 0 };
    }
    fn cuFuncGetParamInfo(driver, function: u64, index: usize, at: &mut usize, size: &mut usize) {
        let sizes = &driver.function(function).parameter_sizes;
        *size = *sizes.get(index).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        *at = 8 * index;
    }

    fn cuMemHostAlloc(driver, start: &mut *mut u64, bytes: usize, _: u32) {
        driver.require_context();
        driver.forbid_in_strict_capture();
        // Never given back, so that no address is reused.
        *start = vec![0; bytes.div_ceil(8)].leak().as_mut_ptr();
        driver.objects.insert(start.addr() as u64, Kind::PinnedMemory, bytes as u64);
    }
    fn cuMemFreeHost(driver, start: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(start, Kind::PinnedMemory);
    }
    fn cuPointerGetAttribute(driver, value: *mut u64, which: CUpointer_attribute, address: u64) {
        driver.objects.find(address).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        if which == CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER {
            // SAFETY: the caller gives room for the attribute, which is 8 bytes.
            unsafe { value.write(address) };
        }
    }
}
