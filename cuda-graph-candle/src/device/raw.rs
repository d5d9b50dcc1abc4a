//! The few driver calls that the adapter makes itself. None of them passes through the hooks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cuda_graph::cudarc::driver::{CudaContext, CudaStream};
use cuda_graph::sys::{
    CUcontext, CUevent_flags, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUresult,
    CUstream, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus, Driver,
};
use cuda_graph::{DriverError, Result};

use crate::trace::Kernel;

macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match cuda_graph::sys::Driver::get() {
            Ok(driver) => $crate::device::raw::check(stringify!($name), driver.$name($($argument),*)),
            Err(error) => Err(error.into()),
        }
    };
}

pub(super) use call;

pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(DriverError::new(call, status).into()),
    }
}

/// The current context as a number, or zero.
#[inline]
pub(crate) fn current_context() -> usize {
    let mut context = ptr::null_mut();
    if let Ok(driver) = Driver::get() {
        // SAFETY: the pointer is valid for a write. A failure leaves it null.
        _ = unsafe { driver.cuCtxGetCurrent(&mut context) };
    }
    context.expose_provenance()
}

pub(crate) fn id_of(context: &CudaContext) -> usize {
    context.cu_ctx().expose_provenance()
}

/// The module of a kernel, as a number.
///
/// # Safety
///
/// `function` must be a live kernel.
pub(crate) unsafe fn module_of(function: *mut c_void) -> Option<usize> {
    let mut module = ptr::null_mut();
    // SAFETY: by the caller's contract.
    let asked: Result<()> = unsafe { call!(cuFuncGetModule(&mut module, function.cast())) };
    asked.ok().map(|()| module.addr())
}

/// The size of each parameter of a kernel.
///
/// # Safety
///
/// `function` must be a live kernel.
pub(crate) unsafe fn parameter_sizes(function: *mut c_void) -> Vec<usize> {
    let size_of_parameter = |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: by the caller's contract. An index past the end is only an error.
        let asked: Result<()> = unsafe {
            call!(cuFuncGetParamInfo(
                function.cast(),
                index,
                &mut offset,
                &mut size
            ))
        };
        asked.ok().map(|()| size)
    };
    (0..).map_while(size_of_parameter).collect()
}

/// Makes a context current until it is dropped. Hooks must leave the thread as they found it.
pub(crate) struct InContext(Option<CUcontext>);

impl InContext {
    pub(crate) fn enter(context: &CudaContext) -> Result<Self> {
        // SAFETY: cudarc keeps the context alive.
        unsafe { Self::enter_by_id(id_of(context)) }
    }

    /// # Safety
    ///
    /// `context` must be the [number](id_of) of a live context.
    pub(crate) unsafe fn enter_by_id(context: usize) -> Result<Self> {
        let mut previous = ptr::null_mut();
        // SAFETY: the pointer is valid for a write.
        let asked: Result<()> = unsafe { call!(cuCtxGetCurrent(&mut previous)) };
        if previous.addr() == context {
            return Ok(Self(None));
        }
        // SAFETY: by the caller's contract.
        unsafe { call!(cuCtxSetCurrent(ptr::with_exposed_provenance_mut(context))) }?;
        Ok(Self(asked.ok().map(|()| previous)))
    }
}

impl Drop for InContext {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it was current a moment ago.
            warn(unsafe { call!(cuCtxSetCurrent(previous)) });
        }
    }
}

/// Logs a failure that cannot be returned to any caller.
pub(crate) fn warn(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a clean-up call failed");
    }
}

/// A stream handle. Whoever makes one must keep the stream alive, and its context current.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(usize);

/// Where a capture stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) id: u64,
    /// The graph that it records into, as a number.
    pub(crate) graph: usize,
    /// How many nodes the next one would follow, and the first of them.
    pub(crate) tails: usize,
    pub(crate) tail: Option<usize>,
}

impl Stream {
    pub(crate) const PER_THREAD: Self = Self(2);

