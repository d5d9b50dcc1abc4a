//! cuBLAS and cuRAND, as far as candle uses them. A product or a draw is one plain kernel.

use std::collections::BTreeMap;
use std::ffi::CStr;

use crate::work::{Launch, Shape, Work};
use crate::{Driver, Kind, array};

const CUDA_R_64F: u32 = 1;
const CUBLAS_COMPUTE_16F: u32 = 64;
const CUBLAS_COMPUTE_64F: u32 = 70;
/// A product's grid has a block for each square of this side, so that it changes with the sizes.
const TILE: u32 = 8;

/// The state of each cuBLAS handle and generator.
pub(crate) type Handles = BTreeMap<u64, Handle>;

#[derive(Default)]
pub(crate) struct Handle {
    stream: u64,
    seed: u64,
    /// How many bytes the generator has given.
    drawn: u64,
}

/// One of a product's three matrices: its address, type, leading dimension and batch stride.
struct Matrix(u64, u32, u32, u64);

/// A strided batch of products, with the host addresses of alpha and beta.
struct Product {
    matrices: [Matrix; 3],
    /// m, n, k and the size of the batch.
    sizes: [u32; 4],
    transposes: [u32; 2],
    scales: [*const u8; 2],
    compute_type: u32,
}

impl Driver {
    fn create_handle(&mut self, kind: Kind) -> u64 {
        // The libraries allocate.
        self.forbid_in_strict_capture();
        let handle = self.create_in_context(kind);
        self.handles.insert(handle, Handle::default());
        handle
    }

    fn handle(&mut self, handle: u64, kind: Kind) -> &mut Handle {
        self.objects.check(handle, kind);
        self.handles.get_mut(&handle).unwrap()
    }

    /// Queues a kernel whose parameters are all 64 bits wide.
    pub(crate) fn launch_own(&mut self, stream: u64, name: &CStr, grid: [u32; 3], words: &[u64]) {
        let launch = Launch {
            function: self.modules.library_function(name, &vec![8; words.len()]),
            shape: Shape {
                grid,
                block: [128, 1, 1],
                shared_bytes: 0,
            },
            arguments: Vec::from_iter(words.iter().map(|word| word.to_le_bytes().to_vec())),
        };
        self.queue(stream, Work::Kernel(launch));
    }

    /// # Safety
    ///
    /// The scales must point to values of the compute type.
    unsafe fn multiply(&mut self, handle: u64, product: Product) {
        let scale_bytes = match product.compute_type {
            CUBLAS_COMPUTE_16F => 2,
            CUBLAS_COMPUTE_64F => 8,
            _ => 4,
        };
        let mut words = Vec::from(product.scales.map(|scale| {
            let mut word = [0; 8];
            // SAFETY: by the caller's contract.
            word[..scale_bytes].copy_from_slice(unsafe { array(scale, scale_bytes) });
            u64::from_le_bytes(word)
        }));
        for Matrix(address, element, leading, stride) in product.matrices {
            words.extend([address, element.into(), leading.into(), stride]);
        }
        words.extend(product.sizes.map(u64::from));
        words.extend(product.transposes.map(u64::from));
        words.push(product.compute_type.into());

        let [m, n, _, batch] = product.sizes;
        let grid = [m.div_ceil(TILE), n.div_ceil(TILE), batch];
        let stream = self.handle(handle, Kind::BlasHandle).stream;
        self.require_same_context(handle, Kind::BlasHandle, self.resolve(stream));
        self.launch_own(stream, c"gemm", grid, &words);
    }

    /// The kernel's arguments are the destination, its size, the seed and the place in the sequence.
    fn draw(&mut self, generator: u64, to: u64, bytes: u64) {
        let state = self.handle(generator, Kind::Generator);
        let (stream, words) = (state.stream, [to, bytes, state.seed, state.drawn]);
        state.drawn += bytes;
        self.require_same_context(generator, Kind::Generator, self.resolve(stream));
        self.launch_own(stream, c"draw", [1; 3], &words);
    }
}

