//! The few driver calls that the adapter makes itself. None of them passes through the hooks.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cuda_graph::cudarc::driver::{CudaContext, CudaStream};
use cuda_graph::sys::{
    CUcontext, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
    CUstreamCaptureStatus, Driver,
};
use cuda_graph::{DriverError, Result};

macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match Driver::get() {
            Ok(driver) => check(stringify!($name), driver.$name($($argument),*)),
            Err(error) => Err(error.into()),
        }
    };
}

fn check(call: &'static str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(DriverError::new(call, status).into()),
    }
}

/// The current context as a number, or zero.
#[inline]
pub(super) fn current_context() -> usize {
    let mut context = ptr::null_mut();
    if let Ok(driver) = Driver::get() {
        // SAFETY: the pointer is valid for a write. A failure leaves it null.
        _ = unsafe { driver.cuCtxGetCurrent(&mut context) };
    }
    context.expose_provenance()
}

pub(super) fn id_of(context: &CudaContext) -> usize {
    context.cu_ctx().expose_provenance()
}

/// The module of a kernel, as a number.
///
/// # Safety
///
/// `function` must be a live kernel.
pub(super) unsafe fn module_of(function: *mut c_void) -> Option<usize> {
    let mut module = ptr::null_mut();
    // SAFETY: by the caller's contract.
    let asked: Result<()> = unsafe { call!(cuFuncGetModule(&mut module, function.cast())) };
    asked.ok().map(|()| module.addr())
}

/// Makes a context current until it is dropped. Hooks must leave the thread as they found it.
pub(super) struct InContext(CUcontext);

impl InContext {
    pub(super) fn enter(context: &CudaContext) -> Result<Self> {
        let previous = Self(ptr::with_exposed_provenance_mut(current_context()));
        // SAFETY: cudarc keeps the context alive.
        unsafe { call!(cuCtxSetCurrent(context.cu_ctx().cast())) }?;
        Ok(previous)
    }
}

impl Drop for InContext {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago.
        warn(unsafe { call!(cuCtxSetCurrent(self.0)) });
    }
}

/// Logs a failure that nobody could receive.
pub(super) fn warn(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a clean-up call failed");
    }
}

/// A stream handle. Whoever makes one must keep the stream alive, and its context current.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stream(usize);

/// Where a capture stands: its id, and how many nodes the next one would follow, and the first.
#[derive(PartialEq, Eq)]
pub(super) struct Progress(u64, usize, Option<usize>);

impl Stream {
    pub(super) const PER_THREAD: Self = Self(2);

    pub(super) fn of(stream: &CudaStream) -> Self {
        Self::from_raw(stream.cu_stream().cast())
    }

    pub(super) fn from_raw(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    fn raw(self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub(super) fn is_capturing(self) -> bool {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive. An error means that a capture is in the way.
        let asked = unsafe { call!(cuStreamIsCapturing(self.raw(), &mut status)) };
        matches!(asked, Err(error) if !error.is_device_fault())
            || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    pub(super) fn capture_id(self) -> Option<u64> {
        Some(self.progress()?.0)
    }

    /// `None` unless a capture is open and valid.
    pub(super) fn progress(self) -> Option<Progress> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut nodes, mut edges, mut count) = (0, ptr::null(), ptr::null(), 0);
        // SAFETY: the stream is alive, and lends `count` nodes until the next call on it.
        unsafe {
            let no_graph = ptr::null_mut();
            call!(cuStreamGetCaptureInfo_v3(
                self.raw(),
                &mut status,
                &mut id,
                no_graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))
            .ok()
            .filter(|()| status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)?;
            Some(Progress(
                id,
                count,
                (count > 0).then(|| nodes.read().addr()),
            ))
        }
    }

    pub(super) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    pub(super) fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    /// # Safety
    ///
    /// For this and the next three: the device ranges must be allocated until the work has run.
    pub(super) unsafe fn copy(self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw())) }
    }

    /// # Safety
    ///
    /// See [`copy`](Self::copy).
    pub(super) unsafe fn zero(self, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemsetD8Async(to, 0, bytes, self.raw())) }
    }

    /// # Safety
    ///
    /// See [`copy`](Self::copy). `bytes` must be pageable, and the stream not capturing.
    pub(super) unsafe fn upload(self, to: u64, bytes: &[u8]) -> Result<()> {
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
    pub(super) unsafe fn download<T>(self, from: u64, to: &mut [T]) -> Result<()> {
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
    /// The caller must own the allocation, and the stream must follow every use of it.
    pub(super) unsafe fn free(self, address: u64) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuMemFreeAsync(address, self.raw())) }
    }
}

/// A stream that cudarc does not know of. One of cudarc's would switch its event tracking on.
pub(super) struct SideStream(pub(super) Stream, Arc<CudaContext>);

impl SideStream {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is valid for a write.
        unsafe {
            call!(cuStreamCreate(
                &mut stream,
                CUstream_flags::CU_STREAM_NON_BLOCKING.0
            ))
        }?;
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

pub(super) struct Event {
    handle: usize,
    _context: Arc<CudaContext>,
}

impl Event {
    /// An event after all that is on `stream` now, which must not be capturing.
    pub(super) fn after(stream: Stream, context: &Arc<CudaContext>) -> Result<Self> {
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

    pub(super) fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.raw(), stream.raw())) }
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw())) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event. Destroying one is allowed during a capture.
        warn(unsafe { call!(cuEventDestroy_v2(self.raw())) });
    }
}

/// Allocates device memory at once, also while this thread is capturing.
pub(super) fn allocate(bytes: usize) -> Result<u64> {
    let (mut mode, mut address) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, 0);
    // SAFETY: the pointers are valid, and the second exchange restores the mode.
    unsafe {
        call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let allocated = call!(cuMemAlloc_v2(&mut address, bytes));
        warn(call!(cuThreadExchangeStreamCaptureMode(&mut mode)));
        allocated.map(|()| address)
    }
}

/// # Safety
///
/// `address` must come from [`allocate`], and nothing may use it any more.
pub(super) unsafe fn deallocate(address: u64) -> Result<()> {
    // SAFETY: by the caller's contract.
    unsafe { call!(cuMemFree_v2(address)) }
}