    pub(crate) fn of(stream: &CudaStream) -> Self {
        Self::from_raw(stream.cu_stream().cast())
    }

    pub(crate) fn from_raw(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// The stream that every blocking one is ordered with.
    pub(crate) fn is_legacy(self) -> bool {
        self.0 < Self::PER_THREAD.0
    }

    pub(crate) fn raw(self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub(crate) fn is_capturing(self) -> bool {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive. An error means that a capture is in the way.
        let asked = unsafe { call!(cuStreamIsCapturing(self.raw(), &mut status)) };
        matches!(asked, Err(error) if !error.is_device_fault())
            || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    pub(crate) fn capture_id(self) -> Option<u64> {
        Some(self.progress()?.id)
    }

    /// `None` unless a capture is open and valid.
    pub(crate) fn progress(self) -> Option<Progress> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut nodes, mut edges, mut count) = (0, ptr::null(), ptr::null(), 0);
        // SAFETY: the stream is alive, and lends `count` nodes until the next call on it.
        unsafe {
            let mut graph = ptr::null_mut();
            call!(cuStreamGetCaptureInfo_v3(
                self.raw(),
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))
            .ok()
            .filter(|()| status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)?;
            Some(Progress {
                id,
                graph: graph.expose_provenance(),
                tails: count,
                tail: (count > 0).then(|| nodes.read().addr()),
            })
        }
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    /// The driver's pool keeps what has been freed on a stream until that is synchronised.
    pub(crate) fn release_spare_memory(self) {
        if !self.is_capturing() {
            warn(in_relaxed_mode(|| self.synchronize()));
        }
    }

    pub(crate) fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    /// # Safety
    ///
    /// The device ranges must be allocated until the work has run.
    pub(crate) unsafe fn copy(self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw())) }
    }

    /// # Safety
    ///
    /// See [`copy`](Self::copy).
    pub(crate) unsafe fn fill(self, to: u64, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemsetD8Async(to, value, bytes, self.raw())) }
    }

    /// # Safety
    ///
    /// See [`copy`](Self::copy). `bytes` must be pageable, and the stream not capturing.
    pub(crate) unsafe fn upload(self, to: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: by the caller's contract. The driver stages pageable memory before it returns.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                to,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.raw()
            ))
        }
    }

    /// # Safety
    ///
    /// See [`upload`](Self::upload). Every bit pattern must be a valid `T`.
    pub(crate) unsafe fn download<T>(self, from: u64, to: &mut [T]) -> Result<()> {
        // SAFETY: by the caller's contract. A copy to pageable memory has ended when it returns.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                to.as_mut_ptr().cast(),
                from,
                size_of_val(to),
                self.raw()
            ))
        }
    }

    /// # Safety
    ///
    /// The kernel's function must be loaded, and its arguments right for it until it has run.
    pub(crate) unsafe fn launch(self, kernel: &Kernel) -> Result<()> {
        let mut attributes = Vec::new();
        let mut add = |id, write: &dyn Fn(&mut CUlaunchAttribute)| {
            let mut attribute = CUlaunchAttribute {
                id,
                ..Default::default()
            };
            write(&mut attribute);
            attributes.push(attribute);
        };
        if let Some([x, y, z]) = kernel.attributes.cluster {
            add(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                &|attribute| {
                    let value = &mut attribute.value;
                    (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
                },
            );
        }
        if kernel.attributes.cooperative {
            add(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                &|attribute| attribute.value.cooperative = 1,
            );
        }
        if kernel.attributes.programmatic {
            let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            add(id, &|attribute| {
                attribute.value.programmaticStreamSerializationAllowed = 1
            });
        }
        let config = CUlaunchConfig {
            gridDimX: kernel.grid[0],
            gridDimY: kernel.grid[1],
            gridDimZ: kernel.grid[2],
            blockDimX: kernel.block[0],
            blockDimY: kernel.block[1],
            blockDimZ: kernel.block[2],
            sharedMemBytes: kernel.shared_bytes,
            hStream: self.raw(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let function = ptr::with_exposed_provenance_mut(kernel.function.handle);
        let places = kernel
            .each_argument()
            .map(|bytes| bytes.as_ptr().cast_mut().cast());
        let mut places: Vec<*mut c_void> = places.collect();
        // SAFETY: by the caller's contract. The driver only reads the arguments, during the call.
        unsafe {
            call!(cuLaunchKernelEx(
                &config,
                function,
                places.as_mut_ptr(),
                ptr::null_mut()
            ))
        }
    }

    /// # Safety
    ///
    /// The caller must own the allocation, and the stream must follow every use of it.
    pub(crate) unsafe fn free(self, address: u64) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemFreeAsync(address, self.raw())) }
    }
}

