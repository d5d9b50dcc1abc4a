//! The functions that [`install_hooks!`](crate::install_hooks) puts in front of the real ones.
//!
//! candle links CUDA's libraries dynamically, and the linker prefers a definition in the program to
//! one in a shared library. The real functions are found with `dlsym(RTLD_NEXT)`.
//!
//! # Why a safe step cannot reach freed memory
//!
//! A recorded op can name three kinds of resource that safe code can destroy.
//!
//! - Memory that the step allocated. It comes from an arena whose chunks the piece or graph holds.
//! - Older memory, modules, library handles, generators and communicators. Each is entered in a table
//!   before an op can name it. Its release is held back until the piece is launched, and while a graph
//!   replays it.
//! - Host memory. An upload is copied at once. A download ends the piece before it is made.
//!
//! Whatever else needs the device now, such as a wait or an allocation on another stream, first
//! launches what has been recorded. So the step never sees a value that has not been computed. If
//! that launch fails, the step's later calls fail too.
//!
//! # Safety
//!
//! Each function has the contract of the one that it is named after.
#![allow(
    non_snake_case,
    missing_docs,
    clippy::missing_safety_doc,
    clippy::too_many_arguments
)]

mod convolution;
mod libraries;
mod nccl;
mod runtime;

use std::slice;

use cuda_graph::sys::CUresult;

pub use self::convolution::*;
pub use self::libraries::*;
pub use self::nccl::*;
pub use self::runtime::*;
pub use super::forward::Raw;
use super::forward::{SUCCESS, real};
use super::neighbours::{self, Words};
use super::process::{self, TABLE};
use super::recorder::{self, Handled};
use super::stop::Stop;
use super::{frees, gate, modules};
use crate::device::raw::{self, InContext, Stream};
use crate::device::readback;
use crate::memory::pins::Resource;
use crate::trace::{Launch, Op};

/// The same number in the driver and the runtime, as are the next two.
const REFUSED: u32 = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED.0;
const INVALID_CONTEXT: u32 = CUresult::CUDA_ERROR_INVALID_CONTEXT.0;
const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY.0;

/// Has other threads' steps compute what a call is given. Returns false if one cannot.
pub(crate) fn await_inputs(words: Words<'_>) -> bool {
    if neighbours::count() <= usize::from(recorder::is_active()) {
        return true;
    }
    let touched = neighbours::touched_by(words, recorder::watch());
    let run = || {
        let have_run = touched.iter().all(|step| step.run_pending());
        process::catch_up();
        have_run
    };
    touched.is_empty() || recorder::paused(Stop::Shared, run).unwrap_or(false)
}

// Eager candle calls the hooks for every operation, between driver calls that flush the instruction
// cache. So each keeps its eager path in one piece, and the rest out of line.

/// Records a call that puts work on a stream, or else forwards it.
#[inline]
fn submit(
    stream: Raw,
    words: impl Fn(&mut dyn FnMut(u64)),
    record: impl FnOnce(Stream) -> Handled,
    forward: impl FnOnce(Raw) -> u32,
) -> u32 {
    match neighbours::are_quiet(Stream::from_raw(stream)) {
        true => forward(stream),
        false => submit_with_care(Stream::from_raw(stream), &words, record, forward),
    }
}

#[inline(never)]
fn submit_with_care(
    stream: Stream,
    words: Words<'_>,
    record: impl FnOnce(Stream) -> Handled,
    forward: impl FnOnce(Raw) -> u32,
) -> u32 {
    match await_inputs(words).then(|| record(stream)) {
        Some(Handled::No) => neighbours::call_beside(stream, |stream| forward(stream.raw().cast())),
        Some(Handled::With(status)) => status,
        Some(Handled::Refused) | None => REFUSED,
    }
}

/// Forwards a call on a stream once the device has caught up with the step.
fn interrupt(
    reason: Stop,
    stream: Raw,
    addresses: &[u64],
    forward: impl FnOnce(Raw) -> u32,
) -> u32 {
    let call = || {
        neighbours::call_beside(Stream::from_raw(stream), |stream| {
            forward(stream.raw().cast())
        })
    };
    match await_inputs(&|visit| addresses.iter().copied().for_each(visit)) {
        true => recorder::paused(reason, call).unwrap_or(REFUSED),
        false => REFUSED,
    }
}

