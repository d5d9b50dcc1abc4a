//! The cuBLAS handle on which a step's matrix products are recorded.
//!
//! A handle without a workspace records an allocation node for each product. Those cannot be in a
//! loop's body, are slow to capture, and often make the driver refuse an update. candle's own handle
//! cannot be given a workspace, since other threads' eager products would race on it.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{CudaBlas, sys};
use cuda_graph::Buffer;
use cuda_graph::cudarc::driver::CudaStream;

use super::raw::Stream;
use crate::Result;

/// `CUBLAS_STATUS_EXECUTION_FAILED`.
pub(crate) const EXECUTION_FAILED: u32 = 13;

pub(crate) struct Blas {
    handle: CudaBlas,
    settings: Settings,
    /// Every graph declares that it writes this, so that the core also orders the launches of
    /// segments, which take no turn.
    pub(crate) workspace: Buffer<u8>,
    pub(crate) workspace_range: Range<u64>,
}

/// What has to agree for one handle to stand in for another.
#[derive(PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) stream: Stream,
    /// The math, pointer and atomics modes. cudarc's enums cannot hold every value.
    modes: [u32; 3],
}

impl Settings {
    /// # Safety
    ///
    /// `handle` must be null or a live cuBLAS handle.
    pub(crate) unsafe fn of(handle: *mut c_void) -> Self {
        let (mut stream, mut modes) = (ptr::null_mut(), [0; 3]);
        let [math, pointers, atomics] = modes.each_mut().map(ptr::from_mut);
        // SAFETY: each call writes one value, of the size of its place. Only a null handle fails.
        unsafe {
            _ = sys::cublasGetStream_v2(handle.cast(), &mut stream);
            _ = sys::cublasGetMathMode(handle.cast(), math.cast());
            _ = sys::cublasGetPointerMode_v2(handle.cast(), pointers.cast());
            _ = sys::cublasGetAtomicsMode(handle.cast(), atomics.cast());
        }
        let stream = Stream::from_raw(stream.cast());
        Self { stream, modes }
    }
}

impl Blas {
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // cuBLAS picks kernels by the room that it has. With its default sizes it picks the same
        // ones as for eager code.
        let bytes = match stream.context().compute_capability().w()? {
            (9.., _) => 32 << 20,
            _ => 4 << 20,
        };
        let workspace = Buffer::zeros(stream, bytes)?;
        let start = workspace.write(stream)?.address();
        let address = ptr::without_provenance_mut(start as usize);
        let handle = CudaBlas::new(stream.clone()).w()?;
        // SAFETY: the handle is new. The workspace has that size, and every recording keeps it.
        let settings = unsafe {
            (sys::cublasSetWorkspace_v2(*handle.handle(), address, bytes).result()).w()?;
            Settings::of(handle.handle().cast())
        };
        Ok(Self {
            handle,
            settings,
            workspace,
            workspace_range: start..start + bytes as u64,
        })
    }

    /// Whether this handle would compute what one with `settings` does.
    pub(crate) fn can_stand_in_for(&self, settings: &Settings) -> bool {
        self.settings == *settings
    }

    pub(crate) fn handle(&self) -> *mut c_void {
        self.handle.handle().cast()
    }
}
