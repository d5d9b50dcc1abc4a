//! Makes streams without disturbing other threads.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::error::Result;

/// A stream with a `CudaContext` object of its own.
///
/// With event tracking on, cudarc's first stream waits for the whole context, which would end any
/// other thread's capture.
pub(crate) fn new_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
    let context = cuda_graph::context(ordinal)?;
    // SAFETY: the context object is new, so it has no slice that could miss an event.
    unsafe {
        context.disable_event_tracking();
        let stream = context.new_stream();
        context.enable_event_tracking();
        Ok(stream?)
    }
}