/// For a launch that passes no hook, and that `forward` makes. Its context must be current.
///
/// # Safety
///
/// The launch must be one that the driver could be given.
#[inline]
pub(crate) unsafe fn launch(launch: &Launch, stream: Raw, forward: impl FnOnce(Raw) -> u32) -> u32 {
    // SAFETY: by the caller's contract.
    let words = |visit: &mut dyn FnMut(u64)| unsafe {
        let sizes = modules::parameter_sizes(launch.function);
        let arguments = readback::pack(launch.arguments, &sizes).unwrap_or_default();
        crate::trace::visit_arguments(&arguments, &sizes, visit);
    };
    // SAFETY: by the caller's contract.
    submit(
        stream,
        words,
        |stream| unsafe { recorder::launch(launch, stream) },
        forward,
    )
}

/// Serves a stream-ordered allocation from the step's arena, or enters the real one in the table.
#[inline]
unsafe fn allocate(address: *mut u64, bytes: usize, stream: Raw, real: impl Fn(Raw) -> u32) -> u32 {
    // SAFETY: the caller passes a valid place for the address.
    let record = |stream| recorder::allocate(bytes, stream, |block| unsafe { *address = block });
    submit(
        stream,
        |_| (),
        record,
        |stream| {
            let mut status = real(stream);
            if status == OUT_OF_MEMORY {
                process::give_memory_back(Stream::from_raw(stream));
                status = real(stream);
            }
            if status == SUCCESS && bytes > 0 {
                // SAFETY: the call has written the address.
                TABLE.insert(
                    Resource::Memory(unsafe { *address }),
                    bytes as u64,
                    raw::current_context(),
                    None,
                );
            }
            status
        },
    )
}

#[inline]
unsafe fn free(address: u64, stream: Raw, real: impl Fn(Raw) -> u32) -> u32 {
    // The context of memory that no step or graph can need.
    let plain = (!recorder::is_active())
        .then(|| TABLE.forget(Resource::Memory(address)))
        .flatten();
    if plain.is_some()
        && process::has_one_context()
        && neighbours::are_quiet(Stream::from_raw(stream))
    {
        match real(stream) {
            INVALID_CONTEXT => {}
            status => return status,
        }
    }
    // SAFETY: the caller gives the memory up, after its work on `stream`.
    unsafe { free_with_care(address, stream, plain, real) }
}

#[inline(never)]
unsafe fn free_with_care(
    address: u64,
    stream: Raw,
    plain: Option<usize>,
    real: impl Fn(Raw) -> u32,
) -> u32 {
    // cudarc frees without binding its context, which a new thread does not have.
    let is_unbound = !recorder::is_active() && raw::current_context() == 0;
    let context = is_unbound.then(|| plain.or_else(|| TABLE.context_of(Resource::Memory(address))));
    // SAFETY: the memory's owner keeps its context alive.
    let _entered = (context.flatten()).map(|context| unsafe { InContext::enter_by_id(context) });
    let stream = Stream::from_raw(stream);
    let owner = frees::other_gpu(address, plain);
    // An empty tensor from before the step has nothing to free.
    let is_empty = address == 0 && recorder::is_active();
    // SAFETY: by the caller's contract.
    if is_empty || (plain.is_none() && unsafe { frees::free_memory(address, stream) }) {
        return SUCCESS;
    }
    // In a step this is memory that the table does not know. It is freed even if the step is lost.
    let call = || frees::free_on(stream, owner.as_deref(), |stream| real(stream.raw().cast()));
    recorder::paused(Stop::OtherStream, call).unwrap_or_else(|call| call())
}

#[inline]
pub unsafe fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unsafe {
        allocate(address, bytes, stream, |stream| {
            real::cuMemAllocAsync(address, bytes, stream)
        })
    }
}

#[inline]
pub unsafe fn cuMemFreeAsync(address: u64, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unsafe {
        free(address, stream, |stream| {
            real::cuMemFreeAsync(address, stream)
        })
    }
}

