//! The functions that [`install_hooks!`](crate::install_hooks) puts in front of the real ones.
//!
//! candle links the driver, cuBLAS and cuRAND dynamically, and the linker prefers a definition in
//! the program to one in a shared library. The real functions are found with `dlsym(RTLD_NEXT)`.
//!
//! # Why a safe step cannot reach freed memory
//!
//! A recorded node can name three kinds of thing that safe code can destroy.
//!
//! - Memory that the step allocated. It comes from an arena whose chunks the graph holds.
//! - Older memory, modules, cuBLAS handles and generators. Each is entered in a table when it is
//!   made. Its release is held back while a capture is open, and for as long as a graph uses it.
//! - Host memory. An upload is copied at once. A download ends the capture before it is made.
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

use std::ffi::c_void;
use std::slice;

use cuda_graph::sys::CUresult;

use super::blas::{self, Settings};
use super::random::{self, Draw};
use super::raw::{self, Stream};
use super::recorder::{self, Handled, Stop};
use super::registry::{self, TABLE};
use super::{spread, sync_gate};
use crate::pins::Thing;

#[doc(hidden)]
#[macro_export]
macro_rules! __hooked_functions {
    ($($then:tt)*) => {
        $($then)*! {
            cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Raw);
            cuMemFreeAsync(address: u64, stream: Raw);
            cuMemcpyHtoDAsync_v2(to: u64, from: Raw, bytes: usize, stream: Raw);
            cuMemcpyDtoHAsync_v2(to: Raw, from: u64, bytes: usize, stream: Raw);
            cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Raw);
            cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Raw);
            cuLaunchKernel(
                function: Raw, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
                block_z: u32, shared_bytes: u32, stream: Raw, arguments: Raw, extra: Raw
            );
            cuStreamSynchronize(stream: Raw);
            cuCtxSynchronize();
            cuModuleLoad(module: *mut Raw, path: Raw);
            cuModuleLoadData(module: *mut Raw, image: Raw);
            cuModuleUnload(module: Raw);
            cublasCreate_v2(handle: *mut Raw);
            cublasDestroy_v2(handle: Raw);
            cublasGemmStridedBatchedEx(
                handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
                a: Raw, a_type: u32, lda: i32, a_stride: i64, b: Raw, b_type: u32, ldb: i32,
                b_stride: i64, beta: Raw, c: Raw, c_type: u32, ldc: i32, c_stride: i64, batch: i32,
                compute_type: u32, algorithm: i32
            );
            cublasDgemmStridedBatched(
                handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
                a: Raw, lda: i32, a_stride: i64, b: Raw, ldb: i32, b_stride: i64, beta: Raw, c: Raw,
                ldc: i32, c_stride: i64, batch: i32
            );
            curandCreateGenerator(generator: *mut Raw, kind: u32);
            curandSetStream(generator: Raw, stream: Raw);
            curandDestroyGenerator(generator: Raw);
            curandGenerate(generator: Raw, to: Raw, count: usize);
            curandGenerateUniform(generator: Raw, to: Raw, count: usize);
            curandGenerateUniformDouble(generator: Raw, to: Raw, count: usize);
            curandGenerateNormal(generator: Raw, to: Raw, count: usize, mean: f32, spread: f32);
            curandGenerateNormalDouble(generator: Raw, to: Raw, count: usize, mean: f64, spread: f64);
            curandGenerateLogNormal(generator: Raw, to: Raw, count: usize, mean: f32, spread: f32);
            curandGenerateLogNormalDouble(generator: Raw, to: Raw, count: usize, mean: f64, spread: f64);
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export_hooks {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        const _: () = {
            use $crate::__hooks::Raw;
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                    // SAFETY: the hook has the contract of the function that it stands in for.
                    unsafe { $crate::__hooks::$name($($argument),*) }
                }
            )*
        };
    };
}

pub type Raw = *mut c_void;

