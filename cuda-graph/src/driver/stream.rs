//! Streams, events and the start and end of a capture.

use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, PoisonError, RwLock};

use cuda_graph_sys::{
    CUevent_flags, CUevent_st, CUgraph, CUresult, CUstream, CUstream_flags, CUstream_st,
    CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamUpdateCaptureDependencies_flags as Update,
};
use cudarc::driver::{CudaContext, CudaStream};

use super::{GraphRef, Handle, RawGraph, UserObject, destroy, is_ready};
use crate::Result;

const LEGACY_STREAMS: [usize; 2] = [0, 1];
const PER_THREAD_STREAM: usize = 2;

/// Asking for a capture's id and graph while another thread begins or ends it crashes the driver.
static CAPTURE_STATE: RwLock<()> = RwLock::new(());

/// A borrowed stream. Its context must be current whenever a method is called.
#[derive(Clone, Copy)]
pub(crate) struct StreamRef<'a>(pub(super) CUstream, PhantomData<&'a ()>);

impl<'a> StreamRef<'a> {
    pub(crate) fn of(stream: &'a CudaStream) -> Self {
        Self(stream.cu_stream().cast(), PhantomData)
    }

    /// The calling thread's own stream, which every context has from the start.
    pub(crate) fn per_thread() -> Self {
        Self(ptr::without_provenance_mut(PER_THREAD_STREAM), PhantomData)
    }

    pub(crate) fn is_legacy(self) -> bool {
        LEGACY_STREAMS.contains(&self.0.addr())
    }

    pub(crate) fn is_per_thread(self) -> bool {
        self.0.addr() == PER_THREAD_STREAM
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is borrowed, so alive.
        unsafe { call_relaxed!(cuStreamSynchronize(self.0)) }
    }