entry_points! {
    fn cublasCreate_v2(driver, handle: &mut u64) { *handle = driver.create_handle(Kind::BlasHandle) }
    fn cudnnCreate(driver, handle: &mut u64) { *handle = driver.create_handle(Kind::DnnHandle) }
    fn cublasSetWorkspace_v2(driver, handle: u64, _: u64, _: usize) {
        driver.handle(handle, Kind::BlasHandle);
    }
    fn cublasGemmStridedBatchedEx(
        driver, handle: u64, a_op: u32, b_op: u32, m: u32, n: u32, k: u32, alpha: *const u8,
        a: u64, a_type: u32, lda: u32, a_stride: u64, b: u64, b_type: u32, ldb: u32, b_stride: u64,
        beta: *const u8, c: u64, c_type: u32, ldc: u32, c_stride: u64, batch: u32,
        compute_type: u32, _: i32,
    ) {
        let matrices = [
            Matrix(a, a_type, lda, a_stride),
            Matrix(b, b_type, ldb, b_stride),
            Matrix(c, c_type, ldc, c_stride),
        ];
        let (sizes, transposes, scales) = ([m, n, k, batch], [a_op, b_op], [alpha, beta]);
        let product = Product { matrices, sizes, transposes, scales, compute_type };
        // SAFETY: the caller passes scales of the compute type.
        unsafe { driver.multiply(handle, product) };
    }
    fn cublasDgemmStridedBatched(
        driver, handle: u64, a_op: u32, b_op: u32, m: u32, n: u32, k: u32, alpha: *const u8,
        a: u64, lda: u32, a_stride: u64, b: u64, ldb: u32, b_stride: u64, beta: *const u8,
        c: u64, ldc: u32, c_stride: u64, batch: u32,
    ) {
        let matrices = [
            Matrix(a, CUDA_R_64F, lda, a_stride),
            Matrix(b, CUDA_R_64F, ldb, b_stride),
            Matrix(c, CUDA_R_64F, ldc, c_stride),
        ];
        let (sizes, transposes, scales) = ([m, n, k, batch], [a_op, b_op], [alpha, beta]);
        let product = Product { matrices, sizes, transposes, scales, compute_type: CUBLAS_COMPUTE_64F };
        // SAFETY: the caller passes two doubles.
        unsafe { driver.multiply(handle, product) };
    }

    fn curandCreateGenerator(driver, generator: &mut u64, _: u32) {
        *generator = driver.create_handle(Kind::Generator);
    }
    fn curandGenerateUniform(driver, generator: u64, to: u64, count: u64) {
        driver.draw(generator, to, 4 * count);
    }
    fn curandGenerateNormal(driver, generator: u64, to: u64, count: u64, _: f32, _: f32) {
        driver.draw(generator, to, 4 * count);
    }
}

// The getters and setters fail only for a null handle, and cudarc panics if a destructor does.
infallible_entry_points! {
    fn cublasSetStream_v2(driver, handle: u64, stream: u64) {
        driver.handle(handle, Kind::BlasHandle).stream = stream;
    }
    fn cublasGetStream_v2(driver, handle: u64, stream: &mut u64) {
        *stream = driver.handle(handle, Kind::BlasHandle).stream;
    }
    fn cublasGetMathMode(_, _: u64, mode: &mut u32) { *mode = 0 }
    fn cublasGetPointerMode_v2(_, _: u64, mode: &mut u32) { *mode = 0 }
    fn cublasGetAtomicsMode(_, _: u64, mode: &mut u32) { *mode = 0 }
    fn cublasDestroy_v2(driver, handle: u64) {
        driver.objects.check(handle, Kind::BlasHandle);
        // cuBLAS does not say which of the two it waits for.
        driver.synchronize(driver.homes[&handle]);
        driver.synchronize(driver.current_device());
        driver.objects.release(handle, Kind::BlasHandle);
    }

    fn cudnnDestroy(driver, handle: u64) { driver.objects.release(handle, Kind::DnnHandle); }

    fn curandSetStream(driver, generator: u64, stream: u64) {
        driver.handle(generator, Kind::Generator).stream = stream;
    }
    fn curandSetPseudoRandomGeneratorSeed(driver, generator: u64, seed: u64) {
        let state = driver.handle(generator, Kind::Generator);
        (state.seed, state.drawn) = (seed, 0);
    }
    fn curandDestroyGenerator(driver, generator: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(generator, Kind::Generator);
    }
}
