//! Records matrix products by cuBLAS as graph segments.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use cuda_graph::{BoxError, Buffer, Capture, Segment};
use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::library::is_installed;
use cuda_graph_compiler::plan::Product;
use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::{self, cublasOperation_t};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, Gemv, GemvConfig, StridedBatchedConfig};
use cudarc::driver::CudaStream;

use super::{lock, new_stream};
use crate::error::{Error, Result};

/// What cuBLAS asks for on Hopper. Without it, cuBLAS might allocate, which a loop's body cannot.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) struct Blas {
    /// Only ever captured. It has a `CudaContext` object of its own, which no other code can reach.
    stream: Arc<CudaStream>,
    /// Locked for the length of a capture.
    handle: Mutex<CudaBlas>,
    workspace: Buffer<u8>,
}

impl Blas {
    pub(super) fn new(home: &Arc<CudaStream>) -> Result<Self> {
        if !is_installed("cublas") {
            return Err(Error::MissingCublas);
        }
        let stream = new_stream(home.context().ordinal())?;
        let workspace = Buffer::<u8>::zeros(home, WORKSPACE_BYTES)?;
        let address = std::ptr::without_provenance_mut(workspace.write(home)?.address() as usize);
        // Made last: destroying it, if an allocation failed, would end another thread's capture.
        let handle = CudaBlas::new(Arc::clone(&stream)).map_err(failure)?;
        // SAFETY: the workspace has that size, and is dropped after the handle.
        unsafe { sys::cublasSetWorkspace_v2(*handle.handle(), address, WORKSPACE_BYTES) }
            .result()
            .map_err(failure)?;
        Ok(Self {
            stream,
            handle: Mutex::new(handle),
            workspace,
        })
    }

    /// `buffers` are the left factor, the right factor and the output, of the sizes in `product`.
    pub(super) fn record(
        self: &Arc<Self>,
        product: &Product,
        buffers: [&Buffer<u8>; 3],
    ) -> Result<Segment, cuda_graph::Error> {
        let handle = lock(&self.handle);
        // SAFETY: the product touches only the buffers opened here, within sizes that do not depend
        // on their contents, and the handle, which the segment keeps. The stream and its context
        // object are private, and the lock keeps other threads off them.
        let capture = unsafe { Capture::begin(&self.stream) }?;
        let workspace = self.workspace.write(&self.stream)?;
        match product.kind {
            Kind::F32 => self.multiply::<f32>(&handle, product, buffers),
            Kind::F64 => self.multiply::<f64>(&handle, product, buffers),
            // cuBLAS would read past the end of narrower elements.
            kind => unreachable!("tracing makes no product of {kind:?}"),
        }?;
        drop(workspace);
        Ok(capture.end()?.keep(Arc::clone(self)))
    }

    /// cuBLAS is column-major, so it sees the transpose of each of our arrays. The transpose of the
    /// product is the product of the transposes, in the other order.
    fn multiply<T>(
        &self,
        handle: &CudaBlas,
        product: &Product,
        [left, right, output]: [&Buffer<u8>; 3],
    ) -> Result<(), BoxError>
    where
        T: bytemuck::Pod + From<u8>,
        CudaBlas: Gemm<T> + Gemv<T>,
    {
        // Slicing checks the sizes, which cuBLAS takes on trust.
        let matrices = |buffer: &Buffer<u8>, rows: usize, columns: usize| {
            buffer.cast::<T>()?.slice(..product.batch * rows * columns)
        };
        let columns = product.n.unwrap_or(1);
        let (left, right) = (
            matrices(left, product.m, product.k)?.read(&self.stream)?,
            matrices(right, product.k, columns)?.read(&self.stream)?,
        );
        let mut output = matrices(output, product.m, columns)?.write(&self.stream)?;
        let [(_, left_transposed), (_, right_transposed)] = product.factors;
        let (m, k) = (i32::try_from(product.m)?, i32::try_from(product.k)?);
        let (left_rows, left_columns) = if left_transposed { (k, m) } else { (m, k) };
        let (alpha, beta) = (T::from(1), T::from(0));

        let Some(n) = product.n else {
            let (trans, m, n) = (operation(!left_transposed), left_columns, left_rows);
            let config = GemvConfig {
                trans,
                m,
                n,
                alpha,
                lda: left_columns,
                incx: 1,
                beta,
                incy: 1,
            };
            // SAFETY: the buffers were sliced to the sizes that `config` describes.
            return Ok(unsafe { handle.gemv(config, &left, &right, &mut output) }.map_err(failure)?);
        };
        let n = i32::try_from(n)?;
        let config = GemmConfig {
            transa: operation(right_transposed),
            transb: operation(left_transposed),
            m: n,
            n: m,
            k,
            alpha,
            lda: if right_transposed { k } else { n },
            ldb: left_columns,
            beta,
            ldc: n,
        };
        if product.batch > 1 {
            let config = StridedBatchedConfig {
                gemm: config,
                batch_size: i32::try_from(product.batch)?,
                stride_a: i64::from(k) * i64::from(n),
                stride_b: i64::from(m) * i64::from(k),
                stride_c: i64::from(m) * i64::from(n),
            };
            // SAFETY: the buffers were sliced to the sizes that `config` describes.
            return Ok(
                unsafe { handle.gemm_strided_batched(config, &right, &left, &mut output) }
                    .map_err(failure)?,
            );
        }
        // SAFETY: the buffers were sliced to the sizes that `config` describes.
        Ok(unsafe { handle.gemm(config, &right, &left, &mut output) }.map_err(failure)?)
    }
}

fn operation(transposed: bool) -> cublasOperation_t {
    if transposed {
        cublasOperation_t::CUBLAS_OP_T
    } else {
        cublasOperation_t::CUBLAS_OP_N
    }
}

fn failure(error: CublasError) -> Error {
    Error::Library {
        library: "cuBLAS",
        message: error.to_string(),
    }
}
