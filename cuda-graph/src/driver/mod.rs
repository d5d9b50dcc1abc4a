//! The only layer that calls the driver: owned handles, and results as [`Error`]s.
//!
//! Each owned handle keeps its context alive and calls the driver when dropped, so the rest of the
//! crate holds it in a [`Deferred`](crate::own::Deferred).
#![allow(unsafe_code)]

/// Calls a driver function and checks its result.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match cuda_graph_sys::Driver::get() {
            Ok(driver) => crate::driver::check(stringify!($name), driver.$name($($argument),*)),
            Err(error) => Err(crate::Error::Load(error)),
        }
    };
}

mod eager;
/// Like `call!`, but in relaxed capture mode. A call that queries, waits or allocates needs that,
/// or it would invalidate any capture that another thread has begun in global mode.
macro_rules! call_relaxed {
    ($($call:tt)*) => {
        crate::driver::RelaxedMode::enter().and_then(|_relaxed| call!($($call)*))
    };
}

mod executable;
mod function;
mod graph;
mod links;
mod memory;
mod node;
mod read;
mod stream;
mod user_object;

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::{fmt, ptr};

use cuda_graph_sys::{CUcontext, CUresult, CUstreamCaptureMode, Driver, Version};
use cudarc::driver::CudaContext;

use crate::{DriverError, Error, Result};

pub(crate) use self::executable::{RawExecutable, Rejection};
pub(crate) use self::function::{FunctionFacts, Module, context_of, max_dynamic_shared_bytes};
pub(crate) use self::graph::{GraphRef, RawGraph};
pub(crate) use self::memory::{
    HostMemory, device_address_of, free_memory, free_on, graph_memory, is_known_to_driver,
    trim_graph_memory,
};
pub(crate) use self::node::{NodeHandle, NodeParams, copy_params};
pub(crate) use self::read::{
    Audit, Clusters, NodeWork, Outline, audit, clusters, make_chain, outline, parameters,
    work_in_order, work_of,
};
pub(crate) use self::stream::{Event, PrivateStream, StreamRef};
pub(crate) use self::user_object::UserObject;

/// A driver handle that its holder does not own.
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: a handle is only a name. Using one is `unsafe`, and its user answers for the locking.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies a driver context, which several cudarc objects may stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ContextId(usize);

impl ContextId {
    pub(crate) fn current() -> Result<Self> {
        Ok(Self(current_context()?.addr()))
    }

    pub(crate) fn of(context: &CudaContext) -> Self {
        Self(context.cu_ctx().addr())
    }
}

#[inline]
fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        Ok(())
    } else {
        Err(DriverError::new(call, status).into())
    }
}

/// # Safety
///
/// `text` must be null or a C string.
unsafe fn text_at(text: *const c_char) -> Option<String> {
    // SAFETY: not null, so a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

pub(crate) fn version() -> Result<Version> {
    Ok(Driver::get()?.version())
}

fn raw_context(context: &CudaContext) -> CUcontext {
    context.cu_ctx().cast()
}

fn current_context() -> Result<CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: the pointer is valid for a write.
    unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
    Ok(current)
}

/// Makes `context` current. cudarc's own method may return an unrelated error that it has stored.
#[inline]
pub(crate) fn bind(context: &CudaContext) -> Result<()> {
    if current_context()? == raw_context(context) {
        return Ok(());
    }
    // SAFETY: cudarc keeps the context alive.
    unsafe { call!(cuCtxSetCurrent(raw_context(context))) }
}

/// Runs a destructor's driver call, whose failure nobody could receive.
fn destroy(context: &CudaContext, call: impl FnOnce() -> Result<()>) {
    // The handle names its own context, so the call is worth making even if binding fails.
    if let Err(error) = bind(context).and(call()) {
        tracing::warn!(%error, "a driver object may not have been released");
    }
}

/// Keeps this thread in relaxed capture mode, where its calls invalidate no other thread's capture.
pub(crate) struct RelaxedMode(CUstreamCaptureMode, PhantomData<*const ()>);

impl RelaxedMode {
    pub(crate) fn enter() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for a read and a write.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode, PhantomData))
    }
}

impl Drop for RelaxedMode {
    fn drop(&mut self) {
        // SAFETY: this is the mode that the thread had before.
        if let Err(error) = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.0)) } {
            tracing::debug!(%error, "the thread's capture mode could not be restored");
        }
    }
}

/// The driver's answer to a query that may say "not yet".
fn is_ready(result: Result<()>) -> Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Error::Driver(error)) if error.code == CUresult::CUDA_ERROR_NOT_READY.0 => Ok(false),
        Err(error) => Err(error),
    }
}