#[inline]
pub unsafe fn cuMemcpyHtoDAsync_v2(to: u64, from: Raw, bytes: usize, stream: Raw) -> u32 {
    let record = |stream| match bytes {
        0 => recorder::upload(to, &[], stream),
        // SAFETY: the caller passes that many readable bytes.
        _ => recorder::upload(
            to,
            unsafe { slice::from_raw_parts(from.cast(), bytes) },
            stream,
        ),
    };
    // SAFETY: the caller's own call.
    submit(
        stream,
        |visit| visit(to),
        record,
        |stream| unsafe { real::cuMemcpyHtoDAsync_v2(to, from, bytes, stream) },
    )
}

#[inline]
pub unsafe fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Raw) -> u32 {
    let record = |stream| recorder::transfer(Op::Copy { to, from, bytes }, stream);
    // SAFETY: the caller's own call.
    let forward = |stream| unsafe { real::cuMemcpyDtoDAsync_v2(to, from, bytes, stream) };
    submit(
        stream,
        |visit| [to, from].into_iter().for_each(visit),
        record,
        forward,
    )
}

#[inline]
pub unsafe fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Raw) -> u32 {
    let record = |stream| recorder::transfer(Op::Fill { to, value, bytes }, stream);
    // SAFETY: the caller's own call.
    submit(
        stream,
        |visit| visit(to),
        record,
        |stream| unsafe { real::cuMemsetD8Async(to, value, bytes, stream) },
    )
}

#[inline]
#[rustfmt::skip]
pub unsafe fn cuLaunchKernel(
    function: Raw, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
    block_z: u32, shared_bytes: u32, stream: Raw, arguments: Raw, extra: Raw,
) -> u32 {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let described = Launch {
        function, grid, block, shared_bytes, programmatic: false, arguments: arguments.cast(),
    };
    // SAFETY: the caller's own call.
    unsafe {
        launch(&described, stream, |stream| real::cuLaunchKernel(
            function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
            arguments, extra,
        ))
    }
}

/// Calls on a stream that cannot be recorded, with the device addresses among their arguments.
macro_rules! interruptions {
    ($($reason:ident: $name:ident($($argument:ident: $type:ty),*) on $stream:ident $addresses:tt;)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller's own call.
            interrupt(Stop::$reason, $stream, &$addresses, |$stream| unsafe { real::$name($($argument),*) })
        }
    )*};
}

interruptions! {
    Read: cuMemcpyDtoHAsync_v2(to: Raw, from: u64, bytes: usize, stream: Raw) on stream [from];
    Wait: cuStreamSynchronize(stream: Raw) on stream [];
    OtherStream: cuGraphLaunch(executable: Raw, stream: Raw) on stream [];
}

pub unsafe fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Raw,
    from: u64,
    from_context: Raw,
    bytes: usize,
    stream: Raw,
) -> u32 {
    interrupt(Stop::OtherStream, stream, &[to, from], |stream| {
        // SAFETY: the caller's own call.
        let status =
            unsafe { real::cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream) };
        if status == SUCCESS {
            raw::warn(frees::follow_copy_from(
                from_context.addr(),
                Stream::from_raw(stream),
            ));
        }
        status
    })
}

/// Calls that wait for the device, or that a capture forbids as if they did. Refusing one would leak.
macro_rules! waits {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller's own call.
            recorder::paused(Stop::Wait, || unsafe { real::$name($($argument),*) }).unwrap_or_else(|call| call())
        }
    )*};
}

waits! {
    cuMemAllocManaged(address: *mut u64, bytes: usize, flags: u32);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(address: *mut Raw, bytes: usize, flags: u32);
    cuMemFreeHost(address: Raw);
}

/// Waits for the whole context, which no capture survives.
fn synchronize_context(real: impl FnOnce() -> u32) -> u32 {
    recorder::paused(Stop::Wait, || gate::between_captures(real))
        .ok()
        .flatten()
        .unwrap_or(REFUSED)
}

