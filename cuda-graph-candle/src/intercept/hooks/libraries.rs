//! The hooks of cuBLAS and cuRAND, and of cuDNN's handles.

use super::{Raw, await_inputs, created, destroy, real};
use crate::device::blas::{self, Settings};
use crate::device::raw::{self, Stream};
use crate::intercept::process::{self, TABLE};
use crate::intercept::recorder::{self, Handled};
use crate::intercept::stop::Stop;
use crate::intercept::{forward, frees, gate, neighbours, random};
use crate::memory::pins::Resource;
use crate::trace::{Distribution, Draw, Matrix, Product};

/// cuBLAS's numbers for `f32`, `f64`, `f16` and `bf16`.
const REAL_TYPES: [u32; 4] = [0, F64, 2, 14];
const F64: u32 = 1;

/// The size of alpha and beta for a compute type.
fn scale_bytes(compute_type: u32) -> Option<usize> {
    match compute_type {
        64 | 65 => Some(2),
        68 | 69 | 74 | 75 | 77 => Some(4),
        70 | 71 => Some(8),
        _ => None,
    }
}

/// Forwards a call of a library whose handle has chosen the stream.
fn forward_on(stream: Option<Stream>, call: impl Fn() -> u32) -> Option<u32> {
    process::catch_up();
    match stream.is_some_and(Stream::is_legacy) && process::has_had_turns() {
        true => gate::between_captures(call),
        false => Some(call()),
    }
}

macro_rules! handles {
    ($($create:ident by $make_way:expr, $destroy:ident;)*) => {$(
        pub unsafe extern "C" fn $create(handle: *mut Raw) -> u32 {
            // This allocates, which a capture does not allow.
            // SAFETY: the caller's own call.
            let create = || unsafe { created(real::$create(handle), handle) };
            $make_way(Stop::OtherStream, create).unwrap_or_else(|create| create())
        }

        pub unsafe extern "C" fn $destroy(handle: Raw) -> u32 {
            // This synchronises the context. No capture of it is open now, and none may start.
            unsafe fn alone(handle: Raw) -> u32 {
                // SAFETY: the caller's own call.
                gate::before_new_captures(|_| unsafe { real::$destroy(handle) })
            }
            // SAFETY: the caller still owns the handle.
            let _entered = unsafe { frees::enter_context_of(handle.addr()) };
            // SAFETY: the caller's own call.
            unsafe { destroy(Resource::Library, handle, alone) }
        }
    )*};
}

handles! {
    cublasCreate_v2 by recorder::paused, cublasDestroy_v2;
    // candle makes one for each thread, at its first convolution, and destroys it with the thread.
    cudnnCreate by recorder::outside_net, cudnnDestroy;
}

/// `product` lacks its scales, which have `scale_bytes` each.
#[inline(never)]
unsafe fn multiply(
    handle: Raw,
    product: Product,
    scales: [Raw; 2],
    scale_bytes: Option<usize>,
    real: &dyn Fn() -> u32,
) -> u32 {
    // SAFETY: the caller's handle.
    let settings = unsafe { Settings::of(handle) };
    let describe = || {
        let is_plain = product
            .matrices
            .iter()
            .all(|matrix| REAL_TYPES.contains(&matrix.element));
        let bytes =
            scale_bytes.filter(|_| is_plain && !scales.iter().any(|scale| scale.is_null()))?;
        let scales = scales.map(|scale| {
            let mut bits = [0; 8];
            // SAFETY: this is asked only of a handle that reads its scales on the host.
            unsafe { scale.cast::<u8>().copy_to(bits.as_mut_ptr(), bytes) };
            u64::from_ne_bytes(bits)
        });
        Some(Product { scales, ..product })
    };
    let is_ready = await_inputs(&|visit| {
        product
            .matrices
            .iter()
            .for_each(|matrix| visit(matrix.address))
    });
    let status = match is_ready.then(|| recorder::multiply(&settings, describe)) {
        Some(Handled::No) => forward_on(Some(settings.stream), real),
        Some(Handled::With(status)) => Some(status),
        Some(Handled::Refused) | None => None,
    };
    status.unwrap_or(blas::EXECUTION_FAILED)
}

fn matrix(start: Raw, element: u32, leading: i32, stride: i64) -> Matrix {
    Matrix {
        address: start.addr() as u64,
        element,
        leading,
        stride,
    }
}

#[inline]
#[rustfmt::skip]
pub unsafe fn cublasGemmStridedBatchedEx(
    handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
    a: Raw, a_type: u32, lda: i32, a_stride: i64, b: Raw, b_type: u32, ldb: i32,
    b_stride: i64, beta: Raw, c: Raw, c_type: u32, ldc: i32, c_stride: i64, batch: i32,
    compute_type: u32, algorithm: i32,
) -> u32 {
    // SAFETY: the caller's own call.
    let real = || unsafe {
        real::cublasGemmStridedBatchedEx(
            handle, a_op, b_op, m, n, k, alpha, a, a_type, lda, a_stride, b, b_type, ldb, b_stride,
            beta, c, c_type, ldc, c_stride, batch, compute_type, algorithm,
        )
    };
    if neighbours::are_quiet(Stream::PER_THREAD) {
        return real();
    }
    let matrices = [
        matrix(a, a_type, lda, a_stride), matrix(b, b_type, ldb, b_stride),
        matrix(c, c_type, ldc, c_stride),
    ];
    let product = Product {
        matrices, transposes: [a_op, b_op], size: [m, n, k], batch, scales: [0; 2],
        method: Some((compute_type, algorithm)),
    };
    // SAFETY: the caller's own call.
    unsafe { multiply(handle, product, [alpha, beta], scale_bytes(compute_type), &real) }
}

