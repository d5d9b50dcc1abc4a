//! Modules, and what the driver knows about a kernel.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{CUfunc_st, CUfunction, CUfunction_attribute, CUmod_st, CUresult};
use cudarc::driver::{CudaContext, CudaFunction};

use super::{ContextId, Handle, destroy, text_at};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct FunctionFacts {
    pub(crate) mangled_name: String,
    pub(crate) parameter_offsets: Vec<usize>,
    pub(crate) parameter_sizes: Vec<usize>,
    pub(crate) max_threads: u32,
    /// The cluster size that was fixed at compile time.
    pub(crate) cluster: Option<[u32; 3]>,
}

impl FunctionFacts {
    pub(crate) fn of(function: &CudaFunction) -> Result<Self> {
        // SAFETY: cudarc keeps the module loaded.
        unsafe { Self::query(function.cu_function().cast()) }
    }

    /// # Safety
    ///
    /// The function's module must be loaded.
    pub(crate) unsafe fn query(function: CUfunction) -> Result<Self> {
        let mut facts = Self::default();
        // SAFETY: the function is alive, and so is the name that it lends.
        unsafe {
            let mut name = ptr::null();
            call!(cuFuncGetName(&mut name, function))?;
            facts.mangled_name = text_at(name).unwrap_or_default();
            facts.max_threads = attribute(
                function,
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            )?;
            facts.cluster = required_cluster(function)?;
        }
        loop {
            let (index, mut offset, mut size) = (facts.parameter_sizes.len(), 0, 0);
            // SAFETY: the function is alive, and an index past the end is only an error.
            match unsafe { call!(cuFuncGetParamInfo(function, index, &mut offset, &mut size)) } {
                Ok(()) => {
                    facts.parameter_offsets.push(offset);
                    facts.parameter_sizes.push(size);
                }
                Err(Error::Driver(end)) if end.code == CUresult::CUDA_ERROR_INVALID_VALUE.0 => {
                    return Ok(facts);
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// # Safety
///
/// The function's module must be loaded.
unsafe fn attribute(function: CUfunction, which: CUfunction_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: by the caller's contract.
    unsafe { call!(cuFuncGetAttribute(&mut value, which, function)) }?;
    Ok(u32::try_from(value).unwrap_or(0))
}

/// # Safety
///
/// The function's module must be loaded.
pub(super) unsafe fn required_cluster(function: CUfunction) -> Result<Option<[u32; 3]>> {
    // SAFETY: by the caller's contract.
    let get = |which| unsafe { attribute(function, which) };
    match get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)? {
        0 => Ok(None),
        width => Ok(Some([
            width,
            get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?,
            get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?,
        ])),
    }
}

/// Not part of [`FunctionFacts`], because the user can raise it at any time.
///
/// # Safety
///
/// The function's module must be loaded.
pub(crate) unsafe fn max_dynamic_shared_bytes(function: CUfunction) -> Result<u32> {
    let which = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: by the caller's contract.
    unsafe { attribute(function, which) }
}

/// Leaves the function's context current, and says which it is.
pub(crate) fn context_of(function: &CudaFunction) -> Result<ContextId> {
    // Neither cudarc nor the driver has a query for this, but cudarc binds the context here.
    function.max_threads_per_block()?;
    ContextId::current()
}

pub(crate) struct Module {
    handle: Handle<CUmod_st>,
    context: Arc<CudaContext>,
}

impl Module {
    pub(crate) fn load(context: &Arc<CudaContext>, ptx: &CStr) -> Result<Self> {
        let mut module = ptr::null_mut();
        // SAFETY: PTX is passed as a C string.
        unsafe { call_relaxed!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        Ok(Self {
            handle: Handle(module),
            context: context.clone(),
        })
    }

    pub(crate) fn function(&self, name: &CStr) -> Result<Handle<CUfunc_st>> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is alive.
        unsafe {
            call_relaxed!(cuModuleGetFunction(
                &mut function,
                self.handle.0,
                name.as_ptr()
            ))
        }?;
        Ok(Handle(function))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: we own the module, and whatever can run its kernels owns us.
        destroy(&self.context, || unsafe {
            call!(cuModuleUnload(self.handle.0))
        });
    }
}
