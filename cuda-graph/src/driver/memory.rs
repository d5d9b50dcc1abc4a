//! Allocation, eager transfers and the graph memory pool.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CUgraphMem_attribute, CUpointer_attribute, CUresult,
};
use cudarc::driver::{CudaContext, result};

use super::{Handle, StreamRef, destroy};
use crate::{Error, Result};

impl StreamRef<'_> {
    /// Allocates memory that work queued after this call may use. The caller has to free it.
    pub(crate) fn allocate(self, context: &CudaContext, bytes: usize) -> Result<u64> {
        // The driver gives no address for zero bytes, and every allocation needs its own.
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: the pointer is valid for a write, and the stream is alive.
        unsafe {
            if context.has_async_alloc() {
                call_relaxed!(cuMemAllocAsync(&mut address, bytes, self.0))?;
            } else {
                call_relaxed!(cuMemAlloc_v2(&mut address, bytes))?;
            }
        }
        Ok(address)
    }

    /// # Safety
    ///
    /// The range must be device memory that stays allocated until the stream has passed this call.
    pub(crate) unsafe fn zero(self, address: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.0)) }
    }

    /// Queues an upload. `source` has been read when this returns.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero), and the stream must not be capturing.
    pub(crate) unsafe fn upload(self, address: u64, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        // The device would read pinned memory later, and a wait for that could fail.
        let staged = is_known_to_driver(source.as_ptr().addr() as u64)?.then(|| source.to_vec());
        let host = staged.as_deref().unwrap_or(source).as_ptr();
        // SAFETY: the memory is pageable, which the driver reads before it returns.
        unsafe {
            call_relaxed!(cuMemcpyHtoDAsync_v2(
                address,
                host.cast(),
                source.len(),
                self.0
            ))
        }
    }

    /// Copies to the host and waits for it.
    ///
    /// # Safety
    ///
    /// As for [`upload`](Self::upload).
    pub(crate) unsafe fn download(self, address: u64, destination: &mut [u8]) -> Result<()> {
        if !destination.is_empty() {
            let (host, bytes) = (destination.as_mut_ptr(), destination.len());
            // SAFETY: `destination` stays borrowed until the copy has ended.
            unsafe { call_relaxed!(cuMemcpyDtoHAsync_v2(host.cast(), address, bytes, self.0)) }?;
        }
        self.synchronize()
    }
}

/// Frees device memory once `stream` has reached this call.
///
/// It goes through cudarc because an adopted slice came from there, and whoever interposes cudarc's
/// allocator has to see the free too.
///
/// # Safety
///
/// The caller must own the allocation, and `stream` must be ordered after every use of it.
pub(crate) unsafe fn free_on(
    stream: StreamRef<'_>,
    context: &CudaContext,
    address: u64,
) -> Result<()> {
    if context.has_async_alloc() {
        // SAFETY: by the caller's contract.
        Ok(unsafe { result::free_async(address, stream.0.cast()) }?)
    } else {
        stream.synchronize()?;
        // SAFETY: by the caller's contract, and the stream has drained.
        Ok(unsafe { result::free_sync(address) }?)
    }
}

/// Page-locked host memory. Unlike cudarc's it is cached, so it reads back quickly.
pub(crate) struct HostMemory {
    start: Handle<c_void>,
    context: Arc<CudaContext>,
}

impl HostMemory {
    pub(crate) fn zeroed(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: on success `start` points to at least `bytes` bytes that nobody else has.
        unsafe {
            call_relaxed!(cuMemHostAlloc(
                &mut start,
                bytes.max(1),
                CU_MEMHOSTALLOC_DEVICEMAP
            ))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self {
            start: Handle(start),
            context: context.clone(),
        })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: we own the memory.
        destroy(&self.context, || unsafe {
            call!(cuMemFreeHost(self.start.0))
        });
    }
}

/// The address under which kernels see pinned host memory.
pub(crate) fn device_address_of(host: *const u8) -> Result<u64> {
    let mut address = 0_u64;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    let out = (&raw mut address).cast();
    // SAFETY: the attribute is 8 bytes, and the driver only looks the address up.
    unsafe { call!(cuPointerGetAttribute(out, attribute, host.addr() as u64)) }?;
    Ok(address)
}

/// False for ordinary, pageable host memory.
pub(crate) fn is_known_to_driver(address: u64) -> Result<bool> {
    let mut memory_type = 0_u32;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let out = (&raw mut memory_type).cast();
    // SAFETY: the attribute is 4 bytes, and the driver only looks the address up.
    match unsafe { call!(cuPointerGetAttribute(out, attribute, address)) } {
        Err(Error::Driver(e)) if e.code == CUresult::CUDA_ERROR_INVALID_VALUE.0 => Ok(false),
        other => other.map(|()| true),
    }
}

/// The bytes that nothing has taken on the current context's device.
pub(crate) fn free_memory() -> Result<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the pointers are valid for writes.
    unsafe { call_relaxed!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok(free)
}

pub(crate) fn graph_memory(context: &CudaContext, counter: CUgraphMem_attribute) -> Result<u64> {
    let mut bytes = 0_u64;
    let out = (&raw mut bytes).cast();
    // SAFETY: every counter is 8 bytes.
    unsafe {
        call_relaxed!(cuDeviceGetGraphMemAttribute(
            context.cu_device(),
            counter,
            out
        ))
    }?;
    Ok(bytes)
}

pub(crate) fn trim_graph_memory(context: &CudaContext) -> Result<()> {
    let device = context.cu_device();
    // SAFETY: the driver trims only what no running or queued graph uses.
    unsafe { call_relaxed!(cuDeviceGraphMemTrim(device)) }?;
    for peak in [
        CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_USED_MEM_HIGH,
        CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH,
    ] {
        let mut zero = 0_u64;
        // SAFETY: every counter is 8 bytes.
        unsafe {
            call_relaxed!(cuDeviceSetGraphMemAttribute(
                device,
                peak,
                (&raw mut zero).cast()
            ))
        }?;
    }
    Ok(())
}