pub unsafe fn cuCtxSynchronize() -> u32 {
    // SAFETY: the caller's own call.
    synchronize_context(|| unsafe { real::cuCtxSynchronize() })
}

pub unsafe fn cuEventRecord(event: Raw, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    let record = |stream| unsafe { real::cuEventRecord(event, stream) };
    match recorder::captures_event(event.addr(), Stream::from_raw(stream)) {
        true => record(stream),
        false => interrupt(Stop::OtherStream, stream, &[], record),
    }
}

pub unsafe fn cuStreamWaitEvent(stream: Raw, event: Raw, flags: u32) -> u32 {
    // SAFETY: the caller's own call.
    let wait = |stream| unsafe { real::cuStreamWaitEvent(stream, event, flags) };
    match recorder::has_captured_event(event.addr()) {
        true => wait(stream),
        false => interrupt(Stop::OtherStream, stream, &[], wait),
    }
}

macro_rules! event_waits {
    ($($name:ident)*) => {$(
        pub unsafe fn $name(event: Raw) -> u32 {
            // SAFETY: the caller's own call.
            let call = || unsafe { real::$name(event) };
            match recorder::has_captured_event(event.addr()) {
                // It will never be a real event. The driver's refusal loses the step before it has run.
                true => call(),
                false => recorder::paused(Stop::Wait, call).unwrap_or(REFUSED),
            }
        }
    )*};
}

event_waits!(cuEventQuery cuEventSynchronize);

/// Hides the net. Code that saw it would refuse to upload or to read, though both work in a step.
pub unsafe fn cuStreamIsCapturing(stream: Raw, status: *mut u32) -> u32 {
    // SAFETY: the caller's own call, with a valid place for the answer.
    unsafe {
        if recorder::is_net(Stream::from_raw(stream)) {
            *status = 0;
            return SUCCESS;
        }
        real::cuStreamIsCapturing(stream, status)
    }
}

pub unsafe fn cuStreamBeginCapture_v2(stream: Raw, mode: u32) -> u32 {
    match recorder::stop(Stop::OtherStream) {
        Handled::Refused => REFUSED,
        // SAFETY: the caller's own call.
        _ => unsafe { real::cuStreamBeginCapture_v2(stream, mode) },
    }
}

pub unsafe fn cuStreamEndCapture(stream: Raw, graph: *mut Raw) -> u32 {
    recorder::forget_net(Stream::from_raw(stream));
    // SAFETY: the caller's own call.
    unsafe { real::cuStreamEndCapture(stream, graph) }
}

/// Enters what a successful call has written to `handle`.
unsafe fn created(status: u32, handle: *mut Raw) -> u32 {
    if status == SUCCESS {
        // SAFETY: the call has written the handle.
        let resource = Resource::Library(unsafe { *handle }.expose_provenance());
        TABLE.insert(resource, 0, process::note_context(), None);
    }
    status
}

/// Destroys `handle` now, or when no step or graph needs it any more.
unsafe fn destroy(
    resource: fn(usize) -> Resource,
    handle: Raw,
    real: unsafe fn(Raw) -> u32,
) -> u32 {
    let handle = handle.expose_provenance();
    // SAFETY: the caller has given the handle up, and this runs once.
    let destroy = move || unsafe { real(std::ptr::with_exposed_provenance_mut(handle)) };
    if frees::hold_back(resource(handle), destroy) {
        SUCCESS
    } else {
        destroy()
    }
}

pub unsafe fn cuModuleLoad(module: *mut Raw, path: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unsafe { created(real::cuModuleLoad(module, path), module) }
}

pub unsafe fn cuModuleLoadData(module: *mut Raw, image: Raw) -> u32 {
    // SAFETY: the caller's own call. On success it has written the handle.
    unsafe {
        let status = real::cuModuleLoadData(module, image);
        if status == SUCCESS {
            modules::note_load(*module, image);
        }
        created(status, module)
    }
}

pub unsafe fn cuModuleUnload(module: Raw) -> u32 {
    modules::note_unload(module);
    // SAFETY: the caller's own call.
    unsafe { destroy(Resource::Library, module, real::cuModuleUnload) }
}
