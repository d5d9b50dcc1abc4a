//! The list of hooked functions, and the macros that define them in the user's program.

/// The functions of the driver, cuBLAS and cuRAND.
#[doc(hidden)]
#[macro_export]
macro_rules! __hooked_functions {
    ($($then:tt)*) => {
        $($then)*! {
            cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Raw);
            cuMemFreeAsync(address: u64, stream: Raw);
            cuMemAllocManaged(address: *mut u64, bytes: usize, flags: u32);
            cuMemFree_v2(address: u64);
            cuMemHostAlloc(address: *mut Raw, bytes: usize, flags: u32);
            cuMemFreeHost(address: Raw);
            cuMemcpyHtoDAsync_v2(to: u64, from: Raw, bytes: usize, stream: Raw);
            cuMemcpyDtoHAsync_v2(to: Raw, from: u64, bytes: usize, stream: Raw);
            cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Raw);
            cuMemcpyPeerAsync(to: u64, to_context: Raw, from: u64, from_context: Raw, bytes: usize, stream: Raw);
            cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Raw);
            cuLaunchKernel(
                function: Raw, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
                block_z: u32, shared_bytes: u32, stream: Raw, arguments: Raw, extra: Raw
            );
            cuGraphLaunch(executable: Raw, stream: Raw);
            cuEventRecord(event: Raw, stream: Raw);
            cuEventQuery(event: Raw);
            cuEventSynchronize(event: Raw);
            cuStreamWaitEvent(stream: Raw, event: Raw, flags: u32);
            cuStreamSynchronize(stream: Raw);
            cuStreamIsCapturing(stream: Raw, status: *mut u32);
            cuStreamBeginCapture_v2(stream: Raw, mode: u32);
            cuStreamEndCapture(stream: Raw, graph: *mut Raw);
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
            curandSetPseudoRandomGeneratorSeed(generator: Raw, seed: u64);
            curandSetGeneratorOffset(generator: Raw, offset: u64);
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

/// The functions of the CUDA runtime that allocate or wait, cuDNN's handles and convolution, and NCCL's communication.
/// In those that end in `_ptsz`, the null stream is the thread's own.
#[doc(hidden)]
#[macro_export]
macro_rules! __hooked_runtime_functions {
    ($($then:tt)*) => {
        $($then)*! {
            cudaMalloc(address: *mut Raw, bytes: usize);
            cudaFree(address: Raw);
            cudaMallocAsync(address: *mut u64, bytes: usize, stream: Raw);
            cudaMallocAsync_ptsz(address: *mut u64, bytes: usize, stream: Raw);
            cudaFreeAsync(address: u64, stream: Raw);
            cudaFreeAsync_ptsz(address: u64, stream: Raw);
            cudaStreamSynchronize(stream: Raw);
            cudaStreamSynchronize_ptsz(stream: Raw);
            cudaDeviceSynchronize();
            cudnnCreate(handle: *mut Raw);
            cudnnDestroy(handle: Raw);
            cudnnConvolutionForward(
                handle: Raw, alpha: Raw, x_form: Raw, x: u64, filter_form: Raw, filter: u64, form: Raw,
                algorithm: i32, workspace: u64, workspace_bytes: usize, beta: Raw, y_form: Raw, y: u64
            );
            ncclAllGather(from: u64, to: u64, count: usize, element: u32, comm: Raw, stream: Raw);
            ncclAllReduce(from: u64, to: u64, count: usize, element: u32, reduction: u32, comm: Raw, stream: Raw);
            ncclAlltoAll(from: u64, to: u64, count: usize, element: u32, comm: Raw, stream: Raw);
            ncclBcast(data: u64, count: usize, element: u32, root: i32, comm: Raw, stream: Raw);
            ncclBroadcast(from: u64, to: u64, count: usize, element: u32, root: i32, comm: Raw, stream: Raw);
            ncclGather(from: u64, to: u64, count: usize, element: u32, root: i32, comm: Raw, stream: Raw);
            ncclRecv(to: u64, count: usize, element: u32, peer: i32, comm: Raw, stream: Raw);
            ncclReduce(from: u64, to: u64, count: usize, element: u32, reduction: u32, root: i32, comm: Raw, stream: Raw);
            ncclReduceScatter(from: u64, to: u64, count: usize, element: u32, reduction: u32, comm: Raw, stream: Raw);
            ncclScatter(from: u64, to: u64, count: usize, element: u32, root: i32, comm: Raw, stream: Raw);
            ncclSend(from: u64, count: usize, element: u32, peer: i32, comm: Raw, stream: Raw);
            ncclGroupStart();
            ncclGroupEnd();
            ncclCommAbort(comm: Raw);
            ncclCommDestroy(comm: Raw);
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __install_hooks {
    () => {
        const _: () = {
            mod hooks {
                $crate::__hooked_functions!($crate::__export_hooks);
                $crate::__hooked_runtime_functions!($crate::__export_weak_hooks);
            }
        };
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export_hooks {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        use $crate::__hooks::Raw;
        $(
            // In a shared library, a definition that the process has loaded earlier would win.
            ::core::arch::global_asm!(concat!(".protected ", stringify!($name)));

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
                // SAFETY: the hook has the contract of the function that it stands in for.
                unsafe { $crate::__hooks::$name($($argument),*) }
            }
        )*
    };
}

/// A program may also link those statically. Their definitions then have to win without a
/// clash, and only assembly can make a symbol weak.
#[doc(hidden)]
#[macro_export]
macro_rules! __export_weak_hooks {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        ::core::arch::global_asm!(
            concat!(".pushsection .text.", stringify!($name), ",\"ax\",%progbits"),
            concat!(".weak ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            concat!(".type ", stringify!($name), ",%function"),
            ".p2align 2",
            concat!(stringify!($name), ":"),
            concat!($crate::__jump!(), " {hook}"),
            ".popsection",
            hook = sym $crate::__hooks::$name,
        );
    )*};
}

#[cfg(target_arch = "x86_64")]
#[doc(hidden)]
#[macro_export]
macro_rules! __jump {
    () => {
        "jmp"
    };
}

#[cfg(not(target_arch = "x86_64"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __jump {
    () => {
        "b"
    };
}