/// Zero in all three libraries.
const SUCCESS: u32 = 0;
const REFUSED: u32 = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED.0;

mod real {
    use std::sync::LazyLock;

    use super::Raw;

    macro_rules! forward {
        ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
            #[inline]
            pub(super) unsafe fn $name($($argument: $type),*) -> u32 {
                type Function = Option<unsafe extern "C" fn($($type),*) -> u32>;
                // SAFETY: the name is a C string, and its next definition has this signature.
                static REAL: LazyLock<Function> = LazyLock::new(|| unsafe {
                    let name = concat!(stringify!($name), "\0").as_ptr().cast();
                    std::mem::transmute::<Raw, Function>(libc::dlsym(libc::RTLD_NEXT, name))
                });
                // Only code that links the library can call a hook, so the program is broken.
                let real = REAL.expect(concat!("no library defines ", stringify!($name)));
                // SAFETY: the caller upholds the real function's contract.
                unsafe { real($($argument),*) }
            }
        )*};
    }

    __hooked_functions!(forward);
}

/// Forwards the call unless the recorder has dealt with it.
#[inline]
fn unless(handled: Handled, forward: impl FnOnce() -> u32) -> u32 {
    match handled {
        Handled::No => forward(),
        Handled::Yes => SUCCESS,
        Handled::Refused => REFUSED,
    }
}

// Eager candle calls these for every operation, between driver calls that flush the instruction
// cache. So each keeps its eager path in one piece, and the rest out of line.

#[inline]
pub unsafe fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Raw) -> u32 {
    // SAFETY: the caller passes a valid place for the address.
    let handled = recorder::allocate(bytes, Stream::from_raw(stream), |block| unsafe {
        *address = block
    });
    // SAFETY: the caller's own call. On success it has written the address.
    unless(handled, || unsafe {
        let mut status = real::cuMemAllocAsync(address, bytes, stream);
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY.0 {
            // A program that has stopped using graphs has nothing else that would release them.
            cuda_graph::reclaim();
            status = real::cuMemAllocAsync(address, bytes, stream);
        }
        if status == SUCCESS && bytes > 0 {
            let context = raw::current_context();
            TABLE.insert(Thing::Memory(*address), bytes as u64, context, None);
        }
        status
    })
}

#[inline]
pub unsafe fn cuMemFreeAsync(address: u64, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unsafe {
        if !recorder::is_active() && TABLE.forget(Thing::Memory(address)) {
            real::cuMemFreeAsync(address, stream)
        } else {
            free_with_care(address, stream)
        }
    }
}

#[inline(never)]
unsafe fn free_with_care(address: u64, stream: Raw) -> u32 {
    // SAFETY: the caller gives the memory up, after its work on `stream`.
    if unsafe { registry::free_memory(address, Stream::from_raw(stream)) } {
        return SUCCESS;
    }
    if address == 0 && recorder::is_active() {
        // An empty tensor from before the step. There is nothing to free.
        return SUCCESS;
    }
    // In a step this is another device's memory. It is freed even if the step has been lost.
    recorder::stop(Stop::OtherStream);
    // SAFETY: the caller's own call.
    unsafe { real::cuMemFreeAsync(address, stream) }
}

#[inline]
pub unsafe fn cuMemcpyHtoDAsync_v2(to: u64, from: Raw, bytes: usize, stream: Raw) -> u32 {
    // SAFETY: the caller passes that many readable bytes, which is not asked for if there are none.
    let read = || unsafe { slice::from_raw_parts(from.cast::<u8>(), bytes) }.to_vec();
    let handled = recorder::upload(to, Stream::from_raw(stream), || {
        if bytes == 0 { Vec::new() } else { read() }
    });
    // SAFETY: the caller's own call.
    unless(handled, || unsafe {
        real::cuMemcpyHtoDAsync_v2(to, from, bytes, stream)
    })
}

