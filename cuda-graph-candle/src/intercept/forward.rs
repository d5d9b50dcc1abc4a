//! The real functions behind the hooks, and running recorded ops through them.

use std::ptr;

use cuda_graph::Result as CoreResult;

use super::{collectives, random};
use crate::device::gpu::Gpu;
use crate::trace::{Distribution, Draw, Op, Product};
use crate::{Error, Result};

/// A handle or a host pointer.
pub type Raw = *mut std::ffi::c_void;

/// Zero in every library.
pub(super) const SUCCESS: u32 = 0;

#[allow(non_snake_case, clippy::too_many_arguments)]
#[allow(dead_code, reason = "`ncclBcast` is made as `ncclBroadcast`")]
pub(super) mod real {
    use std::sync::LazyLock;

    use super::Raw;

    unsafe extern "C" {
        fn curandGetVersion(version: *mut i32) -> u32;
        fn cudaGetLastError() -> u32;
    }

    macro_rules! forward {
        ($anchor:ident; $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
            /// # Safety
            ///
            /// That of the library's function.
            #[inline]
            pub(crate) unsafe fn $name($($argument: $type),*) -> u32 {
                type Function = Option<unsafe extern "C" fn($($type),*) -> u32>;
                // SAFETY: the name is a C string, and its next definition has this signature.
                static REAL: LazyLock<Function> = LazyLock::new(|| unsafe {
                    // The linker would drop a library all of whose used functions are hooked.
                    std::hint::black_box($anchor as *const ());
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

    macro_rules! forward_to_libraries {
        ($($functions:tt)*) => { forward!(curandGetVersion; $($functions)*); };
    }

    macro_rules! forward_to_runtime {
        ($($functions:tt)*) => { forward!(cudaGetLastError; $($functions)*); };
    }

    __hooked_functions!(forward_to_libraries);
    __hooked_runtime_functions!(forward_to_runtime);

    // The hooks ask these of libraries that the program may not link.
    forward_to_runtime! {
        cudnnGetStream(handle: Raw, stream: *mut Raw);
        cudnnGetTensorNdDescriptor(
            form: Raw, most: i32, element: *mut i32, count: *mut i32, sizes: *mut i32, strides: *mut i32
        );
        cudnnGetFilterNdDescriptor(
            form: Raw, most: i32, element: *mut i32, format: *mut i32, count: *mut i32, sizes: *mut i32
        );
        cudnnGetConvolutionNdDescriptor(
            form: Raw, most: i32, count: *mut i32, pads: *mut i32, strides: *mut i32, gaps: *mut i32,
            mode: *mut i32, element: *mut i32
        );
        cudnnGetConvolutionGroupCount(form: Raw, groups: *mut i32);
        cudnnGetConvolutionMathType(form: Raw, arithmetic: *mut i32);
        ncclCommGetAsyncError(comm: Raw, state: *mut u32);
    }
}

fn pointer(address: u64) -> Raw {
    ptr::without_provenance_mut(address as usize)
}

/// Calls cuBLAS, and returns its status.
///
/// # Safety
///
/// `handle` must be alive and read its scales on the host, and the matrices be as described.
#[rustfmt::skip]
pub(super) unsafe fn multiply(handle: Raw, product: &Product) -> u32 {
    let Product { matrices: [a, b, c], transposes: [a_op, b_op], size: [m, n, k], batch, .. } = *product;
    // Narrower scales are in the low bytes, which come first.
    let [alpha, beta] = product.scales.each_ref().map(|bits| ptr::from_ref(bits).cast_mut().cast());
    let [a_start, b_start, c_start] = [a, b, c].map(|matrix| pointer(matrix.address));
    // SAFETY: by the caller's contract.
    unsafe {
        match product.method {
            Some((compute_type, algorithm)) => real::cublasGemmStridedBatchedEx(
                handle, a_op, b_op, m, n, k, alpha, a_start, a.element, a.leading, a.stride,
                b_start, b.element, b.leading, b.stride, beta, c_start, c.element, c.leading,
                c.stride, batch, compute_type, algorithm,
            ),
            None => real::cublasDgemmStridedBatched(
                handle, a_op, b_op, m, n, k, alpha, a_start, a.leading, a.stride, b_start,
                b.leading, b.stride, beta, c_start, c.leading, c.stride, batch,
            ),
        }
    }
}

/// Calls cuRAND, and returns its status.
///
/// # Safety
///
/// The generator must be alive, and the destination large enough.
pub(super) unsafe fn draw(draw: &Draw) -> u32 {
    let (generator, to) = (
        ptr::with_exposed_provenance_mut(draw.generator),
        pointer(draw.to),
    );
    let ([mean, spread], count) = (draw.parameters.map(f64::from_bits), draw.count);
    let (low_mean, low_spread) = (mean as f32, spread as f32);
    // SAFETY: by the caller's contract.
    random::exclusively(|| unsafe {
        match draw.distribution {
            Distribution::Bits => real::curandGenerate(generator, to, count),
            Distribution::Uniform => real::curandGenerateUniform(generator, to, count),
            Distribution::UniformDouble => real::curandGenerateUniformDouble(generator, to, count),
            Distribution::Normal => {
                real::curandGenerateNormal(generator, to, count, low_mean, low_spread)
            }
            Distribution::NormalDouble => {
                real::curandGenerateNormalDouble(generator, to, count, mean, spread)
            }
            Distribution::LogNormal => {
                real::curandGenerateLogNormal(generator, to, count, low_mean, low_spread)
            }
            Distribution::LogNormalDouble => {
                real::curandGenerateLogNormalDouble(generator, to, count, mean, spread)
            }
        }
    })
}

fn check(op: &Op, status: u32) -> Result<()> {
    match status {
        SUCCESS => Ok(()),
        _ => Err(Error::Candle(candle_core::Error::msg(format!(
            "{op} failed with status {status}"
        )))),
    }
}

/// Puts ops on the device's stream one by one, as candle would have. Foreign work is left out.
///
/// # Safety
///
/// All that they use must stay valid until they have run. The context must be current. Uploads and
/// draws must not go into a capture.
pub(crate) unsafe fn issue<'a>(gpu: &Gpu, ops: impl IntoIterator<Item = &'a Op>) -> Result<()> {
    let stream = gpu.raw_stream();
    for op in ops {
        // SAFETY: by the caller's contract.
        let issued: CoreResult<()> = unsafe {
            match op {
                Op::Kernel(kernel) => stream.launch(kernel),
                Op::Product(product, kernels) if kernels.is_empty() => {
                    Ok(check(op, multiply(gpu.blas.handle(), product))?)
                }
                Op::Product(_, kernels) | Op::Convolution(_, kernels) => {
                    Ok(issue(gpu, &kernels[..])?)
                }
                &Op::Copy { to, from, bytes } => stream.copy(to, from, bytes),
                &Op::Fill { to, value, bytes } => stream.fill(to, value, bytes),
                Op::Upload { to, bytes, .. } => stream.upload(*to, bytes),
                Op::Draw(numbers) => Ok(check(op, draw(numbers))?),
                Op::Collectives(calls) => Ok(check(op, collectives::issue(calls))?),
                _ => Ok(()),
            }
        };
        issued?;
    }
    Ok(())
}