    pub(crate) fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both are borrowed, so alive.
        unsafe { call!(cuStreamWaitEvent(self.0, event.handle.0, 0)) }
    }

    /// Queues a host function that does nothing.
    pub(crate) fn call_back(self) -> Result<()> {
        extern "C" fn nothing(_: *mut std::ffi::c_void) {}
        // SAFETY: the stream is alive, and the function uses no data.
        unsafe { call!(cuLaunchHostFunc(self.0, Some(nothing), ptr::null_mut())) }
    }

    /// The id of the capture that the stream is in. An invalidated capture is an error.
    pub(crate) fn capture_id(self) -> Result<Option<u64>> {
        self.with_capture(|id, _| Ok(id))
    }

    /// Whether the stream is in a capture, even an invalidated one. False if the driver cannot say.
    pub(crate) fn is_captured(self) -> bool {
        match self.is_capturing() {
            // The legacy stream gives this while a stream that it would wait for is captured.
            Err(crate::Error::Driver(e)) => {
                e.code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT.0
            }
            other => matches!(other, Ok(true) | Err(crate::Error::Capture(_))),
        }
    }

    /// Refuses a stream that is being captured, by whatever code.
    pub(crate) fn require_eager(self) -> Result<()> {
        match self.is_capturing()? {
            true => Err(crate::Error::StreamCapturing),
            false => Ok(()),
        }
    }

    /// Whether a capture is open. Unlike its id, this is safe to ask while another thread ends it.
    pub(crate) fn is_capturing(self) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamIsCapturing(self.0, &mut status)) }?;
        is_active(status)
    }

    /// Calls `look` with the id and the graph of the open capture, which we cannot end meanwhile.
    fn with_capture<R>(self, look: impl FnOnce(u64, CUgraph) -> Result<R>) -> Result<Option<R>> {
        if !self.is_capturing()? {
            return Ok(None);
        }
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph) = (0, ptr::null_mut());
        let _steady = CAPTURE_STATE.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive, and the outputs left null are optional.
        unsafe {
            call!(cuStreamGetCaptureInfo_v3(
                self.0,
                &mut status,
                &mut id,
                &mut graph,
                ptr::null_mut(),
                ptr::null_mut(),
                ptr::null_mut(),
            ))
        }?;
        is_active(status)?.then(|| look(id, graph)).transpose()
    }

    pub(crate) fn begin_capture(self) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let _alone = CAPTURE_STATE
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamBeginCapture_v2(self.0, mode)) }
    }

    pub(crate) fn end_capture(self, context: &Arc<CudaContext>) -> Result<RawGraph> {
        let mut graph = ptr::null_mut();
        let _alone = CAPTURE_STATE
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive, and on success the graph is ours alone.
        unsafe {
            call!(cuStreamEndCapture(self.0, &mut graph))?;
            Ok(RawGraph::adopt(graph, context))
        }
    }

    /// Makes the graph that the stream is being captured into hold `object`.
    pub(crate) fn attach(self, object: &UserObject) -> Result<()> {
        // SAFETY: the driver has just lent this graph, and allows attaching in mid-capture.
        self.with_capture(|_, graph| unsafe { object.retain_in(graph) })?
            .ok_or_else(|| crate::CaptureError::Invalidated.into())
    }

    /// Records a copy of `child` into the stream's capture, as if it had been launched there.
    pub(crate) fn record_child(self, child: GraphRef<'_>) -> Result<()> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut node) = (ptr::null_mut(), ptr::null_mut());
        let (mut last, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
        let _steady = CAPTURE_STATE.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive, and the id is optional.
        unsafe {
            call!(cuStreamGetCaptureInfo_v3(
                self.0,
                &mut status,
                ptr::null_mut(),
                &mut graph,
                &mut last,
                &mut edges,
                &mut count,
            ))
        }?;
        if !is_active(status)? {
            return Err(crate::CaptureError::Invalidated.into());
        }
        let (child, set) = (
            child.handle().0,
            Update::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0,
        );
        // SAFETY: the driver has lent the graph and its last nodes until the next call on the
        // stream, and allows adding to it in mid-capture. Plain edges are the strictest kind.
        unsafe {
            super::links::following(|| {
                call!(cuGraphAddChildGraphNode(
                    &mut node, graph, last, count, child
                ))
            })?;
            call!(cuStreamUpdateCaptureDependencies_v2(
                self.0,
                &mut node,
                ptr::null(),
                1,
                set
            ))
        }
    }
}

fn is_active(status: CUstreamCaptureStatus) -> Result<bool> {
    match status {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(false),
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(true),
        _ => Err(crate::CaptureError::Invalidated.into()),
    }
}

/// A stream that cudarc does not know of. One of cudarc's would switch its event tracking on.
pub(crate) struct PrivateStream {
    handle: Handle<CUstream_st>,
    context: Arc<CudaContext>,
}

impl PrivateStream {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(cuStreamCreate(&mut stream, flags)) }?;
        Ok(Self {
            handle: Handle(stream),
            context: context.clone(),
        })
    }

    pub(crate) fn get(&self) -> StreamRef<'_> {
        StreamRef(self.handle.0, PhantomData)
    }
}

impl Drop for PrivateStream {
    fn drop(&mut self) {
        // SAFETY: we own the stream. Work queued on it still completes.
        destroy(&self.context, || unsafe {
            call!(cuStreamDestroy_v2(self.handle.0))
        });
    }
}

pub(crate) struct Event {
    handle: Handle<CUevent_st>,
    context: Arc<CudaContext>,
}

impl Event {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let mut event = ptr::null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(cuEventCreate(&mut event, flags)) }?;
        Ok(Self {
            handle: Handle(event),
            context: context.clone(),
        })
    }

    pub(crate) fn record(&self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.handle.0, stream.0)) }
    }

    pub(crate) fn has_fired(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        is_ready(unsafe { call_relaxed!(cuEventQuery(self.handle.0)) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call_relaxed!(cuEventSynchronize(self.handle.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event. Streams that wait for it are not affected.
        destroy(&self.context, || unsafe {
            call!(cuEventDestroy_v2(self.handle.0))
        });
    }
}