pub unsafe fn cuMemcpyDtoHAsync_v2(to: Raw, from: u64, bytes: usize, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unless(recorder::stop(Stop::Read), || unsafe {
        real::cuMemcpyDtoHAsync_v2(to, from, bytes, stream)
    })
}

macro_rules! submissions {
    ($($name:ident($($argument:ident: $type:ty),*) on $stream:ident;)*) => {$(
        #[inline]
        pub unsafe fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller's own call.
            let forward = || unsafe { real::$name($($argument),*) };
            unless(recorder::submit(Stream::from_raw($stream)), forward)
        }
    )*};
}

submissions! {
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Raw) on stream;
    cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Raw) on stream;
}

#[inline]
#[rustfmt::skip]
pub unsafe fn cuLaunchKernel(
    function: Raw, mut grid_x: u32, grid_y: u32, grid_z: u32, mut block_x: u32, block_y: u32,
    block_z: u32, shared_bytes: u32, stream: Raw, arguments: Raw, extra: Raw,
) -> u32 {
    let handled = recorder::submit(Stream::from_raw(stream));
    if recorder::is_for_replays() && [grid_y, grid_z, block_y, block_z] == [1; 4] {
        // SAFETY: the caller's kernel.
        [grid_x, block_x] = unsafe { spread::shape(function, grid_x, block_x) }
            .unwrap_or([grid_x, block_x]);
    }
    // SAFETY: the caller's own call, or the same threads in other blocks if they cannot tell.
    unless(handled, || unsafe {
        real::cuLaunchKernel(
            function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
            arguments, extra,
        )
    })
}

pub unsafe fn cuStreamSynchronize(stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    unless(recorder::stop(Stop::Wait), || unsafe {
        real::cuStreamSynchronize(stream)
    })
}

pub unsafe fn cuCtxSynchronize() -> u32 {
    // SAFETY: the caller's own call.
    let synchronize = || unsafe { real::cuCtxSynchronize() };
    unless(recorder::stop(Stop::Wait), || {
        sync_gate::between_captures(synchronize)
    })
}

/// Enters what a successful call has written to `handle`.
unsafe fn created(status: u32, handle: *mut Raw) -> u32 {
    if status == SUCCESS {
        // SAFETY: the call has written the handle.
        let thing = Thing::Library(unsafe { *handle }.expose_provenance());
        TABLE.insert(thing, 0, raw::current_context(), None);
    }
    status
}

/// Destroys `handle` now, or when no capture or graph needs it any more.
unsafe fn destroy(thing: fn(usize) -> Thing, handle: Raw, real: unsafe fn(Raw) -> u32) -> u32 {
    let handle = handle.expose_provenance();
    // SAFETY: the caller has given the handle up, and this runs once.
    let destroy = move || unsafe { real(std::ptr::with_exposed_provenance_mut(handle)) };
    if registry::hold_back(thing(handle), destroy) {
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
            spread::note_load(*module, image);
        }
        created(status, module)
    }
}

pub unsafe fn cuModuleUnload(module: Raw) -> u32 {
    spread::note_unload(module);
    // SAFETY: the caller's own call.
    unsafe { destroy(Thing::Library, module, real::cuModuleUnload) }
}

pub unsafe fn cublasCreate_v2(handle: *mut Raw) -> u32 {
    // This allocates, which a capture does not allow. If that is refused, cuBLAS fails by itself.
    let _ = recorder::stop(Stop::OtherStream);
    // SAFETY: the caller's own call.
    unsafe { created(real::cublasCreate_v2(handle), handle) }
}

pub unsafe fn cublasDestroy_v2(handle: Raw) -> u32 {
    // cuBLAS synchronises the context. No capture of it is open now, and none may start.
    unsafe fn alone(handle: Raw) -> u32 {
        // SAFETY: the caller's own call.
        sync_gate::before_new_captures(|| unsafe { real::cublasDestroy_v2(handle) })
    }
    // SAFETY: the caller's own call.
    unsafe { destroy(Thing::Library, handle, alone) }
}