#[inline]
#[rustfmt::skip]
pub unsafe fn cublasDgemmStridedBatched(
    handle: Raw, a_op: u32, b_op: u32, m: i32, n: i32, k: i32, alpha: Raw,
    a: Raw, lda: i32, a_stride: i64, b: Raw, ldb: i32, b_stride: i64, beta: Raw, c: Raw,
    ldc: i32, c_stride: i64, batch: i32,
) -> u32 {
    // SAFETY: the caller's own call.
    let real = || unsafe {
        real::cublasDgemmStridedBatched(
            handle, a_op, b_op, m, n, k, alpha, a, lda, a_stride, b, ldb, b_stride, beta, c, ldc,
            c_stride, batch,
        )
    };
    if neighbours::are_quiet(Stream::PER_THREAD) {
        return real();
    }
    let matrices = [
        matrix(a, F64, lda, a_stride), matrix(b, F64, ldb, b_stride), matrix(c, F64, ldc, c_stride),
    ];
    let product = Product {
        matrices, transposes: [a_op, b_op], size: [m, n, k], batch, scales: [0; 2], method: None,
    };
    // SAFETY: the caller's own call.
    unsafe { multiply(handle, product, [alpha, beta], Some(size_of::<f64>()), &real) }
}

/// Changes a generator behind the draws that have been recorded. A replay would leave this out.
fn reseed(generator: Raw, call: impl FnOnce() -> u32) -> u32 {
    if !await_inputs(&|visit| visit(generator.addr() as u64)) {
        return random::LAUNCH_FAILURE;
    }
    recorder::paused(Stop::Random, || random::exclusively(call)).unwrap_or(random::LAUNCH_FAILURE)
}

pub unsafe fn curandCreateGenerator(generator: *mut Raw, kind: u32) -> u32 {
    // SAFETY: the caller's own call.
    reseed(std::ptr::null_mut(), || unsafe {
        real::curandCreateGenerator(generator, kind)
    })
}

pub unsafe fn curandSetPseudoRandomGeneratorSeed(generator: Raw, seed: u64) -> u32 {
    // SAFETY: the caller's own call.
    reseed(generator, || unsafe {
        real::curandSetPseudoRandomGeneratorSeed(generator, seed)
    })
}

pub unsafe fn curandSetGeneratorOffset(generator: Raw, offset: u64) -> u32 {
    if generator.is_null() {
        return random::HOOKED;
    }
    // SAFETY: the caller's own call.
    reseed(generator, || unsafe {
        real::curandSetGeneratorOffset(generator, offset)
    })
}

pub unsafe fn curandSetStream(generator: Raw, stream: Raw) -> u32 {
    // SAFETY: the caller's own call.
    let status = reseed(generator, || unsafe {
        real::curandSetStream(generator, stream)
    });
    let id = generator.expose_provenance();
    if status == forward::SUCCESS && random::bind(id, Some(Stream::from_raw(stream))).is_none() {
        TABLE.insert(Resource::Generator(id), 0, raw::current_context(), None);
    }
    status
}

pub unsafe fn curandDestroyGenerator(generator: Raw) -> u32 {
    random::bind(generator.addr(), None);
    // SAFETY: the caller's own call.
    unsafe { destroy(Resource::Generator, generator, real::curandDestroyGenerator) }
}

unsafe fn draw(draw: Draw) -> u32 {
    // SAFETY: the caller's own call.
    let real = || unsafe { forward::draw(&draw) };
    let status =
        match await_inputs(&|visit| [draw.to, draw.generator as u64].into_iter().for_each(visit))
            .then(|| recorder::draw(draw))
        {
            Some(Handled::No) => forward_on(random::stream_of(draw.generator), real),
            Some(Handled::With(status)) => Some(status),
            Some(Handled::Refused) | None => None,
        };
    status.unwrap_or(random::LAUNCH_FAILURE)
}

macro_rules! draws {
    ($($name:ident: $distribution:ident $(($mean:ident, $spread:ident: $type:ty))?;)*) => {$(
        pub unsafe fn $name(generator: Raw, to: Raw, count: usize $(, $mean: $type, $spread: $type)?) -> u32 {
            let given: &[f64] = &[$($mean.into(), $spread.into())?];
            // SAFETY: the caller's own call.
            unsafe {
                draw(Draw {
                    generator: generator.expose_provenance(),
                    to: to.addr() as u64,
                    count,
                    distribution: Distribution::$distribution,
                    parameters: std::array::from_fn(|index| given.get(index).map_or(0, |value| value.to_bits())),
                })
            }
        }
    )*};
}

draws! {
    curandGenerate: Bits;
    curandGenerateUniform: Uniform;
    curandGenerateUniformDouble: UniformDouble;
    curandGenerateNormal: Normal(mean, spread: f32);
    curandGenerateNormalDouble: NormalDouble(mean, spread: f64);
    curandGenerateLogNormal: LogNormal(mean, spread: f32);
    curandGenerateLogNormalDouble: LogNormalDouble(mean, spread: f64);
}