/// A stream that cudarc does not know of. One of cudarc's would switch its event tracking on.
pub(crate) struct SideStream(pub(crate) Stream, pub(crate) Arc<CudaContext>);

impl SideStream {
    pub(crate) fn new(context: &Arc<CudaContext>, flags: CUstream_flags) -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(cuStreamCreate(&mut stream, flags.0)) }?;
        Ok(Self(Stream::from_raw(stream.cast()), context.clone()))
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: we own the stream.
        warn(
            InContext::enter(&self.1)
                .and_then(|_entered| unsafe { call!(cuStreamDestroy_v2(self.0.raw())) }),
        );
    }
}

pub(crate) struct Event {
    handle: usize,
    _context: Arc<CudaContext>,
}

impl Event {
    /// An event after all that is on `stream` now, which must not be capturing.
    pub(crate) fn after(stream: Stream, context: &Arc<CudaContext>) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is valid for a write.
        unsafe {
            call!(cuEventCreate(
                &mut event,
                CUevent_flags::CU_EVENT_DISABLE_TIMING.0
            ))
        }?;
        let event = Self {
            handle: event.expose_provenance(),
            _context: context.clone(),
        };
        event.record(stream).map(|()| event)
    }

    fn raw(&self) -> cuda_graph::sys::CUevent {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    pub(crate) fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.raw(), stream.raw())) }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw())) }
    }

    /// Whether the work before it is still running.
    pub(crate) fn is_pending(&self) -> bool {
        // SAFETY: the event is alive.
        let asked = in_relaxed_mode(|| unsafe { call!(cuEventQuery(self.raw())) });
        let not_ready = cuda_graph::sys::CUresult::CUDA_ERROR_NOT_READY.0;
        matches!(asked, Err(cuda_graph::Error::Driver(error)) if error.code == not_ready)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event. Destroying one is allowed during a capture.
        warn(unsafe { call!(cuEventDestroy_v2(self.raw())) });
    }
}

/// Makes `calls` in relaxed capture mode. They must have nothing to do with this thread's capture,
/// which would otherwise forbid them.
pub(crate) fn in_relaxed_mode<R>(calls: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is valid, and the second exchange restores the mode.
    let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    exchange()?;
    let result = calls();
    warn(exchange());
    result
}

/// Allocates device memory at once, also while this thread is capturing.
pub(crate) fn allocate(bytes: usize) -> Result<u64> {
    let mut address = 0;
    // SAFETY: the pointer is valid for a write.
    in_relaxed_mode(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }).map(|()| address)
}

/// # Safety
///
/// `address` must come from [`allocate`], and nothing may use it any more.
pub(crate) unsafe fn deallocate(address: u64) -> Result<()> {
    // SAFETY: by the caller's contract.
    unsafe { call!(cuMemFree_v2(address)) }
}

/// Empty if it cannot be found.
pub(crate) fn stack_of_this_thread() -> Range<u64> {
    fn ask() -> Range<u64> {
        let (mut attributes, mut start, mut bytes) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
        // SAFETY: the first call initialises the attributes if it succeeds, and the last frees them.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut bytes);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
        }
        start.addr() as u64..(start.addr() + bytes) as u64
    }
    // For the main thread, asking reads a file.
    thread_local!(static STACK: Range<u64> = ask());
    STACK.with(Range::clone)
}