macro_rules! products {
    ($($name:ident($handle:ident: Raw, $($argument:ident: $type:ty),*);)*) => {$(
        #[inline]
        pub unsafe fn $name(mut $handle: Raw, $($argument: $type),*) -> u32 {
            if recorder::is_active() {
                // SAFETY: the caller's handle.
                let settings = unsafe { Settings::of($handle) };
                if recorder::submit(settings.stream) == Handled::Refused {
                    return blas::EXECUTION_FAILED;
                }
                $handle = recorder::blas_for(&settings).unwrap_or($handle);
            }
            // SAFETY: the caller's own call, on its handle or on an equal one that the capture keeps.
            unsafe { real::$name($handle, $($argument),*) }
        }
    )*};
}

products! {
    cublasGemmStridedBatchedEx(
        handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
        a: Raw, a_type: u32, lda: i32, a_stride: i64, b: Raw, b_type: u32, ldb: i32,
        b_stride: i64, beta: Raw, c: Raw, c_type: u32, ldc: i32, c_stride: i64, batch: i32,
        compute_type: u32, algorithm: i32
    );
    cublasDgemmStridedBatched(
        handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
        a: Raw, lda: i32, a_stride: i64, b: Raw, ldb: i32, b_stride: i64, beta: Raw, c: Raw,
        ldc: i32, c_stride: i64, batch: i32
    );
}

pub unsafe fn curandCreateGenerator(generator: *mut Raw, kind: u32) -> u32 {
    // This is `set_seed`, which a replay would leave out.
    if recorder::stop(Stop::Random) == Handled::Refused {
        return random::LAUNCH_FAILURE;
    }
    // SAFETY: the caller's own call.
    unsafe { real::curandCreateGenerator(generator, kind) }
}

pub unsafe fn curandSetStream(generator: Raw, stream: Raw) -> u32 {
    recorder::stop(Stop::Random);
    let id = generator.expose_provenance();
    if random::bind(id, Some(Stream::from_raw(stream))).is_none() {
        TABLE.insert(Thing::Generator(id), 0, raw::current_context(), None);
    }
    // SAFETY: the caller's own call.
    random::exclusively(|| unsafe { real::curandSetStream(generator, stream) })
}

pub unsafe fn curandDestroyGenerator(generator: Raw) -> u32 {
    random::bind(generator.addr(), None);
    // SAFETY: the caller's own call.
    unsafe { destroy(Thing::Generator, generator, real::curandDestroyGenerator) }
}

macro_rules! draws {
    ($($name:ident: $element:ty $(, $parameter:ident)*;)*) => {$(
        pub unsafe fn $name(generator: Raw, to: Raw, count: usize $(, $parameter: $element)*) -> u32 {
            let generator = generator.expose_provenance();
            // SAFETY: the caller's own call, with its own destination or another as large, while
            // the generator is alive or pinned.
            let generate = move |to: u64| unsafe {
                let generator = std::ptr::with_exposed_provenance_mut(generator);
                real::$name(generator, std::ptr::without_provenance_mut(to as usize), count $(, $parameter)*)
            };
            let describe = || Draw {
                name: format!("{}{:?}", stringify!($name), (count, $($parameter),*)),
                generator,
                bytes: count * size_of::<$element>(),
                generate: Box::new(generate),
            };
            match recorder::draw(to.addr() as u64, describe) {
                Handled::No => random::exclusively(|| generate(to.addr() as u64)),
                Handled::Yes => SUCCESS,
                Handled::Refused => random::LAUNCH_FAILURE,
            }
        }
    )*};
}

draws! {
    curandGenerate: u32;
    curandGenerateUniform: f32;
    curandGenerateUniformDouble: f64;
    curandGenerateNormal: f32, mean, spread;
    curandGenerateNormalDouble: f64, mean, spread;
    curandGenerateLogNormal: f32, mean, spread;
    curandGenerateLogNormalDouble: f64, mean, spread;
}
